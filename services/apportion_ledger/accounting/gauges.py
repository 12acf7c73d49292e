"""The ledger's telemetry: its state as metrics, and what it has committed as counts and spans."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import get_args

from apportion.amounts import MILLI
from apportion.views import NodeState, Rule
from apportion_audit import terms
from apportion_audit.sources.engine_states import accounts_of
from apportion_engine import GPU_COLUMN, Queue, State
from apportion_ledger.machine.journal import Batch, Step
from apportion_ledger.machine.ledger import Ledger
from apportion_runtime.service import now_ms
from apportion_runtime.telemetry import metrics, traces
from apportion_runtime.telemetry.metrics import Point

_STATES = [it for it in get_args(NodeState) if it != "draining"]
_EVICTING = [it for it in get_args(Rule) if it != "allocate"]
_LINES_LOOKED_AT = 20  # Of each leaf, the oldest first.


class Gauges:
    """Every count is there from the start as 0, or a store would miss its first rise."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._of_shards: Counter[tuple[str, str]] = Counter()  # By kind of event, or by rule of eviction.
        self._evictions: Counter[str] = Counter()

    def committed(self, batch: Batch, took_s: float) -> None:
        metrics.COMMIT.record(took_s)
        shard_of, began_ms = self._ledger.catalog.outline.shard_of, self._ledger.journal.now_ms
        for step in batch.steps:
            data = step.data
            shard = shard_of.get(data.queue, "")
            if step.kind == "evicted" and data.rule:
                self._of_shards[shard, data.rule] += 1
                self._evictions[data.queue] += 1
            else:
                self._of_shards[shard, step.kind] += 1
            if step.kind == "placed" and step.since_ms is not None:
                metrics.WAIT.record((began_ms - step.since_ms) / 1000, shard=shard)
            if traces.is_traced(step.job_id):
                _trace(step, began_ms)

    def look(self) -> Iterator[Point]:
        for shard, life in self._ledger.catalog.lives.items():
            yield from self._of_shard(shard, life.state)
            yield from self._of_queues(shard, life.state)

    def _of_shard(self, shard: str, state: State) -> Iterator[Point]:
        where, states, free, fragmented, held = {"shard": shard}, Counter[str](), 0, 0, 0
        for node in state.nodes.values():
            states[node.spec.state] += 1
            if node.spec.state == "ready" and (left := node.free[GPU_COLUMN]) > 0:
                free += left
                fragmented += left * any(it.gpus for it in node.allocations)
            if node.spec.state == "ready" and node.holds:
                kept = sum(footprint.gpu for places in node.holds.values() for footprint, _ in places)
                held += max(kept + min(node.free[GPU_COLUMN], 0), 0)  # Less what still runs in the room.
        allocated = sum(
            queue.allocated[GPU_COLUMN] for queue in state.tree.by_name.values() if queue.spec.parent is None
        )
        amounts = {"": state.layout.capacity[GPU_COLUMN], "_allocated": allocated, "_held": held}
        amounts |= {"_free": free, "_fragmented": fragmented}
        yield from (Point(f"shard{name}_gpus", amount / MILLI, where) for name, amount in amounts.items())
        yield Point("shard_jobs", len(state.jobs), where)
        yield from (Point("shard_nodes", states[it], where | {"state": it}) for it in _STATES)
        yield Point("shard_submissions", self._of_shards[shard, "submitted"], where)
        yield Point("shard_placements", self._of_shards[shard, "placed"], where)
        yield from (Point("shard_evictions", self._of_shards[shard, it], where | {"rule": it}) for it in _EVICTING)

    def _of_queues(self, shard: str, state: State) -> Iterator[Point]:
        parents = self._ledger.catalog.outline.child_of
        for it in accounts_of(shard, state):
            where, is_leaf = {"queue": it.name, "shard": shard}, it.name not in parents
            in_tree = where | {"parent": it.parent or "", "leaf": str(is_leaf).lower()}
            amounts = {
                "queue_deserved_gpus": it.quota,
                "queue_allocated_gpus": it.allocated,
                "queue_requested_gpus": it.requested,
                "queue_fair_share_gpu": it.fair_share,
                "queue_starved_gpus": terms.starved(it),
                "queue_borrowed_gpus": terms.borrowed(it),
            }
            yield from (Point(name, amount / MILLI, in_tree) for name, amount in amounts.items() if amount is not None)
            if is_leaf:
                yield Point("queue_longest_wait", _longest_wait_s(state, state.tree.by_name[it.name]), where)
                yield Point("queue_evictions", self._evictions[it.name], where)


def _longest_wait_s(state: State, leaf: Queue) -> float:
    heads = (job for job, _ in islice(state.first_pending_jobs(leaf), _LINES_LOOKED_AT))
    return max((max(now_ms() - state.waits_since_ms(job), 0) for job in heads if not job.active), default=0) / 1000


def _trace(step: Step, began_ms: int) -> None:
    data = step.data
    node = data.placement.node if data.placement else None
    details = {"message": data.message, "replica": data.replica, "node": node, "rule": data.rule}
    traces.record(
        step.kind,
        (step.job_id, data.job, data.queue),
        began_ms if step.since_ms is None else step.since_ms,
        now_ms(),
        details | {"for_job": data.for_job, "exit_code": data.exit_code},
        is_root=step.kind == "submitted",
        linked_jobs=[step.for_job_id] if step.kind == "evicted" and step.for_job_id else [],
    )
