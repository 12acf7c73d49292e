"""What a simulation reports. Times are seconds from its start, and amounts are GPUs."""

from datetime import datetime
from typing import Literal

from apportion.model import Output
from apportion.views import Eviction, JobOutcome


class Figures(Output):
    """The figures of a subtree or of a shard. The waits are null without jobs, and the real ones without a trace.

    A job has no wait if it was refused at its arrival, or was never free to start.
    """

    jobs: int
    succeeded: int
    failed: int
    cancelled: int
    waiting: int
    refused: int
    mean_wait_seconds: float | None
    p95_wait_seconds: float | None
    max_wait_seconds: float | None
    real_mean_wait_seconds: float | None
    real_p95_wait_seconds: float | None
    real_max_wait_seconds: float | None
    gpu_hours: float
    utilisation: float | None
    short_of_quota_gpu_hours: float
    evictions: int
    moves: int
    lost_gpu_hours: float


class Series(Output):
    """Each value lasts from its time until the next."""

    seconds: list[float]
    allocated: list[float]
    wanted: list[float]
    fair_share: list[float]


class QueueResult(Figures):
    name: str
    parent: str | None
    priority: int
    quota: float | None
    series: Series


class UserResult(Figures):
    name: str


class ShardResult(Figures):
    name: str
    gpus: float
    series: Series
    queues: list[QueueResult]
    users: list[UserResult]


class JobResult(Output):
    name: str
    queue: str
    user: str
    state: Literal["pending", "running", "refused", JobOutcome]
    arrived_at: float
    started_at: float | None
    ended_at: float | None
    wait_seconds: float
    has_wait: bool
    reason: str | None
    expected_start: float | None
    jobs_ahead: int | None
    real_wait_seconds: float | None
    real_name: str | None


class TimedEviction(Eviction):
    at: float
    queue: str


class Run(Output):
    """`as_written` says that the files have these settings already, and `cut_short` that more would have happened."""

    label: str
    settings: dict[str, str]
    as_written: bool
    cut_short: bool
    shards: list[ShardResult]
    jobs: list[JobResult]
    evictions: list[TimedEviction]


class TraceSummary(Output):
    """`start` is when its first job arrived, if it has dates. `skipped` counts lines by their cause."""

    format: Literal["swf", "sacct"]
    jobs: int
    start: datetime | None
    skipped: dict[str, int]
    notes: list[str]


class Simulation(Output):
    seconds: float
    runs: list[Run]
    trace: TraceSummary | None = None
