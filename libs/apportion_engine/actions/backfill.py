"""The backfill action: start jobs in room that is held, where `policy/backfill.py` allows it.

Placement sees held room as taken, so these starts are decided with preemption. Queues and users take their usual
turns. Of a user's jobs the shortest go first, since more of them fit before a hold's start, and they gain most for the
room that they take. Those that outlast every hold can only have what no hold needs, and get that in their usual order.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from apportion_engine.actions.tools import Tools
from apportion_engine.model.columns import GPU
from apportion_engine.model.devices import bind_in
from apportion_engine.model.entities import BY_ID, NEVER, Binding, Job, Node
from apportion_engine.model.queues import Queue
from apportion_engine.model.shapes import SchedulingKey
from apportion_engine.policy.backfill import (
    SHORTEST_LOAN_MS,
    HeldRoom,
    can_claim,
    lenders_if_allowed,
    may_borrow,
    may_lend_for_ms,
)
from apportion_engine.policy.class_rights import rights_by_class
from apportion_engine.policy.holds import slack_ms
from apportion_engine.policy.job_order import queue_key
from apportion_engine.policy.queue_order import Tournament
from apportion_engine.records.decisions import Decision
from apportion_engine.session import Session
from apportion_engine.sieve import Only, Shortlist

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
        min(hold.start_ms - now_ms, slack_ms(job, hold.since_ms))
        for job, hold in holds
        if hold.start_ms is not None and slack_ms(job, hold.since_ms) and can_claim(session, job)
    )
    if (for_ms := max(slacks, default=0)) > 0:
        yield from backfill(session, tools, for_ms)


def backfill(session: Session, tools: Tools, for_ms: int = NEVER) -> Iterator[Decision]:
    """The jobs that delay no holder. `for_ms` is the most that any may run."""
    holds, now_ms, gaps = session.state.holds, session.now_ms, list[tuple[int, int]]()
    if all(hold.start_ms is None for hold in holds.values()):
        return
    for node in tools.sieve.idle_in_holds():
        if starts := [start_ms for holder in node.holds if (start_ms := holds[holder].start_ms) is not None]:
            idle, free = node.free_but_for_holds()[0][GPU], max(node.free[GPU], 0)
            ending = sum([each.footprint.gpu for each in node.allocations if each.end_ms <= max(starts)])
            spare = max(min(node.free[GPU] + ending, idle), free)
            gaps += (NEVER, spare - free), (max(starts) - now_ms, idle - spare)
    yield from _serve(session, tools, tools.sieve.fitting_but_for_holds(session, gaps, Only(for_ms)), borrows=False)


def lend(session: Session, tools: Tools) -> Iterator[Decision]:
    """The jobs that may have to be stopped for a holder."""
    holds = session.state.holds
    idle = tools.sieve.idle_in_holds() if holds else []
    lenders = {node: [it for it in node.holds if may_lend_for_ms(session, it) >= SHORTEST_LOAN_MS] for node in idle}
    if gaps := [(NEVER, node.free_but_for_holds()[0][GPU]) for node in idle if lenders[node]]:
        are_timed = all(holds[holder].start_ms is not None for holders in lenders.values() for holder in holders)
        only = Only(preemptible=True, open_ended=are_timed)
        yield from _serve(session, tools, tools.sieve.fitting_but_for_holds(session, gaps, only), borrows=True)


def _serve(session: Session, tools: Tools, shortlist: Shortlist, borrows: bool) -> Iterator[Decision]:
    if not shortlist:
        return
    until = session.work + tools.limits.work_per_rule // 2
    starts = (hold.start_ms - session.now_ms for hold in session.state.holds.values() if hold.start_ms is not None)
    keys, failed = shortlist.by_leaf(NEVER if borrows else max(0, *starts)), set[object]()

    def kind_of(key: SchedulingKey) -> object:
        """If a job fails, a longer one of its kind does too."""
        may_borrow_alike = borrows and (not key.time_limit_ms, key.checkpoint_ms)
        return key.shape, key.increment, key.queue, key.user, key.is_running, key.preemptible, may_borrow_alike

    def first_in(leaf: Queue) -> Job | None:
        while keys[leaf]:
            group = (
                None if kind_of(keys[leaf][-1]) in failed else session.backlog.by_leaf.get(leaf, {}).get(keys[leaf][-1])
            )
            for job in map(session.state.jobs.by_rank, group.read_after(None) if group else ()):
                if job not in session.state.stopping and (not borrows or may_borrow(session, job)):
                    return job
            keys[leaf].pop()
        return None

    queues = Tournament({leaf: first_in(leaf) for leaf in keys}, partial(queue_key, session))
    while session.work < until and (job := queues.winner):
        if decision := _try(session, tools, job, borrows):
            yield decision
        else:
            failed.add(kind_of(job.key))
        queues.enter(job.queue, first_in(job.queue))


def _try(session: Session, tools: Tools, job: Job, borrows: bool) -> Decision | None:
    """In its best class, on the nodes that it prefers, held ones first, and then the fullest.

    That leaves the nodes that are not held for longer jobs.
    """
    session.work += _STEPS_PER_JOB
    room, fit = HeldRoom(session, job, session.now_ms, borrows=borrows), session.layout.fit(job.shape)
    ranks, bindings = session.ranks(job), list[Binding]()
    nodes = tools.sieve.nodes_with_room(session, job, but_for_holds=True)
    rights, class_of = rights_by_class(session, job, job.increment), session.state.classes.of

    def order(node: Node) -> tuple[int, ...]:
        return rights[class_of(node)], ranks.item(node.row), not node.holds, node.free[GPU], node.row

    for node in sorted((it for it in nodes if class_of(it) in rights), key=order):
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
