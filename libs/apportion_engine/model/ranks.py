"""A job's rank: one integer that sorts the jobs of a queue, the lowest first.

From the top bits down, it holds the negated priority; whether the job is below (0), at or above its minimum of
replicas; its *turn*; and its id. The turn is 0 under `order: submitted`, since a lower id was submitted earlier.

Under `smallestFirst`, a job's turn is when it was submitted, plus about an hour for each GPU hour that it may use. So
a job of 8 GPUs and 2 hours is passed by the smaller ones that come in the next 16 hours, and by none after that. That
ages jobs without ever sorting them again. The delay levels off towards 30 days, which is where jobs without a limit
are.
"""

from apportion.amounts import GPU, HUNDRED_PERCENT, MILLI
from apportion_engine.records.job_record import JobRecord

TURN_SHIFT, STANDING_SHIFT, PRIORITY_SHIFT = 64, 112, 114
ID_MASK, _TURN_MASK = (1 << TURN_SHIFT) - 1, (1 << STANDING_SHIFT - TURN_SHIFT) - 1
AT_MINIMUM, ABOVE_MINIMUM = 1 << STANDING_SHIFT, 2 << STANDING_SHIFT

_DAY_MS = 86_400_000
_LONGEST_DELAY_MS, _NO_LIMIT_MS = 30 * _DAY_MS, 365 * _DAY_MS
_GPUS_OF_A_NODE = 8  # What a percentage counts as a part of. A rank must not change with the nodes.
_LEAST_GPU = MILLI // 10  # What a replica counts as at least, so that jobs without GPUs go by their limits too.


def base_rank(record: JobRecord, id: int, turn: int) -> int:
    return -record.priority << PRIORITY_SHIFT | turn << TURN_SHIFT | id


def turn_of(rank: int) -> int:
    return rank >> TURN_SHIFT & _TURN_MASK


def delay_for_size_ms(record: JobRecord) -> int:
    gpu, is_percentage = dict(record.request.amounts).get(GPU, (0, False))
    gpu = gpu * _GPUS_OF_A_NODE * MILLI // HUNDRED_PERCENT if is_percentage else gpu
    size_ms = max(gpu, _LEAST_GPU) * record.min_replicas * (record.time_limit_ms or _NO_LIMIT_MS) // MILLI
    return size_ms * _LONGEST_DELAY_MS // (size_ms + _LONGEST_DELAY_MS)
