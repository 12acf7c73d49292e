"""The entries of a shard's log. A `State` changes only by these, and a snapshot is a list of them."""

from typing import Literal

from msgspec import Struct

from apportion.cluster import InQuotaReclaim, Placement
from apportion.views import NodeState

Selector = tuple[tuple[str, tuple[str, ...]], ...]
Amount = tuple[int, bool]  # As `apportion.amounts.Amount`: the value, and whether it is a percentage.
StopCause = Literal["evicted", "moved", "cancelled"]


class Record(Struct, array_like=True, frozen=True, gc=False):
    pass


class Request(Record, frozen=True):
    """What one replica asks for. Jobs with equal requests share a shape.

    The ledger stores it as a JSON array, so a new field goes last and has a default. Each of `defaults` is
    taken only on a node that offers the resource.
    """

    amounts: tuple[tuple[str, Amount], ...]
    shared_cpu: bool
    require: Selector
    prefer: Selector
    has_command: bool
    defaults: tuple[tuple[str, Amount], ...] = ()


class Holding(Record, frozen=True):
    """What one replica is charged on its node. In a shared pool, it books `pool` there instead of dedicated cores."""

    amounts: tuple[tuple[str, int], ...]
    pool: int | None = None


class Terms(Record, frozen=True):
    quota: Amount
    limit: Amount
    floor: Amount
    weight: int


class QueueSpec(Record, frozen=True):
    name: str
    parent: str | None
    priority: int
    min_runtime_ms: int | None
    terms: dict[str, Terms]


class Hardware(Record, frozen=True):
    """All of a node that decides a replica's holding there. `overcommit` is in thousandths.

    `failed_gpus` keep their numbers among the devices, and are not counted in `resources`.
    """

    resources: tuple[tuple[str, int], ...]
    gpu_memory: int
    pool_cores: int
    overcommit: int
    failed_gpus: tuple[int, ...] = ()


class Tagged(Record, frozen=True, tag=True):
    pass


class Configured(Tagged, frozen=True):
    """The shard's settings and all its queues, in file order."""

    in_quota_reclaim: InQuotaReclaim
    placement: Placement
    min_runtime_ms: int
    hold_after_ms: int
    queues: list[QueueSpec]
    max_grace_ms: int = 3_600_000


class NodeSet(Tagged, frozen=True):
    name: str
    hardware: Hardware
    labels: dict[str, str]
    state: NodeState
    simulated: bool


class NodeRemoved(Tagged, frozen=True):
    name: str


class JobAdded(Tagged, frozen=True):
    """A lower id was submitted earlier. `done` lists the replicas that have succeeded."""

    id: int
    name: str
    queue: str
    priority: int
    preemptible: bool
    replicas: int
    minimum: int
    request: Request
    grace_ms: int
    retries: int
    waiting_since_ms: int
    done: tuple[int, ...] = ()


class JobsAdded(Tagged, frozen=True):
    """Many jobs, as `job_table` packs them. Each is like one of `kinds`, but for its id, name, queue and time."""

    kinds: list[JobAdded]
    names: bytes
    rows: bytes


class JobClosed(Tagged, frozen=True):
    """The job starts nothing more."""

    job: int


class Setback(Tagged, frozen=True):
    """The job starts nothing before `until_ms`. `strikes` counts its recent short attempts, failed or lost."""

    job: int
    failures: int
    strikes: int
    until_ms: int | None


class Held(Tagged, frozen=True):
    """Room, as (node, devices, holding), that no other job may start in. It is still in use, and is not charged."""

    job: int
    places: tuple[tuple[str, tuple[int, ...], Holding], ...]
    until_ms: int


class Lifted(Tagged, frozen=True):
    """The job's hold, if it has one, is over."""

    job: int
    lapsed_at_ms: int | None = None


class JobRemoved(Tagged, frozen=True):
    job: int


class Placed(Tagged, frozen=True):
    """A reserved allocation is charged at once, but starts only when it is launched."""

    id: int
    job: int
    replica: int
    node: str
    gpus: tuple[int, ...]
    holding: Holding
    at_ms: int
    reserved: bool = False


class Launched(Tagged, frozen=True):
    allocation: int
    at_ms: int


class Stopping(Tagged, frozen=True):
    allocation: int
    at_ms: int
    cause: StopCause
    for_job: int | None = None


class Overdue(Tagged, frozen=True):
    """A stopping allocation has outlasted its grace period, and its room is no longer counted on."""

    allocation: int


class Released(Tagged, frozen=True):
    allocation: int
    at_ms: int
    succeeded: bool = False


class Rebounded(Tagged, frozen=True):
    """What the damping remembers, by job id. Only a snapshot has it: in the log it follows from the evictions."""

    ousted: tuple[int, ...]
    rebounds: tuple[tuple[int, int], ...]
    made_way: tuple[tuple[int, int], ...] = ()


JobChange = JobAdded | JobsAdded | JobClosed | Setback | Held | Lifted | JobRemoved
Change = Configured | NodeSet | NodeRemoved | JobChange | Placed | Launched | Stopping | Overdue | Released | Rebounded
