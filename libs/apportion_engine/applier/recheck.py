"""Committing a decision: recheck it against the present state, and turn it into changes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from apportion.views import Eviction
from apportion_engine.model import changes
from apportion_engine.model.changes import Change
from apportion_engine.model.decisions import Decision, Seat, Victim
from apportion_engine.model.jobs import Allocation, Job, Place
from apportion_engine.model.state import State
from apportion_engine.policy.admission import breach
from apportion_engine.policy.holds import lapses_at_ms, may_be_held, yielding_to
from apportion_engine.policy.preemptor import Claim, Outcome, Unit, unit_of
from apportion_engine.reporting.evictions import explain_broken_gang, explain_evictions
from apportion_engine.session import Trial


class RefusedError(Exception):
    """The decision does not hold in the present state."""


class Commit(NamedTuple):
    changes: list[Change]
    evictions: list[Eviction]


def recheck(state: State, decision: Decision, now_ms: int, ids: Iterator[int]) -> Commit:
    """Raises RefusedError, and changes nothing either way. Any but a plain placement needs current shares."""
    job = state.jobs.get(decision.job)
    if job is None:
        raise RefusedError("the job has ended")
    if decision.rule == "brokenGang":
        return _release_broken_gang(job, now_ms)
    if decision.rule == "lift":
        return Commit([changes.Lifted(job.id)] if job in state.holds else [], [])
    if decision.rule == "reseat":
        return _reseat(state, job, decision.seats, now_ms, ids)
    if len(decision.seats) != job.step or not job.step:
        raise RefusedError("the job's step has changed")
    if decision.rule == "hold":
        return _hold(state, job, decision.seats, now_ms)
    yielding = yielding_to(state, job, now_ms) if decision.lifts or job in state.holds else []
    lifted = [holder for holder in yielding if holder is job or holder.id in decision.lifts]
    claim = None
    if decision.victims:
        leaves = {state.jobs[victim.job].queue for victim in decision.victims if victim.job in state.jobs}
        claim = Claim(state, job, decision.rule, now_ms, leaves, moves_anyone=decision.rule == "inQuotaReclaim")
    with Trial(state, now_ms) as trial:
        for holder in lifted:
            trial.lift(holder)
        units = [_stop(trial, claim, victim) for victim in decision.victims] if claim else []
        replicas = list(islice(job.idle_replicas(), job.step))
        outcome = Outcome(_start(trial, job, replicas, decision.seats), {})
        for unit, victim in zip(units, decision.victims, strict=True):
            replicas = [each.replica for each in unit.allocations] if victim.moves_to else []
            outcome.disturbed[unit] = _start(trial, unit.job, replicas, victim.moves_to)
        if claim and not claim.allows(outcome):
            raise RefusedError("the rules do not allow these evictions")

    made: list[Change] = [changes.Lifted(holder.id) for holder in lifted]
    for unit, new in outcome.disturbed.items():
        made += [changes.Stopping(each.id, now_ms, "moved" if new else "evicted", job.id) for each in unit.allocations]
    for group in (outcome.started, *outcome.disturbed.values()):
        waits = claim is not None or any(
            each.job in state.stopping or each.job in state.reserved or each.node.stopping for each in group
        )
        made += [_placed(each, next(ids), now_ms, waits) for each in group]
    return Commit(made, explain_evictions(state, claim, outcome, now_ms) if claim else [])


def _stop(trial: Trial, claim: Claim, victim: Victim) -> Unit:
    job = trial.state.jobs.get(victim.job)
    if job is None or not victim.replicas or not (claim.reaches(job.queue) and claim.may_disturb(job)):
        raise RefusedError("a victim is not a candidate")
    allocations = []
    for replica, node in victim.replicas:
        allocation = job.held.get(replica)
        if allocation is None or allocation.node.name != node or not claim.has_run_enough(allocation):
            raise RefusedError("a victim's replica is not a candidate")
        trial.stop(allocation)
        allocations.append(allocation)
    return unit_of(allocations, core=not job.held)


def _start(trial: Trial, job: Job, replicas: list[int], seats: tuple[Seat, ...]) -> list[Allocation]:
    if len(seats) != len(replicas):
        raise RefusedError("a unit moves whole")
    started = []
    for replica, (node, footprint, gpus) in zip(replicas, _places(trial.state, job, seats), strict=True):
        if not node.has_room(footprint, gpus):
            raise RefusedError("a node has no room")
        if breach(job.queue, job.preemptible, footprint.charge):
            raise RefusedError("a queue would pass its bounds")
        started.append(trial.seat(trial.charge(job, footprint, replica), node, gpus))
    return started


def _places(state: State, job: Job, seats: tuple[Seat, ...]) -> Iterator[Place]:
    fit = state.layout.fit(job.shape)
    for seat in seats:
        node = state.nodes.get(seat.node)
        options = fit.options_on(node) if node else ()
        footprint = next((each for each in options if (each.holding.pool is not None) == seat.pooled), None)
        if node is None or footprint is None:
            raise RefusedError("a node cannot take the job")
        gpus = tuple(sorted({device for device in seat.gpus if 0 <= device < len(node.devices)}))
        if len(gpus) != footprint.devices:
            raise RefusedError("a node lacks those devices")
        yield node, footprint, gpus


def _release_broken_gang(job: Job, now_ms: int) -> Commit:
    if not job.is_broken:
        raise RefusedError("the gang is not broken")
    made = [
        changes.Released(each.id, now_ms) if each.reserved else changes.Stopping(each.id, now_ms, "evicted")
        for each in job.held.values()
    ]
    return Commit(list(made), [explain_broken_gang(job, now_ms)])


def _reseat(state: State, job: Job, seats: tuple[Seat, ...], now_ms: int, ids: Iterator[int]) -> Commit:
    if job not in state.reserved or job in state.stopping or job.is_broken:
        raise RefusedError("the job does not wait for others to stop")
    old = list(state.reserved[job])
    with Trial(state, now_ms) as trial:
        trial.stop_all(old)
        trial.reserving = True
        started = _start(trial, job, sorted(each.replica for each in old), seats)
        if not can_launch(started):
            raise RefusedError("the room is not free yet")
    released = [changes.Released(each.id, now_ms) for each in old]
    return Commit([*released, *(_placed(each, next(ids), now_ms, reserved=False) for each in started)], [])


def can_launch(reserved: Iterable[Allocation]) -> bool:
    by_node = defaultdict(list)
    for allocation in reserved:
        by_node[allocation.node].append(allocation)
    return all(node.can_start(there) for node, there in by_node.items())


def _placed(it: Allocation, id: int, now_ms: int, reserved: bool) -> changes.Placed:
    return changes.Placed(id, it.job.id, it.replica, it.node.name, it.gpus, it.footprint.holding, now_ms, reserved)


def _hold(state: State, job: Job, seats: tuple[Seat, ...], now_ms: int) -> Commit:
    if not may_be_held(state, job, now_ms) or any(holder.queue is job.queue for holder in state.holds):
        raise RefusedError("the job is not due a hold")
    places = tuple((node.name, gpus, footprint.holding) for node, footprint, gpus in _places(state, job, seats))
    return Commit([changes.Held(job.id, places, lapses_at_ms(job, now_ms))], [])
