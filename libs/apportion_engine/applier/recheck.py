"""Checking a decision against the present state, and turning it into changes.

A proposer decides on a copy that may be out of date, and may have a bug. So the decision is played through again in a
session, with the same rules: do the nodes have the resources, is the job admitted, and may it have these victims? No
search is repeated, so this costs only as much as the decision is large.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from apportion.views import Eviction
from apportion_engine.model.entities import BY_ID, Allocation, Binding, Job, Node
from apportion_engine.policy.admission import is_admitted_on
from apportion_engine.policy.backfill import lenders_if_allowed, may_borrow
from apportion_engine.policy.class_rights import keeps_its_class
from apportion_engine.policy.eligibility import may_have_victims
from apportion_engine.policy.forecast import ends_make_room_as_soon, is_too_late
from apportion_engine.policy.holds import are_paused, holders_yielding_to, is_due_a_hold, new_hold
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.policy.scenario import Scenario, VictimGroup
from apportion_engine.records import changes
from apportion_engine.records.changes import Change
from apportion_engine.records.decisions import Decision, Placement, Victim
from apportion_engine.reporting.evictions import describe_broken_gang, describe_evictions
from apportion_engine.session import Session


class RefusedError(Exception):
    """The decision is not valid in the present state."""


class Accepted(NamedTuple):
    changes: list[Change]
    evictions: list[Eviction]
    lender: Job | None = None


def recheck(session: Session, decision: Decision, ids: Iterator[int]) -> Accepted:
    """Raises RefusedError. It leaves the state as it was either way. `ids` numbers the new allocations."""
    state = session.state
    job = state.jobs.get(decision.job)
    if job is None:
        raise RefusedError("the job has ended")
    if decision.rule == "brokenGang":
        return _stop_broken_gang(job, session.now_ms)
    if decision.rule == "lift":
        if job not in state.holds:  # As a success, it would make the proposer try the same plan again at once.
            raise RefusedError("the job has no hold")
        return Accepted([changes.HoldLifted(job.id)], [])
    if decision.rule == "rebind":
        return _rebind(session, job, decision.placements, ids)
    if len(decision.placements) != job.increment or not job.increment:
        raise RefusedError("the job now needs another number of replicas")
    if decision.rule in ("hold", "timedHold"):
        return _hold(session, job, decision)
    if decision.rule in ("backfill", "lend"):
        return _backfill(session, job, decision.placements, ids, borrows=decision.rule == "lend")
    if len(decision.placements) == 1 and not (decision.victims or decision.lifted_holds or job in state.holds):
        return _start_one_replica(session, job, decision.placements[0], ids)
    if decision.gpu_class not in (None, *state.classes.accepted_by(job)):
        raise RefusedError("the job has no claim in that class")
    with session.in_class(decision.gpu_class):
        return _start_increment(session, job, decision, _preemptor(session, job, decision), ids)


def _preemptor(session: Session, job: Job, decision: Decision) -> Preemptor | None:
    if not decision.victims:
        return None
    rule, jobs = decision.rule, session.state.jobs
    if rule not in ("consolidate", "reclaim", "inQuotaReclaim", "preempt") or not may_have_victims(session, job):
        raise RefusedError("the job may have no victims")
    leaves = {jobs[victim.job].queue for victim in decision.victims if victim.job in jobs}
    return Preemptor(session, job, rule, leaves, moves_anyone=rule == "inQuotaReclaim")


def can_launch(nominated: Iterable[Allocation]) -> bool:
    by_node = defaultdict(list)
    for allocation in nominated:
        by_node[allocation.node].append(allocation)
    return all(node.can_launch(there) for node, there in by_node.items())


def _start_one_replica(session: Session, job: Job, placement: Placement, ids: Iterator[int]) -> Accepted:
    """Most decisions are of this kind. Nothing has to make way, so there is nothing to try out and undo."""
    node, footprint, gpus = _admitted_binding(session, job, placement)
    where, nominated = (node.name, gpus, footprint.resources), _must_wait(session, job, node)
    placed = changes.Placed(next(ids), job.id, next(job.idle_replicas()), *where, session.now_ms, nominated)
    return Accepted([placed], [])


def _start_increment(
    session: Session, job: Job, decision: Decision, preemptor: Preemptor | None, ids: Iterator[int]
) -> Accepted:
    state, now_ms = session.state, session.now_ms
    yielding = holders_yielding_to(session, job) if decision.lifted_holds or job in state.holds else []
    lifted = [holder for holder in yielding if holder is job or holder.id in decision.lifted_holds]
    with session:
        for holder in lifted:
            session.lift_hold(holder)
        savepoint = session.savepoint()
        groups = [_stop(session, preemptor, victim) for victim in decision.victims] if preemptor else []
        replicas = list(islice(job.idle_replicas(), job.increment))
        scenario = Scenario(_start(session, job, replicas, decision.placements), {})
        for group, victim in zip(groups, decision.victims, strict=True):
            replicas = [each.replica for each in group.allocations] if victim.moves_to else []
            scenario.victims[group] = _start(session, group.job, replicas, victim.moves_to)
            if victim.moves_to and not keeps_its_class(session, group.allocations, scenario.victims[group]):
                raise RefusedError("a victim would move to another class of GPU")
        if preemptor and not preemptor.allows(scenario):
            raise RefusedError("the rules do not allow these evictions")
        if is_too_late(session, scenario):
            raise RefusedError("a reservation begins too soon after the victims have stopped")
        session.roll_back(savepoint)
        if groups and ends_make_room_as_soon(
            session, job, groups, lambda: {it.node for it in scenario.started}, job in lifted
        ):
            raise RefusedError("known ends make room about as soon")

    made: list[Change] = [changes.HoldLifted(holder.id) for holder in lifted]
    for group, moved_to in scenario.victims.items():
        cause: changes.StopCause = "moved" if moved_to else "evicted"
        made += [changes.Stopping(each.id, now_ms, cause, job.id) for each in group.allocations]
    for started in (scenario.started, *scenario.victims.values()):
        nominated = preemptor is not None or any(_must_wait(session, each.job, each.node) for each in started)
        made += [_placed(each, next(ids), now_ms, nominated) for each in started]
    return Accepted(made, describe_evictions(session, preemptor, scenario) if preemptor else [])


def _must_wait(session: Session, job: Job, node: Node) -> bool:
    """Whether a stopping process may still use a new replica's resources. It is then nominated, and launched later."""
    return job in session.state.stopping or job in session.state.nominated or bool(node.stopping)


def _stop(session: Session, preemptor: Preemptor, victim: Victim) -> VictimGroup:
    job = session.state.jobs.get(victim.job)
    if job is None or not victim.replicas or not (preemptor.may_take_from(job.queue) and preemptor.may_disturb(job)):
        raise RefusedError("a victim is not a candidate")
    allocations = []
    for replica, node in victim.replicas:
        allocation = job.active.get(replica)
        if allocation is None or allocation.node.name != node or not preemptor.may_stop(allocation):
            raise RefusedError("a victim's replica is not a candidate")
        session.stop(allocation)
        allocations.append(allocation)
    return preemptor.group(allocations, is_minimum=not job.active)


def _start(session: Session, job: Job, replicas: list[int], placements: tuple[Placement, ...]) -> list[Allocation]:
    if len(placements) != len(replicas):
        raise RefusedError("a group of victims must move whole")
    started = []
    for replica, placement in zip(replicas, placements, strict=True):
        node, footprint, gpus = _admitted_binding(session, job, placement)
        started.append(session.bind(session.charge(job, footprint, replica), node, gpus))
    return started


def _admitted_binding(session: Session, job: Job, placement: Placement) -> Binding:
    node, footprint, gpus = _binding(session, job, placement)
    if not node.fits(footprint, gpus):
        raise RefusedError("a node has too little free")
    if not is_admitted_on(job, node, footprint):
        raise RefusedError("a queue would exceed its limit or quota")
    return node, footprint, gpus


def _binding(session: Session, job: Job, placement: Placement, starts_now: bool = True) -> Binding:
    if (node := session.state.nodes.get(placement.node)) and not (starts_now and node in session.closed_to(job)):
        for footprint in session.layout.fit(job.shape).options_on(node):
            if footprint.is_pooled == placement.pooled:
                gpus = tuple(sorted({device for device in placement.gpus if 0 <= device < len(node.devices)}))
                if len(gpus) != footprint.devices:
                    raise RefusedError("a node lacks those GPUs")
                return node, footprint, gpus
    raise RefusedError("a node cannot take the job")


def _stop_broken_gang(job: Job, now_ms: int) -> Accepted:
    if not job.is_broken:
        raise RefusedError("the gang is not broken")
    made: list[Change] = [
        changes.Released(each.id, now_ms) if each.is_nominated else changes.Stopping(each.id, now_ms, "evicted")
        for each in job.in_replica_order()
    ]
    return Accepted(made, [describe_broken_gang(job, now_ms)])


def _rebind(session: Session, job: Job, placements: tuple[Placement, ...], ids: Iterator[int]) -> Accepted:
    state, now_ms = session.state, session.now_ms
    if job not in state.nominated or job in state.stopping or job.is_broken:
        raise RefusedError("the job does not wait for others to stop")
    old = list(state.nominated[job])
    with session:
        session.stop_all(old)
        session.nominates = True
        started = _start(session, job, sorted(each.replica for each in old), placements)
        if not can_launch(started):
            raise RefusedError("the resources are not free yet")
    released = [changes.Released(each.id, now_ms) for each in old]
    return Accepted([*released, *(_placed(each, next(ids), now_ms, nominated=False) for each in started)], [])


def _hold(session: Session, job: Job, decision: Decision) -> Accepted:
    """A job's hold is replaced only by one that starts sooner.

    The holds that it displaces are lifted only with it. Otherwise they could be lifted and made again for ever.
    """
    own, placements, is_timed = session.state.holds.get(job), decision.placements, decision.rule == "timedHold"
    others = sorted((it for it in session.state.holds if it is not job), key=BY_ID)
    displaced = [it for it in others if it.id in decision.lifted_holds]
    if not is_due_a_hold(session, job) or any(it.queue is job.queue and it not in displaced for it in others):
        raise RefusedError("the job is not due a hold")
    if not is_timed and are_paused(session, job.queue):
        raise RefusedError("its queue's holds are paused")
    with session:
        for holder in (job, *displaced):
            session.lift_hold(holder)
        hold = new_hold(
            session, job, [_binding(session, job, it, starts_now=not is_timed) for it in placements], is_timed
        )
    if hold is None:
        raise RefusedError("the job would exceed its fair share, or it is unknown when those places are free")
    if own and (own.lent_to or hold.start_or_never_ms >= own.start_or_never_ms):
        raise RefusedError("the job has a hold that is as good")
    return Accepted([*(changes.HoldLifted(it.id) for it in displaced), hold.replacing(own).as_change(job)], [])


def _backfill(
    session: Session, job: Job, placements: tuple[Placement, ...], ids: Iterator[int], borrows: bool
) -> Accepted:
    state, bindings = session.state, [_binding(session, job, placement) for placement in placements]
    lenders = lenders_if_allowed(session, job, bindings, borrows=borrows and may_borrow(session, job))
    if lenders is None:
        raise RefusedError("it does not fit, or would delay a job that the room is held for")
    nominated = any(_must_wait(session, job, node) for node, _, _ in bindings)
    placed = [
        changes.Placed(next(ids), job.id, replica, node.name, gpus, footprint.resources, session.now_ms, nominated)
        for replica, (node, footprint, gpus) in zip(job.idle_replicas(), bindings, strict=False)
    ]
    made: list[Change] = [changes.HoldLifted(job.id)] if job in state.holds else []
    for holder in lenders:
        lent_to = *filter(state.allocations.__contains__, state.holds[holder].lent_to), *(each.id for each in placed)
        made.append(state.holds[holder]._replace(lent_to=lent_to).as_change(holder))
    return Accepted([*made, *placed], [], lenders[0] if lenders else None)


def _placed(it: Allocation, id: int, now_ms: int, nominated: bool) -> changes.Placed:
    return changes.Placed(id, it.job.id, it.replica, it.node.name, it.gpus, it.footprint.resources, now_ms, nominated)
