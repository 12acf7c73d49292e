"""The arrays that the sieve's kernels work on."""

from enum import IntEnum
from typing import Any, NamedTuple

Array = Any


class Way(IntEnum):
    """How a job could get room. Each of the last five is one way of `actions/evict.py` to search."""

    FREE = 0
    HELD = 1
    HOLD = 2
    CONSOLIDATE = 3
    RECLAIM = 4
    IN_QUOTA = 5
    IN_QUOTA_MOVING_ANYONE = 6
    PREEMPT = 7


FREE, HELD, HOLD, CONSOLIDATE, RECLAIM, IN_QUOTA, IN_QUOTA_MOVING_ANYONE, PREEMPT = map(int, Way)


class Moves(IntEnum):
    """Where a victim that may only be moved could go. With ANYWHERE, it may take the place of another victim."""

    NONE = 0
    TO_WHAT_IS_FREE = 1
    ANYWHERE = 2


_, TO_WHAT_IS_FREE, ANYWHERE = map(int, Moves)

# A node's resources as they are, or with some victims gone.
ACTUAL, TRIAL = range(2)
# `nodes`. IDLE is indexed by adding ACTUAL or TRIAL. TRIED is the trial in which the TRIAL values were last copied.
IDLE, _, FIRST_DEVICE, DEVICES, MOST_GPU, TRIED, COUNT, GAINED, TAKEN, NODE_FIELDS = range(10)
# `known`: the request's serial, the gains up to which it is known to fit nowhere, and a node on which it last fitted.
OF_SERIAL, NOWHERE_UNTIL, FITTED_ON, KNOWN_FIELDS = range(4)
# `counters`. WORK is one for each run or node that is looked at, and more for a run that is taken.
GAINS, TRIALS, WORK, COUNTER_FIELDS = range(4)

# `queues`. What is left of a bound does not count holds, which are in the next two.
(
    ALLOCATED, QUOTA, LEFT_OF_LIMIT, LEFT_OF_QUOTA, HELD_OF_LIMIT, HELD_OF_QUOTA, FLOOR,
    CEILING, FAIR_SHARE, ENTITLEMENT, FULL_LOAD,
    SPARE, STILL_SPARE, TRIAL_USAGE, SORT_KEY, QUEUE_FIELDS,
) = range(16)  # fmt: skip
# `tree`. A leaf's runs are from FIRST_RUN to before END_RUN in `order`. The root's are the holds.
(
    PARENT, QUEUE_PRIORITY, LISTED, MIN_RUNTIME, SHRINKS, CHILDREN, FIRST_CHILD, FIRST_RUN, END_RUN, HOLDER,
    ACCESS, SUBTREE, CURSOR, HEAD, HEAP_SIZE, HEAP_PLACE, TREE_FIELDS,
) = range(17)  # fmt: skip
ROOT = 0
# The bits of ACCESS. An OUTRANKED queue may lose down to its floors, and a RECLAIMABLE one its SUBTREE's SPARE.
CLOSED, MOVABLE, OUTRANKED, RECLAIMABLE = 0, 1, 2, 4

# `groups`, and a single job. The last six are of the group's first job. A row with no INCREMENT is unused.
# MAY_BE_IMPATIENT is for a broken gang, and for a job that counts the ends on only some nodes.
# LINE is the same for one user's jobs in one leaf. IS_RUNNING is set for a job that has replicas.
(
    REQUEST, LEAF, INCREMENT, PREEMPTIBLE, TIME_LIMIT, GRACE, SAVES_WORK, MAY_BE_IMPATIENT, LINE, IS_RUNNING,
    PRIORITY, STANDING, TURN, JOB, WAITING_SINCE, OVERTAKEN_SINCE, GROUP_FIELDS,
) = range(17)  # fmt: skip
UNKNOWN, NO_LIMIT = -(1 << 62), 1 << 60

# `runs`. The first eight sort them in victim order. What each takes of its node follows, and then its charge.
# GPU_BITS has its devices from FIRST_GPU on, and MORE_GPUS counts those that do not fit in it.
# Its victim group has GROUP_SIZE replicas, of which the newest started at GROUP_SINCE.
(
    BUCKET, RUN_PRIORITY, IS_MINIMUM, NEGATED_TURN, NEGATED_JOB, NEGATED_SINCE, NODE, REPLICA,
    RUN_LEAF, RUN_LINE, RUN_REQUEST, IS_STOPPABLE, JOB_IS_ELASTIC, CHECKPOINT, GROUP_SIZE, GROUP_SINCE,
    FIRST_GPU, GPU_BITS, MORE_GPUS, PER_DEVICE, RUN_FIELDS,
) = range(21)  # fmt: skip
SORT_FIELDS = RUN_LEAF
MAX_GPU_BITS = 62

# `columns`. LARGEST_GPU, MAY_EXCEED_SHARE and THRIFT are not by column. The last three are scratch space.
IS_EVERYWHERE, VARIES, LARGEST_GPU, MAY_EXCEED_SHARE, FREE_IN_TOTAL, FREED, LEFT, THRIFT, COLUMN_FIELDS = range(9)
# What THRIFT has in place of columns: the most that a victim may lose, and then the fields of `Patience`.
MOST_LOSS, AFFORDS_MS, JOB_GPUS, EXEMPT_GPUS, THRIFT_FIELDS = range(5)

ALMOST = 1 - 1e-12
"""The queues' amounts are floats, since their sums may not fit 64 bits. Rounding must not refuse what just fits."""


class Room(NamedTuple):
    """The nodes and the requests. The first six are the layout's own arrays."""

    requests: Array
    counts: Array
    ranks: Array
    is_usable: Array
    kind_of: Array
    kinds: Array

    nodes: Array  # [node, NODE_FIELDS]
    free: Array  # [node, ACTUAL or TRIAL, column]
    devices: Array  # [ACTUAL or TRIAL, device], in parts.
    most: Array  # [column]: the most that one replica could get on any node.
    gains: Array  # A ring of the nodes on which something has come free.
    known: Array  # [request, KNOWN_FIELDS]
    counters: Array


class Work(NamedTuple):
    """The queues, and what runs in them. A *run* is an allocation, or one replica's place in a hold."""

    queues: Array  # [queue, QUEUE_FIELDS, column]
    tree: Array  # [queue, TREE_FIELDS]
    top_down: Array
    heaps: Array  # Each queue's children, from its FIRST_CHILD on.
    columns: Array  # [COLUMN_FIELDS, column]
    runs: Array
    order: Array  # The rows of `runs` that are in use, sorted.


class Setting(NamedTuple):
    now_ms: int
    hold_after_ms: int
    in_quota_reclaim: bool
    strict_priority: bool
    max_move_loss_ms: int  # -1 is unlimited.
    quiet_ms: int  # `Ends.quiet_ms`.
    max_patience_ms: int
    are_jobs_patient: bool
    moves: int
    max_work: int
