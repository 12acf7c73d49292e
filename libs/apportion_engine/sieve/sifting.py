"""Kernels that find the waiting groups which could start: those for which taking all that they may would make room."""

from apportion_engine.compiling import by_reference, compiled, entries_using
from apportion_engine.model.columns import GPU
from apportion_engine.model.layout import request_rows as rq
from apportion_engine.sieve import bounds, rights, room
from apportion_engine.sieve import tables as t
from apportion_engine.sieve.tables import Array, Room, Setting, Work

_entry = entries_using(*room.INPUTS, room, bounds, rights)


@_entry
def sift_fitting(r: Room, w: Work, groups: Array, rows: Array, with_holds: bool) -> int:
    """Move the rows that fit in free resources to the front, and return their number."""
    r, w = by_reference(r), by_reference(w)
    kept = 0
    for row in rows:
        job = groups[row]
        if not (room.could_ever_fit(r, job) and room.fits_somewhere(r, job[t.REQUEST])):
            continue
        is_admitted = bounds.admission(r, w, job, with_holds) == bounds.ADMITTED
        if is_admitted and bounds.is_admitted_on_some_node(r, w, job, with_holds):
            rows[kept] = row
            kept += room.count_in_free(r, job[t.REQUEST], job[t.INCREMENT]) == job[t.INCREMENT]
    return kept


@_entry
def sift_hopeful(
    r: Room, w: Work, s: Setting, groups: Array, rows: Array, way: int, movers: Array, failed: Array
) -> int:
    """The same for the rows that could start in this way. `movers` is scratch space, as long as `order`.

    `failed` is a hash table of the rows that have just failed, and starts out as -1.
    """
    r, w = by_reference(r), by_reference(w)
    kept, mover_count, r.counters[t.WORK] = 0, -1, 0
    _sum_free(r, w)
    for row in rows:
        job = groups[row]
        if not (room.could_ever_fit(r, job) and _may_try(r, w, s, job, way)):
            continue
        slot = (job[t.REQUEST] * 31 + job[t.LEAF] * 7 + job[t.INCREMENT] * 131) % len(failed)
        if failed[slot] >= 0 and _has_no_more_rights(job, groups[failed[slot]]) and not _may_use_a_hold(w, s, job):
            continue
        rows[kept] = row
        if r.counters[t.WORK] > s.max_work:
            kept += 1
            continue
        verdict = bounds.admission(r, w, job, False)
        if verdict == bounds.ADMITTED and not bounds.is_admitted_on_some_node(r, w, job, False):
            verdict = bounds.OVER_A_LIMIT
            r.counters[t.WORK] += len(r.nodes)
        if verdict == bounds.OVER_A_QUOTA or (verdict == bounds.OVER_A_LIMIT and way <= t.CONSOLIDATE):
            continue
        missing = _take_holds(r, w, s, job)
        rights.set_patience(r, w, s, job, way)
        if way > t.CONSOLIDATE:
            has_room = _has_room_without_victims(r, w, s, job, way, missing, verdict == bounds.OVER_A_LIMIT)
            kept, failed[slot] = kept + has_room, failed[slot] if has_room else row
            continue
        if way == t.CONSOLIDATE and _fits_in_total(r, w, job, True):
            mover_count = _list_movers(r, w, s, movers) if mover_count < 0 else mover_count
            for run in movers[:mover_count]:
                if missing <= 0:
                    break
                if rights.is_affordable(w, s, run) and rights.may_move(r, w, s, job, run):
                    missing -= room.take(r, w.runs, run, job[t.REQUEST], job[t.INCREMENT])
                r.counters[t.WORK] += 1
        kept += missing <= 0
    return kept


@compiled
def _has_no_more_rights(job: Array, other: Array) -> bool:
    """Whether it differs from the other only in its times, and in having waited no longer."""
    for field in (t.REQUEST, t.LEAF, t.INCREMENT, t.PREEMPTIBLE, t.PRIORITY, t.STANDING, t.MAY_BE_IMPATIENT):
        if job[field] != other[field]:
            return False
    return bool(job[t.WAITING_SINCE] >= other[t.WAITING_SINCE])


@compiled
def _may_try(r: Room, w: Work, s: Setting, job: Array, way: int) -> bool:
    """`eligibility.may_try`, and its like for using what is held."""
    leaf = job[t.LEAF]
    if way == t.HELD:
        return _may_use_a_hold(w, s, job)
    if way == t.CONSOLIDATE:
        return bool(job[t.PREEMPTIBLE]) and (_may_use_a_hold(w, s, job) or _fits_in_total(r, w, job, False))
    if way == t.PREEMPT:
        first = w.tree[leaf, t.FIRST_RUN]
        return bool(first < w.tree[leaf, t.END_RUN] and rights.may_preempt(w, w.order[first], job))
    return rights.stays_within(r, w, job, leaf, t.CEILING)


@compiled
def _may_use_a_hold(w: Work, s: Setting, job: Array) -> bool:
    hold = w.tree[job[t.LEAF], t.HOLDER]
    return bool((s.in_quota_reclaim and w.tree[t.ROOT, t.END_RUN]) or (hold >= 0 and _yields_in_leaf(w, hold, job)))


@compiled
def _yields_in_leaf(w: Work, hold: int, job: Array) -> bool:
    is_its_own = -w.runs[hold, t.NEGATED_JOB] == job[t.JOB]
    by_priority, has_a_turn = w.runs[hold, t.RUN_PRIORITY] < job[t.PRIORITY], job[t.TURN] > 0
    goes_before = by_priority or rights.takes_turns(w, hold, job) or (has_a_turn and rights.is_behind(w, hold, job))
    return bool(w.runs[hold, t.RUN_LEAF] == job[t.LEAF] and (is_its_own or goes_before))


@compiled
def _sum_free(r: Room, w: Work) -> None:
    for column in range(w.columns.shape[1]):
        free = 0.0
        for node in range(len(r.nodes)):
            free += max(r.free[node, t.ACTUAL, column], 0) * r.is_usable[node]
        w.columns[t.FREE_IN_TOTAL, column] = free


@compiled
def _fits_in_total(r: Room, w: Work, job: Array, with_freed: bool) -> bool:
    for column in range(w.columns.shape[1]):  # noqa: SIM110 - Numba has no generator expressions.
        if _lacking_in_total(r, w, job, column, with_freed) > 0:
            return False
    return True


@compiled
def _lacking_in_total(r: Room, w: Work, job: Array, column: int, with_freed: bool) -> float:
    """What evictions must free. Moves free nothing in total, unless a replica could be charged less elsewhere."""
    if w.columns[t.VARIES, column] or r.requests[job[t.REQUEST], rq.UNIT, column] != rq.FIXED:
        return 0.0
    free: float = w.columns[t.FREE_IN_TOTAL, column] + w.columns[t.FREED, column] * with_freed
    return bounds.least_charge(r, w, job, column) * t.ALMOST - free


@compiled
def _list_movers(r: Room, w: Work, s: Setting, movers: Array) -> int:
    count = 0
    for run in w.order[w.tree[t.ROOT, t.END_RUN] :]:
        movers[count] = run
        count += rights.may_stop(w, s, run) and rights.could_move(r, w, s, run)
    return count


@compiled
def _take_holds(r: Room, w: Work, s: Setting, job: Array) -> int:
    """Begin a trial without the holds that the job may use, and return how many replicas still lack a node.

    The columns' FREED gets what that adds to FREE_IN_TOTAL.
    """
    request, increment, leaf = job[t.REQUEST], job[t.INCREMENT], job[t.LEAF]
    r.counters[t.TRIALS] += 1
    missing: int = increment - room.count_in_free(r, request, increment)
    for column in range(w.columns.shape[1]):
        w.columns[t.FREED, column] = 0
    for hold in w.order[: w.tree[t.ROOT, t.END_RUN] * _may_use_a_hold(w, s, job)]:
        if _yields_in_leaf(w, hold, job) or (s.in_quota_reclaim and _may_outrank(w, leaf, w.runs[hold, t.RUN_LEAF])):
            missing -= room.take(r, w.runs, hold, request, increment)
            for column in range(w.columns.shape[1]):
                free = max(r.free[w.runs[hold, t.NODE], t.TRIAL, column], 0)
                w.columns[t.FREED, column] += min(free, w.runs[hold, t.RUN_FIELDS + column])
    return missing


@compiled
def _has_room_without_victims(r: Room, w: Work, s: Setting, job: Array, way: int, missing: int, is_over: bool) -> bool:
    """`is_over` a limit, the job needs victims for that too."""
    if missing <= 0 and not is_over:
        return True
    request, leaf, gpus_lacking = job[t.REQUEST], job[t.LEAF], _lacking_in_total(r, w, job, GPU, True)
    if way == t.PREEMPT:
        rights.open_own_leaf(w, leaf)
    elif not rights.open_queues(r, w, s, job, way):
        return False
    limited = bounds.lowest_over_its_limit(r, w, job) if is_over else t.ROOT
    for column in range(w.columns.shape[1]):
        w.columns[t.FREED, column] = 0
    # Only a job that may move anyone has its own leaf open. It can make a place for a moved job by evicting another.
    moves_anywhere = w.tree[leaf, t.ACCESS] != t.CLOSED
    for index in range(1 if way == t.PREEMPT else len(w.top_down)):
        queue = leaf if way == t.PREEMPT else w.top_down[index]
        access, frees_limit = w.tree[queue, t.ACCESS], is_over and bounds.is_below(w, queue, limited)
        above_floor = w.queues[queue, t.ALLOCATED, GPU] - w.queues[queue, t.FLOOR, GPU]
        for run in w.order[w.tree[queue, t.FIRST_RUN] : w.tree[queue, t.END_RUN] if access != t.CLOSED else 0]:
            r.counters[t.WORK] += 1
            if way == t.PREEMPT and not rights.may_preempt(w, run, job):
                break
            if not (rights.may_stop(w, s, run) and rights.is_affordable(w, s, run)):
                continue
            is_evictable = rights.may_evict(w, run)
            if is_evictable:
                gpus = rights.gpus_freed(w, run, above_floor)
                above_floor, gpus_lacking = above_floor - gpus, gpus_lacking - gpus
                if frees_limit:
                    bounds.add_to_freed(w, run)
            is_of_use = missing > 0 and room.suits(r, request, w.runs[run, t.NODE])
            could_move = is_of_use and not is_evictable and (moves_anywhere or rights.could_move(r, w, s, run))
            if is_of_use and (is_evictable or (could_move and rights.may_move(r, w, s, job, run))):
                missing -= room.take(r, w.runs, run, request, job[t.INCREMENT])
            if missing <= 0 and gpus_lacking <= 0 and (not is_over or bounds.is_within_limit(r, w, job, limited, True)):
                return True
    return False


@compiled
def _may_outrank(w: Work, ours: int, theirs: int) -> bool:
    """Whether a queue on our path has a higher priority than its sibling on theirs."""
    while ours != t.ROOT:
        other = theirs
        while other != t.ROOT:
            if w.tree[ours, t.PARENT] == w.tree[other, t.PARENT]:
                return bool(w.tree[ours, t.QUEUE_PRIORITY] > w.tree[other, t.QUEUE_PRIORITY])
            other = w.tree[other, t.PARENT]
        ours = w.tree[ours, t.PARENT]
    return False
