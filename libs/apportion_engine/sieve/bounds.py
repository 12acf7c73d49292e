"""Kernels for limits and quotas. Each admits wherever `policy/admission.py` could. A `job` is a row of `groups`."""

from math import inf

from apportion.amounts import HUNDRED_PERCENT, MILLI
from apportion_engine.compiling import compiled
from apportion_engine.model.columns import CPU, GPU
from apportion_engine.model.layout import request_rows as rq
from apportion_engine.sieve import room
from apportion_engine.sieve import tables as t
from apportion_engine.sieve.tables import Array, Room, Work

ADMITTED, OVER_A_LIMIT, OVER_A_QUOTA = range(3)
_ROUNDING = 2  # A charge that depends on the node is rounded down, up to twice.


@compiled
def estimate(r: Room, job: Array, column: int) -> float:
    amount: float = float(r.requests[job[t.REQUEST], rq.ESTIMATE, column]) * job[t.INCREMENT]
    return amount


@compiled
def least_charge(r: Room, w: Work, job: Array, column: int) -> float:
    request = job[t.REQUEST]
    unit = r.requests[request, rq.UNIT, column]
    if unit == rq.BYTES_OF_A_GPU:
        return float(r.requests[request, rq.AMOUNT, GPU] / w.columns[t.LARGEST_GPU, 0] * MILLI * job[t.INCREMENT])
    is_pooled = column == CPU and r.requests[request, rq.INFO, rq.SHARED_CPU]
    may_be_waived = unit == rq.IF_OFFERED and not w.columns[t.IS_EVERYWHERE, column]
    return 0.0 if is_pooled or may_be_waived else estimate(r, job, column)


@compiled
def admission(r: Room, w: Work, job: Array, with_holds: bool) -> int:
    """`admission.exceeded_bound`, where the job is charged least."""
    verdict = ADMITTED
    for column in range(w.columns.shape[1]):
        left_of_limit, left_of_quota = _left(w, job, column, with_holds)
        need = least_charge(r, w, job, column) * t.ALMOST
        if need and need > left_of_quota:
            return OVER_A_QUOTA
        if need and need > left_of_limit:
            verdict = OVER_A_LIMIT
    return verdict


@compiled
def _left(w: Work, job: Array, column: int, with_holds: bool) -> tuple[float, float]:
    """The least that is left of the limits on the job's path, and of the quotas if they bound it."""
    queue, limit, quota = job[t.LEAF], inf, inf
    while queue != t.ROOT:
        limit = min(
            limit, w.queues[queue, t.LEFT_OF_LIMIT, column] - w.queues[queue, t.HELD_OF_LIMIT, column] * with_holds
        )
        quota = min(
            quota, w.queues[queue, t.LEFT_OF_QUOTA, column] - w.queues[queue, t.HELD_OF_QUOTA, column] * with_holds
        )
        queue = w.tree[queue, t.PARENT]
    return limit, inf if job[t.PREEMPTIBLE] else quota


@compiled
def is_admitted_on_some_node(r: Room, w: Work, job: Array, with_room: bool) -> bool:
    """Whether one replica is, if its charge depends on its node. `with_room`, it must also fit there as things are."""
    request, depends = job[t.REQUEST], r.requests[job[t.REQUEST], rq.INFO, rq.SHARED_CPU] > 0
    for column in range(w.columns.shape[1]):
        depends |= r.requests[request, rq.UNIT, column] != rq.FIXED
    if not depends:
        return True
    for column in range(w.columns.shape[1]):
        limit, quota = _left(w, job, column, with_room)
        w.columns[t.LEFT, column] = max(min(limit, quota), 0)
    for step in range(-1, len(r.nodes)):
        node = step if step >= 0 else r.known[request, t.FITTED_ON]
        is_admitted = room.suits(r, request, node) and _is_within_what_is_left(r, w, request, r.kind_of[node])
        if is_admitted and (not with_room or room.count_on(r, request, node, t.ACTUAL, 1)):
            return True
    return False


@compiled
def _is_within_what_is_left(r: Room, w: Work, request: int, kind: int) -> bool:
    for column in range(w.columns.shape[1]):
        amount, unit = float(r.requests[request, rq.AMOUNT, column]), r.requests[request, rq.UNIT, column]
        size, cores = r.kinds[kind, rq.EMPTY, column], r.kinds[kind, rq.OTHER, rq.POOL_CORES]
        if column == CPU and cores and r.requests[request, rq.INFO, rq.SHARED_CPU]:
            size, amount = min(size, cores), amount * MILLI / max(r.kinds[kind, rq.OTHER, rq.OVERCOMMIT], MILLI)
        if unit == rq.PERCENT:
            amount *= size / HUNDRED_PERCENT
            amount = amount // MILLI * MILLI if column == GPU and amount > MILLI else amount
        elif unit == rq.IF_OFFERED:
            amount *= r.kinds[kind, rq.OFFERED, column]
        elif unit != rq.FIXED:
            whole = r.kinds[kind, rq.OTHER, rq.GPU_BYTES] if unit == rq.BYTES_OF_A_GPU else HUNDRED_PERCENT
            amount *= MILLI / max(whole, 1)
        if (
            amount * t.ALMOST - _ROUNDING * (amount != r.requests[request, rq.AMOUNT, column])
            > w.columns[t.LEFT, column]
        ):
            return False
    return True


@compiled
def lowest_over_its_limit(r: Room, w: Work, job: Array) -> int:
    """The first queue on the job's path whose limit it would exceed where it is charged least, or else the root."""
    queue: int = job[t.LEAF]
    while queue != t.ROOT and is_within_limit(r, w, job, queue, False):
        queue = w.tree[queue, t.PARENT]
    return queue


@compiled
def is_within_limit(r: Room, w: Work, job: Array, queue: int, with_freed: bool) -> bool:
    for column in range(w.columns.shape[1] if queue != t.ROOT else 0):
        need = least_charge(r, w, job, column) * t.ALMOST
        if need and need - w.columns[t.FREED, column] * with_freed > w.queues[queue, t.LEFT_OF_LIMIT, column]:
            return False
    return True


@compiled
def is_below(w: Work, leaf: int, queue: int) -> bool:
    while leaf != queue and leaf != t.ROOT:
        leaf = w.tree[leaf, t.PARENT]
    return leaf == queue


@compiled
def freed_by(w: Work, run: int, column: int) -> int:
    """What the run is charged. A share of GPU memory frees up to a thousandth more."""
    charge: int = w.runs[run, t.RUN_FIELDS + w.columns.shape[1] + column]
    return charge + int(column == GPU and w.columns[t.VARIES, GPU] > 0)


@compiled
def add_to_freed(w: Work, run: int) -> None:
    for column in range(w.columns.shape[1]):
        w.columns[t.FREED, column] += freed_by(w, run, column)
