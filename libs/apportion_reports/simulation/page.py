"""A simulation as an HTML page."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from apportion_reports import pages
from apportion_reports.pages.svg import Frame
from apportion_reports.simulation import layout
from apportion_reports.simulation.layout import Column, Group
from apportion_simulator.report import Figures, QueueResult, Run, Simulation

_MAX_PLOTTED = 40
_MAX_LISTED = 100
_MAX_DIFFERENCES = 5
_PAGE_WIDTH = 1200
_HEADROOM = 1.1
_MAX_WANTED_SHOWN = 2  # Times the highest usage or quota, so that a long backlog does not flatten the plot.


class Difference(NamedTuple):
    """A leaf's figures in the run that the others are measured against, and in another."""

    before: QueueResult
    after: QueueResult

    @property
    def weight(self) -> float:
        """How large the difference is: the change in hours waited, plus the change in GPU hours lost."""
        before, after = self
        waits = abs((after.mean_wait_seconds or 0) - (before.mean_wait_seconds or 0)) * after.jobs / 3600
        return waits + abs(after.lost_gpu_hours - before.lost_gpu_hours)

    def changes(self) -> list[tuple[str, str, str, bool]]:
        """For each figure whose text differs: its label, its old and new text, and whether it improved."""
        shown = {"mean_wait_seconds": "mean wait", "lost_gpu_hours": "GPU h lost"}
        return [
            (shown[it.field], old, new, getattr(self.after, it.field) < getattr(self.before, it.field))
            for it in layout.COLUMNS
            if it.field in shown and (old := it.text(self.before)) != (new := it.text(self.after))
        ]


def page(simulation: Simulation, files: Sequence[str]) -> str:
    runs, groups = simulation.runs, list(layout.groups(simulation))
    base = next((run for run in runs if run.as_written), runs[0])
    busiest = sorted(groups, key=lambda group: (not group.is_shard, -max(map(_gpu_hours_asked, group.results))))
    chosen = set(map(id, busiest[:_MAX_PLOTTED]))
    return pages.render(
        "simulation/page.html",
        simulation=simulation,
        files=["standard input" if file == "-" else file for file in files],
        layout=layout,
        groups=groups,
        base=base,
        compared=[key for key in base.settings if any(run.settings[key] != base.settings[key] for run in runs)],
        across=_across(simulation),
        cards=[(run, _totals(run, simulation.seconds), _differences(base, run)) for run in runs],
        plotted=[(group, _frame(group, simulation)) for group in groups if id(group) in chosen],
        eviction_times=[_eviction_times(run) for run in runs],
        is_best=_is_best,
        max_listed=_MAX_LISTED,
    )


def _gpu_hours_asked(figures: Figures) -> float:
    return figures.gpu_hours + figures.short_of_quota_gpu_hours


def _totals(run: Run, seconds: float) -> dict[str, str]:
    def total(field: str) -> float:
        return float(sum(getattr(shard, field) for shard in run.shards))

    # A shard's utilisation also counts the GPUs in use on cordoned nodes, which are not among its `gpus`.
    capacity = sum(it.gpu_hours / it.utilisation if it.utilisation else it.gpus * seconds / 3600 for it in run.shards)
    ends = [job.ended_at or 0 for job in run.jobs if job.state == "succeeded"]
    waits = [job.wait_seconds for job in run.jobs if job.has_wait]
    real = [job.real_wait_seconds for job in run.jobs if job.real_wait_seconds is not None]
    return {
        "Jobs done": f"{total('succeeded'):,.0f} of {len(run.jobs):,}",
        "Last job done at": layout.span(max(ends)) if ends else "-",
        "Mean wait": layout.span(sum(waits) / max(len(waits), 1)),
        **({"Real mean wait": layout.span(sum(real) / len(real))} if real else {}),
        "Evictions and moves": f"{len(run.evictions):,}",
        "GPU hours lost": layout.hours(total("lost_gpu_hours")),
        "GPUs in use, on average": f"{total('gpu_hours') / capacity:.1%}" if capacity else "-",
    }


def _differences(base: Run, run: Run) -> list[Difference]:
    """The leaves that differ most between two runs, in the order of the tree."""
    leaves = {job.queue for job in run.jobs}
    before, after = ([it for shard in each.shards for it in shard.queues if it.name in leaves] for each in (base, run))
    differences = [difference for difference in map(Difference, before, after) if difference.changes()]
    largest = {
        difference.after.name
        for difference in sorted(differences, key=lambda difference: -difference.weight)[:_MAX_DIFFERENCES]
    }
    return [difference for difference in differences if difference.after.name in largest]


def _frame(group: Group, simulation: Simulation) -> Frame:
    """All runs share one frame, so that their plots can be compared."""
    allocated = max(group.bound or 0, 1, *(max(result.series.allocated) for result in group.results))
    wanted = max(max(result.series.wanted) for result in group.results)
    max_value = max(allocated, min(wanted, allocated * _MAX_WANTED_SHOWN)) * _HEADROOM
    return Frame(simulation.seconds, max_value, width=_PAGE_WIDTH // _across(simulation))


def _across(simulation: Simulation) -> int:
    """How many runs stand side by side."""
    count = len(simulation.runs)
    return next((across for across in (3, 4, 2) if count % across == 0), min(count, 3))


def _eviction_times(run: Run) -> dict[tuple[bool, str], list[float]]:
    """The times of the evictions in each subtree and shard. The key is (is a shard, name)."""
    times = defaultdict[tuple[bool, str], list[float]](list)
    for eviction in run.evictions:
        times[False, eviction.queue].append(eviction.at)
    for shard in run.shards:
        for queue in reversed(shard.queues):
            times[(False, queue.parent) if queue.parent else (True, shard.name)] += times[False, queue.name]
    return times


def _is_best(column: Column, figures: Figures, group: Group) -> bool:
    """Whether this run has the lowest figure. False if the figures of all runs look the same."""
    if not column.less_is_better or len({column.text(each) for each in group.results}) == 1:
        return False
    return column.text(figures) == column.write(min(getattr(each, column.field) for each in group.results))
