"""The audit's output. Amounts are GPUs, and null is unknown, except that a null quota or limit is unlimited."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from math import floor
from typing import ClassVar, Literal

from pydantic import Field

from apportion.model import Output
from apportion.views import ReservationState, UserView

Gpus = int | float
BlockerKind = Literal[
    "otherRoom",
    "minRuntime",
    "notPreemptible",
    "constraints",
    "tooLarge",
    "bounds",
    "fairShare",
    "otherQueue",
    "outranked",
    "notLiable",
    "otherWork",
    "fragmentation",
    "reservation",
    "failing",
    "knownEnds",
    "classQuota",
]
CauseKind = Literal["capacity", "parentQuota", "parentLimit", "unlimitedQuota", "reservation", "fit", "unknown"]


class Finding(Output):
    """`message` starts with the finding in one short sentence. `details` support it, and `suggestion` is the remedy.

    `not_modelled` says what the input uses that the audit does not model, and that may change this finding.
    """

    label: ClassVar[str]

    shard: str | None
    message: str
    details: list[str] = Field(default_factory=list)
    not_modelled: list[str] = Field(default_factory=list)
    suggestion: str


class Victim(Output):
    """`gpus` go to the pair, out of the total that the job `loses`."""

    job: str
    queue: str
    gpus: Gpus
    loses: Gpus


class Blocker(Output):
    kind: BlockerKind
    gpus: Gpus
    message: str


class Pair(Finding):
    """`reclaimable` is null where no dry run was made. `gpu_class` is null unless the quotas are those of a class."""

    label = "Fairness violation"

    starved: str
    borrower: str
    gpus: Gpus
    reclaimable: Gpus | None
    victims: list[Victim]
    blockers: list[Blocker]
    gpu_class: str | None = None


class Unpaired(Finding):
    """`obtainable` is what a dry run gave the queue, or null where none was made."""

    label = "Starved"

    queue: str
    gpus: Gpus
    obtainable: Gpus | None
    kind: CauseKind
    cause: str
    gpu_class: str | None = None


class Holder(Output):
    user: str
    gpus: Gpus


class StarvedUser(Finding):
    """`holders` are the first few teammates who hold more than `equal_part`. A file has no `waited_seconds`."""

    label = "Starved user"

    queue: str
    user: str
    job: str
    allocated: Gpus
    equal_part: Gpus
    waited_seconds: float | None
    holders: list[Holder]


class Idle(Finding):
    label = "Idle GPUs"

    queue: str
    allocated: Gpus
    measured: Gpus
    usage: float
    recoverable: int


class IdleJob(Finding):
    """`usage` is the mean since it started. `age_seconds` is null if a file does not give it."""

    label = "Idle job"

    job: str
    queue: str
    user: str
    gpus: Gpus
    usage: float
    age_seconds: float | None


class Unused(Finding):
    label = "Unused quota"

    queue: str
    gpus: Gpus
    gpu_class: str | None = None


class Starvation(Finding):
    label = "Starved in the past"

    queue: str
    gpu_hours: float


class Activity(Finding):
    label = "Evictions"

    rule: str
    replicas: int
    lost_gpu_hours: float | None


class Reserved(Finding):
    """A reservation's part of one shard. `idle_gpus` is 0 until it has begun."""

    label = "Reservation"

    name: str
    state: ReservationState
    nodes: list[str]
    queues: list[str]
    gpus: Gpus
    idle_gpus: Gpus
    starts_in_seconds: float
    ends_in_seconds: float


class WindowView(Output):
    """GPU hours. `idle` is the part of the `measured` ones in which the GPU did no work."""

    allocated: float
    starved: float | None
    borrowed: float | None
    measured: float
    idle: float | None
    lost: float | None


class ClassRow(Output):
    """A queue's GPUs of one class. A job that accepts several classes counts in the `requested` of each."""

    quota: Gpus | None
    limit: Gpus | None
    allocated: Gpus | None
    requested: Gpus | None
    fair_share: Gpus | None
    starved: Gpus | None
    borrowed: Gpus | None
    unused_quota: Gpus | None


class QueueRow(Output):
    """`capped` is what waits beyond the caps of `perUser`, and is no part of `requested`. Only a leaf has `users`."""

    name: str
    display_name: str | None
    parent: str | None
    shard: str
    depth: int
    quota: Gpus | None
    limit: Gpus | None
    allocated: Gpus | None
    requested: Gpus | None
    fair_share: Gpus | None
    starved: Gpus | None
    below_fair_share: Gpus | None
    borrowed: Gpus | None
    over_fair_share: Gpus | None
    unused_quota: Gpus | None
    usage: float | None
    measured: Gpus
    mean_allocated: float | None
    peak_requested: Gpus | None
    gpu_hours: WindowView | None
    capped: Gpus = 0
    gpu_classes: dict[str, ClassRow] = Field(default_factory=dict)
    users: list[UserView] = Field(default_factory=list)


class ClassSize(Output):
    gpus: Gpus
    allocated: Gpus


class ShardRow(Output):
    """`measured` is the part of `allocated` whose utilisation is known."""

    name: str
    gpus: Gpus | None
    allocated: Gpus | None
    measured: Gpus
    gpu_classes: dict[str, ClassSize] = Field(default_factory=dict)


class Series(Output):
    """A queue's mean GPUs in each step of the window, from its start. A step that was not observed is null."""

    queue: str
    step_seconds: float
    allocated: list[float | None]
    requested: list[float | None]
    quota: list[float | None]


class Report(Output):
    """Each list of findings has the largest first, but `reservations` the earliest. `queues` is depth first."""

    source: str
    at: datetime | None
    since: datetime | None
    summary: str = ""
    pairs: list[Pair] = Field(default_factory=list)
    unpaired: list[Unpaired] = Field(default_factory=list)
    idle: list[Idle] = Field(default_factory=list)
    unused: list[Unused] = Field(default_factory=list)
    starvation: list[Starvation] = Field(default_factory=list)
    activity: list[Activity] = Field(default_factory=list)
    reservations: list[Reserved] = Field(default_factory=list)
    starved_users: list[StarvedUser] = Field(default_factory=list)
    idle_jobs: list[IdleJob] = Field(default_factory=list)
    unknown: list[str]
    shards: list[ShardRow]
    queues: list[QueueRow]
    history: list[Series]

    @property
    def unused_gpus(self) -> float:
        """All unused quota. If the children's quotas exceed their parent's, only the parent's counts."""
        below = defaultdict[str | None, float](int)
        for it in reversed(self.queues):
            unused = max(it.unused_quota or 0, below[it.name])
            below[it.parent] += unused if it.quota is None else min(unused, it.quota)
        return below[None]

    @property
    def recoverable_gpus(self) -> int:
        """From the idle queues, and from the idle jobs of the others."""
        queues = {it.queue: it.recoverable for it in self.idle}
        of_jobs = sum(it.gpus * (1 - it.usage) for it in self.idle_jobs if it.queue not in queues)
        return sum(queues.values()) + floor(round(of_jobs, 6))

    @property
    def sections(self) -> list[Sequence[Finding]]:
        """The lists of findings that are not empty."""
        kinds: list[Sequence[Finding]] = [
            *(self.pairs, self.unpaired, self.starved_users, self.reservations, self.idle, self.idle_jobs),
            *(self.unused, self.starvation, self.activity),
        ]
        return [findings for findings in kinds if findings]
