"""Why GPUs of a pair have not come back in a dry run. It reads the state as the run has left it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from apportion_audit.report import BlockerKind
from apportion_engine.admission import breach
from apportion_engine.claims import Claim, fair_bound, step_price
from apportion_engine.columns import plus
from apportion_engine.jobs import ID_MASK, Allocation, Job
from apportion_engine.order import within
from apportion_engine.queues import Queue
from apportion_engine.state import State

_ASKER_KINDS: tuple[BlockerKind, ...] = ("tooLarge", "bounds", "fairShare")
_HOLDER_KINDS: tuple[BlockerKind, ...] = ("minRuntime", "constraints", "notPreemptible")


class Block(NamedTuple):
    kind: BlockerKind
    gpus: int
    until_ms: int | None = None


class Blockers:
    """A borrower's GPU is blamed for one pair only."""

    def __init__(self, state: State, ran: Mapping[Queue, list[Allocation]], now_ms: int) -> None:
        state.backlog.sync()
        self._state, self._ran, self._now_ms = state, ran, now_ms
        self._blamed = Counter[Allocation]()

    def of(self, starved: Queue, borrower: Queue, gpus: int) -> Iterator[Block]:
        """First what the waiting jobs may not ask for, then what the borrower may not lose."""
        if not gpus:
            return
        asked, askers = self._demand(starved)
        for kind in _ASKER_KINDS:
            if blocked := min(asked[kind], max(gpus - asked[None], 0)):
                yield Block(kind, blocked)
                gpus -= blocked
        held = self._supply(borrower, askers)
        loose = self._blame(held[None], gpus).gpus
        gpus -= loose
        for kind in _HOLDER_KINDS:
            if (block := self._blame(held[kind], gpus, kind)).gpus:
                yield block
                gpus -= block.gpus
        if gpus + loose:
            claims = (Claim(self._state, job, "reclaim", self._now_ms, borrower.leaves()) for job in askers)
            yield Block("fragmentation" if any(claim.reached() for claim in claims) else "notLiable", gpus + loose)

    def _demand(self, starved: Queue) -> tuple[Counter[BlockerKind | None], list[Job]]:
        """The GPUs that wait, by what bars them, and a job of each sort that nothing bars."""
        state, asked, askers = self._state, Counter[BlockerKind | None](), []
        for leaf in starved.leaves():
            for need, group in state.backlog.by_leaf.get(leaf, {}).items():
                job = state.jobs[group.ranks[0] & ID_MASK]
                if gpus := state.layout.fit(need.shape).price_by_name.get("gpu", 0) * group.replicas:
                    asked[bar := self._bar(job)] += gpus
                    askers += [] if bar else [job]
        return asked, askers

    def _bar(self, job: Job) -> BlockerKind | None:
        fit, leaf = self._state.layout.fit(job.shape), job.queue
        if not fit.holds(job.step):
            return "tooLarge"
        if breach(leaf, job.preemptible, fit.cheapest, job.step):
            return "bounds"
        return None if within(plus(leaf.allocated, step_price(self._state, job)), fair_bound(leaf)) else "fairShare"

    def _supply(self, borrower: Queue, askers: list[Job]) -> dict[BlockerKind | None, list[Allocation]]:
        fits = {self._state.layout.fit(job.shape) for job in askers}
        held: dict[BlockerKind | None, list[Allocation]] = {kind: [] for kind in (None, *_HOLDER_KINDS)}
        still = (each for leaf in borrower.leaves() for each in self._ran[leaf] if each.replica in each.job.held)
        for each in sorted(still, key=_free_at_ms):
            if not each.job.preemptible:
                held["notPreemptible"].append(each)
            elif not any(fit.options_on(each.node) for fit in fits):
                held["constraints"].append(each)
            else:
                held["minRuntime" if _free_at_ms(each) > self._now_ms else None].append(each)
        return held

    def _blame(self, allocations: list[Allocation], most: int, kind: BlockerKind = "fragmentation") -> Block:
        gpus, until_ms = 0, None
        for each in allocations:
            if taken := min(each.footprint.gpu - self._blamed[each], most - gpus):
                self._blamed[each] += taken
                gpus, until_ms = gpus + taken, _free_at_ms(each)
        return Block(kind, gpus, until_ms if kind == "minRuntime" else None)


def _free_at_ms(allocation: Allocation) -> int:
    return allocation.since_ms + allocation.job.queue.min_runtime_ms
