"""Admission: the bounds that every start must respect, in the job's queue and in each of its ancestors.

- Nothing may take a queue above its `limit`.
- Non-preemptible jobs together must stay within its `quota`, since what they use can never be taken back.
- The same two hold for each GPU class that the queue names, on the nodes of that class. Without terms for a
  class, non-preemptible jobs must stay within what the quotas of other queues leave of it.
- No user may exceed a cap of `perUser`. No job is evicted to make room under such a cap.

So in a queue with a quota of 4 GPUs and a limit of 8, a fifth GPU is admitted only for a preemptible job, and a ninth
for nobody. Resources that are held for a job count as used.

Shares of GPU memory count exactly here. 1Gi of 80Gi is charged as 0.012, by which a limit of 1 would admit 83.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from operator import add, sub
from typing import Literal, NamedTuple

import numpy as np

from apportion.amounts import MAX_AMOUNT
from apportion_engine.arrays import Flags
from apportion_engine.model.columns import GPU, UNBOUNDED, Charge, Footprint, total
from apportion_engine.model.entities import Binding, Job, Node
from apportion_engine.model.layout import Cost, Fit
from apportion_engine.model.queues import Queue, UserCap
from apportion_engine.model.users import RUNNING
from apportion_engine.records.values import PART_SHIFT

Usage = Callable[[Queue], tuple[list[int], list[int]]]
"""As `usage_with_holds`."""


class ExceededBound(NamedTuple):
    bound: Literal["limit", "quota", "perUser"]
    queue: Queue
    column: int


def exceeded_bound(
    job: Job, charge: Charge, replicas: int = 1, extra_parts: int = 0, usage: Usage | None = None
) -> ExceededBound | None:
    """The first bound that so many more replicas would exceed. Resources that they do not use are not checked."""
    if job.queue.user_caps and (cap := exceeded_cap(job, charge, replicas)):
        return ExceededBound("perUser", cap.queue, cap.column)
    return _exceeded_in(job.queue.path, job.record.preemptible, charge, replicas, extra_parts, usage)


def exceeded_in_class(
    job: Job, gpu_class: str | None, cost: Cost, replicas: int = 1, usage: Usage | None = None
) -> ExceededBound | None:
    """The same for the bounds of a class. Its `queue` is the class's copy."""
    if gpu_class is None:
        return None
    queues = bounding_in_class(job, gpu_class)
    return _exceeded_in(queues, job.record.preemptible, cost.charge, replicas, cost.extra_parts, usage)


def bounding_in_class(job: Job, gpu_class: str) -> list[Queue]:
    """The class's copies of those of the job's queues that name it. If none does, that of its leaf."""
    if not (leaf := job.queue.by_class.get(gpu_class)):
        return []
    return [it for it in leaf.path if gpu_class in it.spec.gpu_classes] if leaf.has_terms else [leaf]


def is_admitted_on(job: Job, node: Node, footprint: Footprint, replicas: int = 1) -> bool:
    """By every bound, those of the node's class included."""
    charge, extra_parts = footprint.charge, footprint.extra_parts
    if exceeded_bound(job, charge, replicas, extra_parts):
        return False
    return not (job.queue.by_class and exceeded_in_class(job, node.gpu_class, Cost(charge, extra_parts), replicas))


def are_admitted(job: Job, bindings: list[Binding], usage: Usage | None = None) -> bool:
    """As `is_admitted_on`, for several replicas together."""
    charge, extra_parts = _cost_of([footprint for _, footprint, _ in bindings])
    if exceeded_bound(job, charge, 1, extra_parts, usage):
        return False
    by_class = costs_by_class(bindings) if job.queue.by_class else {}
    return not any(exceeded_in_class(job, name, cost, 1, usage) for name, cost in by_class.items())


def costs_by_class(bindings: Iterable[Binding]) -> dict[str | None, Cost]:
    footprints = defaultdict[str | None, list[Footprint]](list)
    for node, footprint, _ in bindings:
        footprints[node.gpu_class].append(footprint)
    return {name: _cost_of(them) for name, them in footprints.items()}


def _cost_of(footprints: Collection[Footprint]) -> Cost:
    return Cost(total(it.charge for it in footprints), sum(it.extra_parts for it in footprints))


def _exceeded_in(
    queues: Iterable[Queue], preemptible: bool, charge: Charge, replicas: int, extra_parts: int, usage: Usage | None
) -> ExceededBound | None:
    for queue in queues:
        if preemptible and not queue.has_limit:
            continue
        allocated, non_preemptible = (usage or usage_with_holds)(queue)
        for column, amount in charge:
            to_quota = to_limit = amount * replicas
            if column == GPU and (extra_parts or queue.extra_parts):
                to_quota += _rounded_up(queue.non_preemptible_extra_parts + extra_parts * replicas)
                to_limit += _rounded_up(queue.extra_parts + extra_parts * replicas)
            if not preemptible and non_preemptible[column] + to_quota > queue.for_non_preemptible[column]:
                return ExceededBound("quota", queue, column)
            if allocated[column] + to_limit > queue.limit[column]:
                return ExceededBound("limit", queue, column)
    return None


def exceeded_cap(job: Job, charge: Charge, replicas: int, with_holds: bool = True) -> UserCap | None:
    """The first cap of its user that so many more replicas would exceed."""
    amounts = dict(charge)
    for cap in job.queue.user_caps:
        more = int(not job.active) if cap.column == RUNNING else amounts.get(cap.column, 0) * replicas
        # With no replicas, the question is whether those that it has are within the caps.
        applies = more or (not replicas and (cap.column == RUNNING or cap.column in amounts))
        if applies and counted_by_cap(job, cap, with_holds) + more > cap.most:
            return cap
    return None


def counted_by_cap(job: Job, cap: UserCap, with_holds: bool = True) -> int:
    """What the job's user has already. The job's own hold does not count."""
    load = cap.queue.users[job.record.user]
    holds = (charge for holder, charge in load.holds.items() if holder != job.id) if with_holds else ()
    return load.allocated[cap.column] + sum(dict(charge).get(cap.column, 0) for charge in holds)


def is_capped(job: Job, fit: Fit) -> bool:
    """Whether its user's caps keep the job from starting, wherever it would go and whichever holds gave way."""
    return bool(job.queue.user_caps) and exceeded_cap(job, fit.least.charge, job.increment, False) is not None


def _rounded_up(parts: int) -> int:
    return -(-parts >> PART_SHIFT)


def excess_over_limits(
    job: Job, cost: Cost, gpu_class: str | None, with_holds: bool = False
) -> dict[tuple[Queue, int], int]:
    """By queue and column, how much other work must stop before the job's increment is within every limit.

    GPUs are in parts. With a class, its limits count too, and that other work must be on its nodes.
    """
    (charge, extra_parts), replicas, excesses = cost, job.increment, dict[tuple[Queue, int], int]()
    for real, queue in ((it, terms) for it in job.queue.path for terms in (it, it.in_class(gpu_class))):
        for column, amount in charge:
            excess = queue.allocated[column] + with_holds * queue.held[column] + amount * replicas - queue.limit[column]
            if column == GPU:
                excess = (excess << PART_SHIFT) + queue.extra_parts + extra_parts * replicas
            if excess > excesses.get((real, column), 0):
                excesses[real, column] = excess
    return excesses


def exceeded_at_least(job: Job, fit: Fit, gpu_class: str | None = None) -> ExceededBound | None:
    """The first bound that its next increment would exceed even where it is charged least."""
    charge, extra_parts = fit.least
    exceeded = exceeded_bound(job, charge, job.increment, extra_parts)
    return exceeded or exceeded_in_class(job, gpu_class, fit.least, job.increment)


def exceeded_at_most(job: Job, fit: Fit, replicas: int, gpu_class: str | None = None) -> ExceededBound | None:
    """The first bound that so many replicas would exceed where they are charged most."""
    charge, extra_parts = fit.most
    return exceeded_bound(job, charge, replicas, extra_parts) or exceeded_in_class(job, gpu_class, fit.most, replicas)


def admitted_options(job: Job, fit: Fit, replicas: int, gpu_class: str | None = None) -> Flags:
    """`exceeded_bound` for every [kind, option] of a shape at once: where so many replicas would exceed none."""
    resolved = fit.on_kinds()
    left = [UNBOUNDED] * len(job.queue.allocated)  # GPUs are in parts.
    for queue in (*job.queue.path, *(bounding_in_class(job, gpu_class) if gpu_class else ())):
        allocated, non_preemptible = usage_with_holds(queue)
        bounds = [(queue.limit, allocated, queue.extra_parts)]
        if not job.record.preemptible:
            bounds.append((queue.for_non_preemptible, non_preemptible, queue.non_preemptible_extra_parts))
        for bound, used, extra_parts in bounds:
            here = list(map(sub, bound, used))
            here[GPU] = (here[GPU] << PART_SHIFT) - extra_parts
            left = list(map(min, left, here))
    for cap in job.queue.user_caps:
        of_cap = cap.most - counted_by_cap(job, cap)
        if cap.column == GPU:  # Like the cap itself, this leaves out a share's extra parts.
            left[GPU] = min(left[GPU], ((of_cap // replicas + 1 << PART_SHIFT) - 1) * replicas)
        elif cap.column != RUNNING:
            left[cap.column] = min(left[cap.column], of_cap)
        elif of_cap <= 0 and not job.active:
            return np.zeros_like(resolved.possible)
    most = [max(amount, 0) // replicas for amount in left]
    most[GPU], most_extra_parts = divmod(most[GPU], 1 << PART_SHIFT)
    charge, gpus = resolved.charge, resolved.charge[..., GPU] + (resolved.extra_parts > most_extra_parts)
    within = np.array([min(amount, MAX_AMOUNT) for amount in most])
    admitted: Flags = resolved.possible & (charge <= within).all(axis=-1) & (gpus <= within[GPU])
    return admitted


def usage_with_holds(queue: Queue) -> tuple[list[int], list[int]]:
    """What counts against the queue's limit, and what counts against its quota for non-preemptible jobs."""
    if not any(queue.held):
        return queue.allocated, queue.non_preemptible
    non_preemptible = list(map(add, queue.non_preemptible, queue.held_non_preemptible))
    return list(map(add, queue.allocated, queue.held)), non_preemptible
