"""Kernels that take runs in victim order, as `policy/victim_order.py` gives it, until nodes have room.

Each queue keeps its children in a heap, with the one that would be served last on top. A queue's HEAD is the next run
that it would lose. Only the queues above a run that is taken get a new key.
"""

from apportion_engine.compiling import by_reference, compiled, entries_using
from apportion_engine.model.columns import POOL
from apportion_engine.sieve import bounds, rights, room
from apportion_engine.sieve import tables as t
from apportion_engine.sieve.tables import Array, Room, Setting, Work

_entry = entries_using(*room.INPUTS, room, bounds, rights)


@_entry
def walk(
    r: Room,
    w: Work,
    s: Setting,
    job: Array,
    way: int,
    request: int,
    increment: int,
    min_nodes: int,
    out: Array,
) -> int:
    """Take what the job may, until an increment of the request fits and `min_nodes` nodes have more room than before.

    `out` gets the runs that were taken from those nodes, in order. A run with which one more replica fits is given as
    its complement, `~run`. Returns their number, which is 0 if the increment never fits.
    """
    r, w = by_reference(r), by_reference(w)
    r.counters[t.WORK] = 0
    if not rights.open_queues(r, w, s, job, way):
        return 0
    w.tree[t.ROOT, t.HEAP_SIZE] = 0
    for queue in w.top_down:
        w.tree[queue, t.HEAP_SIZE], w.tree[queue, t.CURSOR] = 0, w.tree[queue, t.FIRST_RUN]
    for queue in w.top_down[::-1]:
        if w.tree[queue, t.HEAP_SIZE] or w.tree[queue, t.ACCESS] != t.CLOSED:
            for column in range(w.columns.shape[1]):
                w.queues[queue, t.TRIAL_USAGE, column] = w.queues[queue, t.ALLOCATED, column]
            if _find_head(r, w, s, job, way, request, queue):
                _join_heap(w, queue)

    r.counters[t.TRIALS] += 1
    missing, taken = increment - room.count_in_free(r, request, increment), 0
    while w.tree[t.ROOT, t.HEAP_SIZE] and (missing > 0 or min_nodes > 0):
        run = w.tree[w.heaps[w.tree[t.ROOT, t.FIRST_CHILD]], t.HEAD]
        gain = room.take(r, w.runs, run, request, increment)
        missing -= gain
        min_nodes -= gain > 0 and r.nodes[w.runs[run, t.NODE], t.GAINED] == gain
        out[taken] = ~run if gain else run
        taken += 1
        _count_as_gone(r, w, s, job, way, request, run)
    kept = 0
    for marked in out[: taken if missing <= 0 else 0]:
        out[kept] = marked
        kept += r.nodes[w.runs[max(marked, ~marked), t.NODE], t.GAINED] > 0
    return kept


@compiled
def _count_as_gone(r: Room, w: Work, s: Setting, job: Array, way: int, request: int, run: int) -> None:
    queue, width = w.runs[run, t.RUN_LEAF], w.columns.shape[1]
    w.tree[queue, t.CURSOR] += 1
    while queue != t.ROOT:
        for column in range(width):
            w.queues[queue, t.TRIAL_USAGE, column] -= w.runs[run, t.RUN_FIELDS + width + column]
        parent = w.tree[queue, t.PARENT]
        if not _find_head(r, w, s, job, way, request, queue):
            w.tree[parent, t.HEAP_SIZE] -= 1
            _swap(w, w.tree[parent, t.FIRST_CHILD], 0, w.tree[parent, t.HEAP_SIZE])
        _sink_top(w, parent)
        queue = parent


@compiled
def _find_head(r: Room, w: Work, s: Setting, job: Array, way: int, request: int, queue: int) -> bool:
    """Set the queue's HEAD and its key, if it has anything left to lose."""
    if w.tree[queue, t.HEAP_SIZE]:
        _set_head(w, s, queue, w.tree[w.heaps[w.tree[queue, t.FIRST_CHILD]], t.HEAD])
        return True
    for at in range(w.tree[queue, t.CURSOR], w.tree[queue, t.END_RUN]):
        run = w.order[at]
        if way == t.PREEMPT and not rights.may_preempt(w, run, job):
            break
        r.counters[t.WORK] += 1
        if may_take(r, w, s, job, request, run):
            w.tree[queue, t.CURSOR] = at
            _set_head(w, s, queue, run)
            return True
    return False


@compiled
def may_take(r: Room, w: Work, s: Setting, job: Array, request: int, run: int) -> bool:
    is_of_use = -w.runs[run, t.NEGATED_JOB] != job[t.JOB] and room.suits(r, request, w.runs[run, t.NODE])
    if not (is_of_use and rights.may_stop(w, s, run) and rights.is_affordable(w, s, run)):
        return False
    return rights.may_evict(w, run) or (rights.could_move(r, w, s, run) and rights.may_move(r, w, s, job, run))


@compiled
def _set_head(w: Work, s: Setting, queue: int, run: int) -> None:
    width, load_before, load_after = w.columns.shape[1], 0.0, 0.0
    for column in range(width):
        usage, full = w.queues[queue, t.TRIAL_USAGE, column], w.queues[queue, t.FULL_LOAD, column]
        load_before = max(load_before, usage / full)
        load_after = max(load_after, (usage - w.runs[run, t.RUN_FIELDS + width + column]) / full)
    quota_part, priority_part = (1, 0) if s.strict_priority else (0, 1)
    w.queues[queue, t.SORT_KEY, quota_part] = rights.is_above(w, queue, t.TRIAL_USAGE, t.QUOTA)
    w.queues[queue, t.SORT_KEY, priority_part] = -w.tree[queue, t.QUEUE_PRIORITY]
    w.queues[queue, t.SORT_KEY, 2], w.queues[queue, t.SORT_KEY, 3] = load_after, load_before
    w.tree[queue, t.HEAD] = run


@compiled
def _is_served_later(w: Work, one: int, other: int) -> bool:
    """As `queue_order.order_key` compares them."""
    for part in range(4):
        if w.queues[one, t.SORT_KEY, part] != w.queues[other, t.SORT_KEY, part]:
            return bool(w.queues[one, t.SORT_KEY, part] > w.queues[other, t.SORT_KEY, part])
    for column in range(POOL):
        if w.queues[one, t.ENTITLEMENT, column] != w.queues[other, t.ENTITLEMENT, column]:
            return bool(w.queues[one, t.ENTITLEMENT, column] > w.queues[other, t.ENTITLEMENT, column])
    return bool(w.tree[one, t.LISTED] > w.tree[other, t.LISTED])


@compiled
def _swap(w: Work, first: int, one: int, other: int) -> None:
    """Only ever swapping keeps every child in its parent's part of `heaps`, where `open_queues` reads them."""
    w.heaps[first + one], w.heaps[first + other] = w.heaps[first + other], w.heaps[first + one]
    w.tree[w.heaps[first + one], t.HEAP_PLACE], w.tree[w.heaps[first + other], t.HEAP_PLACE] = one, other


@compiled
def _join_heap(w: Work, queue: int) -> None:
    parent = w.tree[queue, t.PARENT]
    first, at = w.tree[parent, t.FIRST_CHILD], w.tree[parent, t.HEAP_SIZE]
    w.tree[parent, t.HEAP_SIZE] += 1
    _swap(w, first, at, w.tree[queue, t.HEAP_PLACE])
    while at and _is_served_later(w, queue, w.heaps[first + (at - 1) // 2]):
        _swap(w, first, at, (at - 1) // 2)
        at = (at - 1) // 2


@compiled
def _sink_top(w: Work, parent: int) -> None:
    first, size, at = w.tree[parent, t.FIRST_CHILD], w.tree[parent, t.HEAP_SIZE], 0
    while True:
        latest = at
        for child in range(2 * at + 1, min(2 * at + 3, size)):
            if _is_served_later(w, w.heaps[first + child], w.heaps[first + latest]):
                latest = child
        if latest == at:
            return
        _swap(w, first, at, latest)
        at = latest
