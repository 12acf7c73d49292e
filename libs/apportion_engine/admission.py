"""The two bounds on every start: limits, and the quota for non-preemptible work."""

from typing import Literal, NamedTuple

from apportion_engine.columns import Charge
from apportion_engine.queues import Queue


class Breach(NamedTuple):
    bound: Literal["limit", "quota"]
    queue: Queue
    column: int


def breach(leaf: Queue, preemptible: bool, charge: Charge, replicas: int = 1) -> Breach | None:
    """The first bound that these replicas would pass, looking only at what they ask for."""
    for queue in leaf.path:
        for column, amount in charge:
            if not preemptible and queue.protected[column] + amount * replicas > queue.quota[column]:
                return Breach("quota", queue, column)
            if queue.allocated[column] + amount * replicas > queue.limit[column]:
                return Breach("limit", queue, column)
    return None
