"""Victim order: the order of service, backwards, over the units that a claim may disturb."""

from collections.abc import Iterator
from heapq import heappop, heappush
from operator import neg

from apportion_engine.model.columns import plus
from apportion_engine.model.jobs import AT_MINIMUM, ID_MASK, Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.state import State
from apportion_engine.policy.preemptor import Claim, Unit, unit_of
from apportion_engine.policy.queue_order import Standing, Tournament, standing


def victim_order(state: State, claim: Claim, leaves: list[Queue]) -> Iterator[Unit]:
    """Lazily, with each unit counted as gone once it is taken. The backlog must be in sync, and stay as it is."""
    if len(leaves) == 1:
        yield from _units_of_leaf(state, claim, leaves[0])
        return
    held = claim.held.copy()

    def last_first(queue: Queue, unit: Unit) -> Standing:
        return tuple(map(neg, standing(queue, held[queue], plus(held[queue], unit.charge, -1), claim.strict)))

    tournament = Tournament(leaves, last_first)
    units = {leaf: _units_of_leaf(state, claim, leaf) for leaf in leaves}
    for leaf in leaves:
        tournament.enter(leaf, next(units[leaf], None))
    while unit := tournament.winner:
        yield unit
        leaf = unit.job.queue
        for queue in leaf.path:
            held[queue] = plus(held[queue], unit.charge, -1)
        tournament.enter(leaf, next(units[leaf], None))


def _units_of_leaf(state: State, claim: Claim, leaf: Queue) -> Iterator[Unit]:
    cores: list[tuple[int, Unit]] = []  # Of jobs whose extras are taken, which now rank as being at their minimum.
    for rank in reversed(state.backlog.running[leaf]):
        while cores and -cores[0][0] > rank:
            yield heappop(cores)[1]
        job = state.jobs[rank & ID_MASK]
        if not claim.may_disturb(job):
            continue
        for unit in _units_of_job(claim, job):
            if unit.core and len(job.held) > job.least:
                heappush(cores, (-(job.seniority | AT_MINIMUM), unit))
            else:
                yield unit
    while cores:
        yield heappop(cores)[1]


def _units_of_job(claim: Claim, job: Job) -> list[Unit]:
    """Its extras, newest first, and then its core if every replica may go."""
    if len(job.held) == 1:
        (only,) = job.held.values()
        return [Unit(job, (only,), only.footprint.charge, True)] if claim.has_run_enough(only) else []
    oldest_first = job.oldest_first()
    extras = [unit_of([each], False) for each in reversed(oldest_first[job.least :]) if claim.has_run_enough(each)]
    if all(map(claim.has_run_enough, oldest_first)):
        return [*extras, unit_of(oldest_first[: job.least], True)]
    return extras
