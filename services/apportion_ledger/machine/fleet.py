"""The nodes as the ledger knows them: the registry's facts, the agents' reports, and what each agent should run."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from msgspec import Raw

from apportion.amounts import GPU
from apportion.callers import Caller
from apportion.cluster import Node, Shard
from apportion.errors import BadInputError
from apportion.messages import Effect, Result
from apportion.views import NodeState, NodeView
from apportion_engine import Allocation, changes, translate, views
from apportion_ledger.machine.batch import BatchBuilder
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.node_assignments import NodeAssignments
from apportion_ledger.machine.recorder import LiveAllocations
from apportion_ledger.machine.rows import AllocationRow, NodeRow
from apportion_protocol.node_messages import Feature, NodeFact, Status, Sync

_NULL = Raw(b"null")
_BY_ID = attrgetter("id")


class StoredNode(NamedTuple):
    fact: NodeFact
    position: int


class NodeUpdates(NamedTuple):
    """The launched allocations of each node that has changed since its agent's last sync, or with `full` of all."""

    stamp: tuple[int, int]
    full: bool
    nodes: dict[str, list[tuple[Allocation, AllocationRow]]]


class Fleet:
    def __init__(
        self,
        epoch: int,
        builder: BatchBuilder,
        catalog: Catalog,
        allocations: LiveAllocations,
        assignments: NodeAssignments,
    ) -> None:
        self._epoch, self._builder, self._catalog = epoch, builder, catalog
        self._allocations, self._assignments = allocations, assignments
        self.nodes: dict[str, StoredNode] = {}

    def restore(self, rows: Iterable[NodeRow]) -> None:
        """Most nodes differ only in name, so each different spec is parsed once, without its name."""
        read_node, read_status = cache(Node.model_validate_json), cache(Status.model_validate_json)
        for row in rows:
            spec, nameless = None, bytes(row.spec).replace(f'"name":"{row.name}"'.encode(), b'"name":"-"', 1)
            if row.spec != _NULL:
                spec = read_node(nameless).model_copy(update={"name": row.name})
            status = None if row.status == _NULL else read_status(bytes(row.status))
            fields = {"agent": row.agent, "simulated": row.simulated, "presence": row.presence, "status": status}
            self._set(
                NodeFact.model_validate({"name": row.name, "version": row.version, "spec": spec, **fields}),
                row.position,
            )

    def apply_facts(
        self, facts: Sequence[NodeFact], guarded: Collection[str] = (), action: tuple[str, Effect] | None = None
    ) -> None:
        """A fact is ignored unless its version is new. One about a `guarded` node is refused if that runs jobs.

        A shard that a node names is created, so that agents may start before any `apply`.
        """
        latest = {fact.name: fact for fact in facts}
        newer = [
            it for it in latest.values() if it.name not in self.nodes or it.version > self.nodes[it.name].fact.version
        ]
        resources: defaultdict[str, set[str]] = defaultdict(set)
        for fact in newer:
            if fact.name in guarded:
                self._require_empty(fact)
            if fact.spec:
                resources[fact.spec.shard].update(fact.spec.resources)
        for shard, names in resources.items():
            self._catalog.require_few_resources(shard, names)
        shards = [Shard(name=name) for name in resources if name not in self._catalog.appliers]
        self._catalog.edit(self._catalog.with_edits(shards, ()), shards, ())
        for fact in newer:
            position = self._requeue_lost_work(fact) or next(self._builder)
            self._set(fact, position)
            self._evict_as_needed(fact)
            spec, status = Raw(fact.spec.to_json()) if fact.spec else _NULL, Raw(fact.status.to_json())
            row = NodeRow(fact.name, position, fact.version, spec, fact.agent, fact.simulated, fact.presence, status)
            self._builder.batch.nodes[fact.name] = row
        if action:
            self._builder.record_actions(
                action[0], (Result(kind="node", name=it.name, effect=action[1]) for it in newer)
            )

    def require_agent(self, caller: Caller, agent: str) -> None:
        caller.require_nodes(self._assignments.nodes_of(agent), agent in self._assignments.simulators)

    def report(self, sync: Sync) -> None:
        """What it says of an attempt that has ended, or that is not on one of the agent's nodes, changes nothing."""
        seen = self._last_batch_seen(sync)
        for measure in sync.measures:  # First, since an attempt's last one comes with the report of its end.
            if self._launched_by(sync.agent, measure.allocation):
                self._allocations.measure(measure)
        for report in sync.reports:
            if not (row := self._launched_by(sync.agent, report.allocation)):
                continue
            applier = self._catalog.appliers[row.shard]
            allocation = applier.state.allocations[row.id]
            if report.event == "exited":
                was_told = not report.by_itself and (
                    seen is None or seen >= self._allocations.stopped_in.get(row.id, 0)
                )
                applier.exited(allocation, report.exit_code, report.message, was_told=was_told)
            elif report.event == "lost":
                applier.lost(allocation, report.message or "its agent lost it")
            elif row.started_ms is None:
                self._allocations.start(row.id, report.rendezvous)
                self._allocations.emit(
                    "started", row, f"Replica {row.replica} has started on {row.node}.", row.launched_ms
                )
                self._assignments.wake_gang(allocation)

    def updates_for(self, sync: Sync) -> NodeUpdates:
        seen, nodes = self._last_batch_seen(sync), {}
        if Feature.NEW_TIME_LIMITS in sync.features:
            self._assignments.keep_time_limits.discard(sync.agent)
        elif self._assignments.nodes_of(sync.agent):
            self._assignments.keep_time_limits.add(sync.agent)
        for name in self._assignments.changed_after(sync.agent, -1 if seen is None else seen):
            spec = self.nodes[name].fact.spec
            assert spec
            node = self._catalog.appliers[spec.shard].state.nodes[name]
            there = sorted([*node.allocations, *node.stopping], key=_BY_ID)
            nodes[name] = [(each, self._allocations.rows[each.id]) for each in there if not each.is_nominated]
        return NodeUpdates((self._epoch, self._builder.number), seen is None, nodes)

    def specs(self) -> Iterator[Node]:
        return (it.fact.spec for it in self.nodes.values() if it.fact.spec)

    def views(self) -> Iterator[NodeView]:
        for shard, applier in self._catalog.appliers.items():
            for node in applier.state.nodes.values():
                view, status = views.node_view(shard, node), self.nodes[node.name].fact.status
                draining = view.state == "cordoned" and status.order == "drained" and view.replicas
                order = status.order if view.state in ("silent", "lost") and status.order != "uncordoned" else None
                reasons = filter(None, (order, status.reason, *status.condition.troubles, _overuse(view)))
                fields = {"enforces": status.condition.enforces, "reason": "; ".join(reasons) or None}
                yield view.model_copy(update={"state": "draining" if draining else view.state, **fields})

    def _launched_by(self, agent: str, allocation: int) -> AllocationRow | None:
        row = self._allocations.rows.get(allocation)
        return (
            row if row and row.launched_ms is not None and self._assignments.agent_of.get(row.node) == agent else None
        )

    def _last_batch_seen(self, sync: Sync) -> int | None:
        """The last batch that the agent knows the effects of."""
        return sync.since[1] if sync.since and sync.since[0] == self._epoch else None

    def _require_empty(self, fact: NodeFact) -> None:
        old = self.nodes[fact.name].fact if fact.name in self.nodes else None
        if old is None or old.spec is None:
            return
        node = self._catalog.appliers[old.spec.shard].state.nodes[fact.name]
        if busy := min((it.job.name for it in node.allocations | node.stopping if not it.is_nominated), default=None):
            advice = (
                f"drain it in shard {old.spec.shard!r} before it moves"
                if fact.agent == old.agent
                else "wait until `apportion get nodes` shows it as lost, or if its machine is off, run "
                f"`apportion delete node {fact.name} --force`"
            )
            raise BadInputError(f"node {fact.name!r} may still run job {busy!r}, which would then run twice; {advice}")

    def _requeue_lost_work(self, fact: NodeFact) -> int | None:
        """Requeue the replicas that the fact shows to be lost. Returns the node's position if its shard is the same."""
        old, position = self.nodes.get(fact.name, (None, None))
        if old is None or old.spec is None:
            return None
        applier = self._catalog.appliers[old.spec.shard]
        node = applier.state.nodes[fact.name]
        if fact.spec is None or fact.spec.shard != old.spec.shard:
            applier.lose_node(node, f"node {node.name} {'moved to another shard' if fact.spec else 'was deleted'}")
            applier.apply(changes.NodeRemoved(node.name))
            return None
        if fact.presence == "lost":
            applier.lose_node(node, f"node {node.name} is lost")
        elif fact.agent != old.agent and not (fact.simulated and old.simulated):
            applier.lose_node(node, f"another agent has taken over node {node.name}")
        return position

    def _evict_as_needed(self, fact: NodeFact) -> None:
        """Evict for a drain, and from GPUs that have failed or gone.

        A node that offers less of anything else keeps its jobs. They still run there, and may have run for days.
        """
        if fact.spec is None:
            return
        applier, reason = self._catalog.appliers[fact.spec.shard], fact.status.reason
        node = applier.state.nodes[fact.name]
        if fact.status.order == "drained":
            applier.drain(node.allocations, f"node {node.name} was drained{f' ({reason})' if reason else ''}")
        for gpu in fact.spec.failed_gpus:
            users = (each for each in node.allocations if gpu in each.gpus)
            applier.drain(users, f"GPU {gpu} of node {node.name} failed")
        for gpu, stranded in views.on_missing_gpus(node).items():
            # One that was stopped with the rest of its gang has left the node's allocations.
            applier.drain(node.allocations.intersection(stranded), f"node {node.name} no longer offers GPU {gpu}")

    def _set(self, fact: NodeFact, position: int) -> None:
        if fact.name in self.nodes:
            self._catalog.offered.count(self.nodes[fact.name].fact.spec, -1)
        self._catalog.offered.count(fact.spec, 1)
        self.nodes[fact.name] = StoredNode(fact, position)
        self._assignments.assign(fact.name, fact.agent if fact.spec else None, fact.simulated)
        if fact.spec:
            spec, status, applier = fact.spec, fact.status, self._catalog.appliers[fact.spec.shard]
            if status.order:
                spec = spec.model_copy(update={"cordoned": status.order != "uncordoned"})
            state: NodeState = "pressured" if fact.presence == "ready" and status.condition.pressure else fact.presence
            change = translate.node_set(spec, state, fact.simulated)
            if fact.name not in applier.state.nodes or applier.state.nodes[fact.name].spec != change:
                applier.set_node(change)


def _overuse(node: NodeView) -> str | None:
    """GPUs are left out, since the jobs on one that has gone are already stopping."""
    names = [name for name, used in node.allocated.items() if name != GPU and used > node.resources.get(name, 0)]
    return f"its jobs use more {' and '.join(names)} than it offers" if names else None
