"""The two bounds on every start: limits, and the quota for non-preemptible work."""

from typing import Literal, NamedTuple

from apportion_engine.columns import Charge, plus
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


def with_holds(queue: Queue) -> tuple[list[int], list[int]]:
    """What counts against its limit, and against its quota for non-preemptible work."""
    allocated, protected = queue.allocated, queue.protected
    for charge, preemptible in queue.promised.values():
        allocated, protected = plus(allocated, charge), protected if preemptible else plus(protected, charge)
    return allocated, protected
