"""Each queue's past, from its series over the window.

The series are sampled at even moments, several to a step of the history. Means of longer spans would hide a queue that
borrows by night and starves by day.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from apportion.amounts import MILLI
from apportion_audit.kai.export import Export
from apportion_audit.kai.gauges import Gauges
from apportion_audit.kai.notes import note
from apportion_audit.kai.quantities import charge, is_whole_gpu, thousandths
from apportion_audit.kai.queries import Queries
from apportion_audit.kai.series import ALLOCATED, FAIR_SHARE, LARGEST, QUOTA, tidy
from apportion_audit.report import Series
from apportion_audit.survey import Account, Past, Survey

Course = NDArray[np.float64]
"""GPUs at each moment: NaN where the series is missing, and infinite for an unlimited quota."""

MOST_STEPS, MOST_CHARTED = 168, 20
_MOST_MOMENTS_A_STEP, _MOST_POINTS_A_METRIC, _FINEST_S = 12, 500_000, 15


def add_past(survey: Survey, export: Export, gauges: Gauges, queries: Queries) -> None:
    affordable = _MOST_POINTS_A_METRIC // (MOST_STEPS * max(len(survey.accounts), 1))
    per_step = max(min(_MOST_MOMENTS_A_STEP, affordable, queries.window_s // (MOST_STEPS * _FINEST_S)), 1)
    moment_s = max(math.ceil(queries.window_s / (MOST_STEPS * per_step)), _FINEST_S)
    moments = queries.window_s // moment_s
    held, quotas, shares = (
        _courses(metric, gauges, queries, moments, moment_s) for metric in (ALLOCATED, QUOTA, FAIR_SHARE)
    )
    most_held, most_shares = (_peaks(metric, gauges, queries) for metric in (ALLOCATED, FAIR_SHARE))
    miscounted = {
        name
        for name, queue in export.queues.items()
        if any(charge(each) and not is_whole_gpu(each) for each in queue.status.allocated | queue.status.requested)
    }
    missing = np.full(moments, np.nan)
    observed = []
    for it in survey.accounts:
        if it.name in held and it.name not in miscounted:
            it.past = _past(
                it, held[it.name], quotas.get(it.name, missing), shares.get(it.name, missing), moment_s / 3600
            )
            it.past.peak_requested = _peak_requested(it, most_held.get(it.name, 0), most_shares.get(it.name))
            observed.append((it.name, it.past))
    for name, _ in sorted(observed, key=lambda each: (-each[1].allocated, each[0]))[:MOST_CHARTED]:
        allocated, quota = (_steps(course, per_step) for course in (held[name], quotas.get(name, missing)))
        requested: list[float | None] = [None] * len(allocated)
        survey.history.append(
            Series(queue=name, step_seconds=moment_s * per_step, allocated=allocated, requested=requested, quota=quota)
        )

    unknown = survey.unknown
    note(
        unknown,
        miscounted,
        f"The history of {{}} is unknown, because kai_{ALLOCATED} misses MIG slices and DRA devices.",
    )
    note(
        unknown,
        (it.name for it in survey.accounts if it.name not in held),
        f"The history of {{}} is unknown: the server has no kai_{ALLOCATED} for it. Scrape the queue controller.",
    )
    note(
        unknown,
        (name for name, past in observed if past.hours * 3600 < 0.9 * queries.window_s),
        "The series of {} cover only part of the window, and GPU hours count only that part. Try a shorter window.",
    )
    note(
        unknown,
        (name for name, past in observed if past.starved is None),
        f"The past demand of {{}} is unknown. Have the server scrape kai_{FAIR_SHARE} and kai_{QUOTA}.",
    )
    if observed:
        unknown.append(
            "Past demand is exact only up to the quota, because KAI does not export it and it is read from fair shares."
        )


def _courses(metric: str, gauges: Gauges, queries: Queries, moments: int, moment_s: int) -> Mapping[str, Course]:
    start = queries.end - (moments - 1) * moment_s
    courses: dict[str, Course] = {}
    for each in queries.course(metric, start, moment_s):
        if (name := gauges.queue_of(metric, tidy(each.metric))) and each.values:
            times, values = np.array(each.values).T
            at = np.rint((times - start) / moment_s)
            unlimited = (values == -1) & (metric == QUOTA)
            kept = (at >= 0) & (at < moments) & (unlimited | ((values >= 0) & (values < LARGEST)))
            if kept.any():
                course = courses.setdefault(name, np.full(moments, np.nan))
                places = at[kept].astype(int)
                course[places] = np.fmax(course[places], np.where(unlimited, np.inf, values)[kept])
    return courses


def _peaks(metric: str, gauges: Gauges, queries: Queries) -> dict[str | None, int]:
    peaks = defaultdict[str | None, int](int)
    for labels, value, _ in queries.peaks(metric):
        name = gauges.queue_of(metric, labels)
        peaks[name] = max(peaks[name], thousandths(value))
    return peaks


def _past(it: Account, held: Course, quota: Course, share: Course, moment_hours: float) -> Past:
    def gpu_hours(course: Course) -> float | None:
        return None if np.isnan(course).all() else float(np.nansum(np.maximum(course, 0))) * moment_hours

    deserved = np.minimum(np.minimum(quota, share), np.inf if it.limit is None else it.limit / MILLI)
    hours = int(np.count_nonzero(~np.isnan(held))) * moment_hours
    return Past(hours, gpu_hours(held) or 0, starved=gpu_hours(deserved - held), borrowed=gpu_hours(held - quota))


def _peak_requested(it: Account, held: int, share: int | None) -> int | None:
    """At least this much. A fair share that stops at a limit below the quota says nothing of the rest."""
    if share is None or (it.limit is not None and it.quota is not None and it.limit <= share < it.quota):
        return held if it.requested is not None and held > it.requested else None
    return max(share, held)


def _steps(course: Course, per_step: int) -> list[float | None]:
    steps = (course[start : start + per_step] for start in range(0, len(course), per_step))
    return [round(float(known.mean()), 3) if len(known := step[np.isfinite(step)]) else None for step in steps]
