"""Jobs, nodes, and the allocations that put a replica of a job on a node. The three refer to each other.

Only `State` and a `Session` change them. Everyone else reads.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from apportion_engine.model.columns import Charge, Columns, Footprint, total
from apportion_engine.model.free_resources import FreeResources, is_overbooked, shift, when_empty
from apportion_engine.model.life_cycle import Phase
from apportion_engine.model.queues import Queue
from apportion_engine.model.ranks import ABOVE_MINIMUM, AT_MINIMUM, base_rank, delay_for_size_ms
from apportion_engine.model.shapes import SchedulingKey, Shape
from apportion_engine.model.users import UserLoad
from apportion_engine.records.changes import HoldSet, NodeSet, Stopping
from apportion_engine.records.decisions import Placement
from apportion_engine.records.job_record import JobRecord
from apportion_engine.records.values import CLASS_LABEL

NEVER = 1 << 62

LONG_AGO_MS = -(1 << 60)
"""The start of a running replica whose `age` a cluster file does not give."""

BY_ID = attrgetter("id")
_BY_AGE = attrgetter("since_ms", "id")
_NONE_SUCCEEDED: frozenset[int] = frozenset()


class Job:
    """A job that has not ended.

    `active` has its nominated and live allocations, by replica, and none that is stopping. `remaining` and
    `min_remaining` are its replicas and its minimum, less the replicas that have succeeded. So a job of 4 replicas with
    a minimum of 3, one of which has succeeded, has 3 remaining, and needs 2 of them to run.
    """

    __slots__ = (
        "_lowest_idle",
        "active",
        "base_rank",
        "gate",
        "id",
        "in_backoff",
        "indexed_key",
        "indexed_pending",
        "indexed_rank",
        "indexed_running",
        "min_remaining",
        "name",
        "overdue",
        "queue",
        "record",
        "remaining",
        "shape",
        "submitted_ms",
        "succeeded",
        "waiting_since_ms",
    )

    def __init__(
        self,
        id: int,
        name: str,
        queue: Queue,
        record: JobRecord,
        shape: Shape,
        waiting_since_ms: int,
        succeeded: Iterable[int],
        submitted_ms: int,
    ) -> None:
        self.id, self.name, self.queue, self.record, self.shape = id, name, queue, record, shape
        self.waiting_since_ms, self.submitted_ms, self.in_backoff = waiting_since_ms, submitted_ms, False
        self.overdue = 0  # Its allocations that have not stopped in time. It starts nothing while there are any.
        self.gate: str | None = None  # Why it may not start, if it is paused or waits for other jobs.
        self.update_rank()
        self.active: dict[int, Allocation] = {}
        self.succeeded: set[int] | frozenset[int] = _NONE_SUCCEEDED
        self.remaining, self.min_remaining, self._lowest_idle = record.replicas, record.min_replicas, 0
        # Where the backlog last indexed it.
        self.indexed_key: SchedulingKey | None = None
        self.indexed_rank, self.indexed_pending, self.indexed_running = 0, 0, False
        for replica in succeeded:
            self.mark_succeeded(replica)

    def update_rank(self) -> None:
        """Call it when its record or its queue's order changes."""
        turn = self.submitted_ms + delay_for_size_ms(self.record) if self.queue.smallest_first else 0
        self.base_rank = base_rank(self.record, self.id, turn)

    @property
    def increment(self) -> int:
        """How many replicas it would start next, all or none: enough to reach its minimum, and then one at a time."""
        active = len(self.active)
        if active >= self.remaining or self.in_backoff or self.overdue or self.gate:
            return 0
        return max(self.min_remaining - active, 1)

    @property
    def key(self) -> SchedulingKey:
        record, sizes = self.record, (self.increment, self.min_remaining)
        times = record.time_limit_ms, record.time_limit_ms and record.grace_ms, record.checkpoint_ms
        return SchedulingKey(self.shape, self.queue, *sizes, record.preemptible, *times, record.user, bool(self.active))

    @property
    def rank(self) -> int:
        active = len(self.active)
        if active < self.min_remaining:
            return self.base_rank
        return self.base_rank | (AT_MINIMUM if active == self.min_remaining else ABOVE_MINIMUM)

    @property
    def loads(self) -> list[UserLoad]:
        """Its user's, in its leaf and in the queues above that count them."""
        return [queue.users[self.record.user] for queue in self.queue.counting_users]

    @property
    def is_broken(self) -> bool:
        return self.is_broken_without(0)

    def is_broken_without(self, replicas: int) -> bool:
        """A gang is broken if some of it runs, but less than its minimum."""
        return 0 < len(self.active) - replicas < self.min_remaining

    def oldest_first(self) -> list[Allocation]:
        return sorted(self.active.values(), key=_BY_AGE)

    def in_replica_order(self) -> list[Allocation]:
        return [self.active[replica] for replica in sorted(self.active)]

    def idle_replicas(self) -> Iterator[int]:
        """The replicas that are neither active nor have succeeded, lowest first."""
        while self._lowest_idle in self.active or self._lowest_idle in self.succeeded:
            self._lowest_idle += 1
        numbers = range(self._lowest_idle, self.record.replicas)
        return (n for n in numbers if n not in self.active and n not in self.succeeded)

    def deactivate(self, replica: int) -> None:
        del self.active[replica]
        if replica < self._lowest_idle:
            self._lowest_idle = replica

    def forget_successes(self) -> None:
        self.succeeded, self._lowest_idle = _NONE_SUCCEEDED, 0
        self.remaining, self.min_remaining = self.record.replicas, self.record.min_replicas

    def mark_succeeded(self, replica: int) -> None:
        if not isinstance(self.succeeded, set):
            self.succeeded = set()
        self.succeeded.add(replica)
        self.remaining, self.min_remaining = max(self.remaining - 1, 0), max(self.min_remaining - 1, 1)


class Allocation:
    """One attempt to run one replica. `since_ms` is when it was launched or, while it is nominated, placed.

    A session's tentative allocations have ids above every real one, and have no `node` until they are bound.
    """

    __slots__ = ("end_ms", "footprint", "gpus", "id", "job", "node", "phase", "replica", "since_ms", "stop")
    node: Node

    def __init__(self, id: int, job: Job, replica: int, footprint: Footprint, since_ms: int, nominated: bool) -> None:
        self.id, self.job, self.replica, self.footprint, self.since_ms = id, job, replica, footprint, since_ms
        self.phase: Phase = "nominated" if nominated else "live"
        self.gpus: tuple[int, ...] = ()
        self.stop: Stopping | None = None
        self.end_ms = NEVER  # When it has exited at the latest, going by its time limit and its grace.

    @property
    def is_nominated(self) -> bool:
        return self.phase == "nominated"

    @property
    def protected_until_ms(self) -> int:
        """When its queue's minimum runtime is over, and it may be evicted."""
        return self.since_ms + self.job.queue.min_runtime_ms

    @property
    def placement(self) -> Placement:
        return Placement(self.node.name, self.gpus, self.footprint.is_pooled)


class Node:
    """A node, and what is free on it.

    `free` and `devices` are what *will* be free. Nominations and holds are already subtracted, and stopping replicas
    are already added back unless they are overdue. Every scheduling rule works on that. Only starting a process needs
    what is free now. So when a node's 8 GPUs are all being vacated, `free` has 8, and `free_now()` has none.
    """

    __slots__ = ("allocations", "devices", "free", "gpu_class", "holds", "name", "overdue", "row", "spec", "stopping")

    def __init__(self, spec: NodeSet, columns: Columns) -> None:
        self.name = spec.name
        self.allocations: set[Allocation] = set()  # Nominated and live.
        self.stopping: set[Allocation] = set()
        self.overdue: frozenset[Allocation] = frozenset()  # A subset of `stopping`.
        self.holds: dict[Job, list[tuple[Footprint, tuple[int, ...]]]] = {}
        self.row = -1  # Its index in the layout.
        self.update(spec, columns)

    def update(self, spec: NodeSet, columns: Columns) -> None:
        """A node that shrinks below what runs on it keeps those allocations, and has less than nothing free."""
        self.spec, self.gpu_class = spec, spec.labels.get(CLASS_LABEL)
        self.free, self.devices = when_empty(spec.hardware, columns)
        in_use = [device for allocation in self.allocations | self.stopping for device in allocation.gpus]
        self.devices += [0] * (max(in_use, default=-1) + 1 - len(self.devices))
        for allocation in self.allocations | self.overdue:
            shift(self.free, self.devices, allocation.footprint, allocation.gpus, -1)
        self._shift_holds(self.free, self.devices, -1)

    def fits(self, footprint: Footprint, gpus: tuple[int, ...]) -> bool:
        for device in gpus:
            if self.devices[device] < footprint.per_device:
                return False
        return all(self.free[column] >= amount for column, amount in footprint.on_node)

    def free_later(self) -> FreeResources:
        """What is free once the stopping replicas have exited."""
        return self.free, self.devices

    def free_now(self) -> FreeResources:
        """What a new replica could start in at once, and keep."""
        if not self.stopping:
            return self.free, self.devices
        free, devices = self._without_a_process()
        return list(map(min, free, self.free)), list(map(min, devices, self.devices))

    def free_but_for_holds(self) -> FreeResources:
        """As `free_later`, if nothing were held."""
        if not self.holds:
            return self.free, self.devices
        free, devices = self.free.copy(), self.devices.copy()
        self._shift_holds(free, devices, 1)
        return free, devices

    def can_launch(self, nominated: Iterable[Allocation]) -> bool:
        """Whether no stopping replica still uses what these need."""
        if not self.stopping:
            return True
        free, devices = self._without_a_process()
        for allocation in nominated:
            shift(free, devices, allocation.footprint, allocation.gpus, -1)
            if is_overbooked(free, devices, allocation.footprint, allocation.gpus):
                return False
        return True

    def overbooked_nominations(self) -> list[Allocation]:
        """Those that need something of which there will not be enough. Holds do not count, since they can give way."""
        free, devices = self.free_but_for_holds()
        nominated = (each for each in self.allocations if each.is_nominated)
        return [each for each in nominated if is_overbooked(free, devices, each.footprint, each.gpus)]

    def _without_a_process(self) -> FreeResources:
        """What no process uses at this moment, whoever it is promised to."""
        free, devices = self.free.copy(), self.devices.copy()
        for allocation in self.allocations:
            if allocation.is_nominated:
                shift(free, devices, allocation.footprint, allocation.gpus, 1)
        for allocation in self.stopping - self.overdue:
            shift(free, devices, allocation.footprint, allocation.gpus, -1)
        self._shift_holds(free, devices, 1)
        return free, devices

    def _shift_holds(self, free: list[int], devices: list[int], sign: int) -> None:
        for held in self.holds.values():
            for footprint, gpus in held:
                shift(free, devices, footprint, gpus, sign)


Binding = tuple[Node, Footprint, tuple[int, ...]]
"""A placement as objects: the node, what the replica takes there, and its GPUs."""


def placements_of(bindings: Iterable[Binding]) -> tuple[Placement, ...]:
    return tuple(Placement(node.name, gpus, footprint.is_pooled) for node, footprint, gpus in bindings)


class Hold(NamedTuple):
    """See `HoldSet`."""

    bindings: list[Binding]
    until_ms: int
    since_ms: int
    start_ms: int | None = None
    lent_to: tuple[int, ...] = ()

    @property
    def start_or_never_ms(self) -> int:
        return NEVER if self.start_ms is None else self.start_ms

    def replacing(self, old: Hold | None) -> Hold:
        """A promise that is brought forward is still the one that was made then."""
        return self._replace(since_ms=old.since_ms) if old and old.start_ms is not None else self

    def as_change(self, job: Job) -> HoldSet:
        placements = tuple((node.name, gpus, footprint.resources) for node, footprint, gpus in self.bindings)
        return HoldSet(job.id, placements, *self[1:])

    @property
    def charge(self) -> Charge:
        return total(footprint.charge for _, footprint, _ in self.bindings)
