"""The waiting jobs in the order in which an action serves them: by queue order, and within a queue by `turns.py`.

The order changes as jobs start, because a queue that has just been served may no longer come first. So an action takes
`first`, deals with that job, and reports back with `update` or `skip`:

    while job := order.first:
        if start(job):
            order.update(job)
        else:
            order.skip(job)
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from heapq import heapify, heappop, heappush, heapreplace

from apportion_engine.model.backlog import PendingGroup
from apportion_engine.model.columns import GPU, plus
from apportion_engine.model.entities import Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.shapes import KeysByUser, SchedulingKey
from apportion_engine.policy.line import Line
from apportion_engine.policy.queue_order import OrderKey, Tournament, order_key, with_past_usage
from apportion_engine.policy.subtrees import stays_in_quota
from apportion_engine.session import Session
from apportion_engine.turns import Place, place_of, turn_of_job, turn_of_user

_WITHIN_THE_QUOTA_OF_GPU = 0.5  # In a key, between within the quota of a class (0) and over every quota (1).


def keys_by_user(groups: Iterable[PendingGroup]) -> KeysByUser:
    keys = defaultdict(list)
    for group in sorted(groups, key=lambda group: -group.first_rank):
        keys[group.key.queue, group.key.user].append(group.key)
    return keys


class JobOrder:
    """Each leaf has a `Line` for each of its users, and a heap of those. Only the front of either is ever looked at.

    It uses up the lists of `keys`, and leaves out the groups for which `sits_out` is true.
    """

    def __init__(
        self, session: Session, keys: KeysByUser, sits_out: Callable[[PendingGroup], bool] | None = None
    ) -> None:
        self._session, self._state = session, session.state
        self._skipped: set[SchedulingKey | Job] = set()
        self._lines = defaultdict[Queue, dict[str, Line]](dict)
        groups = session.backlog.by_leaf
        for (leaf, user), its_keys in keys.items():
            self._lines[leaf][user] = Line(self._state, groups, its_keys, self._skipped, sits_out)
        if len(self._lines) > 1:  # Lazy shares are read before anything changes. One leaf has no rival, and needs none.
            _ = session.shares
        self._begin()

    @property
    def first(self) -> Job | None:
        return self._tournament.winner

    def update(self, job: Job) -> None:
        """The job has started an increment, or one of its increments was rolled back."""
        line = self._lines[job.queue][job.record.user]
        line.offer(job)
        if (turns := self._turns.get(job.queue)) is not None and (first := line.first()):
            is_on_top = turns and turns[0][1] == job.record.user  # Otherwise it may have an entry that is too late.
            (heapreplace if is_on_top else heappush)(turns, (self._place_of(first), job.record.user))
        self.update_queue(job.queue)

    def skip(self, job: Job, alone: bool = False) -> None:
        """Drop the job and, unless `alone`, every other job with the same scheduling key."""
        self._skipped.add(job if alone else job.key)
        self.update_queue(job.queue)

    def update_queue(self, leaf: Queue) -> None:
        """The leaf's usage has changed. Even if nothing waits in it, that can move one of its ancestors."""
        if near := next((self._a_leaf_below[queue] for queue in leaf.path if queue in self._a_leaf_below), None):
            self._tournament.enter(near, self._first_in(near))

    def keep_only(self, keys: KeysByUser) -> None:
        """Drop the groups that are not among these, which are some of those that it began with."""
        for leaf, lines in self._lines.items():
            for user, line in lines.items():
                line.keep_only(keys.get((leaf, user), []))
        self._begin()

    def _begin(self) -> None:
        leaves = [leaf for leaf, lines in self._lines.items() if any(lines.values())]
        self._turns = {leaf: self._heap_of_turns(leaf) for leaf in leaves if len(self._lines[leaf]) > 1}
        self._a_leaf_below = {queue: leaf for leaf in leaves for queue in leaf.path}
        self._tournament = Tournament(
            {leaf: self._first_in(leaf) for leaf in leaves}, partial(queue_key, self._session)
        )

    def _heap_of_turns(self, leaf: Queue) -> list[tuple[Place, str]]:
        """Each user's place is at first a guess that is not too late. `_first_in` corrects it once it is on top."""
        lines = self._lines[leaf].items()
        heap = [(place_of(it.best_rank, turn_of_user(self._state, leaf, user)), user) for user, it in lines if it]
        heapify(heap)
        return heap

    def _first_in(self, leaf: Queue) -> Job | None:
        lines, turns = self._lines[leaf], self._turns.get(leaf)
        if turns is None:
            return next(iter(lines.values())).first()
        while turns:
            place, user = turns[0]
            if (job := lines[user].first()) is None:
                heappop(turns)
            elif (actual := self._place_of(job)) <= place:
                return job
            else:
                heapreplace(turns, (actual, user))
        return None

    def _place_of(self, job: Job) -> Place:
        return place_of(job.rank, turn_of_job(self._state, job))


def queue_key(session: Session, queue: Queue, job: Job) -> OrderKey:
    """Where the queue comes among its siblings, if it is to start this job's next increment.

    For a job that accepts GPU classes with terms, that goes by the class in which the queue comes soonest.
    """
    gpu_classes = session.state.classes.accepted_by(job) if session.state.classes else ()
    if not gpu_classes:
        return _key_in(session, queue, job, None)
    key, estimate = min(_key_in(session, queue, job, it) for it in gpu_classes), session.layout.estimate(job)
    at = int(session.state.settings.in_quota_reclaim == "strictPriority")
    return (*key[:at], _WITHIN_THE_QUOTA_OF_GPU, *key[at + 1 :]) if key[at] and stays_in_quota(queue, estimate) else key


def _key_in(session: Session, real: Queue, job: Job, gpu_class: str | None) -> OrderKey:
    settings, shares, queue = session.state.settings, session.shares_in(gpu_class), real.in_class(gpu_class)
    after = plus(queue.allocated, session.layout.fit(job.shape).estimate, job.increment)
    key = order_key(queue, shares[real], queue.allocated, after, settings.in_quota_reclaim == "strictPriority")
    if not settings.usage_half_life_ms:
        return key
    gpus = after[GPU] - queue.allocated[GPU]
    takes_all = after[GPU] > queue.quota[GPU] and gpus >= shares[real.parent].fair_share[GPU]
    return with_past_usage(key, queue, gpus * session.state.past_usage.typical_run_ms, takes_all)
