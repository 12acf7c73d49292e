"""Why a job is not admitted: a limit, a quota that binds non-preemptible jobs, or a cap on its user."""

from bisect import bisect_left
from functools import partial

import numpy as np

from apportion.words import counted
from apportion_engine.model.columns import GPU, Columns
from apportion_engine.model.entities import Binding, Job, Node
from apportion_engine.model.free_resources import shift
from apportion_engine.model.layout import Cost, Fit
from apportion_engine.model.queues import UserCap
from apportion_engine.model.users import RUNNING
from apportion_engine.policy.admission import (
    ExceededBound,
    admitted_options,
    are_admitted,
    counted_by_cap,
    exceeded_at_most,
    exceeded_bound,
    exceeded_cap,
    usage_with_holds,
)
from apportion_engine.policy.class_rights import exceeded_in_every_class
from apportion_engine.records.values import nearest_thousandths
from apportion_engine.session import Session

_MAX_CLASSES_NAMED = 3


def why_not_admitted(session: Session, job: Job, fit: Fit) -> str | None:
    """None if there is a node on which it would be admitted."""
    columns, increment = session.state.columns, job.increment
    if exceeded_at_most(job, fit, increment) and (fit.uniform or not admitted_options(job, fit, increment).any()):
        cost = _cheapest(fit)
        if cap := exceeded_cap(job, cost.charge, increment):
            return _at_a_cap(columns, job, cap, dict(cost.charge).get(cap.column, 0) * increment)
        exceeded = exceeded_bound(job, cost.charge, increment, cost.extra_parts)
        assert exceeded
        return _over_a_bound(columns, job, cost, exceeded, None)
    by_class = list(exceeded_in_every_class(session, job).items())[:_MAX_CLASSES_NAMED]
    return ". Also, ".join(_over_a_bound(columns, job, fit.least, bound, name) for name, bound in by_class) or None


def _over_a_bound(columns: Columns, job: Job, cost: Cost, exceeded: ExceededBound, gpu_class: str | None) -> str:
    (bound, queue, column), (charge, extra_parts) = exceeded, cost
    allocated, non_preemptible = usage_with_holds(queue)

    def exactly(amount: int, parts: int) -> str:
        return columns.show(column, amount + (nearest_thousandths(parts) if column == GPU else 0))

    name = columns.name_in_class(column, gpu_class)
    needed = exactly(dict(charge)[column] * job.increment, extra_parts * job.increment)
    cause = f"it would exceed the {name} {bound} of queue {queue.name}. It needs {needed} {name}"
    with_holds = ", counting resources that are held for a job" if any(queue.held) else ""
    if bound == "limit":
        used, limit = exactly(allocated[column], queue.extra_parts), columns.show(column, queue.limit[column])
        return f"{cause}, and queue {queue.name} already uses {used} of its limit of {limit}{with_holds}"
    used = exactly(non_preemptible[column], queue.non_preemptible_extra_parts)
    quota, within = columns.show(column, queue.for_non_preemptible[column]), "the quota of"
    if gpu_class and not queue.has_terms:
        within = "what the quotas of others leave to"
    return (
        f"{cause}, and non-preemptible jobs must stay within {within} queue {queue.name}, "
        f"where they already use {used} of {quota}{with_holds}"
    )


def _at_a_cap(columns: Columns, job: Job, cap: UserCap, needed: int) -> str:
    user, has = job.record.user, counted_by_cap(job, cap)
    with_holds = ", counting what is held for one of their jobs" * (has > counted_by_cap(job, cap, with_holds=False))
    allows = f"Queue {cap.queue.name} allows each user"
    if cap.column == RUNNING:
        most = counted(cap.most, "running job")
        return f"user {user} is at the perUser limit of running jobs. {allows} {most}, and {user} has {has}{with_holds}"
    name, show = columns.names[cap.column], partial(columns.show, cap.column)
    return (
        f"it would exceed the perUser {name} limit of user {user}. It needs {show(needed)} {name}. "
        f"{allows} {show(cap.most)}, and {user} has {show(has)}{with_holds}"
    )


def _cheapest(fit: Fit) -> Cost:
    """That of the footprint that costs least, by the first resource that differs."""
    if uniform := fit.uniform:
        return Cost(uniform.charge, uniform.extra_parts)
    resolved = fit.on_kinds()
    first = np.lexsort((resolved.extra_parts[resolved.possible], *resolved.charge[resolved.possible].T[::-1]))[0]
    kind, is_dedicated = np.argwhere(resolved.possible)[first].tolist()
    footprint = fit.options(kind)[-is_dedicated]
    return Cost(footprint.charge, footprint.extra_parts)


def count_admitted(session: Session, job: Job, fit: Fit, nodes: list[Node]) -> int:
    """How many replicas fit on these nodes within the queues' bounds, if those that are charged least go first."""
    classes = (None, *session.state.classes.accepted_by(job))
    exceeded = next(filter(None, (exceeded_at_most(job, fit, job.increment, it) for it in classes)), None)
    if not exceeded:
        return job.increment
    free_on, bindings = {node: node.free.copy() for node in nodes}, list[Binding]()
    options = [(footprint, node) for node in nodes for footprint in fit.options_on(node)]
    for footprint, node in sorted(options, key=lambda option: dict(option[0].charge).get(exceeded.column, 0)):
        free, one = free_on[node], list[Binding]([(node, footprint, ())])
        room = range(1, min(footprint.count_in(free, node.devices), job.increment - len(bindings)) + 1)
        for _ in range(bisect_left(room, True, key=lambda count: not are_admitted(job, bindings + one * count))):
            shift(free, node.devices, footprint, (), -1)
            bindings += one
    return len(bindings)
