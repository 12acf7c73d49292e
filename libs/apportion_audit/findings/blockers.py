"""Why GPUs of a pair have not come back in a dry run, even after every minimum runtime."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from apportion_audit.findings.pairing import Match
from apportion_audit.findings.transfers import Shares, Transfers
from apportion_audit.report import BlockerKind
from apportion_engine import Allocation, Job, Queue, WhatIf

_ASKER_KINDS: tuple[BlockerKind, ...] = ("tooLarge", "bounds", "fairShare")
_HOLDER_KINDS: tuple[BlockerKind, ...] = ("constraints", "notPreemptible")


class Block(NamedTuple):
    kind: BlockerKind
    gpus: int
    until_ms: int | None = None


class Blockers:
    """A borrower's GPU is blamed for one pair only."""

    def __init__(self, what_if: WhatIf, transfers: Transfers) -> None:
        self._what_if, self._state, self._transfers = what_if, what_if.state, transfers
        self._blamed = Counter[Allocation]()

    def of(self, match: Match, gpus: int, shares: Shares) -> Iterator[Block]:
        """First what the waiting jobs may not ask for, then what the borrower may not lose. Some may be of 0 GPUs."""
        if not gpus:
            return
        queues = self._state.tree.by_name
        asked, askers = self._demand(queues[match.starved])
        for kind in _ASKER_KINDS:
            yield Block(kind, blocked := min(asked[kind], max(gpus - asked[None], 0)))
            gpus -= blocked
        yield Block("otherQueue", diverted := shares.diverted(match, gpus))
        gpus -= diverted
        is_strict = self._state.settings.in_quota_reclaim == "strictPriority"
        if is_strict and queues[match.theirs].spec.priority > queues[match.ours].spec.priority:
            yield Block("outranked", gpus)
            return
        held = self._supply(match.borrower, askers)
        loose = self._blame(held[None], gpus)
        for kind in _HOLDER_KINDS:
            yield Block(kind, blocked := self._blame(held[kind], gpus - loose))
            gpus -= blocked
        if gpus:
            yield Block(self._why_not_taken(queues[match.borrower], askers), gpus)

    def _demand(self, starved: Queue) -> tuple[Counter[BlockerKind | None], list[Job]]:
        """The GPUs that wait, by what bars them, and a job of each sort that nothing bars."""
        state, asked, askers = self._state, Counter[BlockerKind | None](), []
        for leaf in starved.leaves():
            for job, replicas in state.first_pending_jobs(leaf):
                if gpus := state.layout.fit(job.shape).estimate_by_name.get("gpu", 0) * replicas:
                    asked[bar := self._what_if.obstacle(job)] += gpus
                    askers += [] if bar else [job]
        return asked, askers

    def _supply(self, borrower: str, askers: list[Job]) -> dict[BlockerKind | None, list[Allocation]]:
        fits = {self._state.layout.fit(job.shape) for job in askers}
        held: dict[BlockerKind | None, list[Allocation]] = {kind: [] for kind in (None, *_HOLDER_KINDS)}
        for each in (it for it in self._transfers.ran_in([borrower]) if it in it.node.allocations):
            if not each.job.record.preemptible:
                held["notPreemptible"].append(each)
            else:
                held[None if any(fit.options_on(each.node) for fit in fits) else "constraints"].append(each)
        return held

    def _blame(self, allocations: list[Allocation], most: int) -> int:
        gpus = 0
        for each in allocations:
            self._blamed[each] += (taken := min(each.footprint.gpu - self._blamed[each], most - gpus))
            gpus += taken
        return gpus

    def _why_not_taken(self, borrower: Queue, askers: list[Job]) -> BlockerKind:
        if not any(self._what_if.may_reclaim_from(job, borrower) for job in askers):
            return "notLiable"
        has_room = any(self._what_if.fits_in_total_without(job, borrower) for job in askers)
        return "fragmentation" if has_room else "otherWork"
