"""When a waiting job can expect to start, and how many jobs are ahead of it."""

from itertools import chain
from typing import NamedTuple

from apportion_engine.model.entities import Job
from apportion_engine.policy.admission import is_capped
from apportion_engine.policy.forecast import earliest_room
from apportion_engine.policy.holds import goes_before_in_its_leaf, is_promised
from apportion_engine.policy.subtrees import subtrees
from apportion_engine.reporting.jobs_ahead import JobsAhead
from apportion_engine.reporting.shortages import ShortageFinder
from apportion_engine.session import Session
from apportion_engine.turns import take_turns


class Outlook(NamedTuple):
    """`start_ms` is None where it cannot be known. `jobs_ahead` counts the waiting jobs of its own queue."""

    start_ms: int | None
    jobs_ahead: int


class Outlooks:
    """Valid until the state changes."""

    def __init__(self, session: Session, shortages: ShortageFinder) -> None:
        self._session, self._state, self._shortages = session, session.state, shortages
        self._jobs_ahead = JobsAhead(session.state)
        self._known: dict[Job, Outlook] = {}

    def of(self, job: Job) -> Outlook:
        if job not in self._known:
            ahead = 0 if job in self._state.nominated or job.gate else self._jobs_ahead.of(job)
            start_ms = self._start_ms(job, ahead)
            self._known[job] = Outlook(None if start_ms is None else max(start_ms, self._session.now_ms), ahead)
        return self._known[job]

    def _start_ms(self, job: Job, ahead: int) -> int | None:
        state, hold = self._state, self._state.holds.get(job)
        if job in state.nominated:
            in_the_way = (
                it for of_job in state.stopping.values() for it in of_job if it.stop and it.stop.for_job == job.id
            )
            on_its_nodes = (each for own in state.nominated[job] for each in own.node.stopping)
            return state.vacated_ms(chain(in_the_way, on_its_nodes, state.stopping.get(job, ())))
        if hold:
            return None if hold.start_ms is None or self._may_lose_its_hold(job) else hold.start_ms
        fit = state.layout.fit(job.shape)
        if ahead or not job.increment or not fit.could_ever_fit(job.increment) or is_capped(job, fit):
            return None
        room = earliest_room(self._session, job, self._shortages.of(fit).with_enough)
        return room.at_ms if room else None

    def _may_lose_its_hold(self, job: Job) -> bool:
        """Whether a job waits that may take the room when it comes free, or for whose sake the hold may be lifted."""
        state = self._state
        leaves = [job.queue] if state.settings.in_quota_reclaim == "disabled" else state.backlog.by_leaf
        for leaf in leaves:
            ours, theirs = subtrees(job.queue, leaf)
            firsts = (it for it, _ in state.first_pending_jobs(leaf))
            waiting = (it for it in firsts if it.rank < job.rank or ours is not theirs or take_turns(it, job))
            rivals = (it for it in waiting if state.layout.fit(it.shape).could_ever_fit(it.increment))
            if ours is theirs and any(goes_before_in_its_leaf(self._session, it, job) for it in rivals):
                return True
            if ours is not theirs and theirs.spec.priority > ours.spec.priority and any(rivals):
                return True
        return not is_promised(self._session, job)
