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
from collections.abc import Callable, Collection, Iterable
from functools import partial
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count

from apportion_engine.model.backlog import PendingGroup
from apportion_engine.model.columns import GPU, plus
from apportion_engine.model.entities import Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.ranks import ID_MASK
from apportion_engine.model.shapes import SchedulingKey
from apportion_engine.policy.queue_order import OrderKey, Tournament, order_key, with_past_usage
from apportion_engine.session import Session

_Cursor = tuple[int, int, PendingGroup | None, list[int], int]
"""A position in a group: the rank there, a serial, the group, the ranks last read from it, and the index among those.

Ranks are read a few at a time, because the backlog may be indexed again meanwhile. A job whose rank has changed gets a
cursor of its own, without a group.
"""


KeysByLeaf = dict[Queue, list[SchedulingKey]]
"""Each leaf's keys by the rank of their first jobs, the best last."""


def keys_by_leaf(groups: Iterable[PendingGroup]) -> KeysByLeaf:
    keys = defaultdict(list)
    for group in sorted(groups, key=lambda group: -group.first_rank):
        keys[group.key.queue].append(group.key)
    return keys


class JobOrder:
    """Each leaf has a heap with a cursor for each group that has been reached, so only the front is ever looked at.

    It uses up the lists of `keys`, and leaves out the groups for which `sits_out` is true.
    """

    def __init__(
        self, session: Session, keys: KeysByLeaf, sits_out: Callable[[PendingGroup], bool] | None = None
    ) -> None:
        self._session, self._state, self._groups = session, session.state, session.backlog.by_leaf
        self._serials = count()
        self._skipped: set[SchedulingKey | Job] = set()
        self._unreached, self._sits_out = keys, sits_out
        self._reached: set[SchedulingKey] = set()
        self._frontier: dict[Queue, _Cursor] = {}  # No group that is still unreached comes before this cursor.
        self._heaps: dict[Queue, list[_Cursor]] = {leaf: [] for leaf in keys}
        for leaf in keys:
            self._reach_next(leaf)
        if len(self._heaps) > 1:  # Lazy shares are read before anything changes. One leaf has no rival, and needs none.
            _ = session.shares
        self._hold_tournament(keys)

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
            self._tournament.enter(near, self._first_in(near))

    def keep_only(self, keys: KeysByLeaf) -> None:
        """Drop the groups that are not among these, which are some of those that it began with."""
        self._unreached, self._frontier = keys, {}
        for leaf, heap in self._heaps.items():
            if leaf in keys or heap:
                kept = set(keys.get(leaf, ()))
                heap[:] = [cursor for cursor in heap if cursor[2] is None or cursor[2].key in kept]
                heapify(heap)
                self._reach_next(leaf)
        self._hold_tournament([leaf for leaf, heap in self._heaps.items() if heap])

    def _hold_tournament(self, leaves: Collection[Queue]) -> None:
        self._a_leaf_below = {queue: leaf for leaf in leaves for queue in leaf.path}
        self._tournament = Tournament(
            {leaf: self._first_in(leaf) for leaf in leaves}, partial(queue_key, self._session)
        )

    def _reach_next(self, leaf: Queue) -> None:
        keys = self._unreached.get(leaf)
        while keys:
            group = self._groups.get(leaf, {}).get(keys.pop())
            if group and group.key not in self._reached and not (self._sits_out and self._sits_out(group)):
                self._reached.add(group.key)
                front = group.front or group.read_after(None)
                cursor = self._frontier[leaf] = front[0], next(self._serials), group, front, 0
                heappush(self._heaps[leaf], cursor)
                return

    def _first_in(self, leaf: Queue) -> Job | None:
        heap, skipped, stopping = self._heaps[leaf], self._skipped, self._state.stopping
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
            if cursor is self._frontier.get(leaf):
                self._reach_next(leaf)
        return None


def queue_key(session: Session, queue: Queue, job: Job) -> OrderKey:
    """Where the queue comes among its siblings, if it is to start this job's next increment."""
    settings, shares = session.state.settings, session.shares
    after = plus(queue.allocated, session.layout.fit(job.shape).estimate, job.increment)
    key = order_key(queue, shares[queue], queue.allocated, after, settings.in_quota_reclaim == "strictPriority")
    if not settings.usage_half_life_ms:
        return key
    gpus = after[GPU] - queue.allocated[GPU]
    takes_all = after[GPU] > queue.quota[GPU] and gpus >= shares[queue.parent].fair_share[GPU]
    return with_past_usage(key, queue, gpus * session.state.past_usage.typical_run_ms, takes_all)
