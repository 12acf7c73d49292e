"""Committing a decision: recheck it against the present state, and turn it into changes."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from apportion.views import Eviction
from apportion_engine import changes
from apportion_engine.admission import breach
from apportion_engine.changes import Change
from apportion_engine.claims import Claim, Outcome, Unit, unit_of
from apportion_engine.decisions import Decision, Seat, Victim
from apportion_engine.explain import explain_broken_gang, explain_evictions
from apportion_engine.jobs import Allocation, Job
from apportion_engine.state import State
from apportion_engine.trial import Trial


class RefusedError(Exception):
    """The decision does not hold in the present state."""


class Commit(NamedTuple):
    changes: list[Change]
    evictions: list[Eviction]


def recheck(state: State, decision: Decision, now_ms: int, ids: Iterator[int]) -> Commit:
    """Raises RefusedError, and changes nothing either way. A decision with victims needs current shares."""
    job = state.jobs.get(decision.job)
    if job is None:
        raise RefusedError("the job has ended")
    if decision.rule == "brokenGang":
        return _release_broken_gang(job, now_ms)
    if len(decision.seats) != job.step or not job.step:
        raise RefusedError("the job's step has changed")
    claim = (
        Claim(state, job, decision.rule, now_ms, moves_anyone=decision.rule == "inQuotaReclaim")
        if decision.victims
        else None
    )
    with Trial(state, now_ms) as trial:
        units = [_stop(trial, claim, victim) for victim in decision.victims] if claim else []
        replicas = list(islice(job.idle_replicas(), job.step))
        outcome = Outcome(_start(trial, job, replicas, decision.seats), {})
        for unit, victim in zip(units, decision.victims, strict=True):
            replicas = [each.replica for each in unit.allocations] if victim.moves_to else []
            outcome.disturbed[unit] = _start(trial, unit.job, replicas, victim.moves_to)
        if claim and not claim.allows(outcome):
            raise RefusedError("the rules do not allow these evictions")

    made: list[Change] = []
    for unit, new in outcome.disturbed.items():
        made += [changes.Stopping(each.id, now_ms, "moved" if new else "evicted", job.id) for each in unit.allocations]
    for group in (outcome.started, *outcome.disturbed.values()):
        waits = claim is not None or any(each.job in state.stopping or each.node.stopping for each in group)
        for each in group:
            place = each.node.name, each.gpus, each.footprint.holding
            made.append(changes.Placed(next(ids), each.job.id, each.replica, *place, now_ms, waits))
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
    fit, started = trial.state.layout.fit(job.shape), []
    for replica, seat in zip(replicas, seats, strict=True):
        node = trial.state.nodes.get(seat.node)
        options = fit.options_on(node) if node else ()
        footprint = next((each for each in options if (each.holding.pool is not None) == seat.pooled), None)
        if node is None or footprint is None:
            raise RefusedError("a node cannot take the job")
        gpus = tuple(sorted({device for device in seat.gpus if 0 <= device < len(node.devices)}))
        if len(gpus) != footprint.devices or not node.has_room(footprint, gpus):
            raise RefusedError("a node has no room")
        if breach(job.queue, job.preemptible, footprint.charge):
            raise RefusedError("a queue would pass its bounds")
        started.append(trial.seat(trial.charge(job, footprint, replica), node, gpus))
    return started


def _release_broken_gang(job: Job, now_ms: int) -> Commit:
    if not job.is_broken:
        raise RefusedError("the gang is not broken")
    return Commit(give_up(job, now_ms, "released"), [explain_broken_gang(job)])


def give_up(job: Job, now_ms: int, cause: changes.StopCause) -> list[Change]:
    """Stop all of a job's replicas, and drop its reservations."""
    return [
        changes.Released(each.id) if each.reserved else changes.Stopping(each.id, now_ms, cause)
        for each in job.held.values()
    ]


def ready_to_launch(state: State, job: Job) -> bool:
    """A job's reservations start together, once its own old attempts and all that stands in their way have stopped."""
    reserved = state.reserved[job]
    if job in state.stopping:
        return False
    by_node: dict[str, list[Allocation]] = {}
    for allocation in reserved:
        by_node.setdefault(allocation.node.name, []).append(allocation)
    victims = (each for stopping in state.stopping.values() for each in stopping)
    return all(state.nodes[name].can_start(there) for name, there in by_node.items()) and not any(
        each.stop and each.stop.for_job == job.id for each in victims
    )
