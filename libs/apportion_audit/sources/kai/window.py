"""Each queue's history, from its series over the window.

The series are sampled at evenly spaced moments, several for each step of a plot, and GPU hours are summed over those
moments. Means over longer spans would hide a queue that borrows by night and is starved by day.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from apportion.amounts import MILLI
from apportion_audit.report import Series
from apportion_audit.sources.kai.export import Export
from apportion_audit.sources.kai.gauges import QueueGauges
from apportion_audit.sources.kai.notes import note
from apportion_audit.sources.kai.quantities import charge, is_whole_gpu, thousandths
from apportion_audit.sources.kai.queries import Queries
from apportion_audit.sources.kai.series import ALLOCATED, FAIR_SHARE, LARGEST, QUOTA, normalised_labels
from apportion_audit.survey import QueueInfo, Survey, WindowTotals

Timeline = NDArray[np.float64]
"""GPUs at each moment: NaN where the series is missing, and infinite for an unlimited quota."""

MAX_STEPS, MAX_CHARTED = 168, 20
_MAX_MOMENTS_PER_STEP, _MAX_POINTS_PER_METRIC, _MIN_MOMENT_S = 12, 500_000, 15


def add_window(survey: Survey, export: Export, gauges: QueueGauges, queries: Queries) -> None:
    affordable = _MAX_POINTS_PER_METRIC // (MAX_STEPS * max(len(survey.queues), 1))
    per_step = max(min(_MAX_MOMENTS_PER_STEP, affordable, queries.window_s // (MAX_STEPS * _MIN_MOMENT_S)), 1)
    moment_s = max(math.ceil(queries.window_s / (MAX_STEPS * per_step)), _MIN_MOMENT_S)
    moments = queries.window_s // moment_s
    allocated, quotas, shares = (
        _timelines(metric, gauges, queries, moments, moment_s) for metric in (ALLOCATED, QUOTA, FAIR_SHARE)
    )
    peak_allocated, peak_shares = (_peaks(metric, gauges, queries) for metric in (ALLOCATED, FAIR_SHARE))
    miscounted = {
        name
        for name, queue in export.queues.items()
        if any(charge(each) and not is_whole_gpu(each) for each in queue.status.allocated | queue.status.requested)
    }
    missing = np.full(moments, np.nan)
    observed = []
    for it in survey.queues:
        if it.name in allocated and it.name not in miscounted:
            it.window = _totals(
                it, allocated[it.name], quotas.get(it.name, missing), shares.get(it.name, missing), moment_s / 3600
            )
            it.window.peak_requested = _peak_requested(it, peak_allocated.get(it.name, 0), peak_shares.get(it.name))
            observed.append((it.name, it.window))
    for name, _ in sorted(observed, key=lambda each: (-each[1].allocated, each[0]))[:MAX_CHARTED]:
        usage, quota = (_steps(timeline, per_step) for timeline in (allocated[name], quotas.get(name, missing)))
        requested: list[float | None] = [None] * len(usage)
        survey.history.append(
            Series(queue=name, step_seconds=moment_s * per_step, allocated=usage, requested=requested, quota=quota)
        )

    unknown = survey.unknown
    note(
        unknown,
        miscounted,
        f"The history of {{}} is unknown, because kai_{ALLOCATED} misses MIG slices and DRA devices.",
    )
    note(
        unknown,
        (it.name for it in survey.queues if it.name not in allocated),
        f"The history of {{}} is unknown: the server has no kai_{ALLOCATED} for it. Scrape the queue controller.",
    )
    note(
        unknown,
        (name for name, totals in observed if totals.hours * 3600 < 0.9 * queries.window_s),
        "The series of {} cover only part of the window, and GPU hours count only that part. Try a shorter window.",
    )
    note(
        unknown,
        (name for name, totals in observed if totals.starved is None),
        f"The past demand of {{}} is unknown. Have the server scrape kai_{FAIR_SHARE} and kai_{QUOTA}.",
    )
    if observed:
        unknown.append(
            "Past demand is exact only up to the quota, because KAI does not export it and it is read from fair shares."
        )


def _timelines(
    metric: str, gauges: QueueGauges, queries: Queries, moments: int, moment_s: int
) -> Mapping[str, Timeline]:
    start = queries.end - (moments - 1) * moment_s
    timelines: dict[str, Timeline] = {}
    for each in queries.timeline(metric, start, moment_s):
        if (name := gauges.queue_of(metric, normalised_labels(each.metric))) and each.values:
            times, values = np.array(each.values).T
            at = np.rint((times - start) / moment_s)
            unlimited = (values == -1) & (metric == QUOTA)
            kept = (at >= 0) & (at < moments) & (unlimited | ((values >= 0) & (values < LARGEST)))
            if kept.any():
                timeline = timelines.setdefault(name, np.full(moments, np.nan))
                places = at[kept].astype(int)
                timeline[places] = np.fmax(timeline[places], np.where(unlimited, np.inf, values)[kept])
    return timelines


def _peaks(metric: str, gauges: QueueGauges, queries: Queries) -> dict[str | None, int]:
    peaks = defaultdict[str | None, int](int)
    for labels, value, _ in queries.peaks(metric):
        name = gauges.queue_of(metric, labels)
        peaks[name] = max(peaks[name], thousandths(value))
    return peaks


def _totals(it: QueueInfo, allocated: Timeline, quota: Timeline, share: Timeline, moment_hours: float) -> WindowTotals:
    def gpu_hours(timeline: Timeline) -> float | None:
        return None if np.isnan(timeline).all() else float(np.nansum(np.maximum(timeline, 0))) * moment_hours

    deserved = np.minimum(np.minimum(quota, share), np.inf if it.limit is None else it.limit / MILLI)
    hours = int(np.count_nonzero(~np.isnan(allocated))) * moment_hours
    return WindowTotals(
        hours, gpu_hours(allocated) or 0, starved=gpu_hours(deserved - allocated), borrowed=gpu_hours(allocated - quota)
    )


def _peak_requested(it: QueueInfo, allocated: int, share: int | None) -> int | None:
    """A lower bound of the peak demand. It is unknown if a limit below the quota caps the fair share."""
    if share is None or (it.limit is not None and it.quota is not None and it.limit <= share < it.quota):
        return allocated if it.requested is not None and allocated > it.requested else None
    return max(share, allocated)


def _steps(timeline: Timeline, per_step: int) -> list[float | None]:
    steps = (timeline[start : start + per_step] for start in range(0, len(timeline), per_step))
    return [round(float(known.mean()), 3) if len(known := step[np.isfinite(step)]) else None for step in steps]
