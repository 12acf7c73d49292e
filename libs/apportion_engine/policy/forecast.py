"""When a waiting job will have room, going only by the ends that time limits make certain.

Say a job needs 4 GPUs on one node. Node A runs two jobs of 2 GPUs, which end in 1 and 5 hours, and node B runs one of
4, which ends in 3. Then it has room in 3 hours, on B. Nothing here changes the state, and the job's own hold must be
lifted.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from apportion_engine.model.columns import GPU, Charge, total
from apportion_engine.model.ends import OVERRUN_MS
from apportion_engine.model.entities import NEVER, Allocation, Binding, Job, Node
from apportion_engine.model.free_resources import FreeResources, count_in, is_overbooked, shift
from apportion_engine.model.layout import ClassNodes
from apportion_engine.model.queues import Queue
from apportion_engine.model.reservations import access_of
from apportion_engine.policy.admission import bounding_in_class, costs_by_class, exceeded_in_class, usage_with_holds
from apportion_engine.policy.hold_bounds import closed_to_a_hold, share_for_holds
from apportion_engine.policy.loss import loss_of
from apportion_engine.policy.scenario import Scenario, VictimGroup
from apportion_engine.session import Session

_MAX_RESERVATIONS_AHEAD = 8
_ENDS_PER_STEP = 4  # Looking at so many takes as long as one step of `Session.work`.
_LEEWAY_MS = 60_000


class Room(NamedTuple):
    """By `at_ms` the increment fits in these free resources. `freed_ms` is when each node last gains some."""

    at_ms: int
    free: dict[Node, FreeResources]
    freed_ms: dict[Node, int]


def earliest_room(session: Session, job: Job, with_room: Iterable[Node], *, for_a_hold: bool = False) -> Room | None:
    """`with_room` are the nodes on which a replica may fit already. `for_a_hold`, it must be within its fair share too.

    It leaves out the nodes that a reservation closes to the job at the time that it finds, or waits for that to end.
    """
    state, with_room, best = session.state, list(with_room), None
    closed_at = partial(closed_to_a_hold, session, job) if for_a_hold else partial(session.closed_to, job)
    for begin_ms in (session.now_ms, *_reservation_ends_ms(session)[:_MAX_RESERVATIONS_AHEAD]):
        if best and best.at_ms <= begin_ms:
            break
        room, closed = None, closed_at(begin_ms) | _in_full_classes(session, job)
        while room is None or not closed_at(room.at_ms) <= closed:
            closed |= closed_at(room.at_ms) if room else closed
            ends = state.ends.soonest_first(session.now_ms)
            if (room := _first_room(session, job, with_room, closed, begin_ms, ends, for_a_hold)) is None:
                break
        best = room if room and (best is None or room.at_ms < best.at_ms) else best
    return best


def _in_full_classes(session: Session, job: Job) -> frozenset[Node]:
    """The nodes of the classes whose bounds would not admit it now. With only one, `_Bounds` waits for that."""
    if job.shape.only_class or not (accepted := session.state.classes.accepted_by(job)):
        return frozenset()
    cost = session.layout.fit(job.shape).least
    full = frozenset(it for it in accepted if exceeded_in_class(job, it, cost, job.increment))
    return session.layout.reserved.nodes((ClassNodes(full),))


def _reservation_ends_ms(session: Session) -> list[int]:
    return sorted({each.until_ms for each in session.state.reservations.reservations if each.until_ms > session.now_ms})


def _first_room(
    session: Session,
    job: Job,
    with_room: Collection[Node],
    closed: frozenset[Node],
    at_ms: int,
    ends: Iterable[Allocation],
    within_fair_share: bool = False,
) -> Room | None:
    fit, increment = session.layout.fit(job.shape), job.increment
    charge = tuple((column, amount * increment) for column, amount in fit.least.charge)
    bounds = _Bounds(session, job, {job.shape.only_class: charge}, within_fair_share)
    least_gpu = dict(fit.least.charge).get(GPU, 0)
    free, freed_ms = dict[Node, FreeResources](), dict[Node, int]()
    counts = {it: count_in(fit.options_on(it), it.free, it.devices) for it in with_room if it not in closed}
    count, seen = sum(counts.values()), 0
    for seen, each in enumerate(ends, 1):  # noqa: B007
        if count >= increment and bounds.are_kept and each.end_ms > at_ms:
            break
        node, at_ms = each.node, max(at_ms, each.end_ms)
        bounds.count_as_ended(each)
        left = free.get(node) or free.setdefault(node, (node.free.copy(), node.devices.copy()))
        shift(*left, each.footprint, each.gpus, 1)
        if left[0][GPU] >= least_gpu or not least_gpu:
            fitting = 0 if node in closed else count_in(fit.options_on(node), *left)
            count += fitting - counts.get(node, 0)
            counts[node], freed_ms[node] = fitting, each.end_ms
    session.work += (seen + len(with_room)) // _ENDS_PER_STEP
    if count < increment or not bounds.are_kept:
        return None
    nodes = (node for node, fitting in counts.items() if fitting)
    return Room(at_ms, {node: free.get(node) or (node.free.copy(), node.devices.copy()) for node in nodes}, freed_ms)


def free_by_ms(session: Session, job: Job, bindings: list[Binding]) -> int | None:
    """When the job can start in exactly these places, within its queue's bounds and fair share. None if unknown."""
    state, at_ms, by_node = session.state, session.now_ms, defaultdict[Node, list[Binding]](list)
    for binding in bindings:
        by_node[binding[0]].append(binding)
    for node, there in by_node.items():
        free, devices = node.free.copy(), node.devices.copy()
        for _, footprint, gpus in there:
            shift(free, devices, footprint, gpus, -1)
        known = (each for each in node.allocations if session.now_ms - OVERRUN_MS <= each.end_ms < NEVER)
        ending = iter(sorted(known, key=attrgetter("end_ms")))
        while any(is_overbooked(free, devices, footprint, gpus) for _, footprint, gpus in there):
            if (each := next(ending, None)) is None:
                return None
            shift(free, devices, each.footprint, each.gpus, 1)
            at_ms = max(at_ms, each.end_ms)
        at_ms = max(at_ms, state.vacated_ms(node.stopping))
    by_class = {name: cost.charge for name, cost in costs_by_class(bindings).items()}
    bounds = _Bounds(session, job, by_class, within_fair_share=True)
    for each in state.ends.soonest_first(session.now_ms):
        if bounds.are_kept:
            break
        bounds.count_as_ended(each)
        at_ms = max(at_ms, each.end_ms)
    starts_ms = (at_ms, *(end_ms for end_ms in _reservation_ends_ms(session) if end_ms > at_ms))
    open_ms = (it for it in starts_ms if by_node.keys().isdisjoint(closed_to_a_hold(session, job, it)))
    return next(open_ms, None) if bounds.are_kept else None


def ends_make_room_as_soon(
    session: Session,
    job: Job,
    victims: Iterable[VictimGroup],
    with_room: Callable[[], Iterable[Node]],
    had_a_hold: bool,
) -> bool:
    """Whether the job should wait for known ends, instead of stopping these victims, which must still be running.

    *As soon* is a time limit within a minute of the end of the victims' grace. Other jobs may take the room when it
    comes, so a job that has waited that long already goes ahead, unless room is held for it.
    """
    state, now_ms = session.state, session.now_ms
    grace_ms = max((state.grace_ms(victim.job) for victim in victims), default=0)
    limit_by_ms, exit_within_ms = now_ms + grace_ms + _LEEWAY_MS, max(grace_ms, _LEEWAY_MS)
    if job.is_broken or not (had_a_hold or now_ms - job.waiting_since_ms < limit_by_ms + exit_within_ms - now_ms):
        return False
    soon = state.ends.soonest_first(now_ms, limit_by_ms + exit_within_ms)
    if not (ends := [each for each in soon if each.end_ms - state.grace_ms(each.job) <= limit_by_ms]):
        return False
    with session.in_class(None):  # Room in any class will do.
        room = _first_room(session, job, list(with_room()), session.closed_to(job, ends[-1].end_ms), now_ms, ends)
    return room is not None and room.at_ms > now_ms


def is_too_late(session: Session, scenario: Scenario) -> bool:
    """Whether a reservation will close one of its nodes before the victims' grace is over, or will stop the job before
    it has done as much work as they lose.
    """
    state, job = session.state, scenario.started[0].job
    if not state.reservations.reservations or not scenario.victims:
        return False
    begin_ms = session.now_ms + max(state.grace_ms(victim.job) for victim in scenario.victims)
    nodes, gpus = {each.node for each in scenario.started}, dict(scenario.charge).get(GPU, 1)
    loss = sum(loss_of(victim.allocations, session.now_ms) for victim in scenario.victims)
    too_soon = tuple(it for it in access_of(state, job, begin_ms).last_resort if (it.from_ms - begin_ms) * gpus < loss)
    return not nodes.isdisjoint(session.closed_to(job, begin_ms) | session.layout.reserved.nodes(too_soon))


class _Bounds:
    """How much must end before a charge is within the limits and quotas of a job's queues.

    The charge is given by the class of its nodes, as far as that is known.
    """

    def __init__(self, session: Session, job: Job, by_class: dict[str | None, Charge], within_fair_share: bool) -> None:
        self._classes = session.state.classes
        self._excess: dict[tuple[Queue, int, bool], int] = {}  # With whether only non-preemptible work counts.
        charges = dict.fromkeys(job.queue.path, total(by_class.values()))
        charges |= {it: charge for name, charge in by_class.items() if name for it in bounding_in_class(job, name)}
        for queue, charge in charges.items():
            allocated, non_preemptible = usage_with_holds(queue)
            for column, amount in charge:
                limit = queue.limit[column]
                if within_fair_share and queue is job.queue:
                    limit = min(limit, share_for_holds(session, job)[column])
                if (excess := allocated[column] + amount - limit) > 0:
                    self._excess[queue, column, False] = excess
                excess = non_preemptible[column] + amount - queue.for_non_preemptible[column]
                if excess > 0 and not job.record.preemptible:
                    self._excess[queue, column, True] = excess

    @property
    def are_kept(self) -> bool:
        return not self._excess

    def count_as_ended(self, allocation: Allocation) -> None:
        if not self._excess:
            return
        job = allocation.job
        queues = *job.queue.path, *job.queue.in_class(self._classes.of(allocation.node)).path
        for key in [key for key in self._excess if key[0] in queues]:
            if not (key[2] and job.record.preemptible):
                self._excess[key] -= dict(allocation.footprint.charge).get(key[1], 0)
                if self._excess[key] <= 0:
                    del self._excess[key]
