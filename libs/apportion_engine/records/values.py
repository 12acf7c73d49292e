"""Small immutable values that are sent in the log and stored in Postgres."""

from msgspec import Struct, field

from apportion.amounts import MILLI
from apportion.cluster import Order

Selector = tuple[tuple[str, tuple[str, ...]], ...]
"""Node labels, each with the values that it may have: `(("zone", ("a", "b")),)`."""

Amount = tuple[int, bool]
"""As `apportion.amounts.Amount`: the value, and whether it is a percentage."""

CLASS_LABEL = "class"

WEIGHT_ONE = 10**9
"""A queue's weight of 1. Weights are integers, so that every machine computes the same shares."""

PART_SHIFT = 40
WHOLE_GPU = MILLI << PART_SHIFT
"""What is left of one GPU is counted in parts, of which a thousandth has 2**40.

Queues count thousandths, which are too coarse to say what fits: 8Gi of 24Gi is neither 333 nor 334. A part is far less
than a byte of GPU memory. So with shares rounded down to parts, three of 8Gi fit in 24Gi, and one byte more does not.
"""


def nearest_thousandths(parts: int) -> int:
    return (parts + (1 << PART_SHIFT - 1)) >> PART_SHIFT


class Record(Struct, array_like=True, frozen=True, gc=False):
    """Encoded as an array, so a field may be renamed freely. A new field goes last, and has a default."""


class Request(Record, frozen=True):
    """What one replica asks for. Jobs with equal requests have the same shape.

    Each of `defaults` applies only on a node that offers that resource.
    """

    amounts: tuple[tuple[str, Amount], ...]
    shared_cpu: bool
    require: Selector
    prefer: Selector
    has_command: bool
    defaults: tuple[tuple[str, Amount], ...] = ()


class AllocatedResources(Record, frozen=True):
    """A request as it resolves on one node: `gpu: 50%` of 8 GPUs becomes 4,000 thousandths.

    `pool` is the CPU that the replica books in the node's shared pool, or None if it has dedicated cores.
    `extra_parts` is what its `gpuMemory` takes of its GPU beyond the thousandths in `amounts`; see `WHOLE_GPU`.
    """

    amounts: tuple[tuple[str, int], ...]
    pool: int | None = None
    extra_parts: int = 0


class QueueBounds(Record, frozen=True):
    """A queue's settings for one resource."""

    quota: Amount
    limit: Amount
    floor: Amount
    weight: int


class UserCaps(Record, frozen=True):
    """A queue's `perUser`. The ledger enforces `waiting` when a job is submitted, so that is not here."""

    resources: dict[str, Amount]
    running: int | None


class QueueSpec(Record, frozen=True):
    name: str
    parent: str | None
    priority: int
    min_runtime_ms: int | None
    bounds: dict[str, QueueBounds]
    order: Order | None = None
    shrinks_for_waiting: bool | None = None
    per_user: UserCaps | None = None
    gpu_classes: dict[str, QueueBounds] = field(default_factory=dict)
    max_priority: int | None = None  # Only `explain` reads these two. The ledger enforces them.
    max_time_limit_ms: int | None = None


class ReservationSpec(Record, frozen=True, cache_hash=True):
    """Its nodes are those that it names, if it names any, and that have the labels that it requires."""

    name: str
    nodes: tuple[str, ...]
    require: Selector
    from_ms: int
    until_ms: int
    queues: tuple[str, ...]


class Hardware(Record, frozen=True):
    """Everything about a node that decides how a request resolves there. `overcommit` is in thousandths.

    `failed_gpus` keep their device numbers, and are not counted in `resources`.
    """

    resources: tuple[tuple[str, int], ...]
    gpu_memory: int
    pool_cores: int
    overcommit: int
    failed_gpus: tuple[int, ...] = ()
