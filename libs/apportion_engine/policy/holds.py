"""Holds, which keep a stream of small jobs from starving a large one.

A job is overtaken when work starts after it began to wait. If it has waited for the shard's `holdAfter`, and would be
running within its queue's fair share but for that work, the room is held for it: nothing is stopped, but nothing new
starts there. A leaf has one hold at a time. The small jobs get holds too, so a hold gives way to a job that has waited
longer, unless the holder comes first by priority.

What overtook the job may never end, so a hold lapses after twice the time that the job had waited. The next one counts
only on work that started after the lapse. So idle room is never held twice behind the same long job, and behind jobs
that do end, a hold soon lasts long enough.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from operator import attrgetter

from apportion_engine.model.columns import GPU, plus, total
from apportion_engine.model.decisions import Decision, Seat
from apportion_engine.model.jobs import ID_MASK, Allocation, Job, Place
from apportion_engine.model.layout import Fit
from apportion_engine.model.nodes import Node, shift
from apportion_engine.model.queues import Queue
from apportion_engine.model.state import State
from apportion_engine.policy.admission import breach
from apportion_engine.policy.preemptor import Claim, step_price
from apportion_engine.policy.queue_order import within
from apportion_engine.session import Trial

_MOST_SEARCHES_PER_ROUND = 16
_MOST_HEADS_PER_ROUND = 5000
_SHORTEST_HOLD_MS = 1000
_ID = attrgetter("id")


def lapses_at_ms(job: Job, now_ms: int) -> int:
    return now_ms + max(2 * (now_ms - job.waiting_since_ms), _SHORTEST_HOLD_MS)


def may_be_held(state: State, job: Job, now_ms: int) -> bool:
    """The conditions that do not depend on other work. The shares must be current."""
    return (
        not job.held
        and job not in state.stopping
        and job.step > 0
        and now_ms - job.waiting_since_ms >= state.settings.hold_after_ms
        and within(plus([0] * len(job.queue.allocated), step_price(state, job)), job.queue.fair_share)
    )


def yielding_to(state: State, job: Job, now_ms: int) -> list[Job]:
    """The holders whose room the job may take: itself, and those that it could evict by priority once they ran."""
    if not state.holds:
        return []
    by_mode = state.settings.in_quota_reclaim != "disabled"
    claim = Claim(state, job, "inQuotaReclaim", now_ms, {holder.queue for holder in state.holds}) if by_mode else None
    return [
        holder
        for holder in sorted(state.holds, key=_ID)
        if holder is job
        or (holder.queue is job.queue and holder.priority < job.priority)
        or (claim and claim.outranks(holder.queue, claim.price))
    ]


def lift_stale_holds(trial: Trial) -> Iterator[Decision]:
    state = trial.state
    running = _by_leaf(state) if state.holds else {}
    for job in sorted(state.holds, key=_ID):
        if not (may_be_held(state, job, trial.now_ms) and _is_entitled(state, job, running.get(job.queue, []))):
            trial.lift(job)
            yield Decision("lift", job.id, ())


def new_holds(trial: Trial, victims: Collection[int], ticks: bool) -> Iterator[Decision]:
    """Call it last in a round, for the jobs that nothing else could start. The round's victims have not waited yet."""
    state = trial.state
    state.backlog.sync()
    groups = (group for needs in state.backlog.by_leaf.values() for group in needs.values())
    ranks = sorted(group.read_after(None)[0] for group in groups)
    if ticks and len(ranks) > _MOST_HEADS_PER_ROUND:  # Every other second looks at the oldest.
        second, parts = trial.now_ms // 1000, -(-len(ranks) // _MOST_HEADS_PER_ROUND)
        ranks = ranks[second % 2 * (second // 2 % parts) * _MOST_HEADS_PER_ROUND :][:_MOST_HEADS_PER_ROUND]
    heads = (state.jobs[rank & ID_MASK] for rank in ranks)
    jobs = [job for job in heads if job.id not in victims and may_be_held(state, job, trial.now_ms)]
    jobs = [job for job in jobs if job not in state.holds and state.layout.fit(job.shape).holds(job.step)]
    if ticks and len(jobs) > _MOST_SEARCHES_PER_ROUND:  # Each second starts with others.
        first = trial.now_ms // 1000 * _MOST_SEARCHES_PER_ROUND % len(jobs)
        jobs = (jobs[first:] + jobs[:first])[:_MOST_SEARCHES_PER_ROUND]
    running = _by_leaf(state) if jobs else {}
    for job in jobs:
        in_leaf = next((holder for holder in state.holds if holder.queue is job.queue), None)
        has_turn = in_leaf is None or _gives_way(trial, in_leaf, job)
        if has_turn and _is_entitled(state, job, running.get(job.queue, [])):
            yield from _hold(trial, job, in_leaf)


def _hold(trial: Trial, job: Job, in_leaf: Job | None) -> Iterator[Decision]:
    state, mark = trial.state, trial.mark()
    places, displaced = [] if in_leaf else _room_but_for_overtakers(trial, job), []
    if not places and (later := [each for each in sorted(state.holds, key=_ID) if _gives_way(trial, each, job)]):
        for holder in later:
            trial.lift(holder)
        places = _room_but_for_overtakers(trial, job)
        trial.roll_back(mark)
        # Two holds can compete for a node, or for the limit of a queue that both are in.
        rivals = {holder for node, _, _ in places for holder in node.holds}
        displaced = [each for each in later if each in rivals or each.queue.path[-1] is job.queue.path[-1]]
    if places:
        for holder in displaced:
            trial.lift(holder)
            yield Decision("lift", holder.id, ())
        trial.hold(job, places)
        seats = tuple(Seat(node.name, gpus, footprint.holding.pool is not None) for node, footprint, gpus in places)
        yield Decision("hold", job.id, seats)


def _gives_way(trial: Trial, holder: Job, job: Job) -> bool:
    """Only ever to a job that has waited longer, so holds cannot displace each other in a circle."""
    if (holder.waiting_since_ms, holder.id) < (job.waiting_since_ms, job.id):
        return False
    if holder.queue is job.queue:
        return holder.seniority > job.seniority
    if trial.state.settings.in_quota_reclaim == "disabled":
        return True
    claim = Claim(trial.state, holder, "inQuotaReclaim", trial.now_ms, [job.queue])
    return not claim.outranks(job.queue, claim.price)


def _by_leaf(state: State) -> dict[Queue, list[Allocation]]:
    running = defaultdict(list)
    for node in state.nodes.values():
        for allocation in node.allocations:
            running[allocation.job.queue].append(allocation)
    return running


def _overtook(state: State, allocation: Allocation, job: Job) -> bool:
    """Work that is ahead of the job in their own queue has overtaken nobody."""
    other = allocation.job
    is_ahead = other.queue is job.queue and other.seniority < job.seniority and len(other.held) <= other.least
    return not is_ahead and allocation.since_ms > state.lapsed.get(job, job.waiting_since_ms)


def _is_entitled(state: State, job: Job, in_leaf: list[Allocation]) -> bool:
    behind = total(each.footprint.charge for each in in_leaf if _overtook(state, each, job))
    return within(plus(plus(job.queue.allocated, behind, -1), step_price(state, job)), job.queue.fair_share)


def _room_but_for_overtakers(trial: Trial, job: Job) -> list[Place]:
    """A place for each replica of the step, on the nodes where the least work has yet to end. Or nothing."""
    state, fit = trial.state, trial.state.layout.fit(job.shape)
    behind = {node: [each for each in node.allocations if _overtook(state, each, job)] for node in state.layout.nodes}
    if not any(behind.values()):
        return []
    places: list[Place] = []
    for node in sorted(behind, key=lambda node: (-node.free[GPU], len(behind[node]), node.row)):
        places += _places_on(node, fit, behind[node], job.step - len(places))
        if len(places) == job.step:
            break
    else:
        return []
    charge = total(footprint.charge for _, footprint, _ in places)
    if not breach(job.queue, job.preemptible, charge):
        return places
    mark = trial.mark()
    for allocations in behind.values():
        for allocation in allocations:
            trial.stop(allocation)
    beyond = breach(job.queue, job.preemptible, charge)
    trial.roll_back(mark)
    return [] if beyond else places


def _places_on(node: Node, fit: Fit, behind: list[Allocation], most: int) -> list[Place]:
    free, devices, places = node.free.copy(), node.devices.copy(), list[Place]()
    for allocation in behind:
        shift(free, devices, allocation.footprint, allocation.gpus, 1)
    for footprint in fit.options_on(node):
        while len(places) < most and footprint.count_in(free, devices):
            roomy = (device for device, left in enumerate(devices) if left >= footprint.share)
            gpus = tuple(sorted(sorted(roomy, key=lambda device: -node.devices[device])[: footprint.devices]))
            shift(free, devices, footprint, gpus, -1)
            places.append((node, footprint, gpus))
    return places
