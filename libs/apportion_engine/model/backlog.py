"""Indexes of the jobs that wait and of those that could be victims.

A change only notes the job in `touched`; `sync` files it. So a trial that is rolled back costs no sorting, and neither
does a placement in the ledger, which seldom reads these indexes.
"""

from collections import Counter, defaultdict
from itertools import islice
from typing import NamedTuple

from sortedcontainers import SortedList

from apportion_engine.model.jobs import Job, Shape
from apportion_engine.model.queues import Queue

_FRONT = 64


class Need(NamedTuple):
    """All that decides whether a job's next step can be placed. Jobs with one need succeed or fail alike."""

    shape: Shape
    queue: Queue
    step: int
    least: int
    preemptible: bool


def need_of(job: Job) -> Need:
    return Need(job.shape, job.queue, job.step, job.least, job.preemptible)


class Group:
    """The waiting jobs of one need, by rank, and the replicas that they lack in all."""

    __slots__ = ("front", "need", "ranks", "replicas")

    def __init__(self, need: Need) -> None:
        self.need = need
        self.ranks: SortedList[int] = SortedList()
        self.replicas = 0
        self.front: list[int] | None = None  # The first ranks, once they have been read. It is replaced, not changed.

    def read_after(self, last: int | None) -> list[int]:
        """The next few ranks."""
        if last is None and self.front:
            return self.front
        ranks = list(islice(self.ranks.irange(last, inclusive=(False, True)), _FRONT))
        if last is None:
            self.front = ranks
        return ranks


_NewRanks = defaultdict[Group | Queue, list[int]]
"""Ranks to add to a group, or to a leaf's running jobs. A sorted list takes many at once far faster than singly."""


class Demand(NamedTuple):
    """What waits in a leaf: by column, of the jobs that would fit an empty shard, and by name, of all."""

    possible: list[int]
    asked: Counter[str]
    unpriced: Counter[Need]  # Replicas that have come or gone since those were worked out.


class Backlog:
    def __init__(self) -> None:
        self.touched: set[Job] = set()
        self.by_shape: dict[Shape, dict[Need, Group]] = {}
        self.by_leaf: dict[Queue, dict[Need, Group]] = {}
        self.running: defaultdict[Queue, SortedList[int]] = defaultdict(SortedList)  # Preemptible jobs, by rank.
        self.broken: set[Job] = set()
        self.demand: dict[Queue, Demand] = {}  # Kept by `fairshare`.
        self.admitted: dict[Queue, tuple[object, list[Group]]] = {}  # Kept by `admission`, for a leaf's present groups.

    def sync(self) -> None:
        if not self.touched:
            return
        for job in self.touched:
            self._unfile(job)
        ranks: _NewRanks = defaultdict(list)
        for job in self.touched:
            self._file(job, ranks)
        for home, new in ranks.items():
            (home.ranks if isinstance(home, Group) else self.running[home]).update(new)
        self.touched = set()

    def enter(self, like: Job, ids: list[int]) -> None:
        """File new jobs that are not objects yet, and differ from this one only in their ids."""
        if like.step:
            priority = like.seniority ^ like.id
            self._join(like, like.wanted * len(ids)).ranks.update([priority | id for id in ids])

    def recognise(self, job: Job) -> None:
        """One of those has become an object."""
        if job.step:
            job.group, job.filed_as, job.filed_lacking = self.by_shape[job.shape][need_of(job)], job.rank, job.wanted

    def forget(self, job: Job) -> None:
        self.touched.discard(job)
        self._unfile(job)

    def forget_prices(self) -> None:
        self.demand.clear()
        self.admitted.clear()

    def _file(self, job: Job, ranks: _NewRanks) -> None:
        job.filed_as = job.rank
        if job.step:
            job.filed_lacking = job.wanted - len(job.held)
            job.group = self._join(job, job.filed_lacking)
            ranks[job.group].append(job.filed_as)
        if job.held:
            if job.preemptible:
                job.filed_running = True
                ranks[job.queue].append(job.filed_as)
            if job.is_broken:
                self.broken.add(job)

    def _join(self, job: Job, replicas: int) -> Group:
        need = need_of(job)
        group = self.by_shape.setdefault(job.shape, {}).get(need)
        if group is None:
            group = self.by_shape[job.shape][need] = self.by_leaf.setdefault(job.queue, {})[need] = Group(need)
            self.admitted.pop(job.queue, None)
        self._count(group, replicas)
        return group

    def _count(self, group: Group, replicas: int) -> None:
        group.replicas += replicas
        group.front = None
        if demand := self.demand.get(group.need.queue):
            demand.unpriced[group.need] += replicas

    def _unfile(self, job: Job) -> None:
        self.broken.discard(job)
        if job.filed_running:
            job.filed_running = False
            self.running[job.queue].remove(job.filed_as)
            if not self.running[job.queue]:
                del self.running[job.queue]
        if group := job.group:
            job.group = None
            group.ranks.remove(job.filed_as)
            self._count(group, -job.filed_lacking)
            if not group.replicas:
                del self.by_shape[job.shape][group.need], self.by_leaf[job.queue][group.need]
                self.admitted.pop(job.queue, None)
                if not self.by_shape[job.shape]:
                    del self.by_shape[job.shape]
                if not self.by_leaf[job.queue]:
                    del self.by_leaf[job.queue]
                    self.demand.pop(job.queue, None)
