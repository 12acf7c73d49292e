"""The nodes as the ledger knows them: the registry's facts, the agents' reports, and what each agent should run."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from msgspec import Raw

from apportion.callers import Caller
from apportion.cluster import Node, Shard
from apportion.errors import BadInputError
from apportion.messages import Effect, Result
from apportion.views import NodeState, NodeView
from apportion_engine import Allocation, changes, translate, views
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.journal import Journal
from apportion_ledger.machine.node_assignments import Postings
from apportion_ledger.machine.recorder import Attempts
from apportion_ledger.machine.rows import AllocationRow, NodeRow
from apportion_protocol.node_messages import LOST_AFTER_S, NodeFact, Status, Sync

_NULL = Raw(b"null")


class Known(NamedTuple):
    fact: NodeFact
    position: int


class Wanted(NamedTuple):
    """What is launched on the nodes that an agent has yet to hear about."""

    stamp: tuple[int, int]
    full: bool
    nodes: dict[str, list[tuple[Allocation, AllocationRow]]]


class Fleet:
    def __init__(self, epoch: int, journal: Journal, catalog: Catalog, attempts: Attempts, postings: Postings) -> None:
        self._epoch, self._journal, self._catalog = epoch, journal, catalog
        self._attempts, self._postings = attempts, postings
        self.known: dict[str, Known] = {}

    def restore(self, rows: Iterable[NodeRow]) -> None:
        """Most nodes differ only in name, so each different rest is read once."""
        read_node, read_status = cache(Node.model_validate_json), cache(Status.model_validate_json)
        for row in rows:
            spec, nameless = None, bytes(row.spec).replace(f'"name":"{row.name}"'.encode(), b'"name":"-"', 1)
            if row.spec != _NULL:
                spec = read_node(nameless).model_copy(update={"name": row.name})
            status = None if row.status == _NULL else read_status(bytes(row.status))
            stated = {"agent": row.agent, "simulated": row.simulated, "presence": row.presence, "status": status}
            self._set(
                NodeFact.model_validate({"name": row.name, "version": row.version, "spec": spec, **stated}),
                row.position,
            )

    def take(
        self, facts: Sequence[NodeFact], guarded: Collection[str] = (), action: tuple[str, Effect] | None = None
    ) -> None:
        """A shard that a node names comes to exist, so that agents may start before any `apply`."""
        latest = {fact.name: fact for fact in facts}
        fresh = [
            it for it in latest.values() if it.name not in self.known or it.version > self.known[it.name].fact.version
        ]
        resources: defaultdict[str, set[str]] = defaultdict(set)
        for fact in fresh:
            if fact.name in guarded:
                self._require_empty(fact)
            if fact.spec:
                resources[fact.spec.shard].update(fact.spec.resources)
        for shard, names in resources.items():
            self._catalog.require_few_resources(shard, names)
        shards = [Shard(name=name) for name in resources if name not in self._catalog.lives]
        self._catalog.edit(self._catalog.with_edits(shards, ()), shards, ())
        for fact in fresh:
            position = self._clear_for(fact) or next(self._journal)
            self._set(fact, position)
            self._move_work_off(fact)
            spec, status = Raw(fact.spec.to_json()) if fact.spec else _NULL, Raw(fact.status.to_json())
            row = NodeRow(fact.name, position, fact.version, spec, fact.agent, fact.simulated, fact.presence, status)
            self._journal.batch.nodes[fact.name] = row
        if action:
            self._journal.record(action[0], (Result(kind="node", name=it.name, effect=action[1]) for it in fresh))

    def require_agent(self, caller: Caller, agent: str) -> None:
        caller.require_nodes(self._postings.nodes_of(agent), agent in self._postings.simulators)

    def report(self, sync: Sync) -> None:
        """A report on an attempt that has ended, or that is not on one of the agent's nodes, changes nothing."""
        heard = self._heard(sync)
        for report in sync.reports:
            row = self._attempts.rows.get(report.allocation)
            if row is None or row.launched_ms is None or self._postings.agent_of.get(row.node) != sync.agent:
                continue
            life = self._catalog.lives[row.shard]
            allocation = life.state.allocations[row.id]
            if report.event == "exited":
                was_told = not report.by_itself and (heard is None or heard >= self._attempts.stopped_in.get(row.id, 0))
                life.exited(allocation, report.exit_code, report.message, was_told=was_told)
            elif report.event == "lost":
                life.lost(allocation, report.message or "its agent lost it")
            elif row.started_ms is None:
                self._attempts.edit(row.id).started_ms, row.rendezvous = self._journal.now_ms, report.rendezvous
                self._attempts.emit(
                    "started", row, f"Replica {row.replica} has started on {row.node}.", row.launched_ms
                )
                self._postings.call_peers(allocation)

    def wanted(self, sync: Sync) -> Wanted:
        heard, nodes = self._heard(sync), {}
        for name in self._postings.changed_after(sync.agent, -1 if heard is None else heard):
            spec = self.known[name].fact.spec
            assert spec
            node = self._catalog.lives[spec.shard].state.nodes[name]
            launched = sorted(
                (each for each in node.allocations | node.stopping if not each.is_nominated), key=lambda each: each.id
            )
            nodes[name] = [(each, self._attempts.rows[each.id]) for each in launched]
        return Wanted((self._epoch, self._journal.number), heard is None, nodes)

    def views(self) -> Iterator[NodeView]:
        for shard, life in self._catalog.lives.items():
            for node in life.state.nodes.values():
                view, status = views.node_view(shard, node), self.known[node.name].fact.status
                draining = view.state == "cordoned" and status.order == "drained" and view.replicas
                hidden = status.order if view.state in ("silent", "lost") and status.order != "uncordoned" else None
                reasons = filter(None, (hidden, status.reason, *status.condition.troubles))
                found = {"enforces": status.condition.enforces, "reason": "; ".join(reasons) or None}
                yield view.model_copy(update={"state": "draining" if draining else view.state, **found})

    def _heard(self, sync: Sync) -> int | None:
        """The last batch that the agent knows the effects of."""
        return sync.since[1] if sync.since and sync.since[0] == self._epoch else None

    def _require_empty(self, fact: NodeFact) -> None:
        old = self.known[fact.name].fact if fact.name in self.known else None
        if old is None or old.spec is None:
            return
        node = self._catalog.lives[old.spec.shard].state.nodes[fact.name]
        if busy := min((it.job.name for it in node.allocations | node.stopping if not it.is_nominated), default=None):
            way_out = (
                f"drain it in shard {old.spec.shard!r} before it moves"
                if fact.agent == old.agent
                else f"wait until it has been silent for {LOST_AFTER_S} s, or if its machine is off, run "
                f"`apportion delete node {fact.name} --force`"
            )
            raise BadInputError(f"node {fact.name!r} may still run job {busy!r}, which would then run twice; {way_out}")

    def _clear_for(self, fact: NodeFact) -> int | None:
        """Requeue what cannot go on under the new fact. Returns the node's position, if it stays in its shard."""
        old, position = self.known.get(fact.name, (None, None))
        if old is None or old.spec is None:
            return None
        life = self._catalog.lives[old.spec.shard]
        node = life.state.nodes[fact.name]
        if fact.spec is None or fact.spec.shard != old.spec.shard:
            life.lose_node(node, f"node {node.name} {'moved to another shard' if fact.spec else 'was deleted'}")
            life.apply(changes.NodeRemoved(node.name))
            return None
        if fact.presence == "lost":
            life.lose_node(node, f"node {node.name} is lost")
        elif fact.agent != old.agent and not (fact.simulated and old.simulated):
            life.lose_node(node, f"another agent has taken over node {node.name}")
        return position

    def _move_work_off(self, fact: NodeFact) -> None:
        if fact.spec is None:
            return
        life, reason = self._catalog.lives[fact.spec.shard], fact.status.reason
        node = life.state.nodes[fact.name]
        if fact.status.order == "drained":
            life.drain(node.allocations, f"node {node.name} was drained{f' ({reason})' if reason else ''}")
        for gpu in fact.spec.failed_gpus:
            users = (each for each in node.allocations if gpu in each.gpus)
            life.drain(users, f"GPU {gpu} of node {node.name} failed")

    def _set(self, fact: NodeFact, position: int) -> None:
        self.known[fact.name] = Known(fact, position)
        self._postings.assign(fact.name, fact.agent if fact.spec else None, fact.simulated)
        if fact.spec:
            spec, status, life = fact.spec, fact.status, self._catalog.lives[fact.spec.shard]
            if status.order:
                spec = spec.model_copy(update={"cordoned": status.order != "uncordoned"})
            state: NodeState = "pressured" if fact.presence == "ready" and status.condition.pressure else fact.presence
            change = translate.node_set(spec, state, fact.simulated)
            if fact.name not in life.state.nodes or life.state.nodes[fact.name].spec != change:
                life.set_node(change)
