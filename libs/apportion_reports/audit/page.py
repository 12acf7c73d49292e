"""A report as an HTML page."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from apportion_audit.report import QueueRow, Report, Series
from apportion_audit.wording import percent
from apportion_reports import pages
from apportion_reports.audit import flows, layout
from apportion_reports.pages.svg import Frame

_MAX_FLOWS = 15
_HEADROOM = 1.1
_MAX_REQUESTED_SHOWN = 2  # Times the highest usage or quota, so that a long backlog does not flatten the plot.


@dataclass(frozen=True)
class _DatedFrame(Frame):
    since: datetime = datetime.min

    def time_label(self, seconds: float) -> str:
        form = "%b %d" if self.seconds > 4 * 86_400 else "%a %H:%M" if self.seconds > 43_200 else "%H:%M"
        return f"{(self.since + timedelta(seconds=seconds)).astimezone():{form}}"


class Plot(NamedTuple):
    queue: str
    frame: Frame
    areas: dict[str, str]
    quota: str | None


def page(report: Report) -> str:
    by_title = {
        _title(report, shard.name, name): [it for it in report.pairs if (it.shard, it.gpu_class) == (shard.name, name)]
        for shard in report.shards
        for name in (*shard.gpu_classes, None)
    }
    return pages.render(
        "audit/page.html",
        report=report,
        layout=layout,
        geometry=flows,
        cards=_cards(report),
        diagrams=[(name, len(pairs), flows.flows(pairs[:_MAX_FLOWS])) for name, pairs in by_title.items() if pairs],
        trees=[(heading, rows, layout.columns(rows), _scales(rows)) for heading, rows in layout.trees(report)],
        users=layout.users_of(report),
        plots=[_plot(series, report.since) for series in report.history if report.since and series.allocated],
        bar=_bar,
    )


def _title(report: Report, shard: str, gpu_class: str | None) -> str:
    """Of a diagram. It is empty if there can be no other."""
    parts = [f"Shard {shard}"] * bool(report.shards[1:])
    if any(it.gpu_classes for it in report.shards):
        parts.append(f"Class {gpu_class}" if gpu_class else "Any class")
    return ": ".join(parts)


def _cards(report: Report) -> list[tuple[str, str]]:
    def total(amounts: Sequence[float], known: bool = True) -> str:
        return layout.number(sum(amounts)) if known else "?"

    borrowed, unpaired = [it.gpus for it in report.pairs], [it.gpus for it in report.unpaired]
    tried = [it.reclaimable for it in report.pairs if it.reclaimable is not None]
    allocated, measured = sum(it.allocated or 0 for it in report.shards), sum(it.measured for it in report.shards)
    adds_up = all(it.allocated is not None for it in report.shards)
    at_least = "≥ " * (0 < len(tried) < len(report.pairs))
    knows_starved = adds_up and all(it.starved is not None for it in report.queues)
    knows_unused = adds_up and (bool(report.unused) or all(it.unused_quota is not None for it in report.queues))
    unused = max(report.unused_gpus, sum(it.gpus for it in report.unused if it.gpu_class))
    starved_users = len({it.user for it in report.starved_users})
    return [
        (total(borrowed, knows_starved or bool(borrowed)), "GPUs borrowed from starved queues"),
        (at_least + total(tried, bool(tried) or (knows_starved and not report.pairs)), "of them can be reclaimed now"),
        (total(unpaired, knows_starved or (adds_up and bool(unpaired))), "GPUs short for other reasons"),
        *[(f"{starved_users:,}", f"user{'s' * (starved_users > 1)} starved within a queue")] * bool(starved_users),
        (total([report.recoverable_gpus], measured > 0), "GPUs recoverable from idle jobs"),
        (total([unused], knows_unused), "GPUs of quota unused"),
        (percent(min(measured / allocated, 1)) if allocated else "?", "of the GPUs in use are measured"),
    ]


def _scales(rows: Sequence[QueueRow]) -> dict[str | None, float]:
    """By parent: siblings share a scale, so that a small team's bar can be read beside a large department's."""
    scales: dict[str | None, float] = {}
    for it in rows:
        scales[it.parent] = max(scales.get(it.parent, 1), it.quota or 0, it.fair_share or 0, it.allocated or 0)
    return scales


def _bar(it: QueueRow, scale: float) -> list[tuple[str, float, float]]:
    """The class, left edge and width of each part, in percent."""
    allocated, own = it.allocated or 0, (it.allocated or 0) - (it.borrowed or 0)
    parts = [("own", 0, own), ("borrowed", own, it.borrowed or 0), ("starved", allocated, it.starved or 0)]
    marks = [(kind, at, 0.0) for kind, at in (("quota", it.quota), ("share", it.fair_share)) if at is not None]
    shown = [part for part in parts if part[2]] + marks
    return [(kind, round(100 * left / scale, 1), round(100 * width / scale, 1)) for kind, left, width in shown]


def _plot(series: Series, since: datetime) -> Plot:
    times = [series.step_seconds * number for number in range(len(series.allocated))]
    allocated, requested, quota = (
        [it or 0 for it in each] for each in (series.allocated, series.requested, series.quota)
    )
    highest = max(1, *allocated, *quota)
    max_value = max(highest, min(max(requested), highest * _MAX_REQUESTED_SHOWN)) * _HEADROOM
    frame = _DatedFrame(series.step_seconds * len(times), max_value, since=since)
    unseen = [max_value * (it is None) for it in series.allocated]
    areas = {
        kind: frame.area(times, it)
        for kind, it in (("unseen", unseen), ("wanted", requested), ("allocated", allocated))
    }
    return Plot(series.queue, frame, areas, frame.line(times, quota) if any(quota) else None)
