"""The hold action: lift the holds that are no longer due, and make those whose start is unknown.

`timed_holds.py` makes the others, and `policy/holds.py` has the rules."""

from collections.abc import Collection, Iterator

from apportion_engine.actions.tools import Tools
from apportion_engine.model.devices import bind_in
from apportion_engine.model.entities import BY_ID, Allocation, Binding, Job, Node, placements_of
from apportion_engine.model.free_resources import shift
from apportion_engine.model.layout import Fit
from apportion_engine.model.queues import Share
from apportion_engine.policy.admission import are_admitted
from apportion_engine.policy.hold_bounds import closed_to_a_hold, overtook
from apportion_engine.policy.holds import (
    are_paused,
    fits_fair_share_but_for_overtakers,
    hold_gives_way,
    is_due_a_hold,
    is_on_closed_nodes,
    is_promised,
    new_hold,
)
from apportion_engine.records.decisions import Decision
from apportion_engine.session import Session
from apportion_engine.sieve import Sieve


class StaleHolds:
    """It belongs to one state. A hold is checked again only when its queue's usage or share has changed."""

    def __init__(self) -> None:
        self._due_with: dict[Job, Share] = {}
        self._settings: object = None

    def lift(self, session: Session) -> Iterator[Decision]:
        state, before, self._due_with = session.state, self._due_with, {}
        has_same_settings, self._settings = self._settings in (None, state.settings), state.settings
        changed = state.changed_leaves.take(self) or ()
        for job in sorted(state.holds, key=BY_ID):
            share = session.shares[job.queue]
            is_as_before = before.get(job) is share and job.queue not in changed and not state.reservations.reservations
            start_ms = state.holds[job].start_ms
            is_due = is_as_before or (
                is_due_a_hold(session, job) and fits_fair_share_but_for_overtakers(session, job, start_ms)
            )
            is_due = is_due or (has_same_settings and is_promised(session, job))
            if is_due and not is_on_closed_nodes(session, job, state.holds[job]):
                self._due_with[job] = share
            else:
                session.lift_hold(job)
                yield Decision("lift", job.id, ())


def new_holds(session: Session, tools: Tools, victims: Collection[int], is_live: bool) -> Iterator[Decision]:
    """Holds for the jobs that still wait, apart from this round's `victims`, which have not waited yet."""
    state = session.state
    for job in _candidates(session, tools, victims, is_live):
        holder_in_leaf = next((holder for holder in state.holds if holder.queue is job.queue), None)
        if holder_in_leaf and not hold_gives_way(session, holder_in_leaf, job):
            continue
        if fits_fair_share_but_for_overtakers(session, job):
            yield from _hold(session, tools.sieve, job, must_replace=holder_in_leaf is not None)


def _candidates(session: Session, tools: Tools, victims: Collection[int], is_live: bool) -> list[Job]:
    """The first job of each group that could get a hold. Live, only some, and other ones each second."""
    state, limits, turn, page = session.state, tools.limits, session.now_ms // 1000, None
    if is_live and (groups := session.backlog.group_count) > (page_size := limits.hold_groups_per_round):
        # Even seconds look at the first page of groups, and odd seconds at each page in turn. `turn` then counts the
        # visits to this page, since seconds would skip the same jobs of it every time.
        turn, is_odd = divmod(turn, 2)
        turn, number = divmod(turn, -(-groups // page_size)) if is_odd else (turn, 0)
        page = slice(number * page_size, (number + 1) * page_size)
    jobs = [job for job in tools.sieve.due_a_hold(session, page) if job.id not in victims and job not in state.holds]
    if is_live and len(jobs) > (searches := limits.hold_searches_per_round):
        first = turn * searches % len(jobs)
        jobs = (jobs[first:] + jobs[:first])[:searches]
    return [job for job in jobs if is_due_a_hold(session, job) and not are_paused(session, job.queue)]


def _hold(session: Session, sieve: Sieve, job: Job, must_replace: bool) -> Iterator[Decision]:
    """Hold resources beside the other holds if possible, and otherwise in place of those that give way."""
    state, savepoint = session.state, session.savepoint()
    bindings, replaced = [] if must_replace else _bindings_but_for_overtakers(session, sieve, job), []
    if not bindings:
        giving_way = [holder for holder in sorted(state.holds, key=BY_ID) if hold_gives_way(session, holder, job)]
        for holder in giving_way:
            session.lift_hold(holder)
        bindings = _bindings_but_for_overtakers(session, sieve, job) if giving_way else []
        session.roll_back(savepoint)
        # Two holds can compete for a node, or for the limit of a queue that both jobs are under.
        on_same_node = {holder for node, _, _ in bindings for holder in node.holds}
        replaced = [it for it in giving_way if it in on_same_node or it.queue.path[-1] is job.queue.path[-1]]
    if bindings and (hold := new_hold(session, job, bindings, is_timed=False)):
        for holder in replaced:
            session.lift_hold(holder)
        session.set_hold(job, hold)
        yield Decision("hold", job.id, placements_of(bindings), (), tuple(it.id for it in replaced))


def _bindings_but_for_overtakers(session: Session, sieve: Sieve, job: Job) -> list[Binding]:
    """Where the increment would run once its overtakers have ended, on the nodes that are nearest to free. Or empty."""
    state, fit, bindings = session.state, session.layout.fit(job.shape), list[Binding]()
    closed = closed_to_a_hold(session, job, session.now_ms)
    for node in (it for it in sieve.nodes_but_for_overtakers(session, job) if it not in closed):
        overtakers = [each for each in node.allocations if overtook(state, each, job)]
        bindings += _bindings_on(node, fit, overtakers, job.increment - len(bindings))
        if len(bindings) == job.increment:
            break
    else:
        return []
    if are_admitted(job, bindings):
        return bindings
    savepoint = session.savepoint()
    below_its_bounds = [each for leaf in job.queue.path[-1].leaves() for each in state.running[leaf]]
    session.stop_all(
        each for each in below_its_bounds if each.node.spec.state == "ready" and overtook(state, each, job)
    )
    is_admitted_without_them = are_admitted(job, bindings)
    session.roll_back(savepoint)
    return bindings if is_admitted_without_them else []


def _bindings_on(node: Node, fit: Fit, overtakers: list[Allocation], replicas: int) -> list[Binding]:
    free, devices = node.free.copy(), node.devices.copy()
    for allocation in overtakers:
        shift(free, devices, allocation.footprint, allocation.gpus, 1)
    return bind_in(node, fit.options_on(node), (free, devices), replicas, lambda device: -node.devices[device])
