"""Indexes of the jobs that wait, and of the running jobs that could be victims.

Waiting jobs are grouped by their scheduling key, so a million equal jobs in one queue are one `PendingGroup`.

The indexes are updated lazily. A change only adds the job to `dirty`, and `State.backlog` indexes those jobs again
before it hands the backlog out. So a tentative change that is rolled back costs no sorting, and neither does a
placement in the ledger, which seldom reads these indexes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from sortedcontainers import SortedList

from apportion_engine.model.columns import GPU, Charge
from apportion_engine.model.entities import Job
from apportion_engine.model.feed import Feed
from apportion_engine.model.gpu_classes import GpuClasses
from apportion_engine.model.layout import Layout
from apportion_engine.model.queues import Queue
from apportion_engine.model.shapes import SchedulingKey, Shape
from apportion_engine.model.users import RUNNING

T = TypeVar("T")

_RANKS_PER_READ = 64


_Counted = tuple[int, dict[str, int], int, Charge]
"""What a group adds to its leaf's demand: its replicas, and for each the estimate, extra parts and feasible charge."""


class PendingGroup:
    """The ranks of the waiting jobs that have one scheduling key, and how many replicas they wait for in all."""

    __slots__ = ("counted", "front", "key", "ranks", "replicas")

    def __init__(self, key: SchedulingKey) -> None:
        self.key = key
        self.ranks: SortedList[int] = SortedList()
        self.replicas = 0
        self.counted: _Counted | None = None
        self.front: list[int] | None = None  # The first ranks, once read. Readers keep it, so it is never changed.

    @property
    def first_rank(self) -> int:
        return (self.front or self.read_after(None))[0]

    def read_after(self, last: int | None) -> list[int]:
        """The next few ranks after `last`, or the first few."""
        if last is None and self.front:
            return self.front
        ranks = list(islice(self.ranks.irange(last, inclusive=(False, True)), _RANKS_PER_READ))
        if last is None:
            self.front = ranks
        return ranks


@dataclass(slots=True)
class PendingDemand:
    """The estimated requests of the replicas that wait in one leaf."""

    feasible: list[int]  # By column, of the jobs that would fit the empty shard.
    requested: Counter[str] = field(default_factory=Counter)  # By name, of all jobs.
    extra_parts: int = 0  # What its shares of GPU memory take beyond the thousandths in `requested`.
    stale: set[PendingGroup] = field(default_factory=set)  # Those that have changed since they were counted.
    by_user: dict[str, Counter[int]] = field(default_factory=dict)  # `feasible`, for each user who has any.
    by_classes: dict[tuple[str, ...] | None, Counter[int]] = field(default_factory=dict)  # The same by `Shape.classes`.

    def count(self, group: PendingGroup, sign: int) -> None:
        if group.counted:
            replicas, by_name, extra_parts, feasible = group.counted
            replicas *= sign
            for name, amount in by_name.items():
                self.requested[name] += amount * replicas
            self.extra_parts += extra_parts * replicas
            for column, amount in feasible:
                self.feasible[column] += amount * replicas
            _add(self.by_user, group.key.user, feasible, replicas)
            if group.key.shape.wants_gpus:
                _add(self.by_classes, group.key.shape.classes, feasible, replicas)

    def in_class(self, gpu_class: str, most: list[int]) -> list[int]:
        """That of the GPU jobs which accept the class, up to `most`. One that accepts several counts in each."""
        parts = [it for classes, it in self.by_classes.items() if classes is None or gpu_class in classes]
        return [min(sum(it[column] for it in parts), amount) for column, amount in enumerate(most)]

    def within_caps(self, leaf: Queue) -> list[int]:
        """`feasible`, less what the users' caps would not let start. Only what they hold in this leaf counts."""
        wanted = self.feasible.copy()
        for user, of_user in self.by_user.items() if leaf.user_caps else ():
            allocated, beyond = leaf.users[user].allocated, dict[int, int]()
            for _, column, most in leaf.user_caps:
                if (left := most - allocated[column]) <= 0 and column == RUNNING:
                    beyond = of_user
                    break
                if of_user[column] > max(left, 0):
                    beyond[column] = of_user[column] - max(left, 0)
            for column, amount in beyond.items():
                wanted[column] -= amount
        return wanted

    def within_bounds(self, leaf: Queue, classes: GpuClasses) -> list[int]:
        """`within_caps`, and of GPUs no more than the limits of the classes would let start."""
        wanted = self.within_caps(leaf)
        if classes.limited:
            beyond = sum(max(it[GPU] - classes.left_by_limits(leaf, names), 0) for names, it in self.by_classes.items())
            wanted[GPU] = min(wanted[GPU], self.feasible[GPU] - beyond)
        return wanted


def _add(sums: dict[T, Counter[int]], key: T, charge: Charge, times: int) -> None:
    amounts = sums.get(key) or sums.setdefault(key, Counter())
    for column, amount in charge:
        amounts[column] += amount * times
    if not any(amounts.values()):
        del sums[key]


_NewRanks = defaultdict[PendingGroup | Queue, list[int]]
"""Ranks to add to a group, or to a leaf's running jobs. A sorted list takes many at once far faster than singly."""


class Backlog:
    def __init__(self) -> None:
        self.dirty: set[Job] = set()
        self.by_shape: dict[Shape, dict[SchedulingKey, PendingGroup]] = {}
        self.by_leaf: dict[Queue, dict[SchedulingKey, PendingGroup]] = {}
        self.running: defaultdict[Queue, SortedList[int]] = defaultdict(SortedList)  # Ranks of preemptible jobs.
        self.broken: set[Job] = set()
        self.group_count = 0
        self._demand: dict[Queue, PendingDemand] = {}
        self.changed_groups = Feed[PendingGroup]()  # Not those that a job has only joined behind the first.
        self.changed_leaves = Feed[Queue]()  # Their usage, holds or demand.

    def groups(self) -> Iterator[PendingGroup]:
        return (group for groups in self.by_leaf.values() for group in groups.values())

    def demand(self, leaf: Queue, layout: Layout) -> PendingDemand:
        """Only the groups that have changed since the last call are estimated."""
        groups, demand = self.by_leaf.get(leaf), self._demand.get(leaf)
        if demand is None:
            demand = PendingDemand([0] * layout.width)
            if groups:
                self._demand[leaf], demand.stale = demand, set(groups.values())
                for group in demand.stale:
                    group.counted = None
        for group, fit in [(group, layout.fit(group.key.shape)) for group in demand.stale]:
            demand.count(group, -1)
            feasible = fit.estimate if fit.could_ever_fit(group.key.min_remaining) else ()
            group.counted = group.replicas, fit.estimate_by_name, fit.extra_parts, feasible
            demand.count(group, 1)
        demand.stale.clear()
        return demand

    def estimate_again(self, shapes: Iterable[Shape]) -> None:
        """The nodes have changed, so these may now be estimated differently, or have become feasible or not."""
        for shape in shapes:
            for group in self.by_shape.get(shape, {}).values():
                self._count(group, 0)
                self.changed_groups.add(group)

    def clear_estimates(self) -> None:
        self._demand.clear()

    def mark_changed(self, job: Job) -> None:
        """Its group's readers should look at it again, though its place in the indexes is the same."""
        if job.indexed_key:
            self.changed_groups.add(self.by_leaf[job.queue][job.indexed_key])

    def reindex(self) -> None:
        for job in self.dirty:
            self._unindex(job)
        ranks: _NewRanks = defaultdict(list)
        for job in self.dirty:
            self._index(job, ranks)
        for owner, new in ranks.items():
            (owner.ranks if isinstance(owner, PendingGroup) else self.running[owner]).update(new)
        self.dirty = set()

    def add_rows(self, example: Job, ranks: list[int]) -> None:
        """Index jobs that are still rows of the job table, and differ from the example only in their ranks."""
        if example.increment:
            group = self._join(example, example.remaining * len(ranks))
            group.ranks.update(ranks)
            self.changed_groups.add(group)

    def adopt(self, job: Job) -> None:
        """One of those rows has become an object. Note on it where it is indexed."""
        if job.increment:
            job.indexed_key = self.by_shape[job.shape][job.key].key
            job.indexed_rank, job.indexed_pending = job.rank, job.remaining

    def remove(self, job: Job) -> None:
        self.dirty.discard(job)
        self._unindex(job)

    def _index(self, job: Job, ranks: _NewRanks) -> None:
        job.indexed_rank = job.rank
        if job.increment:
            job.indexed_pending = job.remaining - len(job.active)
            group = self._join(job, job.indexed_pending)
            job.indexed_key = group.key
            ranks[group].append(job.indexed_rank)
            if not group.ranks or job.indexed_rank < group.ranks[0]:
                self.changed_groups.add(group)
        if job.active:
            if job.record.preemptible:
                job.indexed_running = True
                ranks[job.queue].append(job.indexed_rank)
            if job.is_broken:
                self.broken.add(job)

    def _join(self, job: Job, replicas: int) -> PendingGroup:
        key = job.key
        group = self.by_shape.setdefault(job.shape, {}).get(key)
        if group is None:
            group = self.by_shape[job.shape][key] = self.by_leaf.setdefault(job.queue, {})[key] = PendingGroup(key)
            self.group_count += 1
        self._count(group, replicas)
        return group

    def _count(self, group: PendingGroup, replicas: int) -> None:
        group.replicas += replicas
        group.front = None
        self.changed_leaves.add(group.key.queue)
        if demand := self._demand.get(group.key.queue):
            if group.replicas:
                demand.stale.add(group)
            else:
                demand.stale.discard(group)
                demand.count(group, -1)

    def _unindex(self, job: Job) -> None:
        self.broken.discard(job)
        if job.indexed_running:
            job.indexed_running = False
            self.running[job.queue].remove(job.indexed_rank)
            if not self.running[job.queue]:
                del self.running[job.queue]
        if key := job.indexed_key:
            group, job.indexed_key = self.by_leaf[job.queue][key], None
            group.ranks.remove(job.indexed_rank)
            self._count(group, -job.indexed_pending)
            self.changed_groups.add(group)
            if not group.replicas:
                del self.by_shape[job.shape][key], self.by_leaf[job.queue][key]
                self.group_count -= 1
                if not self.by_shape[job.shape]:
                    del self.by_shape[job.shape]
                if not self.by_leaf[job.queue]:
                    del self.by_leaf[job.queue]
                    self._demand.pop(job.queue, None)
