"""The jobs that an action serves, in order."""

from collections import defaultdict
from collections.abc import Iterable
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count

from apportion_engine.model.backlog import Group, Need, need_of
from apportion_engine.model.columns import plus
from apportion_engine.model.jobs import ID_MASK, Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.state import State
from apportion_engine.policy.queue_order import Standing, Tournament, standing

_Entry = tuple[int, int, Group | None, list[int], int]
"""A rank, a serial, the group that the rank is from, those of its ranks that have been read, and its place among them.

They are read a few at a time, because the backlog may be synced meanwhile.
"""


class Line:
    """Looks only at the head of each group. With more than one leaf in it, the shares must be current."""

    def __init__(self, state: State, groups: Iterable[Group]) -> None:
        self._state = state
        self._strict = state.settings.in_quota_reclaim == "strictPriority"
        self._serials = count()
        self._passed_over: set[Need | Job] = set()
        self._heaps: dict[Queue, list[_Entry]] = defaultdict(list)
        for group, serial in zip(groups, self._serials, strict=False):
            front = group.front or group.read_after(None)
            self._heaps[group.need.queue].append((front[0], serial, group, front, 0))
        for heap in self._heaps.values():
            heapify(heap)
        self._leaf_below = {queue: leaf for leaf in self._heaps for queue in leaf.path}
        self._tournament = Tournament(self._heaps, self._standing)
        for leaf in self._heaps:
            self.reconsider(leaf)

    @property
    def first(self) -> Job | None:
        return self._tournament.winner

    def update(self, job: Job) -> None:
        """The job has taken a step, or has had one undone."""
        heap = self._heaps[job.queue]
        if job.step and not (heap and heap[0][0] == job.rank):
            heappush(heap, (job.rank, next(self._serials), None, [], 0))
        self.reconsider(job.queue)

    def pass_over(self, job: Job, alone: bool = False) -> None:
        """Drop the job and, unless `alone`, every other with the same need."""
        self._passed_over.add(job if alone else need_of(job))
        self.reconsider(job.queue)

    def reconsider(self, leaf: Queue) -> None:
        """What the leaf holds has changed."""
        # A leaf that is not in line may still have ancestors that are.
        if near := next((self._leaf_below[queue] for queue in leaf.path if queue in self._leaf_below), None):
            self._tournament.enter(near, self._head(self._heaps[near]))

    def _head(self, heap: list[_Entry]) -> Job | None:
        passed, stopping = self._passed_over, self._state.stopping
        while heap:
            rank, serial, group, read, at = heap[0]
            job = self._state.jobs[rank & ID_MASK]
            is_passed = passed and (job in passed or need_of(job) in passed)
            # Room for a job that is still stopping would stand idle until it has.
            if job.rank == rank and job.step and not is_passed and (job not in stopping or job.is_broken):
                return job
            if group is None or group.need in passed:
                heappop(heap)
            elif at + 1 < len(read):
                heapreplace(heap, (read[at + 1], serial, group, read, at + 1))
            elif read := group.read_after(rank):
                heapreplace(heap, (read[0], serial, group, read, 0))
            else:
                heappop(heap)
        return None

    def _standing(self, queue: Queue, job: Job) -> Standing:
        then = plus(queue.allocated, self._state.layout.fit(job.shape).price, job.step)
        return standing(queue, queue.allocated, then, self._strict)
