"""Making timed holds: for the first job of each leaf, on the nodes that time limits free soonest."""

from collections.abc import Collection, Generator, Iterator
from functools import partial
from typing import NamedTuple

from apportion_engine.actions.tools import Tools
from apportion_engine.model.devices import bind_in
from apportion_engine.model.entities import BY_ID, Binding, Hold, Job, placements_of
from apportion_engine.policy.forecast import Room, earliest_room
from apportion_engine.policy.holds import could_get_a_hold, has_waited_longer, hold_gives_way, is_due_a_hold, new_hold
from apportion_engine.policy.subtrees import stays_in_quota
from apportion_engine.records.decisions import Decision
from apportion_engine.records.values import WHOLE_GPU
from apportion_engine.session import Session

_LEAST_GAIN_MS = 60_000
_SOONEST_RETRY_MS, _LATEST_RETRY_MS, _TRIES_PER_WAIT = 60_000, 900_000, 8


class _Try(NamedTuple):
    at_ms: int
    early_ends: int
    is_behind_holds: bool


class TimedHolds:
    """It belongs to one state. On a large shard, it looks for the same job only every 1 to 15 minutes.

    A timed hold never gives way to one of another leaf. So if only such holds are in the way of a job that has waited
    longer, no more are made until it has had its turn.
    """

    def __init__(self) -> None:
        self._tries: dict[Job, _Try] = {}
        self._looked_at: tuple[int, set[Job]] | None = None  # When it last looked, and the holders that it left.

    def make(self, session: Session, tools: Tools, victims: Collection[int]) -> Iterator[Decision]:
        """Apart from this round's `victims`. A hold is made anew if jobs have ended early, and it can start sooner."""
        state, until = session.state, session.work + tools.limits.work_per_rule
        if self._looked_at == (session.now_ms, set(state.holds)) and not tools.limits.is_small(state):
            return
        jobs = _first_of_each_leaf(session, tools, victims) if state.ends or state.reservations.reservations else []
        self._tries = {job: self._tries[job] for job in jobs if job in self._tries}
        for job in sorted(jobs, key=partial(_turn, session)):
            if session.work < until and self._is_worth_a_try(session, tools, job):
                is_behind_holds = yield from _try(session, tools, job)
                self._tries[job] = _Try(session.now_ms, state.ends.early, is_behind_holds)
            if job in self._tries and self._tries[job].is_behind_holds:
                break
        self._looked_at = session.now_ms, set(state.holds)

    def _is_worth_a_try(self, session: Session, tools: Tools, job: Job) -> bool:
        state, last = session.state, self._tries.get(job)
        hold = state.holds.get(job)
        if hold and (hold.lent_to or (hold.start_ms is not None and last and last.early_ends == state.ends.early)):
            return False
        if not last or tools.limits.is_small(state):
            return True
        wait_ms = hold.start_ms - last.at_ms if hold and hold.start_ms else last.at_ms - job.waiting_since_ms
        return session.now_ms - last.at_ms >= min(max(wait_ms // _TRIES_PER_WAIT, _SOONEST_RETRY_MS), _LATEST_RETRY_MS)


def _turn(session: Session, job: Job) -> tuple[bool, int, int]:
    """Those within their quotas go first, and then the one that has waited longest."""
    return not stays_in_quota(job.queue, session.layout.estimate(job)), job.waiting_since_ms, job.id


def _first_of_each_leaf(session: Session, tools: Tools, victims: Collection[int]) -> list[Job]:
    state, firsts = session.state, list[Job]()
    holder_in = {holder.queue: holder for holder in state.holds}
    for jobs in tools.sieve.first_within_fair_share(session):
        job = next((it for it in jobs if could_get_a_hold(session, it)), None)
        if job is None:
            continue
        holder = holder_in.get(job.queue, job)
        is_promised = holder in state.holds and state.holds[holder].start_ms is not None
        if is_promised and not (is_due_a_hold(session, job) and hold_gives_way(session, holder, job)):
            job = holder
        if job.id not in victims and is_due_a_hold(session, job):
            firsts.append(job)
    return firsts


def _try(session: Session, tools: Tools, job: Job) -> Generator[Decision, None, bool]:
    """Returns whether only the timed holds of jobs that have waited less keep it from getting one."""
    state, savepoint, own = session.state, session.savepoint(), session.state.holds.get(job)
    replaced = [holder for holder in state.holds if holder.queue is job.queue]
    for holder in replaced:
        session.lift_hold(holder)
    hold = _find(session, tools, job)
    if own and own.start_ms is not None:
        hold = hold if hold and hold.start_or_never_ms <= own.start_ms - _LEAST_GAIN_MS else None
    elif not hold and (younger := [it for it in sorted(state.holds, key=BY_ID) if has_waited_longer(session, job, it)]):
        is_timed = {it: state.holds[it].start_ms is not None for it in younger}
        on_nodes = {it: {node for node, _, _ in state.holds[it].bindings} for it in younger}
        for holder in younger:
            session.lift_hold(holder)
        hold = _find(session, tools, job)
        nodes = {node for node, _, _ in hold.bindings} if hold else set()
        in_the_way = [it for it in younger if on_nodes[it] & nodes or it.queue.path[-1] is job.queue.path[-1]]
        if hold and any(is_timed[it] for it in in_the_way):
            session.roll_back(savepoint)
            return True
        replaced += in_the_way
    session.roll_back(savepoint)
    if hold:
        for holder in replaced:
            session.lift_hold(holder)
        session.set_hold(job, hold.replacing(own))
        yield Decision(
            "timedHold", job.id, placements_of(hold.bindings), (), tuple(it.id for it in replaced if it is not job)
        )
    return False


def _find(session: Session, tools: Tools, job: Job) -> Hold | None:
    room = earliest_room(session, job, tools.sieve.nodes_with_room(session, job, with_reserved=True), for_a_hold=True)
    if room is None or room.at_ms <= session.now_ms:  # If it fits now, the next round starts it.
        return None
    return new_hold(session, job, _bindings(session, job, room), is_timed=True)


def _bindings(session: Session, job: Job, room: Room) -> list[Binding]:
    """Where it prefers. Of what is free by then, it takes what comes free last, and leaves idle GPUs to others."""
    fit, ranks, bindings = session.layout.fit(job.shape), session.ranks(job), list[Binding]()
    nodes = sorted(room.free, key=lambda node: (-room.freed_ms.get(node, 0), node.row))
    steps = sorted(((node, idle) for idle in (False, True) for node in nodes), key=lambda it: ranks.item(it[0].row))
    for node, with_idle_gpus in steps:
        devices = room.free[node][1]
        idle = [] if with_idle_gpus else [at for at, left in enumerate(node.devices) if left == WHOLE_GPU]
        for at in idle:
            devices[at] -= WHOLE_GPU
        missing = job.increment - len(bindings)
        bindings += bind_in(node, fit.options_on(node), room.free[node], missing, node.devices.__getitem__)
        for at in idle:
            devices[at] += WHOLE_GPU
        if len(bindings) == job.increment:
            break
    return bindings
