"""Which replicas the applier stops by itself, without a plan: for a reservation, or to give lent room back."""

from collections.abc import Iterator

from apportion_engine.model.entities import BY_ID, NEVER, Allocation, Job, Node
from apportion_engine.model.reservations import is_for
from apportion_engine.model.state import State
from apportion_engine.policy.backfill import can_claim, may_take_back
from apportion_engine.records.values import ReservationSpec
from apportion_engine.session import Session


def on_reserved_nodes(state: State, only: Node | None = None) -> Iterator[tuple[ReservationSpec, list[Allocation]]]:
    """For each reservation that has begun, what others run there. Each list is made only when it is reached."""
    for reservation in state.reservations.begun:
        nodes = state.layout.reserved.nodes((reservation,))
        there = (each for node in (nodes if only is None else nodes & {only}) for each in node.allocations)
        yield reservation, [each for each in there if not is_for(reservation, each.job.queue)]


def next_reservation_change_ms(state: State) -> int:
    times = (it for each in state.reservations.reservations for it in (each.from_ms, each.until_ms))
    return min((it for it in times if it > state.reservations.at_ms), default=NEVER)


def borrowers_of(state: State, holder: Job) -> list[Allocation]:
    lent = (state.allocations.get(id) for id in state.holds[holder].lent_to)
    return sorted((each for each in lent if each and not each.stop), key=BY_ID)


def holders_helped_by(state: State, leaving: Allocation) -> Iterator[Job]:
    """Those on its node, and those that may have waited for it because of a queue's limit or quota."""
    yield from leaving.node.holds
    for queue in leaving.job.queue.path:
        if any(queue.held) and (queue.has_limit or not leaving.job.record.preemptible):
            yield from (holder for holder in state.holds if queue in holder.queue.path)


def loan_ends_at_ms(state: State, holder: Job, borrower: Allocation) -> int:
    """A timed hold gets its room back early enough to start on time."""
    start_ms = state.holds[holder].start_ms
    return NEVER if start_ms is None else start_ms - state.grace_ms(borrower.job)


def borrowers_in_the_way(state: State, holder: Job, now_ms: int) -> list[Allocation]:
    """Those that must stop now: if the holder could start without them, all that it cannot start with."""
    with Session(state, now_ms, lazy_shares=True) as session:
        borrowers = [
            it for it in borrowers_of(state, holder) if may_take_back(session, holder, it.job, is_running=True)
        ]

        session.stop_all(borrowers)
        if not can_claim(session, holder):
            return [each for each in borrowers if loan_ends_at_ms(state, holder, each) <= now_ms]
        needed = []
        for each in borrowers:
            session.resume(each)
            if not can_claim(session, holder):
                session.stop(each)
                needed.append(each)
        return needed
