"""What `plan`, `get` and `history` report. Amounts are plain numbers: threads, devices, bytes, bits a second, units."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from pydantic import Field

from apportion.cluster import CpuMode
from apportion.model import OR_NEWER, Output

Numbers = dict[str, int | float]
JobOutcome = Literal["succeeded", "failed", "cancelled"]
JobState = Literal["pending", "starting", "running", "stopping", JobOutcome]
AllocationState = Literal["reserved", "starting", "running", "stopping", "ended"]
AllocationOutcome = Literal[JobOutcome, "evicted", "moved", "lost", "released"]
NodeState = Literal["ready", "pressured", "cordoned", "draining", "silent", "lost"]
ReservationState = Literal["upcoming", "active"]
Rule = Literal[
    "allocate",
    "consolidate",
    "reclaim",
    "inQuotaReclaim",
    "preempt",
    "brokenGang",
    "drain",
    "reservation",
    "backfill",
    "requeue",
]

_EPOCH = datetime.fromtimestamp(0, UTC)
GPU_HOUR = 3_600_000_000
"""In the unit of past usage: thousandths of a GPU, times milliseconds."""


def moment(unix_ms: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=unix_ms)


class ReplicaView(Output):
    node: str
    gpus: list[int]
    cpu_mode: CpuMode


class JobView(Output):
    """`expected_start` is null unless the job waits and its start can be known. In a plan it is in seconds from now.

    `jobs_ahead` counts the waiting jobs of its queue that go before it, and is null unless the job is pending.
    """

    name: str
    queue: str
    state: JobState
    replicas: int
    running: list[ReplicaView]
    evicted: int
    moved: int
    reason: str | None
    expected_start: float | datetime | None = None
    jobs_ahead: int | None = None
    user: str | None = None
    member_of: str | None = None


class ArrayView(Output):
    """How many of an array's jobs are in each state. Those that are starting or stopping count as running."""

    indices: str
    parallel: int | None
    size: int
    pending: int
    running: int
    succeeded: int
    failed: int
    cancelled: int


class LiveJobView(JobView):
    """`expectedStart` is null unless the job waits and its start can be known, and `jobsAhead` unless it waits.

    `command` is null unless the job was asked for by name, by someone who may see it. Of all its measured attempts,
    `cpuSeconds` is the sum, `peakMemory` the highest, and `gpuUtilisation` the mean by GPU time, from 0 to 1.

    With `array`, it is a whole array, whose jobs have its name in `memberOf`. `run` counts the runs of its name.
    """

    expected_start: datetime | None = None
    priority: int
    resources: dict[str, int | float | str]
    exit_code: int | None
    submitted_at: datetime
    ended_at: datetime | None
    submitted_by: str | None = None
    cancelled_by: str | None = None
    command: list[str] | None = None
    time_limit_seconds: float | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    gpu_utilisation: float | None = None
    array: ArrayView | None = None
    paused_by: str | None = None
    run: int = 1


class GpuClassView(Output):
    """A queue's GPUs of one class. A `quota` or `limit` of null is unlimited."""

    quota: int | float | None
    limit: int | float | None
    allocated: int | float
    requested: int | float
    fair_share: int | float


class UserView(Output):
    """One user's jobs in a leaf queue: what they hold, and how many run and wait."""

    name: str
    allocated: Numbers
    running: int
    waiting: int
    used_gpu_hours: float | None = None


class QueueView(Output):
    """A resource that `quota` or `limit` does not name is unlimited.

    `usedGpuHours` is its past use with its children's, already faded. It is null unless its shard has a half-life.
    `gpuClasses` has every class for which some queue of its shard has terms. Only a leaf has `users`.
    `cappedGpus` is the part of the GPUs in `requested` that waits beyond the caps of `perUser`.
    """

    name: str
    parent: str | None
    shard: str
    priority: int
    quota: Numbers
    limit: Numbers
    allocated: Numbers
    requested: Numbers
    fair_share: Numbers
    used_gpu_hours: float | None = None
    gpu_classes: dict[str, GpuClassView] = Field(default_factory=dict)
    users: list[UserView] = Field(default_factory=list)
    capped_gpus: int | float = 0


class PoolView(Output):
    """A node's shared CPU pool. `booked` is the sum of the requests in it, and may reach `cores` times `overcommit`."""

    cores: int | float
    overcommit: float
    booked: int | float


class NodeView(Output):
    """`enforces` lists the limits that the node enforces, and how. Other resources are only accounted for.

    `reservation` names the one that has begun on the node, and `nextReservation` the first that is still to come.
    `reserved` has nothing to do with those: it is what nominated replicas will take once their victims have stopped.
    """

    name: str
    shard: str
    state: NodeState
    simulated: bool
    labels: dict[str, str]
    resources: Numbers
    allocated: Numbers
    replicas: int
    reserved: Numbers = Field(default_factory=dict)
    shared_cpu: PoolView | None = None
    enforces: dict[str, str] = Field(default_factory=dict)
    reason: str | None = None
    reservation: str | None = None
    next_reservation: str | None = None


class ReservationView(Output):
    """`nodes` are those that it names, or that have its labels at the moment. Without `queues`, it is maintenance."""

    name: str
    state: ReservationState
    start: datetime = Field(alias="from")
    until: datetime
    nodes: list[str]
    require: dict[str, list[str]]
    queues: list[str]


class Eviction(Output):
    """Why replicas of a job were stopped. `for_job` is the preemptor. The time lost is null if their age is unknown."""

    job: str
    replicas: list[int]
    moved: bool
    rule: Rule
    for_job: str | None
    lost_gpu_seconds: float | None
    message: str


class PlanView(Output):
    """`jobs` has each job of an array, with the array's name in `memberOf`. `arrays` counts them, by that name."""

    jobs: list[JobView] = Field(default_factory=list)
    queues: list[QueueView] = Field(default_factory=list)
    nodes: list[NodeView] = Field(default_factory=list)
    evictions: list[Eviction] = Field(default_factory=list)
    arrays: dict[str, ArrayView] = Field(default_factory=dict)


class UsageView(Output):
    """What was allocated in a period. It has only the keys that were asked for. `class` is null on nodes without one.

    Of the GPU hours, evictions threw away `lostGpuHours`. `idleGpuHours` is the unused part of `measuredGpuHours`,
    which are those of the attempts whose utilisation is known.
    """

    user: str | None = None
    queue: str | None = None
    gpu_class: str | None = Field(default=None, alias="class")
    gpu_hours: float
    cpu_hours: float
    lost_gpu_hours: float
    idle_gpu_hours: float
    measured_gpu_hours: float


class AllocationView(ReplicaView):
    """One attempt to run one replica. `gpuClass` is the `class` that its node had when it was placed.

    `cpuSeconds`, `peakMemory` and `gpuUtilisation`, a mean from 0 to 1, are null unless its node has measured them.
    `run` says which run of its job's name it belongs to, counted from 1.
    """

    id: int
    job: str
    queue: str
    replica: int
    resources: Numbers
    state: AllocationState
    outcome: AllocationOutcome | None
    exit_code: int | None
    rule: Annotated[Rule, OR_NEWER] | None
    for_job: str | None
    lost_gpu_seconds: float | None
    reason: str | None
    placed_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    submitted_by: str | None = None
    user: str | None = None
    gpu_class: str | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    gpu_utilisation: float | None = None
    run: int = 1
