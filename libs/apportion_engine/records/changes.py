"""The entries of a shard's log. A `State` changes only by these, and a snapshot is a list of them.

Each has a `tag`, which is its name on the wire. A class may be renamed; its tag stays.
"""

from typing import Literal

from msgspec import field

from apportion.cluster import InQuotaReclaim, Order, Placement
from apportion.views import NodeState
from apportion_engine.records.job_record import JobRecord
from apportion_engine.records.values import AllocatedResources, Hardware, QueueSpec, Record, ReservationSpec

StopCause = Literal["evicted", "moved", "cancelled"]


class Configured(Record, frozen=True, tag="Configured"):
    """The shard's settings and all its queues, in file order."""

    in_quota_reclaim: InQuotaReclaim
    placement: Placement
    min_runtime_ms: int
    hold_after_ms: int
    queues: list[QueueSpec]
    max_grace_ms: int = 3_600_000
    order: Order = "submitted"
    max_move_loss_ms: int | None = 3_600_000  # None is unlimited.
    usage_half_life_ms: int | None = None
    max_patience_ms: int = 4 * 3_600_000


class LeafRenamed(Record, frozen=True, tag="LeafRenamed"):
    """The leaf gets a name that no queue has, and keeps its jobs. The `Configured` that must follow gives it its place.

    That is how a queue with jobs gets children: its old name then belongs to their new parent.
    """

    old: str
    new: str


class ReservationsSet(Record, frozen=True, tag="ReservationsSet"):
    """All the reservations that had not ended at this time. Those whose `from_ms` is not after it have begun."""

    reservations: tuple[ReservationSpec, ...]
    at_ms: int

    @property
    def begun(self) -> tuple[ReservationSpec, ...]:
        return tuple(each for each in self.reservations if each.from_ms <= self.at_ms)


class UsageSet(Record, frozen=True, tag="UsageSet"):
    """Each queue's own past use up to this time, already faded, in thousandths of a GPU times milliseconds.

    `typical_run_ms` is how long the replicas that ended lately had run, faded in the same way. `by_user` divides
    each leaf's use among its users.
    """

    by_queue: dict[str, int]
    at_ms: int
    typical_run_ms: int = 0
    by_user: dict[str, dict[str, int]] = field(default_factory=dict)

    def of_user(self, leaf: str, user: str) -> int:
        return self.by_user[leaf].get(user, 0) if leaf in self.by_user else 0


class NodeSet(Record, frozen=True, tag="NodeSet"):
    """A node is added, or replaced."""

    name: str
    hardware: Hardware
    labels: dict[str, str]
    state: NodeState
    simulated: bool


class NodeRemoved(Record, frozen=True, tag="NodeRemoved"):
    name: str


class JobAdded(Record, frozen=True, tag="JobAdded"):
    """A job with a lower id was submitted earlier. `succeeded` lists the replicas that need not run again."""

    id: int
    name: str
    queue: str
    record: JobRecord
    waiting_since_ms: int
    succeeded: tuple[int, ...] = ()
    submitted_ms: int | None = None  # If that is not `waiting_since_ms`.


class JobTemplate(Record, frozen=True):
    """What several jobs in a `JobsAdded` have in common."""

    record: JobRecord
    succeeded: tuple[int, ...] = ()


class JobsAdded(Record, frozen=True, tag="JobsAdded"):
    """Many jobs at once, as `JobBatch` packs them."""

    templates: list[JobTemplate]
    names: bytes
    rows: bytes


class ArrayAdded(Record, frozen=True, tag="ArrayAdded"):
    """A job for each index, named NAME.INDEX. Their ids count up from `first_id`."""

    first_id: int
    name: str
    indices: tuple[int, ...]
    queue: str
    record: JobRecord
    at_ms: int


class JobChanged(Record, frozen=True, tag="JobChanged"):
    """Only its priority and its time limit may differ. A job changes its queue by being removed and added again."""

    job: int
    record: JobRecord


class Gated(Record, frozen=True, tag="Gated"):
    """These jobs start nothing, and are no demand, for this reason. With None they may start, and wait from `at_ms`."""

    jobs: tuple[int, ...]
    reason: str | None
    at_ms: int = 0


class Restarted(Record, frozen=True, tag="Restarted"):
    """The replicas of the job that had succeeded must run again."""

    job: int


class JobClosed(Record, frozen=True, tag="JobClosed"):
    """The job was cancelled or has failed, and starts no more replicas."""

    job: int


class JobRemoved(Record, frozen=True, tag="JobRemoved"):
    job: int


class Backoff(Record, frozen=True, tag="Setback"):
    """The job starts nothing before `until_ms`. With None, the pause is over and only the counts are kept.

    `failures` counts against the job's retries. `streak` counts its short attempts in a row, failed or lost, and sets
    the length of the next pause.
    """

    job: int
    failures: int
    streak: int
    until_ms: int | None


class HoldSet(Record, frozen=True, tag="Held"):
    """These (node, GPUs, resources) are kept for the job. What runs there now runs on. It replaces an earlier hold.

    `start_ms` is when they are free at the latest, if that is known. `lent_to` has the allocations that use them only
    until the job can start.
    """

    job: int
    placements: tuple[tuple[str, tuple[int, ...], AllocatedResources], ...]
    until_ms: int
    since_ms: int = 0
    start_ms: int | None = None
    lent_to: tuple[int, ...] = ()


class HoldLifted(Record, frozen=True, tag="Lifted"):
    """The job's hold, if it has one, is over. `expired_at_ms` is set if it ran out of time."""

    job: int
    expired_at_ms: int | None = None


class HoldsPaused(Record, frozen=True, tag="HoldsPaused"):
    """Until then the queue gets no hold that would keep room idle for an unknown time."""

    queue: str
    until_ms: int


class Placed(Record, frozen=True, tag="Placed"):
    """A new allocation. A nominated one is charged to its queue at once, but starts only when it is `Launched`."""

    id: int
    job: int
    replica: int
    node: str
    gpus: tuple[int, ...]
    resources: AllocatedResources
    at_ms: int
    nominated: bool = False
    end_ms: int | None = None  # Only in a snapshot, for a nominated one, whose latest end depends on what was stopping.


class Launched(Record, frozen=True, tag="Launched"):
    allocation: int
    at_ms: int


class Stopping(Record, frozen=True, tag="Stopping"):
    """The allocation is told to stop. `for_job` is the job that it is evicted or moved for."""

    allocation: int
    at_ms: int
    cause: StopCause
    for_job: int | None = None


class Overdue(Record, frozen=True, tag="Overdue"):
    """A stopping allocation has outlasted its grace period, so its resources no longer count as about to be free."""

    allocation: int


class Released(Record, frozen=True, tag="Released"):
    """The allocation has ended."""

    allocation: int
    at_ms: int
    succeeded: bool = False


class Damped(Record, frozen=True):
    """What `Damping` remembers of one job until `until_ms`. Only the last field outlasts that."""

    job: int
    until_ms: int = 0
    is_evicted: bool = False  # It was evicted, and has had no victims of its own since.
    evicted_for: tuple[int, ...] = ()
    counter_evictions: int = 0  # How often it has had victims after being evicted.
    counter_evictions_ever: int = 0


class DampingRestored(Record, frozen=True, tag="Rebounded"):
    """Only a snapshot has this. In the log, it follows from the `Stopping` entries."""

    jobs: tuple[Damped, ...]


class EndsRestored(Record, frozen=True, tag="EndsRestored"):
    """`Ends.recent`. Only a snapshot has this. In the log, it follows from the `Released` entries."""

    recent: tuple[tuple[int, str], ...]


class LastStartsRestored(Record, frozen=True, tag="LastStartsRestored"):
    """Each `Queue.last_starts`, by leaf. Only a snapshot has this. In the log, it follows from `Placed`."""

    by_leaf: dict[str, dict[str, tuple[int, int]]]


JobArrival = JobAdded | JobsAdded | ArrayAdded
JobChange = JobArrival | JobChanged | Gated | Restarted | JobClosed | JobRemoved | Backoff | HoldSet | HoldLifted
AllocationChange = Placed | Launched | Stopping | Overdue | Released
ShardChange = Configured | LeafRenamed | ReservationsSet | UsageSet | HoldsPaused | NodeSet | NodeRemoved
Change = ShardChange | JobChange | AllocationChange | DampingRestored | EndsRestored | LastStartsRestored
