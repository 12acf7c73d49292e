"""What is known of a cluster. Amounts are thousandths of a GPU, and None is unknown unless a comment says otherwise."""

from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from apportion.callers import OWNER, Caller
from apportion.cluster import DEFAULT_SHARD
from apportion.views import UserView
from apportion_audit.report import Series
from apportion_engine import State

# A label that the dry run of a KAI cluster gives to nodes, and requires of them, because MIG slices count as GPUs.
WHOLE_GPUS = "has-whole-gpus"


@dataclass(slots=True)
class WindowTotals:
    """A subtree over the window. `hours` is the time observed, and the next three fields are GPU hours."""

    hours: float
    allocated: float
    starved: float | None = None
    borrowed: float | None = None
    peak_requested: int | None = None


@dataclass(slots=True)
class Utilisation:
    """How busy a leaf's GPUs are. Over a window, `hours` is the GPU time measured, and `mean` is weighted by it."""

    measured: int  # How many of the GPUs that it uses now have a reading.
    mean: float
    hours: float | None = None
    by_job: dict[str, tuple[int, float]] = field(default_factory=dict)  # Each job's `measured` and recent `mean`.


@dataclass(slots=True)
class QueueInfo:
    """One queue. Its amounts include its children's."""

    name: str
    quota: int | None  # None is unlimited.
    allocated: int | None
    requested: int | None = None
    fair_share: int | None = None
    limit: int | None = None  # None is unlimited.
    parent: str | None = None
    shard: str = DEFAULT_SHARD
    display_name: str | None = None
    priority: int = 100
    weight: float = 1
    mean_allocated: float | None = None  # An estimate, for an input that has no `window`.
    utilisation: Utilisation | None = None
    window: WindowTotals | None = None
    capped: int = 0  # What waits beyond the caps of `perUser`. It is no part of `requested`.
    users: list[UserView] = field(default_factory=list)  # Only a leaf has any.


@dataclass(slots=True)
class ClassInfo:
    """A GPU class for which some queue has terms, as if its nodes were a cluster of their own."""

    queues: list[QueueInfo] = field(default_factory=list)
    gpus: dict[str, int] = field(default_factory=dict)
    on_unusable_nodes: Counter[str] = field(default_factory=Counter)


@dataclass(slots=True)
class JobUtilisation:
    """A running job. `mean` is since it started, and a file need not give its age."""

    job: str
    queue: str
    user: str
    gpus: int
    mean: float
    age_ms: int | None


@dataclass(slots=True)
class Evictions:
    """Replicas that were stopped under one rule."""

    rule: str
    replicas: int
    queue: str | None = None
    lost_gpu_hours: float | None = None


Effect = Literal["start", "evict", "job", "amounts", "capacity", "share", "utilisation"]
"""What a gap may change: whether pending jobs can start; whether running ones can be evicted; only the
explanation of a job; a queue's usage or demand; the shard's size; the division of the surplus; or how busy GPUs are."""


@dataclass(frozen=True, slots=True)
class Gap:
    """Something that the input uses and the audit does not model. Without a `queue`, it is about the whole shard."""

    effect: Effect
    sentence: str  # Its {} stands for the subjects of all gaps with this sentence.
    shard: str
    subject: str = ""
    queue: str | None = None
    jobs: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class EndedJob:
    queue: str
    user: str
    status: str


@dataclass
class Survey:
    """Queue names are unique, each parent is listed and is in its child's shard, and parents form no cycle."""

    source: str
    queues: list[QueueInfo]
    gpus: dict[str, int] = field(default_factory=dict)  # The usable GPUs of each shard whose size is known.
    unusable_nodes: dict[str, list[str]] = field(default_factory=dict)  # KAI's, by shard, each with its condition.
    on_unusable_nodes: Counter[str] = field(default_factory=Counter)  # By shard: GPUs in use that `gpus` leaves out.
    states: dict[str, State] = field(default_factory=dict)  # By shard, where its jobs and nodes are known.
    now_ms: int = 0  # On the clock of those states.
    at: datetime | None = None
    since: datetime | None = None  # The start of the window, if there is one.
    has_tree: bool = True  # If not, parents are listed beside their children, and nothing may be added up.
    is_kai: bool = False
    utilisation_period: str = ""  # The time that utilisation is a mean of, such as "over 7 days".
    evictions: list[Evictions] = field(default_factory=list)
    evictions_period: str = ""  # Such as "in the last 24 hours".
    history: list[Series] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)  # Notes on what the input lacks, and how to add it.
    gaps: list[Gap] = field(default_factory=list)
    jobs: list[JobUtilisation] = field(default_factory=list)  # Those whose GPUs are measured.
    classes: dict[str, ClassInfo] = field(default_factory=dict)
    gpu_class: str | None = None  # Only `in_class` sets it.
    ended: dict[str, EndedJob] = field(default_factory=dict)  # By name: a file's jobs and arrays that no state has.
    reader: Caller = OWNER  # Who asks. Whoever has a file can change all of it.

    def in_class(self, name: str | None) -> "Survey":
        """With the queues' figures, and the shards' sizes, in that class. With None it is the survey itself."""
        if name is None:
            return self
        it = self.classes[name]
        return replace(self, queues=it.queues, gpus=it.gpus, on_unusable_nodes=it.on_unusable_nodes, gpu_class=name)

    @property
    def is_for_an_admin(self) -> bool:
        return self.reader.role == "admin"
