"""The two bounds on every start: limits, and the quota for non-preemptible work."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from apportion_engine.model.backlog import Group
from apportion_engine.model.columns import UNBOUNDED, Charge, Footprint, plus
from apportion_engine.model.jobs import Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.state import State


class Breach(NamedTuple):
    bound: Literal["limit", "quota"]
    queue: Queue
    column: int


def breach(leaf: Queue, preemptible: bool, charge: Charge, replicas: int = 1, *, holds: bool = True) -> Breach | None:
    """The first bound that these replicas would pass, looking only at what they ask for."""
    for queue in leaf.path:
        allocated, protected = with_holds(queue) if holds and queue.promised else (queue.allocated, queue.protected)
        for column, amount in charge:
            if not preemptible and protected[column] + amount * replicas > queue.quota[column]:
                return Breach("quota", queue, column)
            if allocated[column] + amount * replicas > queue.limit[column]:
                return Breach("limit", queue, column)
    return None


def admitted_groups(state: State, leaf: Queue) -> list[Group]:
    """Those of the leaf's groups that could pass its bounds. They are sifted again only when those have moved."""
    layout, groups = state.layout, state.backlog.by_leaf[leaf].values()
    under_limits, under_quotas = [], []
    for queue in leaf.path:
        for column in queue.bounded:
            under_quotas.append(queue.quota[column] - queue.protected[column])
            if queue.limit[column] < UNBOUNDED:
                under_limits.append(queue.limit[column] - queue.allocated[column])
    room, known = (under_limits, under_quotas), state.backlog.admitted.get(leaf)
    if known is None or known[0] != room:
        admitted = [
            group
            for group in groups
            if (group.need.preemptible and not under_limits)
            or not breach(
                leaf, group.need.preemptible, layout.fit(group.need.shape).cheapest, group.need.step, holds=False
            )
        ]
        known = state.backlog.admitted[leaf] = room, admitted
    return known[1]


def cheapest_first(job: Job, footprints: Collection[Footprint], replicas: int) -> list[Footprint]:
    """By what they cost of a resource in which so many replicas could pass a bound. Nothing if there is none."""
    breaches = (breach(job.queue, job.preemptible, each.charge, replicas) for each in footprints)
    if found := next(filter(None, breaches), None):
        return sorted(footprints, key=lambda each: dict(each.charge).get(found.column, 0))
    return []


def with_holds(queue: Queue) -> tuple[list[int], list[int]]:
    """What counts against its limit, and against its quota for non-preemptible work."""
    allocated, protected = queue.allocated, queue.protected
    for charge, preemptible in queue.promised.values():
        allocated, protected = plus(allocated, charge), protected if preemptible else plus(protected, charge)
    return allocated, protected
