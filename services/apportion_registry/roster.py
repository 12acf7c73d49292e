"""Which agent holds which node: the registry's state machine.

`offer`, `order`, `delete` and `lapse` only work out the facts of a change. They take effect through `record`, once the
ledger has accepted them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from apportion.callers import Caller
from apportion.cluster import require_unique
from apportion.errors import BadInputError, NotFoundError, UnavailableError, did_you_mean
from apportion_protocol.node_messages import SILENT_AFTER_S, NodeFact, NodeFacts, Offer, Order, Presence, Status
from apportion_registry.leases import Leases


@dataclass(slots=True)
class _Holding:
    """An agent's nodes, and the presence that their facts state."""

    presence: Presence
    nodes: set[str] = field(default_factory=set)


class Roster:
    def __init__(self) -> None:
        self.facts: dict[str, NodeFact] = {}
        self._holdings: dict[str, _Holding] = {}
        self._leases = Leases()
        self._heard: set[str | None] = set()

    def held_by(self, agent: str) -> int:
        return len(self._holdings[agent].nodes) if agent in self._holdings else 0

    def require_agent(self, caller: Caller, agent: str) -> None:
        if holding := self._holdings.get(agent):
            caller.require_nodes(holding.nodes, self.facts[next(iter(holding.nodes))].simulated)

    def require_offer(self, caller: Caller, offer: Offer) -> None:
        self.require_agent(caller, offer.agent)
        caller.require_nodes([node.name for node in offer.nodes], offer.simulated)
        known = (self.facts[node.name] for node in offer.nodes if node.name in self.facts)
        caller.require_nodes([fact.name for fact in known if not fact.simulated], simulated=False)

    def changes_hands(self, fact: NodeFact) -> bool:
        return fact.name in self.facts and self.facts[fact.name].agent != fact.agent

    def guarded(self, facts: Iterable[NodeFact], now_s: float) -> list[str]:
        """The real nodes whose jobs these facts would requeue, before they are sure to have stopped them."""
        return [node for node, agent in self._emptied(facts) if self._leases.may_run_jobs(agent, now_s)]

    def losers(self, change: NodeFacts | None) -> set[str]:
        """The agents whose jobs the ledger will requeue unseen when it takes this change."""
        guarded = set(change.guarded if change else ())
        return {agent for node, agent in self._emptied(change.facts if change else ()) if node not in guarded}

    def hear(self, agent: str, now_s: float, *, leaving: bool = False) -> bool:
        """Renew the agent's lease, if it has one. True if the facts of its nodes are now out of date."""
        if agent not in self._holdings:
            return False
        self._leases.hear(agent, now_s, leaving=leaving)
        self._heard.add(agent)
        return self._leases.presence(agent) != self._holdings[agent].presence

    def has_left_since(self, agent: str, time_s: float) -> bool:
        return agent in self._holdings and self._leases.has_left_since(agent, time_s)

    def offer(self, offer: Offer, version: int, now_s: float) -> list[NodeFact]:
        try:
            require_unique("nodes", (node.name for node in offer.nodes))
        except ValueError as error:
            raise BadInputError(str(error)) from None
        changes, fresh = [], Status(condition=offer.condition)
        for node in offer.nodes:
            old = self.facts.get(node.name)
            if old and old.agent not in (None, offer.agent) and not self._may_take(old, offer, now_s):
                continue
            status = old.status.model_copy(update={"condition": offer.condition}) if old else fresh
            new = NodeFact(
                name=node.name, version=version, spec=node, agent=offer.agent, simulated=offer.simulated, status=status
            )
            if not old or old.model_copy(update={"version": version}) != new:
                changes.append(new)
        if holding := self._holdings.get(offer.agent):
            left_out = holding.nodes.difference(node.name for node in offer.nodes)
            changes += self._restate(left_out, version=version, agent=None, presence="lost")
        return changes

    def order(self, names: Iterable[str], order: Order, reason: str | None, version: int, _: float) -> list[NodeFact]:
        """A cordon outlasts the node's agent. One that is given again without a reason keeps the one it had."""
        changes = []
        for name in names:
            old = self._fact_of(name).status
            kept = None if order == "uncordoned" else reason or old.reason
            status = Status(order=order, reason=kept, condition=old.condition)
            changes += self._restate({name}, version=version, status=status)
        return changes

    def delete(self, names: Iterable[str], version: int, now_s: float) -> list[NodeFact]:
        changes = []
        for name in names:
            if self._has_live_agent(self._fact_of(name), now_s):
                raise BadInputError(
                    f"the agent of node {name!r} is still running; drain the node, stop its agent, and delete the node "
                    f"once it is silent (within {SILENT_AFTER_S} s)"
                )
            changes.append(NodeFact(name=name, version=version))
        return changes

    def lapse(self, version: int, now_s: float) -> list[NodeFact]:
        """Let time pass, and restate the nodes whose presence is no longer that of their agent."""
        self._leases.advance(now_s)
        changes = []
        for agent, holding in self._holdings.items():
            if (presence := self._leases.presence(agent)) != holding.presence:
                changes += self._restate(holding.nodes, version=version, presence=presence)
        return changes

    def record(self, facts: Iterable[NodeFact], now_s: float) -> None:
        for fact in facts:
            old = self.facts.pop(fact.name, None)
            if fact.spec:
                self.facts[fact.name] = fact
            if fact.agent:
                if fact.agent not in self._holdings:
                    self._holdings[fact.agent] = _Holding(fact.presence)
                    self._leases.grant(fact.agent, fact.presence, now_s)
                self._holdings[fact.agent].presence = fact.presence
                self._holdings[fact.agent].nodes.add(fact.name)
            if old and old.agent and old.agent != fact.agent:
                self._release(old.agent, fact.name)

    def _emptied(self, facts: Iterable[NodeFact]) -> Iterator[tuple[str, str]]:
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

    def _release(self, agent: str, node: str) -> None:
        self._holdings[agent].nodes.remove(node)
        if not self._holdings[agent].nodes:
            del self._holdings[agent]
            self._leases.revoke(agent)
            self._heard.discard(agent)

    def _may_take(self, held: NodeFact, offer: Offer, now_s: float) -> bool:
        if offer.simulated and offer.again:
            return False
        if self._has_live_agent(held, now_s) and not (held.simulated and offer.simulated):
            # A lease that was only granted at the registry's start may be that of an agent which is long gone.
            kind = BadInputError if held.agent in self._heard else UnavailableError
            raise kind(
                f"node {held.name!r} is already offered by a running{' simulating' * held.simulated} agent; "
                f"give this node another name, or stop that agent and wait {SILENT_AFTER_S} s"
            )
        return True

    def _has_live_agent(self, fact: NodeFact, now_s: float) -> bool:
        return fact.agent is not None and self._leases.is_live(fact.agent, now_s)

    def _restate(self, names: set[str], **changed: object) -> list[NodeFact]:
        return [self.facts[name].model_copy(update=changed) for name in sorted(names)]
