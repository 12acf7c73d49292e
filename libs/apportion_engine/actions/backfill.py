"""The backfill action: start jobs in room that is held, where `policy/backfill.py` allows it.

Placement sees held room as taken, so these starts are decided with preemption. The shortest jobs go first, since more
of them fit before a hold's start, and they gain most for the room that they take.
"""

from collections.abc import Iterator
from itertools import islice

from apportion_engine.actions.tools import Tools
from apportion_engine.model.columns import GPU
from apportion_engine.model.devices import bind_in
from apportion_engine.model.entities import BY_ID, Binding, Job
from apportion_engine.model.shapes import SchedulingKey
from apportion_engine.policy.backfill import HeldRoom, can_claim, lenders_if_allowed, may_borrow
from apportion_engine.policy.holds import slack_ms
from apportion_engine.records.decisions import Decision
from apportion_engine.session import Session

_STEPS_PER_JOB, _STEPS_PER_NODE = 8, 2


def claim_holds(session: Session) -> Iterator[Decision]:
    """Start each holder whose own places are free, though other holds there make it look as if they were not."""
    for job in sorted(session.state.holds, key=BY_ID):
        if can_claim(session, job):
            yield _start(session, job, session.state.holds[job].bindings, [])


def backfill_before_holders(session: Session, tools: Tools) -> Iterator[Decision]:
    """The jobs that are gone within the few seconds by which a holder's start time is later than its room is free."""
    now_ms, holds = session.now_ms, session.state.holds.items()
    slacks = (
        min(hold.start_ms - now_ms, slack_ms(job, hold.since_ms)) for job, hold in holds if hold.start_ms is not None
    )
    if (for_ms := max(slacks, default=0)) > 0:
        yield from backfill(session, tools, borrows=False, for_ms=for_ms)


def backfill(session: Session, tools: Tools, *, borrows: bool, for_ms: int | None = None) -> Iterator[Decision]:
    """With `borrows`, also the jobs that may have to be stopped for a holder. `for_ms` is the most that any may run."""
    state, until = session.state, session.work + tools.limits.work_per_rule // 2
    if not (state.holds if borrows else any(hold.start_ms is not None for hold in state.holds.values())):
        return
    shortlist = tools.sieve.fitting_but_for_holds(session, only_preemptible=borrows, for_ms=for_ms)
    keys, failed, has_started = shortlist.shortest_first(), set[object](), False
    while keys and session.work < until:
        key = keys.pop()
        job = _first_job(session, key)
        # A longer job passes no more holds. Whether it may borrow depends on its queue and its times.
        kind = (
            key.shape,
            key.increment,
            key.queue,
            key.preemptible,
            borrows and (not key.time_limit_ms, key.checkpoint_ms),
        )
        if job is None or kind in failed or (borrows and not may_borrow(session, job)):
            continue
        if decision := _try(session, tools, job, borrows):
            keys.append(key)
            has_started = True
            yield decision
            continue
        failed.add(kind)
        if has_started:
            shortlist.sift_again()
            left = set(shortlist.shortest_first())
            keys, has_started = [it for it in keys if it in left], False


def _first_job(session: Session, key: SchedulingKey) -> Job | None:
    group = session.backlog.by_leaf.get(key.queue, {}).get(key)
    jobs = map(session.state.jobs.by_rank, group.read_after(None) if group else ())
    return next((job for job in jobs if job not in session.state.stopping), None)


def _try(session: Session, tools: Tools, job: Job, borrows: bool) -> Decision | None:
    """On the nodes that it prefers, held ones first, so that the others are left for longer jobs, then the fullest."""
    session.work += _STEPS_PER_JOB
    room, fit = HeldRoom(session, job, session.now_ms, borrows=borrows), session.layout.fit(job.shape)
    ranks, bindings = session.ranks(job), list[Binding]()
    nodes = tools.sieve.nodes_with_room(session, job, but_for_holds=True)
    for node in sorted(nodes, key=lambda node: (ranks.item(node.row), not node.holds, node.free[GPU], node.row)):
        session.work += _STEPS_PER_NODE
        free = room.free_on(node)
        tightest = list(zip(free[1], node.devices, strict=True))
        bindings += bind_in(node, fit.options_on(node), free, job.increment - len(bindings), tightest.__getitem__)
        if len(bindings) == job.increment:
            lenders = lenders_if_allowed(session, job, bindings, borrows=borrows)
            return None if lenders is None else _start(session, job, bindings, lenders)
    return None


def _start(session: Session, job: Job, bindings: list[Binding], lenders: list[Job]) -> Decision:
    if job in session.state.holds:
        session.lift_hold(job)
    started = session.start(job, list(islice(job.idle_replicas(), len(bindings))), bindings)
    return Decision("lend" if lenders else "backfill", job.id, tuple(each.placement for each in started))
