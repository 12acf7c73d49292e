"""The waiting jobs in the order in which an action serves them: by queue order, and then by rank within a queue.

The order changes as jobs start, because a queue that has just been served may no longer come first. So an action takes
`first`, deals with that job, and reports back with `update` or `skip`:

    while job := order.first:
        if start(job):
            order.update(job)
        else:
            order.skip(job)
"""

from collections import defaultdict
from collections.abc import Iterable
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count

from apportion_engine.model.backlog import PendingGroup
from apportion_engine.model.columns import plus
from apportion_engine.model.entities import ID_MASK, Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.shapes import SchedulingKey
from apportion_engine.policy.queue_order import OrderKey, Tournament, order_key
from apportion_engine.session import Session

_Cursor = tuple[int, int, PendingGroup | None, list[int], int]
"""A position in a group: the rank there, a serial, the group, the ranks last read from it, and the index among those.

Ranks are read a few at a time, because the backlog may be indexed again meanwhile. A job whose rank has changed gets a
cursor of its own, without a group.
"""


class JobOrder:
    """Each leaf has a heap with one cursor for each of its groups, so only the front of each group is looked at."""

    def __init__(self, session: Session, groups: Iterable[PendingGroup]) -> None:
        self._session, self._state = session, session.state
        self._strict_priority = session.state.settings.in_quota_reclaim == "strictPriority"
        self._serials = count()
        self._skipped: set[SchedulingKey | Job] = set()
        self._heaps: dict[Queue, list[_Cursor]] = defaultdict(list)
        for group, serial in zip(groups, self._serials, strict=False):
            front = group.front or group.read_after(None)
            self._heaps[group.key.queue].append((front[0], serial, group, front, 0))
        for heap in self._heaps.values():
            heapify(heap)
        self._shares = session.shares if len(self._heaps) > 1 else {}  # One leaf has no rival to be compared with.
        self._a_leaf_below = {queue: leaf for leaf in self._heaps for queue in leaf.path}
        self._tournament = Tournament(self._heaps, self._order_key)
        for leaf in self._heaps:
            self.update_queue(leaf)

    @property
    def first(self) -> Job | None:
        return self._tournament.winner

    def update(self, job: Job) -> None:
        """The job has started an increment, or one of its increments was rolled back."""
        heap = self._heaps[job.queue]
        if job.increment and not (heap and heap[0][0] == job.rank):
            heappush(heap, (job.rank, next(self._serials), None, [], 0))
        self.update_queue(job.queue)

    def skip(self, job: Job, alone: bool = False) -> None:
        """Drop the job and, unless `alone`, every other job with the same scheduling key."""
        self._skipped.add(job if alone else job.key)
        self.update_queue(job.queue)

    def update_queue(self, leaf: Queue) -> None:
        """The leaf's usage has changed. Even if nothing waits in it, that can move one of its ancestors."""
        if near := next((self._a_leaf_below[queue] for queue in leaf.path if queue in self._a_leaf_below), None):
            self._tournament.enter(near, self._first_in(self._heaps[near]))

    def _first_in(self, heap: list[_Cursor]) -> Job | None:
        skipped, stopping = self._skipped, self._state.stopping
        while heap:
            rank, serial, group, read, at = heap[0]
            job = self._state.jobs[rank & ID_MASK]
            is_skipped = skipped and (job in skipped or job.key in skipped)
            # A job that is still stopping could not start, so what it was given would stand idle.
            if job.rank == rank and job.increment and not is_skipped and (job not in stopping or job.is_broken):
                return job
            if group is None or group.key in skipped:
                heappop(heap)
            elif at + 1 < len(read):
                heapreplace(heap, (read[at + 1], serial, group, read, at + 1))
            elif read := group.read_after(rank):
                heapreplace(heap, (read[0], serial, group, read, 0))
            else:
                heappop(heap)
        return None

    def _order_key(self, queue: Queue, job: Job) -> OrderKey:
        after = plus(queue.allocated, self._session.layout.fit(job.shape).estimate, job.increment)
        return order_key(queue, self._shares[queue], queue.allocated, after, self._strict_priority)
