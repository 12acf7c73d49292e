"""Indexes of the jobs that wait and of those that could be victims.

A change only notes the job in `touched`; `sync` files it. So a trial that is rolled back costs no sorting, and neither
does a placement in the ledger, which seldom reads these indexes.
"""

from collections import defaultdict
from typing import NamedTuple

from sortedcontainers import SortedList

from apportion_engine.jobs import Job, Shape
from apportion_engine.queues import Queue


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

    __slots__ = ("need", "ranks", "replicas")

    def __init__(self, need: Need) -> None:
        self.need = need
        self.ranks: SortedList[int] = SortedList()
        self.replicas = 0


_NewRanks = defaultdict[Group | Queue, list[int]]
"""Ranks to add to a group, or to a leaf's running jobs. A sorted list takes many at once far faster than singly."""


class Backlog:
    def __init__(self) -> None:
        self.touched: set[Job] = set()
        self.by_shape: dict[Shape, dict[Need, Group]] = {}
        self.by_leaf: dict[Queue, dict[Need, Group]] = {}
        self.running: defaultdict[Queue, SortedList[int]] = defaultdict(SortedList)  # Preemptible jobs, by rank.
        self.broken: set[Job] = set()
        self.demand: dict[Queue, list[int]] = {}  # Kept by `fairshare`, and dropped here when it is out of date.
        self._filed: dict[Job, tuple[int, Group | None, int, bool]] = {}

    def sync(self) -> None:
        if not self.touched:
            return
        for job in self.touched:
            if job in self._filed:
                self._unfile(job)
        ranks: _NewRanks = defaultdict(list)
        for job in self.touched:
            self._file(job, ranks)
        for home, new in ranks.items():
            (home.ranks if isinstance(home, Group) else self.running[home]).update(new)
        self.touched = set()

    def forget(self, job: Job) -> None:
        self.touched.discard(job)
        if job in self._filed:
            self._unfile(job)

    def _file(self, job: Job, ranks: _NewRanks) -> None:
        rank, lacking, group = job.rank, job.wanted - len(job.held), None
        if job.step:
            need = need_of(job)
            group = self.by_shape.setdefault(job.shape, {}).get(need)
            if group is None:
                group = self.by_shape[job.shape][need] = self.by_leaf.setdefault(job.queue, {})[need] = Group(need)
            ranks[group].append(rank)
            group.replicas += lacking
            self.demand.pop(job.queue, None)
        running = job.preemptible and bool(job.held)
        if running:
            ranks[job.queue].append(rank)
        if job.is_broken:
            self.broken.add(job)
        self._filed[job] = rank, group, lacking, running

    def _unfile(self, job: Job) -> None:
        rank, group, lacking, running = self._filed.pop(job)
        self.broken.discard(job)
        if running:
            self.running[job.queue].remove(rank)
            if not self.running[job.queue]:
                del self.running[job.queue]
        if group:
            group.ranks.remove(rank)
            group.replicas -= lacking
            self.demand.pop(job.queue, None)
            if not group.replicas:
                del self.by_shape[job.shape][group.need], self.by_leaf[job.queue][group.need]
                if not self.by_shape[job.shape]:
                    del self.by_shape[job.shape]
                if not self.by_leaf[job.queue]:
                    del self.by_leaf[job.queue]
