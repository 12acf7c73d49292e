"""How one queue stands against its quota and its fair share. Each result is None if the input does not show it."""

from collections.abc import Iterable

from apportion.amounts import MILLI
from apportion_audit.survey import QueueInfo


def deserved(it: QueueInfo) -> int | None:
    """Its demand, up to its quota. The fair share stands in for an unlimited quota, and for an unknown demand."""
    guarantee = it.fair_share if it.quota is None else it.quota
    asked = it.fair_share if it.requested is None else it.requested
    if guarantee is None or asked is None:
        return None
    return min(guarantee, asked) if it.limit is None else min(guarantee, asked, it.limit)


def starved(it: QueueInfo) -> int | None:
    return _excess(deserved(it), it.allocated)


def below_fair_share(it: QueueInfo) -> int | None:
    if it.allocated is None or (deserves := deserved(it)) is None:
        return None
    return _excess(it.fair_share, max(it.allocated, deserves))


def borrowed(it: QueueInfo) -> int | None:
    return 0 if it.quota is None else _excess(it.allocated, it.quota)


def over_fair_share(it: QueueInfo) -> int | None:
    return _excess(it.allocated, it.fair_share)


def peak_requested(it: QueueInfo) -> int | None:
    """The most that it asked for or used, over the window if that is known."""
    peak = it.window.peak_requested if it.window else None
    if peak is None and it.requested is None:
        # Below both the quota and the limit, a queue's fair share equals its demand.
        bound = min((each for each in (it.quota, it.limit) if each is not None), default=0)
        if it.fair_share is None or (it.fair_share >= bound and bound != it.quota):
            return None
        peak = it.fair_share
    return max(each for each in (peak, it.requested, it.allocated) if each is not None)


def mean_allocated(it: QueueInfo) -> float | None:
    """In GPUs."""
    if it.window and it.window.hours:
        return it.window.allocated / it.window.hours
    return None if it.mean_allocated is None else it.mean_allocated / MILLI


def unused_quota(it: QueueInfo) -> int | None:
    return 0 if it.quota is None else _excess(it.quota, peak_requested(it))


def equal_part(total: int, demands: Iterable[int]) -> int:
    """The most that anyone gets if the total is divided equally, and nobody gets more than their demand."""
    ascending = sorted(demands)
    for served, demand in enumerate(ascending):
        if demand * (len(ascending) - served) >= total:
            return total // (len(ascending) - served)
        total -= demand
    return ascending[-1]


def _excess(amount: int | None, bound: int | None) -> int | None:
    return None if amount is None or bound is None else max(amount - bound, 0)
