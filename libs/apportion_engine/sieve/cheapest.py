"""Kernels that take runs in the order of what stopping them loses, until nodes have room.

A run's *cost* is what its whole victim group loses, with the two corrections of `actions/cheapest.py`. Runs are taken
by their cost for each GPU that the job can use.
"""

from math import inf

from apportion_engine.compiling import by_reference, compiled, entries_using
from apportion_engine.model.columns import GPU
from apportion_engine.sieve import bounds, rights, room, walk
from apportion_engine.sieve import tables as t
from apportion_engine.sieve.tables import Array, Room, Setting, Work

_entry = entries_using(*room.INPUTS, room, bounds, rights, walk)


@_entry
def walk_by_loss(
    r: Room, w: Work, s: Setting, job: Array, way: int, min_nodes: int, usual: Array, keys: Array, out: Array
) -> int:
    """As `walk.walk`. `usual` has the runs that this has taken. `keys` is scratch space, with a row for each run."""
    r, w = by_reference(r), by_reference(w)
    r.counters[t.WORK] = 0
    if not rights.open_queues(r, w, s, job, way):
        return 0
    tier = -inf
    for run in usual:
        tier = max(tier, _tier(w, s, w.runs[run, t.RUN_LEAF], way))
    size = _list_candidates(r, w, s, job, way, tier, keys, out)
    end = size
    for at in range(size // 2, -1, -1):
        _sink(out, keys, at, size)
    r.counters[t.TRIALS] += 1
    request, increment = job[t.REQUEST], job[t.INCREMENT]
    missing = increment - room.count_in_free(r, request, increment)
    while size and (missing > 0 or min_nodes > 0):  # The heap shrinks, and what is taken gathers behind it, backwards.
        run, size = out[0], size - 1
        out[0], out[size] = out[size], run
        _sink(out, keys, 0, size)
        r.counters[t.WORK] += 4
        if walk.may_take(r, w, s, job, request, run):
            gain = room.take(r, w.runs, run, request, increment)
            missing -= gain
            min_nodes -= gain > 0 and r.nodes[w.runs[run, t.NODE], t.GAINED] == gain
            out[size] = ~run if gain else run
        else:
            keys[run] = -1
    for at in range(end // 2):
        out[at], out[end - 1 - at] = out[end - 1 - at], out[at]
    kept = 0
    for marked in out[: end - size if missing <= 0 else 0]:
        run = max(marked, ~marked)
        out[kept] = marked
        kept += keys[run] >= 0 and r.nodes[w.runs[run, t.NODE], t.GAINED] > 0
    return kept


@compiled
def _tier(w: Work, s: Setting, leaf: int, way: int) -> float:
    """`victim_tier` in `actions/cheapest.py`."""
    if way == t.PREEMPT or not w.tree[leaf, t.ACCESS] & (t.RECLAIMABLE | t.OUTRANKED):
        return -inf
    theirs = w.tree[leaf, t.SUBTREE]
    in_quota = not rights.is_above(w, theirs, t.ALLOCATED, t.QUOTA)
    if s.are_jobs_patient and way == t.RECLAIM:
        return -inf
    is_entitled = not s.are_jobs_patient and not rights.is_above(w, theirs, t.ALLOCATED, t.ENTITLEMENT)
    return float(4 * w.tree[theirs, t.QUEUE_PRIORITY] + in_quota * (2 if s.strict_priority else 1 << 40) + is_entitled)


@compiled
def _list_candidates(r: Room, w: Work, s: Setting, job: Array, way: int, tier: float, keys: Array, out: Array) -> int:
    size, needed = 0, max(bounds.estimate(r, job, GPU), 1.0)
    for leaf in w.top_down:
        if w.tree[leaf, t.ACCESS] == t.CLOSED or _tier(w, s, leaf, way) > tier:
            continue
        first, priority, knock_on, least = w.tree[leaf, t.FIRST_RUN], -(1 << 62), inf, inf
        r.counters[t.WORK] += (w.tree[leaf, t.END_RUN] - first) // 2
        for run in w.order[first : w.tree[leaf, t.END_RUN]]:
            if way == t.PREEMPT and not rights.may_preempt(w, run, job):
                break
            if not (rights.may_stop(w, s, run) and rights.is_affordable(w, s, run)):
                continue
            if w.runs[run, t.RUN_PRIORITY] != priority:
                priority, knock_on = w.runs[run, t.RUN_PRIORITY], least
            loss = rights.loss(w, s, run)
            least = min(least, loss)
            cost = loss + (0.0 if way == t.CONSOLIDATE or s.are_jobs_patient or knock_on == inf else knock_on)
            keys[run], out[size] = cost / min(rights.group_gpus(w, run), needed), run
            size += 1
    return size


@compiled
def _sink(heap: Array, keys: Array, at: int, size: int) -> None:
    while True:
        least = at
        for child in range(2 * at + 1, min(2 * at + 3, size)):
            if keys[heap[child]] < keys[heap[least]]:
                least = child
        if least == at:
            return
        heap[at], heap[least] = heap[least], heap[at]
        at = least
