"""Numbers and times in the audit's sentences."""

from collections.abc import Sequence
from datetime import timedelta

from apportion.amounts import GPU, MILLI, plain
from apportion.durations import write_duration
from apportion.words import some
from apportion_audit.survey import Survey
from apportion_engine import ReservationSpec

_KAI_TERMS = {
    "minRuntime and gracePeriod": "reclaimMinRuntime and terminationGracePeriodSeconds",
    "minRuntime": "reclaimMinRuntime",
    "minReplicas": "minMember",
    "`require`": "its nodeSelector",
    "the shard's inQuotaReclaim to withinQuota": "the proportion plugin's queuePriorityInQuotaReclaim to true",
}


def number(milli: float | None) -> str:
    return "?" if milli is None else f"{milli / MILLI:,.3f}".rstrip("0").rstrip(".")


def gpus(milli: float | None, gpu_class: str | None = None) -> str:
    return f"{number(milli)} {in_class('GPU', gpu_class)}{'' if milli == MILLI else 's'}"


def in_class(noun: str, gpu_class: str | None) -> str:
    """Such as "h100 quota"."""
    return f"{gpu_class} {noun}" if gpu_class else noun


def figure(milli: int | None) -> int | float | None:
    """An amount of GPUs as JSON has it."""
    return None if milli is None else plain(GPU, milli)


def percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"


def gpu_hours(hours: float) -> str:
    if 0 < hours < 0.1:
        return f"{hours * 60:.1f} GPU minutes" if hours >= 1 / 60 else f"{max(hours * 3600, 0.1):.1f} GPU seconds"
    return f"{hours:,.{0 if hours >= 100 else 1}f} GPU hours"


def span(length: timedelta) -> str:
    return write_duration(timedelta(seconds=max(round(length.total_seconds()), 1)), max_parts=2)


def the_last(length: timedelta) -> str:
    for unit, word in ((timedelta(days=1), "day"), (timedelta(hours=1), "hour"), (timedelta(minutes=1), "minute")):
        if not length % unit:
            return f"the last {word}" if length == unit else f"the last {length // unit} {word}s"
    return f"the last {span(length)}"


def until(survey: Survey, then_ms: int) -> str:
    wait = timedelta(milliseconds=then_ms - survey.now_ms)
    if survey.at is None or not timedelta(minutes=2) <= wait < timedelta(hours=12):
        return f"for another {span(wait)}"
    return f"until {(survey.at + wait).astimezone():%H:%M}"


def time_to(survey: Survey, then_ms: int) -> str:
    return span(timedelta(milliseconds=then_ms - survey.now_ms))


def purpose(reservation: ReservationSpec) -> str:
    return some(reservation.queues) or "maintenance"


def in_its_terms(survey: Survey, advice: str) -> str:
    """With the settings named as this cluster's admin knows them. The advice must not contain a user's names yet."""
    for ours, theirs in _KAI_TERMS.items() if survey.is_kai else ():
        advice = advice.replace(ours, theirs)
    return advice


def share_by_weight(queues: Sequence[str], parent: str | None, resource: str = "GPUs") -> str:
    """The remedy for siblings whose quotas are unlimited, so that none of them ever counts as a borrower."""
    what = f"the {resource} of {parent}" if parent else "the shard"
    if not queues[1:]:
        return f"Give {queues[0]} a real quota, or `quota: 0` so that it gets its part of {what} by weight."
    return f"Set `quota: 0` on {some(queues)}, so that they share {what} by weight, or give them real quotas."
