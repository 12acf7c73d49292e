"""The work that stopping a replica throws away, in thousandths of a GPU times milliseconds.

It loses all of its run so far, or at most its job's `checkpointEvery`. So 2 GPUs that have run for 5 hours lose 10 GPU
hours, or 1 with `checkpointEvery: 30m`. A replica of unknown age loses nothing.
"""

from collections.abc import Iterable

from apportion_engine.model.entities import LONG_AGO_MS, Allocation


def lost_ms(allocation: Allocation, now_ms: int) -> int:
    if allocation.is_nominated or allocation.since_ms <= LONG_AGO_MS:
        return 0
    ran_ms = max(now_ms - allocation.since_ms, 0)
    return min(ran_ms, allocation.job.record.checkpoint_ms or ran_ms)


def has_saved_work(allocations: Iterable[Allocation], now_ms: int) -> bool:
    """Whether each has reached a checkpoint."""
    return all(lost_ms(each, now_ms) == each.job.record.checkpoint_ms for each in allocations)


def loss_of(allocations: Iterable[Allocation], now_ms: int) -> int:
    """A replica without a GPU counts as a thousandth of one, so that its work is not worth nothing."""
    return sum([(each.footprint.gpu or 1) * lost_ms(each, now_ms) for each in allocations])
