"""The two bounds on every start: limits, and the quota for non-preemptible work."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from apportion_engine.columns import Charge, Footprint, plus
from apportion_engine.jobs import Job
from apportion_engine.queues import Queue


class Breach(NamedTuple):
    bound: Literal["limit", "quota"]
    queue: Queue
    column: int


def breach(leaf: Queue, preemptible: bool, charge: Charge, replicas: int = 1) -> Breach | None:
    """The first bound that these replicas would pass, looking only at what they ask for."""
    for queue in leaf.path:
        allocated, protected = with_holds(queue) if queue.promised else (queue.allocated, queue.protected)
        for column, amount in charge:
            if not preemptible and protected[column] + amount * replicas > queue.quota[column]:
                return Breach("quota", queue, column)
            if allocated[column] + amount * replicas > queue.limit[column]:
                return Breach("limit", queue, column)
    return None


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
