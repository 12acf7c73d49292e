"""Kernels that find the waiting groups which could get a hold, and the nodes for one."""

from apportion_engine.compiling import by_reference, compiled, entries_using
from apportion_engine.sieve import bounds, rights, room
from apportion_engine.sieve import tables as t
from apportion_engine.sieve.tables import Array, Room, Setting, Work

_entry = entries_using(*room.INPUTS, room, bounds, rights)


@_entry
def sift_due_a_hold(r: Room, w: Work, s: Setting, groups: Array, rows: Array) -> int:
    """Move the rows that pass to the front, and return their number."""
    r, w = by_reference(r), by_reference(w)
    kept, r.counters[t.WORK] = 0, 0
    for row in rows:
        job = groups[row]
        if room.could_ever_fit(r, job) and _is_due_a_hold(r, w, s, job):
            rows[kept] = row
            kept += r.counters[t.WORK] > s.max_work or _has_room_but_for_overtakers(r, w, job)
    return kept


@compiled
def _is_due_a_hold(r: Room, w: Work, s: Setting, job: Array) -> bool:
    """`holds.is_due_a_hold`, and the rule of one hold for each leaf."""
    leaf = job[t.LEAF]
    if job[t.STANDING] or s.now_ms - job[t.WAITING_SINCE] < s.hold_after_ms:
        return False
    is_leaf_free = w.tree[leaf, t.HOLDER] < 0 or rights.gives_way(w, w.tree[leaf, t.HOLDER], job)
    return is_leaf_free and _is_within_fair_share(r, w, job)


@_entry
def sift_within_fair_share(r: Room, w: Work, groups: Array, rows: Array) -> int:
    """The same for those that run nothing yet, and would be admitted and within the fair share by themselves."""
    r, w = by_reference(r), by_reference(w)
    kept = 0
    for row in rows:
        job, rows[kept] = groups[row], row
        is_possible = room.could_ever_fit(r, job) and not job[t.STANDING] and _is_within_fair_share(r, w, job)
        kept += is_possible and _is_within_quotas(r, w, job)
    return kept


@compiled
def _is_within_fair_share(r: Room, w: Work, job: Array) -> bool:
    for column in range(w.columns.shape[1]):
        if bounds.estimate(r, job, column) * t.ALMOST > w.queues[job[t.LEAF], t.FAIR_SHARE, column]:
            return bool(w.columns[t.MAY_EXCEED_SHARE, 0])
    return True


@compiled
def _is_within_quotas(r: Room, w: Work, job: Array) -> bool:
    queue = t.ROOT if job[t.PREEMPTIBLE] else job[t.LEAF]
    while queue != t.ROOT:
        for column in range(w.columns.shape[1]):
            if bounds.least_charge(r, w, job, column) * t.ALMOST > w.queues[queue, t.QUOTA, column]:
                return False
        queue = w.tree[queue, t.PARENT]
    return True


@compiled
def _has_room_but_for_overtakers(r: Room, w: Work, job: Array) -> bool:
    """Room within its queue's fair share, and on nodes, where holds that would give way count as free."""
    request, increment, leaf = job[t.REQUEST], job[t.INCREMENT], job[t.LEAF]
    for column in range(w.columns.shape[1]):
        w.columns[t.FREED, column] = 0
    for run in w.order[w.tree[leaf, t.FIRST_RUN] : w.tree[leaf, t.END_RUN]]:
        if rights.overtook(w, run, job):
            bounds.add_to_freed(w, run)
    r.counters[t.WORK] += w.tree[leaf, t.END_RUN] - w.tree[leaf, t.FIRST_RUN]
    for column in range(w.columns.shape[1]):
        usage = (w.queues[leaf, t.ALLOCATED, column] + bounds.estimate(r, job, column)) * t.ALMOST
        if (
            usage - w.columns[t.FREED, column] > w.queues[leaf, t.FAIR_SHARE, column]
            and not w.columns[t.MAY_EXCEED_SHARE, 0]
        ):
            return False
    if bounds.admission(r, w, job, True) != bounds.ADMITTED and not _is_admitted_without_them(r, w, job):
        return False
    r.counters[t.TRIALS] += 1
    r.counters[t.WORK] += len(w.order)
    missing, has_overtakers = increment - room.count_in_free(r, request, increment), False
    for run in w.order:
        if _is_in_the_way(w, run, job):
            has_overtakers |= w.runs[run, t.BUCKET] != t.ROOT
            missing -= room.take(r, w.runs, run, request, increment)
            if missing <= 0 and has_overtakers:
                return True
    return False


@compiled
def _is_in_the_way(w: Work, run: int, job: Array) -> bool:
    return rights.gives_way(w, run, job) if w.runs[run, t.BUCKET] == t.ROOT else rights.overtook(w, run, job)


@compiled
def _is_admitted_without_them(r: Room, w: Work, job: Array) -> bool:
    """Without its overtakers and the holds that give way. Whatever cannot be stopped may be counting against quotas."""
    for column in range(w.columns.shape[1]):
        need, queue = bounds.least_charge(r, w, job, column) * t.ALMOST, job[t.LEAF]
        while need and queue != t.ROOT:
            over_limit = need + w.queues[queue, t.HELD_OF_LIMIT, column] - w.queues[queue, t.LEFT_OF_LIMIT, column]
            over_quota = need + w.queues[queue, t.HELD_OF_QUOTA, column] - w.queues[queue, t.LEFT_OF_QUOTA, column]
            over_quota *= not job[t.PREEMPTIBLE]
            if max(over_limit, over_quota) > 0:
                r.counters[t.WORK] += len(w.order)
                for run in w.order:
                    if _is_in_the_way(w, run, job) and bounds.is_below(w, w.runs[run, t.RUN_LEAF], queue):
                        over_limit -= bounds.freed_by(w, run, column)
                        over_quota -= bounds.freed_by(w, run, column) * (not w.runs[run, t.IS_STOPPABLE])
            if max(over_limit, over_quota) > 0:
                return False
            queue = w.tree[queue, t.PARENT]
    return True


@_entry
def count_but_for_overtakers(r: Room, w: Work, job: Array) -> None:
    """Leave in each node's COUNT how many replicas would fit, and in its TAKEN how many overtakers it has."""
    r, w = by_reference(r), by_reference(w)
    r.counters[t.TRIALS] += 1
    r.counters[t.WORK] = len(r.nodes)
    for node in range(len(r.nodes)):
        room.begin_on(r, job[t.REQUEST], node, job[t.INCREMENT])
    for run in w.order[w.tree[t.ROOT, t.END_RUN] :]:
        if rights.overtook(w, run, job):
            room.take(r, w.runs, run, job[t.REQUEST], job[t.INCREMENT])
            r.nodes[w.runs[run, t.NODE], t.TAKEN] += 1
