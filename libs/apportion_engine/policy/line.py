"""One user's waiting jobs in one leaf, by rank."""

from collections.abc import Callable, Mapping
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count

from apportion_engine.model.backlog import PendingGroup
from apportion_engine.model.entities import Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.ranks import ID_MASK
from apportion_engine.model.shapes import SchedulingKey
from apportion_engine.model.state import State

_Cursor = tuple[int, int, PendingGroup | None, list[int], int]
"""A position in a group: the rank there, a serial, the group, the ranks last read from it, and the index among those.

Ranks are read a few at a time, because the backlog may be indexed again meanwhile. A job whose rank has changed gets a
cursor of its own, without a group.
"""


class Line:
    """A heap with a cursor for each group that has been reached. It is false once it is empty.

    It uses up `keys`, which have the best last. It passes over the jobs and keys that its owner puts in `skipped`.
    """

    __slots__ = (
        "_frontier",
        "_groups",
        "_heap",
        "_reached",
        "_serials",
        "_sits_out",
        "_skipped",
        "_state",
        "_unreached",
    )

    def __init__(
        self,
        state: State,
        groups: Mapping[Queue, Mapping[SchedulingKey, PendingGroup]],
        keys: list[SchedulingKey],
        skipped: set[SchedulingKey | Job],
        sits_out: Callable[[PendingGroup], bool] | None,
    ) -> None:
        self._state, self._groups, self._skipped, self._sits_out = state, groups, skipped, sits_out
        self._unreached, self._reached = keys, set[SchedulingKey]()
        self._heap: list[_Cursor] = []
        self._serials = count()
        self._frontier: _Cursor | None = None  # No group that is still unreached comes before this cursor.
        self._reach_next()

    def __bool__(self) -> bool:
        return bool(self._heap)

    @property
    def best_rank(self) -> int:
        """`first` has no better one. Unlike that, this need not load a job."""
        return self._heap[0][0]

    def first(self) -> Job | None:
        heap, skipped, stopping = self._heap, self._skipped, self._state.stopping
        while heap:
            rank, serial, group, read, at = cursor = heap[0]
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
            if cursor is self._frontier:
                self._reach_next()
        return None

    def offer(self, job: Job) -> None:
        """The job's rank or increment has changed."""
        if job.increment and not (self._heap and self.best_rank == job.rank):
            heappush(self._heap, (job.rank, next(self._serials), None, [], 0))

    def keep_only(self, keys: list[SchedulingKey]) -> None:
        self._unreached, self._frontier = keys, None
        if keys or self._heap:
            kept = set(keys)
            self._heap = [cursor for cursor in self._heap if cursor[2] is None or cursor[2].key in kept]
            heapify(self._heap)
            self._reach_next()

    def _reach_next(self) -> None:
        while self._unreached:
            key = self._unreached.pop()
            group = self._groups.get(key.queue, {}).get(key)
            if group and key not in self._reached and not (self._sits_out and self._sits_out(group)):
                self._reached.add(key)
                front = group.front or group.read_after(None)
                self._frontier = front[0], next(self._serials), group, front, 0
                heappush(self._heap, self._frontier)
                return
