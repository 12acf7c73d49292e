"""Why some GPUs of a pair did not come back in a dry run, even once every minimum runtime had ended.

Each of those GPUs gets one cause. The causes are tried in this order, and each takes as many GPUs as it can explain:

1. The pending jobs may not reclaim at all: `tooLarge`, `bounds`, `failing`, `fairShare`.
2. The borrower lost the GPUs, but to another queue: `otherQueue`.
3. The borrower may keep them: `outranked`, `constraints`, `reservation`, `notPreemptible`, `classQuota`.
4. Whatever is left: `notLiable`, `fragmentation` or `otherWork`.

Suppose that 8 GPUs did not come back. The starved queue has a job of 6 GPUs that may reclaim, and another that is too
large for the shard. The first accounts for 6, so only 2 are `tooLarge`. If the borrower runs only non-preemptible
jobs, the other 6 are `notPreemptible`.

For a pair of a GPU class, only the jobs that accept it and the allocations on its nodes count.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from apportion_audit.demand import accepts, waiting_groups
from apportion_audit.findings.attribution import Attribution, Baseline
from apportion_audit.findings.pairing import Match
from apportion_audit.report import BlockerKind
from apportion_engine import GPU_COLUMN, Allocation, Job, Queue, WhatIf, access_of

_DEMAND_BLOCKERS: tuple[BlockerKind, ...] = ("tooLarge", "bounds", "failing", "fairShare")
_SUPPLY_BLOCKERS: tuple[BlockerKind, ...] = ("constraints", "reservation", "notPreemptible", "classQuota")
_MAX_ASKED_ABOUT_ENDS = 8


class BlockedGpus(NamedTuple):
    kind: BlockerKind
    gpus: int
    until_ms: int | None = None


class BlockerFinder:
    """It remembers which of a borrower's GPUs it has counted, so that none explains two pairs."""

    def __init__(self, what_if: WhatIf, baseline: Baseline, now_ms: int) -> None:
        self._what_if, self._state, self._baseline = what_if, what_if.state, baseline
        self._now_ms, self._counted = now_ms, Counter[Allocation]()
        self._awaited: dict[
            tuple[str, str | None], int
        ] = {}  # By queue and class: what `awaiting_ends` has not yet counted.

    def awaiting_ends(self, match: Match, max_gpus: int) -> int:
        """The GPUs for which nothing is evicted, since time limits free them soon. Ask before the clock moves on."""
        if max_gpus <= 0 or not self._state.ends:
            return 0
        if (key := (match.starved, match.gpu_class)) not in self._awaited:
            state = self._state
            leaves = state.tree.by_name[match.starved].leaves()
            groups = (it for leaf in leaves for it in state.first_pending_jobs(leaf) if accepts(it[0], match.gpu_class))
            self._awaited[key] = sum(
                state.layout.fit(job.shape).estimate_by_name.get("gpu", 0) * replicas
                for job, replicas in list(islice(groups, _MAX_ASKED_ABOUT_ENDS))
                if (postponed := self._what_if.postponed(job)) and postponed.for_known_ends
            )
        gpus = min(self._awaited[key], max_gpus)
        self._awaited[key] -= gpus
        return gpus

    def of(self, match: Match, gpus: int, attribution: Attribution) -> Iterator[BlockedGpus]:
        """The causes for `gpus` of a pair. Some of them may have 0 GPUs."""
        if not gpus:
            return
        queues = self._state.tree.by_name
        pending, eligible_jobs = self._demand(queues[match.starved], match.gpu_class)
        for kind in _DEMAND_BLOCKERS:
            yield BlockedGpus(kind, blocked := min(pending[kind], max(gpus - pending[None], 0)))
            gpus -= blocked
        yield BlockedGpus("otherQueue", diverted := attribution.diverted(match, gpus))
        gpus -= diverted
        if self._what_if.is_outranked(queues[match.starved_subtree], queues[match.borrower_subtree]):
            yield BlockedGpus("outranked", gpus)
            return
        running = self._supply(match, eligible_jobs)
        evictable = self._count(running[None], gpus)
        for kind in _SUPPLY_BLOCKERS:
            yield BlockedGpus(kind, blocked := self._count(running[kind], gpus - evictable))
            gpus -= blocked
        if gpus:
            yield BlockedGpus(self._why_not_taken(queues[match.borrower], match.gpu_class, eligible_jobs), gpus)

    def _demand(self, starved: Queue, gpu_class: str | None) -> tuple[Counter[BlockerKind | None], list[Job]]:
        """The pending GPUs by obstacle, where None is no obstacle, and a job of each pending group that has none."""
        pending, eligible_jobs = Counter[BlockerKind | None](), []
        for job, gpus, _, could_ever_fit in waiting_groups(self._state, starved, gpu_class):
            if gpus and (could_ever_fit or not gpu_class):  # Nothing else counts as requested.
                pending[obstacle := self._what_if.obstacle(job, gpu_class)] += gpus
                eligible_jobs += [] if obstacle else [job]
        return pending, eligible_jobs

    def _supply(self, match: Match, eligible_jobs: list[Job]) -> dict[BlockerKind | None, list[Allocation]]:
        """The borrower's remaining allocations by what protects them, where None is nothing."""
        layout = self._state.layout
        ways = {(layout.fit(job.shape), access_of(self._state, job, self._now_ms).closed) for job in eligible_jobs}
        running: dict[BlockerKind | None, list[Allocation]] = {kind: [] for kind in (None, *_SUPPLY_BLOCKERS)}
        before, borrowed = self._baseline.allocations_in([match.borrower], match.gpu_class), self._borrowed(match)
        for each in (it for it in before if it in it.node.allocations):
            if not each.job.record.preemptible:
                running["notPreemptible"].append(each)
            elif not (closed := [layout.reserved.nodes(closed) for fit, closed in ways if fit.options_on(each.node)]):
                running["constraints"].append(each)
            elif all(each.node in nodes for nodes in closed):
                running["reservation"].append(each)
            elif each.node.gpu_class in borrowed:
                running[None if borrowed[each.node.gpu_class] > 0 else "classQuota"].append(each)
                borrowed[each.node.gpu_class] -= each.footprint.gpu
            else:
                running[None].append(each)
        return running

    def _borrowed(self, match: Match) -> dict[str | None, int]:
        """By class, how far the borrower's subtree is over its quota. A quota of `gpu` takes back no more than that."""
        classes = {} if match.gpu_class else self._state.tree.by_name[match.borrower_subtree].by_class
        return {name: it.allocated[GPU_COLUMN] - it.quota[GPU_COLUMN] for name, it in classes.items()}

    def _count(self, allocations: list[Allocation], max_gpus: int) -> int:
        gpus = 0
        for each in allocations:
            self._counted[each] += (taken := min(each.footprint.gpu - self._counted[each], max_gpus - gpus))
            gpus += taken
        return gpus

    def _why_not_taken(self, borrower: Queue, gpu_class: str | None, eligible_jobs: list[Job]) -> BlockerKind:
        if not any(self._what_if.may_reclaim_from(job, borrower, gpu_class) for job in eligible_jobs):
            return "notLiable"
        has_room = any(self._what_if.fits_in_total_without(job, borrower, gpu_class) for job in eligible_jobs)
        return "fragmentation" if has_room else "otherWork"
