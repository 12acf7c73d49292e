"""The ledger's telemetry: its state as metrics, and what it has committed as counts and spans."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NoReturn, get_args

from apportion.amounts import MILLI
from apportion.errors import UnavailableError
from apportion.views import GPU_HOUR, NodeState, Rule
from apportion_engine import GPU_COLUMN, Queue, State, views
from apportion_ledger.accounting import queue_figures
from apportion_ledger.core import Core
from apportion_ledger.machine.batch import Batch, TracedEvent
from apportion_ledger.reads.memory import Cost, Memory
from apportion_runtime.clock import Clock
from apportion_runtime.telemetry import metrics, traces
from apportion_runtime.telemetry.metrics import Point

_STATES = [it for it in get_args(NodeState) if it != "draining"]
_EVICTING = [it for it in get_args(Rule) if it not in ("allocate", "requeue")]
_GROUPS_LOOKED_AT = 20  # For the longest wait in a leaf. Its oldest pending groups come first.
_USERS_NAMED = 10  # In a shard: so many who hold most, and so many who have most waiting.
_OTHER_USERS = "(others)"  # No user can have this name.
_PAUSE_PER_READ_SECOND = 10


class Gauges:
    def __init__(self, core: Core, clock: Clock) -> None:
        self._core, self._clock = core, clock
        self._of_shards: Counter[tuple[str, str]] = Counter()  # By kind of event, or by rule of eviction.
        self._evictions: Counter[str] = Counter()
        self._of_state: list[Point] = []
        self._is_wanted = asyncio.Event()

    def committed(self, batch: Batch, took_s: float) -> None:
        metrics.COMMIT.record(took_s)
        shard_of, began_ms = self._core.ledger.catalog.definitions.shard_of, self._core.ledger.builder.now_ms
        for event in batch.traced_events:
            data = event.data
            shard = shard_of.get(data.queue, "")
            if event.kind == "evicted" and data.rule:
                self._of_shards[shard, data.rule] += 1
                self._evictions[data.queue] += 1
            else:
                self._of_shards[shard, event.kind] += 1
            if event.kind == "placed" and event.since_ms is not None:
                metrics.WAIT.record((began_ms - event.since_ms) / 1000, shard=shard)
            if traces.is_traced(event.job_id):
                _trace(event, began_ms, self._clock.now_ms())

    def points(self) -> list[Point]:
        """For an export, which cannot wait. If the state cannot be read at once, it gets the last reading of it."""
        core = self._core
        if not core.commit_loop.has_writes() and core.query_reader.is_quick(self._cost()):
            self._of_state = _of_state(Memory(core.ledger, core.log), self._clock.now_ms())
        else:
            self._is_wanted.set()
        return [*self._of_state, *self._counts()]

    async def run(self) -> NoReturn:
        """Read the state again after each export that got an old reading."""
        while True:
            await self._is_wanted.wait()
            self._is_wanted.clear()
            started_s = self._clock.monotonic_s()
            with suppress(UnavailableError):
                self._of_state = await self._core.query_reader.read(_of_state, self._clock.now_ms(), cost=self._cost())
            await asyncio.sleep(_PAUSE_PER_READ_SECOND * (self._clock.monotonic_s() - started_s))

    def _cost(self) -> Cost:
        """Each class has every queue once more."""
        states = [it.state for it in self._core.ledger.catalog.appliers.values()]
        users = sum(len(queue.users) for state in states for queue in state.tree.top_down)
        classes = max((len(it.classes.trees) for it in states), default=0)
        return Cost(once=2 * users, queue=80 * (1 + classes), node=3, pending_group=3)

    def _counts(self) -> Iterator[Point]:
        """Every counter is reported from the start, as 0, or a store of metrics would miss its first rise."""
        defined = self._core.ledger.catalog.definitions
        for shard in defined.shards:
            where = {"shard": shard}
            yield Point("shard_submissions", self._of_shards[shard, "submitted"], where)
            yield Point("shard_placements", self._of_shards[shard, "placed"], where)
            yield from (Point("shard_evictions", self._of_shards[shard, it], where | {"rule": it}) for it in _EVICTING)
        for queue, shard in defined.shard_of.items():
            if queue not in defined.child_of:
                yield Point("queue_evictions", self._evictions[queue], {"queue": queue, "shard": shard})


def _of_state(memory: Memory, now_ms: int) -> list[Point]:
    catalog, points = memory.ledger.catalog, list[Point]()
    for shard, applier in catalog.appliers.items():
        points += (
            *_of_shard(shard, applier.state),
            *_of_classes(shard, applier.state),
            *_of_users(shard, applier.state),
        )
        for it in views.queue_gpus(applier.state):
            where, labels = {"queue": it.queue.name, "shard": shard}, _labels(shard, it.queue)
            points += _of_queue("queue", it, labels)
            if applier.state.settings.usage_half_life_ms:
                points.append(Point("queue_used_gpu_hours", it.queue.past_usage / GPU_HOUR, labels))
            if not it.queue.children:
                points.append(Point("queue_longest_wait", _longest_wait_s(applier.state, it.queue, now_ms), where))
    return points


def _of_shard(shard: str, state: State) -> Iterator[Point]:
    where, states, free, fragmented, held = {"shard": shard}, Counter[str](), 0, 0, 0
    for node in state.nodes.values():
        states[node.spec.state] += 1
        if node.spec.state == "ready" and (left := views.free_gpus(node)) > 0:
            free += left
            fragmented += left * any(it.gpus for it in node.allocations)
        if node.spec.state == "ready" and node.holds:
            in_holds = sum(footprint.gpu for places in node.holds.values() for footprint, _ in places)
            held += max(in_holds + min(node.free[GPU_COLUMN], 0), 0)  # Less the GPUs of them that jobs still use.
    allocated = sum(queue.gpus_in_use for queue in state.tree.by_name.values() if queue.spec.parent is None)
    amounts = {"": state.layout.capacity[GPU_COLUMN], "_allocated": allocated, "_held": held}
    amounts |= {"_free": free, "_fragmented": fragmented}
    yield from (Point(f"shard{name}_gpus", amount / MILLI, where) for name, amount in amounts.items())
    yield Point("shard_jobs", len(state.jobs), where)
    yield from (Point("shard_nodes", states[it], where | {"state": it}) for it in _STATES)


def _of_classes(shard: str, state: State) -> Iterator[Point]:
    """A queue is left out of a class of which it has no quota, and that it neither uses nor asks for."""
    for name, tree in state.classes.trees.items():
        where = {"shard": shard, "class": name}
        for it in views.queue_gpus(state, name):
            if it.quota != 0 or it.requested:
                yield from _of_queue("queue_class", it, _labels(shard, it.queue) | where)
        yield Point("shard_class_gpus", state.classes.capacity[name][GPU_COLUMN] / MILLI, where)
        yield Point("shard_class_allocated_gpus", sum(it.gpus_in_use for it in tree.root.children) / MILLI, where)


def _of_users(shard: str, state: State) -> Iterator[Point]:
    """All but a few users are added up under one name, so a thousand users make no more series than twenty."""
    gpus, running, waiting = Counter[str](), Counter[str](), Counter[str]()
    for user, load in (each for it in state.tree.top_down if not it.children for each in it.users.items()):
        gpus[user] += load.allocated[GPU_COLUMN]
        running[user] += load.running
        waiting[user] += load.waiting
    yield Point("shard_users", len(gpus), {"shard": shard})
    named = {user for amounts in (gpus, waiting) for user, _ in amounts.most_common(_USERS_NAMED)}
    for name, amounts, unit in (
        ("allocated_gpus", gpus, MILLI),
        ("running_jobs", running, 1),
        ("waiting_jobs", waiting, 1),
    ):
        shown = {user: amounts[user] for user in named}
        shown |= {_OTHER_USERS: amounts.total() - sum(shown.values())} if len(named) < len(gpus) else {}
        yield from (Point(f"user_{name}", it / unit, {"shard": shard, "user": user}) for user, it in shown.items())


def _labels(shard: str, queue: Queue) -> dict[str, str]:
    is_leaf = str(not queue.children).lower()
    return {"queue": queue.name, "shard": shard, "parent": queue.spec.parent or "", "leaf": is_leaf}


def _of_queue(prefix: str, it: views.QueueGpus, labels: dict[str, str]) -> Iterator[Point]:
    amounts = {
        "deserved_gpus": it.quota,
        "allocated_gpus": it.allocated,
        "requested_gpus": it.requested,
        "fair_share_gpu": it.fair_share,
        "starved_gpus": queue_figures.starved(it),
        "borrowed_gpus": queue_figures.borrowed(it),
    }
    return (Point(f"{prefix}_{name}", amount / MILLI, labels) for name, amount in amounts.items() if amount is not None)


def _longest_wait_s(state: State, leaf: Queue, now_ms: int) -> float:
    first_jobs = (job for job, _ in islice(state.first_pending_jobs(leaf), _GROUPS_LOOKED_AT))
    return max((max(now_ms - state.waits_since_ms(job), 0) for job in first_jobs if not job.active), default=0) / 1000


def _trace(event: TracedEvent, began_ms: int, now_ms: int) -> None:
    data = event.data
    node = data.placement.node if data.placement else None
    details = {"message": data.message, "replica": data.replica, "node": node, "rule": data.rule}
    traces.record(
        event.kind,
        (event.job_id, data.job, data.queue),
        began_ms if event.since_ms is None else event.since_ms,
        now_ms,
        details | {"for_job": data.for_job, "exit_code": data.exit_code},
        is_root=event.kind == "submitted",
        linked_jobs=[event.for_job_id] if event.kind == "evicted" and event.for_job_id else [],
    )
