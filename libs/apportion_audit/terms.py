"""The audit's terms for one queue. Each is None if the account does not tell."""

from apportion.amounts import MILLI
from apportion_audit.survey import Account


def deserved(it: Account) -> int | None:
    """The part of its guarantee that it asks for. Without a request, the fair share tells: it covers just that part."""
    guarantee = it.fair_share if it.quota is None else it.quota
    asked = it.fair_share if it.requested is None else it.requested
    if guarantee is None or asked is None:
        return None
    return min(guarantee, asked) if it.limit is None else min(guarantee, asked, it.limit)


def starved(it: Account) -> int | None:
    return _excess(deserved(it), it.allocated)


def below_fair_share(it: Account) -> int | None:
    if it.allocated is None or (owed := deserved(it)) is None:
        return None
    return _excess(it.fair_share, max(it.allocated, owed))


def borrowed(it: Account) -> int | None:
    return 0 if it.quota is None else _excess(it.allocated, it.quota)


def over_fair_share(it: Account) -> int | None:
    return _excess(it.allocated, it.fair_share)


def peak_requested(it: Account) -> int | None:
    """The most that it asked for or held, over the window if that is known."""
    peak = it.past.peak_requested if it.past else None
    if peak is None and it.requested is None:
        # A fair share below both quota and limit is all that the queue asks for.
        bound = min((each for each in (it.quota, it.limit) if each is not None), default=0)
        if it.fair_share is None or (it.fair_share >= bound and bound != it.quota):
            return None
        peak = it.fair_share
    return max(each for each in (peak, it.requested, it.allocated) if each is not None)


def mean_allocated(it: Account) -> float | None:
    """In GPUs."""
    if it.past and it.past.hours:
        return it.past.allocated / it.past.hours
    return None if it.mean_allocated is None else it.mean_allocated / MILLI


def unused_quota(it: Account) -> int | None:
    return 0 if it.quota is None else _excess(it.quota, peak_requested(it))


def _excess(amount: int | None, bound: int | None) -> int | None:
    return None if amount is None or bound is None else max(amount - bound, 0)
