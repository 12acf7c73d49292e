"""The figures of each queue and shard."""

from collections import defaultdict
from dataclasses import dataclass

from apportion.amounts import GPU, MILLI, plain
from apportion_audit import terms
from apportion_audit.forest import Forest, forests
from apportion_audit.report import QueueLine, Report, ShardLine, WindowView
from apportion_audit.shares import fill_in_shares
from apportion_audit.survey import Account, Survey
from apportion_audit.wording import figure


@dataclass(slots=True)
class _Below:
    """What is kept for leaves, added up. `busy` is a part of `weight`."""

    measured: int = 0
    hours: float = 0
    weight: float = 0
    busy: float = 0
    lost: float = 0

    def add(self, other: "_Below") -> None:
        self.measured += other.measured
        self.hours += other.hours
        self.weight += other.weight
        self.busy += other.busy
        self.lost += other.lost


def tree_of(survey: Survey) -> Report:
    """A report without findings."""
    shards = forests(survey.accounts)
    for forest in shards:
        fill_in_shares(survey, forest)
    lines = [_shard_lines(survey, forest) for forest in shards]
    return Report(
        source=survey.source,
        at=survey.at,
        since=survey.since,
        unknown=survey.unknown.copy(),
        shards=[shard for shard, _ in lines],
        queues=[line for _, queues in lines for line in queues],
        history=survey.history,
    )


def _shard_lines(survey: Survey, forest: Forest) -> tuple[ShardLine, list[QueueLine]]:
    below = defaultdict[str | None, _Below](_Below)
    for each in survey.evictions:
        if each.queue:
            below[each.queue].lost += each.lost_gpu_hours or 0
    for it in reversed(forest.order):
        if usage := it.utilisation:
            weight = usage.hours or usage.measured / MILLI
            below[it.name].add(_Below(usage.measured, usage.hours or 0, weight, weight * usage.mean))
        below[it.parent].add(below[it.name])
    held = [top.allocated for top in forest.children[None]]
    shard = ShardLine(
        name=forest.shard,
        gpus=figure(survey.gpus.get(forest.shard)),
        allocated=figure(sum(filter(None, held))) if survey.knows_tree and None not in held else None,
        measured=plain(GPU, below[None].measured),
    )
    return shard, [_line(it, forest.depth[it.name], below[it.name], not survey.is_kai) for it in forest.order]


def _line(it: Account, depth: int, below: _Below, knows_losses: bool) -> QueueLine:
    usage, past, mean = below.busy / below.weight if below.weight else None, it.past, terms.mean_allocated(it)
    hours = None
    if past:
        hours = WindowView(
            allocated=round(past.allocated, 6),
            starved=_rounded(past.starved),
            borrowed=_rounded(past.borrowed),
            measured=round(below.hours, 6),
            idle=None if usage is None else round(below.hours * (1 - usage), 6),
            lost=round(below.lost, 6) if knows_losses else None,
        )
    return QueueLine(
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
        starved=figure(terms.starved(it)),
        below_fair_share=figure(terms.below_fair_share(it)),
        borrowed=figure(terms.borrowed(it)),
        over_fair_share=figure(terms.over_fair_share(it)),
        unused_quota=figure(terms.unused_quota(it)),
        usage=_rounded(usage),
        measured=plain(GPU, below.measured),
        mean_allocated=_rounded(mean),
        peak_requested=figure(past.peak_requested) if past else None,
        gpu_hours=hours,
    )


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 6)
