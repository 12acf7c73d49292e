"""The figures of each queue and shard, as a report without findings."""

from collections import defaultdict
from dataclasses import dataclass

from apportion.amounts import GPU, MILLI, plain
from apportion_audit import fairness
from apportion_audit.fair_shares import fill_in_shares
from apportion_audit.report import QueueRow, Report, ShardRow, WindowView
from apportion_audit.survey import QueueInfo, Survey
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
    rows = [_shard_rows(survey, tree) for tree in shards]
    return Report(
        source=survey.source,
        at=survey.at,
        since=survey.since,
        unknown=survey.unknown.copy(),
        shards=[shard for shard, _ in rows],
        queues=[row for _, queues in rows for row in queues],
        history=survey.history,
    )


def _shard_rows(survey: Survey, tree: QueueTree) -> tuple[ShardRow, list[QueueRow]]:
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
    )
    return shard, [_queue_row(it, tree.depth[it.name], totals[it.name], not survey.is_kai) for it in tree.order]


def _queue_row(it: QueueInfo, depth: int, totals: _SubtreeTotals, knows_losses: bool) -> QueueRow:
    utilisation = totals.busy / totals.weight if totals.weight else None
    hours = None
    if window := it.window:
        hours = WindowView(
            allocated=round(window.allocated, 6),
            starved=_rounded(window.starved),
            borrowed=_rounded(window.borrowed),
            measured=round(totals.hours, 6),
            idle=None if utilisation is None else round(totals.hours * (1 - utilisation), 6),
            lost=round(totals.lost, 6) if knows_losses else None,
        )
    return QueueRow(
        name=it.name,
        display_name=it.display_name,
        parent=it.parent,
        shard=it.shard,
        depth=depth,
        quota=figure(it.quota),
        limit=figure(it.limit),
        allocated=figure(it.allocated),
        requested=figure(it.requested),
        fair_share=figure(it.fair_share),
        starved=figure(fairness.starved(it)),
        below_fair_share=figure(fairness.below_fair_share(it)),
        borrowed=figure(fairness.borrowed(it)),
        over_fair_share=figure(fairness.over_fair_share(it)),
        unused_quota=figure(fairness.unused_quota(it)),
        usage=_rounded(utilisation),
        measured=plain(GPU, totals.measured),
        mean_allocated=_rounded(fairness.mean_allocated(it)),
        peak_requested=figure(window.peak_requested) if window else None,
        gpu_hours=hours,
    )


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 6)
