"""What makes jobs interchangeable, so that the scheduler looks at one of them and not at a million."""

from typing import NamedTuple

from apportion_engine.model.queues import Queue
from apportion_engine.model.requests import varying_resources
from apportion_engine.records.values import Request


class Shape:
    """A request, and how many jobs make it. `gangs` counts those that need several replicas, by that number."""

    __slots__ = ("gangs", "jobs", "request", "varying")

    def __init__(self, request: Request) -> None:
        self.request, self.varying = request, varying_resources(request)
        self.jobs = 0
        self.gangs: dict[int, int] = {}

    def count(self, min_replicas: int, jobs: int) -> None:
        """So many jobs are added, or removed if that is negative."""
        self.jobs += jobs
        if min_replicas > 1 and (gangs := self.gangs.pop(min_replicas, 0) + jobs):
            self.gangs[min_replicas] = gangs


class SchedulingKey(NamedTuple):
    """Everything that decides whether a job's next increment fits. If one job with a key does not, none does."""

    shape: Shape
    queue: Queue
    increment: int
    min_remaining: int
    preemptible: bool
    time_limit_ms: int | None  # These three decide whether the job may use held or reserved room.
    grace_ms: int | None
    checkpoint_ms: int | None

    @property
    def without_times(self) -> tuple[object, ...]:
        return self[:5]
