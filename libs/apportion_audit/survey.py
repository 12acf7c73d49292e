"""What is known of a cluster. Amounts are thousandths of a GPU, and None is unknown unless a comment says otherwise."""

from dataclasses import dataclass, field
from datetime import datetime

from apportion.cluster import DEFAULT_SHARD
from apportion_audit.report import Series
from apportion_engine import State


@dataclass(slots=True)
class Past:
    """A queue over the window, its children included. All but `hours`, the time that was observed, are GPU hours."""

    hours: float
    allocated: float
    starved: float | None = None
    borrowed: float | None = None
    peak_requested: int | None = None


@dataclass(slots=True)
class Utilisation:
    """Of a leaf's own jobs. Over a window, `mean` is weighted by GPU time, and `hours` is the GPU time measured."""

    measured: int  # Of the GPUs that it holds now.
    mean: float
    hours: float | None = None
    by_job: dict[str, tuple[int, float]] = field(default_factory=dict)  # The GPUs measured now, and their recent mean.


@dataclass(slots=True)
class Account:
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
    mean_allocated: float | None = None  # From a source that has no `past`.
    utilisation: Utilisation | None = None
    past: Past | None = None


@dataclass(slots=True)
class Evictions:
    """Replicas that were stopped under one rule."""

    rule: str
    replicas: int
    queue: str | None = None
    lost_gpu_hours: float | None = None


@dataclass(slots=True)
class Survey:
    """Queue names are unique, and a parent is among the accounts of its child's shard. There is no cycle."""

    source: str
    accounts: list[Account]
    gpus: dict[str, int] = field(default_factory=dict)  # Usable ones, by shard, where known.
    states: dict[str, State] = field(default_factory=dict)  # By shard, where its jobs and nodes are known.
    now_ms: int = 0  # On the clock of those states.
    at: datetime | None = None
    since: datetime | None = None  # The start of the window, if there is one.
    knows_tree: bool = True  # If not, parents are listed beside their children, and nothing may be added up.
    is_kai: bool = False
    usage_over: str = ""  # The time that utilisation is a mean of, such as "over 7 days".
    evictions: list[Evictions] = field(default_factory=list)
    evictions_over: str = ""  # Such as "in the last 24 hours".
    history: list[Series] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)  # Sentences: what the source could not tell, and what would.
