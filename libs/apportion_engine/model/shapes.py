"""What makes jobs interchangeable, so that the scheduler looks at one of them and not at a million."""

from typing import NamedTuple

from apportion.amounts import GPU, GPU_MEMORY
from apportion_engine.model.queues import Queue
from apportion_engine.model.requests import varying_resources
from apportion_engine.records.values import CLASS_LABEL, Request


class Shape:
    """A request, and how many jobs make it. `gangs` counts those that need several replicas, by that number."""

    __slots__ = ("classes", "gangs", "jobs", "request", "varying", "wants_gpus")

    def __init__(self, request: Request) -> None:
        self.request, self.varying = request, varying_resources(request)
        self.wants_gpus = any(name in (GPU, GPU_MEMORY) for name, _ in request.amounts)
        self.classes = dict(request.require).get(CLASS_LABEL)  # None if it accepts any.
        self.jobs = 0
        self.gangs: dict[int, int] = {}

    @property
    def only_class(self) -> str | None:
        return self.classes[0] if self.classes and not self.classes[1:] else None

    def prefers(self, gpu_class: str | None) -> bool:
        return gpu_class in dict(self.request.prefer).get(CLASS_LABEL, ())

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
    user: str
    is_running: bool  # Then its user's cap on running jobs does not apply to it.

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for keys that have the same victims. They differ only in their times, or in users without caps."""
        return *self[:5], self.queue.user_caps and (self.user, self.is_running)


KeysByUser = dict[tuple[Queue, str], list[SchedulingKey]]
"""For each leaf and user: the keys by the rank of their first jobs, the best last."""
