"""Who may start in held room, without delaying the job that it is held for.

Say all 8 GPUs of a node are held, 2 of them are idle, and the job on the other 6 must end in 3 hours.

- A job with a limit of 2 hours may *backfill*: it is gone by then.
- A preemptible job without a limit may *borrow* the room. It is stopped when the holder can start.
- If only 6 were held, any job could have the other 2. The node's `free` does not show that, since it counts both the
  hold and the job that the hold waits for. The same goes for a queue's limit and quota.

A holder may take its own places as soon as they are free, whatever is held there for a later start.
"""

from collections.abc import Collection
from operator import add

from apportion_engine.model.columns import plus
from apportion_engine.model.ends import latest_end_ms
from apportion_engine.model.entities import BY_ID, NEVER, Binding, Hold, Job, Node
from apportion_engine.model.free_resources import FreeResources, is_overbooked, shift
from apportion_engine.model.queues import Queue
from apportion_engine.policy.admission import are_admitted
from apportion_engine.policy.subtrees import stays_in_quota, subtrees
from apportion_engine.session import Session

SHORTEST_LOAN_MS = 600_000


class HeldRoom:
    """The holds as one job's next increment sees them, if it would start at `begin_ms`."""

    def __init__(self, session: Session, job: Job, begin_ms: int, *, borrows: bool, claims: bool = False) -> None:
        self._session, self._job, self._borrows, self._holds = session, job, borrows, session.state.holds
        self._end_ms = latest_end_ms(begin_ms, job.record.time_limit_ms, session.state.grace_ms(job))
        self._own_turn = _turn(job, self._holds[job]) if claims else None
        self._lends: dict[Job, bool] = {}

    def free_on(self, node: Node) -> FreeResources:
        """What it may take there."""
        free, devices, in_the_way = node.free.copy(), node.devices.copy(), []
        for holder, places in node.holds.items():
            if self._passes(holder) or self._borrows_from(holder):
                for footprint, gpus in places:
                    shift(free, devices, footprint, gpus, 1)
            else:
                in_the_way.append(holder)
        if (first_ms := self._first_start_ms(in_the_way)) is None:
            return free, devices
        for each in node.allocations:
            if each.end_ms <= first_ms:
                shift(free, devices, each.footprint, each.gpus, 1)
        free_now, devices_now = node.free_but_for_holds()
        return list(map(min, free, free_now)), list(map(min, devices, devices_now))

    def lenders_if_allowed(self, bindings: list[Binding]) -> list[Job] | None:
        """The holders whose room it borrows in these places. None if it may not have them."""
        free = {node: self.free_on(node) for node in {node for node, _, _ in bindings}}
        for node, footprint, gpus in bindings:
            shift(*free[node], footprint, gpus, -1)
            if is_overbooked(*free[node], footprint, gpus):
                return None
        lenders = {it for node in free for it in node.holds if not self._passes(it) and self._borrows_from(it)}
        is_admitted = are_admitted(self._job, bindings, lambda it: self._usage(it, lenders))
        return sorted(lenders, key=BY_ID) if is_admitted else None

    def _passes(self, holder: Job) -> bool:
        hold = self._holds[holder]
        if holder is self._job or (hold.start_ms is not None and self._end_ms <= hold.start_ms):
            return True
        return self._own_turn is not None and self._own_turn < _turn(holder, hold)

    def _borrows_from(self, holder: Job) -> bool:
        if self._borrows and holder not in self._lends:
            self._lends[holder] = may_lend(self._session, holder, self._job)
        return self._borrows and self._lends[holder]

    def _first_start_ms(self, holders: Collection[Job]) -> int | None:
        starts = [self._holds[holder].start_ms for holder in holders]
        return None if not starts or None in starts else min(filter(None, starts), default=0)

    def _usage(self, queue: Queue, lenders: Collection[Job]) -> tuple[list[int], list[int]]:
        """As `usage_with_holds`: the most that the queue, or a class's copy of it, uses while the increment runs."""
        state = self._session.state
        real = state.tree.by_name[queue.name]
        below = (it for it in self._holds if real in it.queue.path) if any(queue.held) else ()
        holders = [it for it in below if not self._passes(it) and it not in lenders]
        changes = [(it, node, footprint, 1) for it in holders for node, footprint, _ in self._holds[it].bindings]
        if (first_ms := self._first_start_ms(holders)) is not None:
            running = (each for leaf in real.leaves() for each in state.running[leaf])
            changes += [(each.job, each.node, each.footprint, -1) for each in running if each.end_ms <= first_ms]
        more = more_non_preemptible = [0] * len(queue.allocated)
        for job, node, footprint, sign in changes:
            if queue in (real, real.in_class(state.classes.of(node))):
                more = plus(more, footprint.charge, sign)
                more_non_preemptible = plus(more_non_preemptible, footprint.charge, sign * (not job.record.preemptible))
        return _with_gains(queue.allocated, more), _with_gains(queue.non_preemptible, more_non_preemptible)


def lenders_if_allowed(session: Session, job: Job, bindings: list[Binding], *, borrows: bool) -> list[Job] | None:
    """`HeldRoom.lenders_if_allowed`, counted from when the replicas that are stopping on those nodes have exited."""
    state, hold = session.state, session.state.holds.get(job)
    stopping = (each for node, _, _ in bindings for each in node.stopping)
    begin_ms = max(session.now_ms, state.vacated_ms(stopping))
    claims = hold is not None and hold.bindings == bindings
    return HeldRoom(session, job, begin_ms, borrows=borrows, claims=claims).lenders_if_allowed(bindings)


def can_claim(session: Session, holder: Job) -> bool:
    """Whether it can start now, in exactly the places that are held for it."""
    bindings = session.state.holds[holder].bindings
    if len(bindings) != holder.increment or holder.active or holder in session.state.stopping:
        return False
    closed = session.closed_to(holder)
    if any(node in closed or not footprint.count_in(*node.free_but_for_holds()) for node, footprint, _ in bindings):
        return False
    return lenders_if_allowed(session, holder, bindings, borrows=False) is not None


def may_borrow(session: Session, job: Job) -> bool:
    """It must be stoppable at any time. And one that has just been evicted is not risked again."""
    state = session.state
    is_stoppable = job.record.preemptible and not job.queue.min_runtime_ms
    return is_stoppable and job not in state.holds and not state.damping.of(job.id, session.now_ms).is_evicted


def may_lend_for_ms(session: Session, holder: Job) -> int:
    hold = session.state.holds[holder]
    return min(hold.until_ms, hold.start_or_never_ms) - session.now_ms


def may_lend(session: Session, holder: Job, job: Job) -> bool:
    """Not for only a few minutes, and not if limits say that the job would be stopped before it saves anything.

    Nor if the holder can start there already, as in the round that made its hold: the loan would end at once.
    """
    hold, record, needed_ms = session.state.holds[holder], job.record, SHORTEST_LOAN_MS
    if hold.start_ms is not None and record.time_limit_ms is not None:
        needed_ms = max(record.checkpoint_ms or NEVER, needed_ms)
    if may_lend_for_ms(session, holder) - session.state.grace_ms(job) < needed_ms:
        return False
    return may_take_back(session, holder, job, is_running=False) and not can_claim(session, holder)


def may_take_back(session: Session, holder: Job, borrower: Job, *, is_running: bool) -> bool:
    """Not for a queue that would be above its quota, from a subtree that is within its own."""
    ours, theirs = subtrees(holder.queue, borrower.queue)
    if ours is theirs or not stays_in_quota(theirs, () if is_running else session.layout.estimate(borrower)):
        return True
    return all(stays_in_quota(it, session.state.holds[holder].charge) for it in holder.queue.up_to(ours))


def _turn(holder: Job, hold: Hold) -> tuple[int, int, int]:
    return hold.start_or_never_ms, hold.since_ms, holder.id


def _with_gains(usage: list[int], more: list[int]) -> list[int]:
    return list(map(add, usage, (max(amount, 0) for amount in more)))
