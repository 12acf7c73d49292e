"""The figures of each queue and shard, as a report without findings."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from apportion.amounts import GPU, MILLI, plain
from apportion_audit import fairness
from apportion_audit.fair_shares import fill_in_shares
from apportion_audit.report import ClassRow, ClassSize, QueueRow, Report, ShardRow, WindowView
from apportion_audit.survey import ClassInfo, QueueInfo, Survey
from apportion_audit.tree import QueueTree, shard_trees
from apportion_audit.wording import figure


@dataclass(slots=True)
class _SubtreeTotals:
    """Sums of the figures that only leaves have. The subtree's utilisation is `busy / weight`."""

    measured: int = 0
    hours: float = 0
    weight: float = 0
    busy: float = 0
    lost: float = 0

    def add(self, other: "_SubtreeTotals") -> None:
        self.measured += other.measured
        self.hours += other.hours
        self.weight += other.weight
        self.busy += other.busy
        self.lost += other.lost


def overview(survey: Survey) -> Report:
    """It also fills in the fair shares that the survey lacks."""
    shards = shard_trees(survey.queues)
    for tree in shards:
        fill_in_shares(survey, tree)
    classes = class_rows(survey)
    rows = [_shard_rows(survey, tree, classes) for tree in shards]
    return Report(
        source=survey.source,
        at=survey.at,
        since=survey.since,
        unknown=survey.unknown.copy(),
        shards=[shard for shard, _ in rows],
        queues=[row for _, queues in rows for row in queues],
        history=survey.history,
    )


def class_rows(survey: Survey) -> dict[str, dict[str, ClassRow]]:
    """By queue, and then by class. It has every queue."""
    rows: dict[str, dict[str, ClassRow]] = {it.name: {} for it in survey.queues}
    for name, part in sorted(survey.classes.items()):
        for it in part.queues:
            rows[it.name][name] = ClassRow(**_figures(it))
    return rows


def _figures(it: QueueInfo) -> dict[str, Any]:
    amounts = {"quota": it.quota, "limit": it.limit, "allocated": it.allocated, "requested": it.requested}
    amounts |= {"fair_share": it.fair_share, "starved": fairness.starved(it), "borrowed": fairness.borrowed(it)}
    return {name: figure(amount) for name, amount in (amounts | {"unused_quota": fairness.unused_quota(it)}).items()}


def _class_size(part: ClassInfo, shard: str) -> ClassSize:
    allocated = sum(it.allocated or 0 for it in part.queues if it.shard == shard and it.parent is None)
    return ClassSize(gpus=plain(GPU, part.gpus[shard]), allocated=plain(GPU, allocated))


def _shard_rows(
    survey: Survey, tree: QueueTree, classes: dict[str, dict[str, ClassRow]]
) -> tuple[ShardRow, list[QueueRow]]:
    totals = defaultdict[str | None, _SubtreeTotals](_SubtreeTotals)
    for each in survey.evictions:
        if each.queue:
            totals[each.queue].lost += each.lost_gpu_hours or 0
    for it in reversed(tree.order):
        if utilisation := it.utilisation:
            weight = utilisation.hours or utilisation.measured / MILLI
            totals[it.name].add(
                _SubtreeTotals(utilisation.measured, utilisation.hours or 0, weight, weight * utilisation.mean)
            )
        totals[it.parent].add(totals[it.name])
    allocated = [top.allocated for top in tree.children[None]]
    shard = ShardRow(
        name=tree.shard,
        gpus=figure(survey.gpus.get(tree.shard)),
        allocated=figure(sum(filter(None, allocated))) if survey.has_tree and None not in allocated else None,
        measured=plain(GPU, totals[None].measured),
        gpu_classes={
            name: _class_size(it, tree.shard) for name, it in sorted(survey.classes.items()) if tree.shard in it.gpus
        },
    )
    return shard, [_queue_row(survey, it, tree.depth[it.name], totals[it.name], classes[it.name]) for it in tree.order]


def _queue_row(
    survey: Survey, it: QueueInfo, depth: int, totals: _SubtreeTotals, classes: dict[str, ClassRow]
) -> QueueRow:
    utilisation = totals.busy / totals.weight if totals.weight else None
    hours = None
    if window := it.window:
        hours = WindowView(
            allocated=round(window.allocated, 6),
            starved=_rounded(window.starved),
            borrowed=_rounded(window.borrowed),
            measured=round(totals.hours, 6),
            idle=None if utilisation is None else round(totals.hours * (1 - utilisation), 6),
            lost=None if survey.is_kai else round(totals.lost, 6),
        )
    return QueueRow(
        name=it.name,
        display_name=it.display_name,
        parent=it.parent,
        shard=it.shard,
        depth=depth,
        **_figures(it),
        below_fair_share=figure(fairness.below_fair_share(it)),
        over_fair_share=figure(fairness.over_fair_share(it)),
        usage=_rounded(utilisation),
        measured=plain(GPU, totals.measured),
        mean_allocated=_rounded(fairness.mean_allocated(it)),
        peak_requested=figure(window.peak_requested) if window else None,
        gpu_hours=hours,
        capped=plain(GPU, it.capped),
        gpu_classes=classes,
        users=[] if survey.is_kai else it.users,
    )


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 6)
