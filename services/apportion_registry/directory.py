"""Which agent runs which node: the registry's state machine. It has no I/O and no clock.

A node's *fact* is its latest version, with its spec, its agent, its presence and its status. A change takes two steps,
because the ledger may refuse it. `offer`, `order`, `delete` and `expire` only work out the new facts, and `record`
makes them take effect:

    facts = directory.offer(offer, version, now_s)
    ...  # The ledger accepts them.
    directory.record(facts, now_s)
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from apportion.callers import Caller
from apportion.cluster import require_unique
from apportion.durations import write_duration
from apportion.errors import BadInputError, NotFoundError, UnavailableError, did_you_mean
from apportion_protocol.node_messages import (
    LOST_AFTER_S,
    Following,
    Lease,
    NodeFact,
    NodeFacts,
    Offer,
    Order,
    Presence,
    Status,
)
from apportion_registry.leases import Leases, Lengths
from apportion_registry.timers import TIMERS, Timers

_LONG_LEASE = "its jobs may still run, under a lease of "


@dataclass(slots=True)
class _AgentNodes:
    """An agent's nodes, and their presence as recorded, which lags behind the lease until the ledger has it."""

    presence: Presence
    nodes: set[str] = field(default_factory=set)


class NodeDirectory:
    def __init__(self, timers: Timers = TIMERS, lengths: Mapping[str, Lengths] | None = None) -> None:
        self.facts: dict[str, NodeFact] = {}
        self._agents: dict[str, _AgentNodes] = {}
        self.leases = Leases(timers, lengths or {})
        self._lost_after_s: Mapping[str, float] | None = None  # By shard, once the ledger has said.
        self._silent_after_s = timers.silent_after_s
        self._renewed_since_start: set[str | None] = set()

    def node_count(self, agent: str) -> int:
        return len(self._agents[agent].nodes) if agent in self._agents else 0

    def lease(self, agent: str) -> Lease:
        if agent not in self._agents:
            return Lease(nodes=0)
        return Lease(nodes=self.node_count(agent), terms=self.leases.terms(agent))

    def unextended(self) -> dict[str, set[str]]:
        """The agents whose real nodes may run jobs under a lease that is not extended, each with those nodes."""
        lacking = (it for it in self._agents if self.leases.lacks_extension(it) and not self._simulates(it))
        return {agent: self._agents[agent].nodes for agent in lacking}

    def set_timers(self, lost_after_s: Mapping[str, float]) -> None:
        if lost_after_s != self._lost_after_s:
            self._lost_after_s = lost_after_s
            self._pass_on_timers(self._agents)

    def require_agent(self, caller: Caller, agent: str) -> None:
        if entry := self._agents.get(agent):
            caller.require_nodes(entry.nodes, self._simulates(agent))

    def require_offer(self, caller: Caller, offer: Offer) -> None:
        self.require_agent(caller, offer.agent)
        caller.require_nodes([node.name for node in offer.nodes], offer.simulated)
        known = (self.facts[node.name] for node in offer.nodes if node.name in self.facts)
        caller.require_nodes([fact.name for fact in known if not fact.simulated], simulated=False)

    def changes_agent(self, fact: NodeFact) -> bool:
        return fact.name in self.facts and self.facts[fact.name].agent != fact.agent

    def guarded(self, facts: Iterable[NodeFact], now_s: float) -> list[str]:
        """The real nodes whose jobs these facts would requeue, although the machines may still be running them."""
        return [node for node, agent in self._nodes_losing_jobs(facts) if self.leases.may_run_jobs(agent, now_s)]

    def agents_losing_jobs(self, change: NodeFacts | None) -> set[str]:
        """The agents whose jobs this change may requeue. The ledger never requeues the jobs of a guarded node."""
        guarded = set(change.guarded if change else ())
        return {agent for node, agent in self._nodes_losing_jobs(change.facts if change else ()) if node not in guarded}

    def renew(self, agent: str, now_s: float, follows: Following | None = None, *, leaving: bool = False) -> bool:
        """Renew the agent's lease, if it has one. True if the facts of its nodes are now out of date."""
        if agent not in self._agents:
            return False
        self.leases.renew(agent, now_s, follows, leaving=leaving, simulated=self._simulates(agent))
        self._renewed_since_start.add(agent)
        return self.leases.presence(agent) != self._agents[agent].presence

    def has_left_since(self, agent: str, time_s: float) -> bool:
        return agent in self._agents and self.leases.has_left_since(agent, time_s)

    def offer(self, offer: Offer, version: int, now_s: float) -> list[NodeFact]:
        try:
            require_unique("nodes", (node.name for node in offer.nodes))
        except ValueError as error:
            raise BadInputError(str(error)) from None
        changes, fresh = [], Status(condition=offer.condition)
        for node in offer.nodes:
            old = self.facts.get(node.name)
            if old and old.agent not in (None, offer.agent) and not self._may_take_over(old, offer, now_s):
                continue
            status = old.status.model_copy(update={"condition": offer.condition}) if old else fresh
            new = NodeFact(
                name=node.name, version=version, spec=node, agent=offer.agent, simulated=offer.simulated, status=status
            )
            if not old or old.model_copy(update={"version": version}) != new:
                changes.append(new)
        if entry := self._agents.get(offer.agent):
            left_out = entry.nodes.difference(node.name for node in offer.nodes)
            changes += self._updated(left_out, version=version, agent=None, presence="lost")
        return changes

    def order(self, names: Iterable[str], order: Order, reason: str | None, version: int, _: float) -> list[NodeFact]:
        """A cordon outlasts the node's agent. One that is given again without a reason keeps the one it had."""
        changes = []
        for name in names:
            old = self._fact_of(name).status
            kept = None if order == "uncordoned" else reason or old.reason
            status = Status(order=order, reason=kept, condition=old.condition)
            changes += self._updated({name}, version=version, status=status)
        return changes

    def delete(self, names: Iterable[str], version: int, now_s: float) -> list[NodeFact]:
        changes = []
        for name in names:
            if self._has_live_agent(self._fact_of(name), now_s):
                raise BadInputError(
                    f"the agent of node {name!r} is still running; drain the node, stop its agent, and delete the node "
                    f"once it is silent (within {self._silent_after_s:g} s)"
                )
            changes.append(NodeFact(name=name, version=version))
        return changes

    def expire(self, version: int, now_s: float) -> list[NodeFact]:
        """Let leases run out, and give new facts for the nodes whose presence differs from their agent's."""
        self.leases.advance(now_s)
        changes: list[NodeFact] = []
        for agent, entry in self._agents.items():
            if (presence := self.leases.presence(agent)) != entry.presence:
                length_s = self.leases.unusual_length_s(agent) if presence == "silent" else None
                facts = self._updated(entry.nodes, version=version, presence=presence)
                changes += (_saying_why_it_is_not_lost(it, length_s) for it in facts)
        return changes

    def record(self, facts: Iterable[NodeFact], now_s: float) -> None:
        agents = set()
        for fact in facts:
            old = self.facts.pop(fact.name, None)
            agents |= {fact.agent, old and old.agent}
            if fact.spec:
                self.facts[fact.name] = fact
            if fact.agent:
                if fact.agent not in self._agents:
                    self._agents[fact.agent] = _AgentNodes(fact.presence)
                    self.leases.grant(fact.agent, fact.presence, now_s)
                self._agents[fact.agent].presence = fact.presence
                self._agents[fact.agent].nodes.add(fact.name)
            if old and old.agent and old.agent != fact.agent:
                self._remove_node(old.agent, fact.name)
        self._pass_on_timers(self._agents.keys() & agents)

    def _pass_on_timers(self, agents: Iterable[str]) -> None:
        """An agent has one lease. If it simulates nodes of several shards, the longest `lostAfter` holds."""
        if self._lost_after_s is not None:
            for agent in agents:
                shards = {spec.shard for node in self._agents[agent].nodes if (spec := self.facts[node].spec)}
                self.leases.set_lost_after(agent, max(self._lost_after_s.get(it, LOST_AFTER_S) for it in shards))

    def _simulates(self, agent: str) -> bool:
        return self.facts[next(iter(self._agents[agent].nodes))].simulated

    def _nodes_losing_jobs(self, facts: Iterable[NodeFact]) -> Iterator[tuple[str, str]]:
        """The real nodes whose jobs these facts requeue, each with its agent."""
        for new in facts:
            if (old := self.facts.get(new.name)) and old.spec and old.agent and not old.simulated:
                is_taken = new.spec is None or new.agent != old.agent or new.spec.shard != old.spec.shard
                if is_taken or (new.presence == "lost" and old.presence != "lost"):
                    yield old.name, old.agent

    def _fact_of(self, name: str) -> NodeFact:
        if name not in self.facts:
            raise NotFoundError(f"unknown node {name!r}{did_you_mean(name, self.facts)}")
        return self.facts[name]

    def _remove_node(self, agent: str, node: str) -> None:
        self._agents[agent].nodes.remove(node)
        if not self._agents[agent].nodes:
            del self._agents[agent]
            self.leases.revoke(agent)
            self._renewed_since_start.discard(agent)

    def _may_take_over(self, current: NodeFact, offer: Offer, now_s: float) -> bool:
        if offer.simulated and offer.again:
            return False
        if self._has_live_agent(current, now_s) and not (current.simulated and offer.simulated):
            # A lease that was only granted at the registry's start may be that of an agent which is long gone.
            kind = BadInputError if current.agent in self._renewed_since_start else UnavailableError
            raise kind(
                f"node {current.name!r} is already offered by a running{' simulating' * current.simulated} agent; "
                f"give this node another name, or stop that agent and wait {self._silent_after_s:g} s"
            )
        return True

    def _has_live_agent(self, fact: NodeFact, now_s: float) -> bool:
        return fact.agent is not None and self.leases.is_live(fact.agent, now_s)

    def _updated(self, names: set[str], **changed: object) -> list[NodeFact]:
        return [self.facts[name].model_copy(update=changed) for name in sorted(names)]


def _saying_why_it_is_not_lost(fact: NodeFact, length_s: float | None) -> NodeFact:
    """`get nodes` shows a node's faults as its reason. Without a length, this takes the words out again."""
    condition = fact.status.condition
    faults = tuple(it for it in condition.faults if not it.startswith(_LONG_LEASE))
    if length_s:
        faults += (_LONG_LEASE + write_duration(timedelta(seconds=length_s)),)
    if faults == condition.faults:
        return fact
    status = fact.status.model_copy(update={"condition": condition.model_copy(update={"faults": faults})})
    return fact.model_copy(update={"status": status})
