"""Kernels for whom a job may take from. All but one say yes wherever the rule in `policy/` that they name could.

A `job` is a row of `groups`.
"""

from math import inf

from apportion_engine.compiling import compiled
from apportion_engine.model.columns import GPU
from apportion_engine.model.ends import LEAST_PATIENT_LOSS_MS, MOST_PATIENCE_TO_PREEMPT_MS
from apportion_engine.model.layout import request_rows as rq
from apportion_engine.sieve import tables as t
from apportion_engine.sieve.bounds import estimate, freed_by
from apportion_engine.sieve.room import fits_somewhere
from apportion_engine.sieve.tables import Array, Room, Setting, Work


@compiled
def stays_within(r: Room, w: Work, job: Array, queue: int, bound: int) -> bool:
    for column in range(w.columns.shape[1]):
        usage = w.queues[queue, t.ALLOCATED, column] + estimate(r, job, column)
        if usage * t.ALMOST > w.queues[queue, bound, column]:
            return False
    return True


@compiled
def is_above(w: Work, queue: int, usage: int, bound: int) -> bool:
    for column in range(w.columns.shape[1]):  # noqa: SIM110 - Numba has no generator expressions.
        if w.queues[queue, usage, column] > w.queues[queue, bound, column]:
            return True
    return False


@compiled
def open_queues(r: Room, w: Work, s: Setting, job: Array, way: int) -> bool:
    """Set each queue's ACCESS, after `Preemptor.may_take_from` and `may_evict_alone`. Returns whether any is open."""
    for queue in w.top_down:
        w.tree[queue, t.ACCESS] = t.MOVABLE if way == t.CONSOLIDATE else -1
    r.counters[t.WORK] += len(w.top_down)
    if way == t.CONSOLIDATE:
        return True
    ours, is_in_quota_so_far, is_any_open, outranks_any = job[t.LEAF], True, False, False
    w.tree[ours, t.ACCESS] = w.tree[t.ROOT, t.ACCESS] = t.CLOSED
    if way == t.PREEMPT:
        open_own_leaf(w, ours)
    while ours != t.ROOT and way != t.PREEMPT:
        parent, is_in_quota = w.tree[ours, t.PARENT], stays_within(r, w, job, ours, t.QUOTA)
        is_in_quota_so_far &= is_in_quota
        may_outrank = way != t.RECLAIM and (s.strict_priority or is_in_quota_so_far)
        for theirs in w.heaps[w.tree[parent, t.FIRST_CHILD] :][: w.tree[parent, t.CHILDREN]]:
            if theirs != ours:
                outranks = may_outrank and w.tree[ours, t.QUEUE_PRIORITY] > w.tree[theirs, t.QUEUE_PRIORITY]
                access = t.OUTRANKED * outranks | _access_to_a_borrower(r, w, s, job, ours, theirs, is_in_quota)
                w.tree[theirs, t.ACCESS], w.tree[theirs, t.SUBTREE] = access, theirs
                is_any_open, outranks_any = is_any_open or access != t.CLOSED, outranks_any or outranks
        ours = parent
    at_least = t.MOVABLE if way == t.IN_QUOTA_MOVING_ANYONE and outranks_any else t.CLOSED
    for queue in w.top_down:
        if w.tree[queue, t.ACCESS] < 0:
            parent = w.tree[queue, t.PARENT]
            w.tree[queue, t.ACCESS], w.tree[queue, t.SUBTREE] = w.tree[parent, t.ACCESS], w.tree[parent, t.SUBTREE]
        w.tree[queue, t.ACCESS] |= at_least
    return is_any_open or way == t.PREEMPT


@compiled
def open_own_leaf(w: Work, leaf: int) -> None:
    w.tree[leaf, t.ACCESS], w.tree[leaf, t.SUBTREE] = t.RECLAIMABLE, leaf
    for column in range(w.columns.shape[1]):
        w.queues[leaf, t.SPARE, column] = w.queues[leaf, t.STILL_SPARE, column] = inf


@compiled
def _access_to_a_borrower(r: Room, w: Work, s: Setting, job: Array, ours: int, theirs: int, is_in_quota: bool) -> int:
    """The three tests of `Preemptor._reclaimable`, on the usage before any eviction. It sets their SPARE.

    The last is stricter than there: it does not count on victims in our own subtree to lower our usage.
    """
    is_above_quota = is_above(w, theirs, t.ALLOCATED, t.QUOTA)
    if not (is_in_quota and is_above_quota) and not is_above(w, theirs, t.ALLOCATED, t.ENTITLEMENT):
        return t.CLOSED
    our_load = their_load = 0.0
    for column in range(w.columns.shape[1]):
        we_use = (w.queues[ours, t.ALLOCATED, column] + estimate(r, job, column)) * t.ALMOST
        they_use = w.queues[theirs, t.ALLOCATED, column]
        our_fair, their_fair = w.queues[ours, t.FAIR_SHARE, column], w.queues[theirs, t.FAIR_SHARE, column]
        spare = they_use - we_use * their_fair / our_fair if their_fair and we_use > our_fair else inf
        if estimate(r, job, column) and spare < 0:
            return t.MOVABLE
        w.queues[theirs, t.SPARE, column] = w.queues[theirs, t.STILL_SPARE, column] = spare
        our_load = max(our_load, we_use / w.queues[ours, t.FULL_LOAD, column])
        their_load = max(their_load, they_use / w.queues[theirs, t.FULL_LOAD, column])
    by_quota = int(is_above_quota) - int(not is_in_quota)
    by_priority = w.tree[ours, t.QUEUE_PRIORITY] - w.tree[theirs, t.QUEUE_PRIORITY]
    lead = (by_priority or by_quota) if s.strict_priority else (by_quota or by_priority)
    return t.RECLAIMABLE if lead > 0 or (lead == 0 and our_load <= their_load) else t.MOVABLE


@compiled
def may_stop(w: Work, s: Setting, run: int) -> bool:
    """`Preemptor.may_stop`."""
    min_runtime_ms = w.tree[w.runs[run, t.RUN_LEAF], t.MIN_RUNTIME]
    is_protected = min_runtime_ms and min_runtime_ms - w.runs[run, t.NEGATED_SINCE] > s.now_ms
    return bool(w.runs[run, t.IS_STOPPABLE] and not is_protected)


@compiled
def may_evict(w: Work, run: int) -> bool:
    """By its queue's ACCESS, and `Preemptor._keeps_floors`."""
    queue, width = w.runs[run, t.RUN_LEAF], w.columns.shape[1]
    access = w.tree[queue, t.ACCESS]
    is_spare = access & t.RECLAIMABLE > 0
    for column in range(width * is_spare):
        charge = w.runs[run, t.RUN_FIELDS + width + column]
        is_spare &= not charge or charge <= w.queues[w.tree[queue, t.SUBTREE], t.SPARE, column]
    if is_spare:
        return True
    while w.tree[queue, t.ACCESS] & t.OUTRANKED:
        for column in range(width):
            charge = w.runs[run, t.RUN_FIELDS + width + column]
            if charge and (w.queues[queue, t.FLOOR, column] + charge) * t.ALMOST > w.queues[queue, t.ALLOCATED, column]:
                return False
        queue = w.tree[queue, t.PARENT]
    return bool(access & t.OUTRANKED)


@compiled
def gpus_freed(w: Work, run: int, above_floor: float) -> float:
    """By evicting it, as far as its queue can still lose any. They are taken off its subtree's STILL_SPARE."""
    queue = w.runs[run, t.RUN_LEAF]
    access, subtree, gpus = w.tree[queue, t.ACCESS], w.tree[queue, t.SUBTREE], float(freed_by(w, run, GPU))
    if access & t.OUTRANKED:
        return gpus if access & t.RECLAIMABLE else min(gpus, max(above_floor, 0))
    gpus = min(gpus, max(w.queues[subtree, t.STILL_SPARE, GPU], 0))
    w.queues[subtree, t.STILL_SPARE, GPU] -= gpus
    return gpus


@compiled
def may_preempt(w: Work, run: int, job: Array) -> bool:
    """`Preemptor.may_disturb` and `may_stop_whole`. If not, the same goes for all later runs of the leaf."""
    if w.runs[run, t.RUN_PRIORITY] != job[t.PRIORITY]:
        return bool(w.runs[run, t.RUN_PRIORITY] < job[t.PRIORITY])
    return bool(w.tree[job[t.LEAF], t.SHRINKS] and not job[t.STANDING] and not w.runs[run, t.IS_MINIMUM])


@compiled
def loss(w: Work, s: Setting, run: int) -> float:
    """`loss.loss_of`, for its victim group, as if all of that were as young as the newest."""
    ran_ms = s.now_ms - w.runs[run, t.GROUP_SINCE]
    lost_ms = min(max(ran_ms, 0), w.runs[run, t.CHECKPOINT]) if ran_ms < t.NO_LIMIT // 2 else 0
    return lost_ms * group_gpus(w, run)


@compiled
def set_patience(r: Room, w: Work, s: Setting, job: Array, way: int) -> None:
    """`patience.patience_of`."""
    affords_ms = max(s.now_ms - job[t.WAITING_SINCE], s.quiet_ms, LEAST_PATIENT_LOSS_MS)
    if way == t.CONSOLIDATE:
        is_patient = s.max_move_loss_ms >= 0
    else:
        is_patient = way == t.PREEMPT or (way == t.RECLAIM and not stays_within(r, w, job, job[t.LEAF], t.QUOTA))
    is_patient = is_patient and affords_ms < s.max_patience_ms and not job[t.MAY_BE_IMPATIENT]
    gpus, is_urgent = max(estimate(r, job, GPU), 1.0), way == t.PREEMPT and affords_ms >= MOST_PATIENCE_TO_PREEMPT_MS
    w.columns[t.THRIFT, t.MOST_LOSS], w.columns[t.THRIFT, t.AFFORDS_MS] = inf, affords_ms
    w.columns[t.THRIFT, t.JOB_GPUS], w.columns[t.THRIFT, t.EXEMPT_GPUS] = gpus, gpus * is_urgent if is_patient else inf


@compiled
def is_affordable(w: Work, s: Setting, run: int) -> bool:
    """`Preemptor._can_afford`."""
    most, gpus = w.columns[t.THRIFT, t.MOST_LOSS], group_gpus(w, run)
    if gpus > w.columns[t.THRIFT, t.EXEMPT_GPUS]:
        most = min(most, w.columns[t.THRIFT, t.AFFORDS_MS] * min(w.columns[t.THRIFT, t.JOB_GPUS], 2 * gpus))
    return bool(most == inf or loss(w, s, run) * t.ALMOST <= most)


@compiled
def group_gpus(w: Work, run: int) -> float:
    return float(max(w.runs[run, t.RUN_FIELDS + w.columns.shape[1] + GPU], 1) * w.runs[run, t.GROUP_SIZE])


@compiled
def may_move(r: Room, w: Work, s: Setting, job: Array, run: int) -> bool:
    """What `Preemptor.may_move` says about lost work."""
    lost = loss(w, s, run)
    is_charged_as_estimated = r.requests[job[t.REQUEST], rq.UNIT, GPU] == rq.FIXED
    most = s.max_move_loss_ms * max(estimate(r, job, GPU), 1.0) if is_charged_as_estimated else inf
    if s.max_move_loss_ms == 0 or (s.max_move_loss_ms > 0 and lost * t.ALMOST > most):
        return False
    ours, is_in_quota = job[t.LEAF], True
    while lost and ours != t.ROOT and not s.strict_priority:
        theirs = w.runs[run, t.RUN_LEAF]
        while theirs != t.ROOT and w.tree[theirs, t.PARENT] != w.tree[ours, t.PARENT]:
            theirs = w.tree[theirs, t.PARENT]
        if theirs == ours:
            return True
        is_in_quota = is_in_quota and stays_within(r, w, job, ours, t.QUOTA)
        if theirs != t.ROOT:
            return is_in_quota or is_above(w, theirs, t.ALLOCATED, t.QUOTA)
        ours = w.tree[ours, t.PARENT]
    return True


@compiled
def could_move(r: Room, w: Work, s: Setting, run: int) -> bool:
    return s.moves == t.ANYWHERE or (s.moves == t.TO_WHAT_IS_FREE and fits_somewhere(r, w.runs[run, t.RUN_REQUEST]))


@compiled
def takes_turns(w: Work, run: int, job: Array) -> bool:
    """`turns.take_turns`, for a run of the job's leaf."""
    return bool(w.runs[run, t.RUN_PRIORITY] == job[t.PRIORITY] and w.runs[run, t.RUN_LINE] != job[t.LINE])


@compiled
def is_behind(w: Work, run: int, job: Array) -> bool:
    """Whether the run's job would come after this one in one queue, or may in their users' turns."""
    if takes_turns(w, run, job):
        return True
    theirs = -w.runs[run, t.RUN_PRIORITY], -w.runs[run, t.NEGATED_TURN], -w.runs[run, t.NEGATED_JOB]
    return bool(theirs > (-job[t.PRIORITY], job[t.TURN], job[t.JOB]))


@compiled
def overtook(w: Work, run: int, job: Array) -> bool:
    """`holds.overtook`."""
    if -w.runs[run, t.NEGATED_SINCE] <= job[t.OVERTAKEN_SINCE]:
        return False
    return bool(w.runs[run, t.RUN_LEAF] != job[t.LEAF] or w.runs[run, t.JOB_IS_ELASTIC] or is_behind(w, run, job))


@compiled
def gives_way(w: Work, hold: int, job: Array) -> bool:
    """`holds.hold_gives_way`. In the job's own leaf, a timed hold may give way to a job that has waited less."""
    if w.runs[hold, t.RUN_LEAF] == job[t.LEAF]:
        return is_behind(w, hold, job)
    return bool((-w.runs[hold, t.NEGATED_SINCE], -w.runs[hold, t.NEGATED_JOB]) >= (job[t.WAITING_SINCE], job[t.JOB]))
