"""The parts of a pending reason that have to do with time: reservations, holds, lost work and past failures."""

from collections.abc import Iterator
from datetime import timedelta
from functools import cached_property

from apportion.amounts import MILLI
from apportion.durations import write_duration
from apportion.views import Rule
from apportion.words import counted, some
from apportion_engine.model.columns import GPU
from apportion_engine.model.entities import Hold, Job, Node
from apportion_engine.model.layout import EXCLUDED
from apportion_engine.policy.eligibility import HEALTHY_RUN_MS, keeps_failing, may_try
from apportion_engine.policy.holds import are_paused
from apportion_engine.policy.loss import lost_ms
from apportion_engine.policy.patience import patience_of
from apportion_engine.policy.subtrees import stays_in_quota
from apportion_engine.records.values import ReservationSpec
from apportion_engine.session import Session


def length(ms: int) -> str:
    """In whole seconds, rounded up, and with its two largest units."""
    return write_duration(timedelta(seconds=max(-(-ms // 1000), 1)), max_parts=2)


def about_its_hold(hold: Hold, request: str, now_ms: int) -> str:
    held = f"resources are held for it on {some(sorted({node.name for node, _, _ in hold.bindings}))}"
    lent = ". The jobs that borrow them meanwhile are stopped for it" if hold.lent_to else ""
    if hold.start_ms is not None:
        when = f"Time limits free them within {length(hold.start_ms - now_ms)}"
        return f"{held}. {when}. The hold is for {request}{lent}"
    when = "It starts when the jobs that overtook it there have ended"
    return f"{held}. {when}. The hold is for {request}, and lasts for up to {length(hold.until_ms - now_ms)}{lent}"


class TimeReasons:
    """Valid until the state changes."""

    def __init__(self, session: Session) -> None:
        self._session, self._state, self._now_ms = session, session.state, session.now_ms

    def why_no_victims(self, job: Job) -> str | None:
        if keeps_failing(self._session, job):
            return (
                f"waiting for free room, since its last {self._state.backoffs[job].streak} attempts failed or got "
                f"lost. It evicts nobody until an attempt has run for {length(HEALTHY_RUN_MS)}"
            )
        if self._state.damping.denies_victims(job.id, self._now_ms):
            left = length(self._state.damping.of(job.id, self._now_ms).until_ms - self._now_ms)
            return f"waiting for free room, since it and other jobs kept evicting each other. That lasts another {left}"
        return None

    def reservations(self, job: Job, among: list[Node] | None = None) -> str:
        """A sentence for the first few that keep the job off these nodes, or else off any that it could use."""
        layout, found = self._session.layout, list[str]()
        for each in sorted(self._session.access(job).closed, key=lambda each: each.from_ms):
            rows = layout.reserved.rows((each,)) & (layout.fit(job.shape).ranks != EXCLUDED)
            if rows.any() if among is None else any(rows[node.row] for node in among):
                found.append(self._about(each, int(rows.sum())))
        return ". ".join(found[:3])

    def _about(self, reservation: ReservationSpec, nodes: int) -> str:
        purpose = f"queue {some(reservation.queues)}" if reservation.queues else "maintenance"
        kept = f"Reservation {reservation.name} keeps {counted(nodes, 'node')} that it could use for {purpose}"
        if reservation.from_ms <= self._now_ms:
            return f"{kept}, for another {length(reservation.until_ms - self._now_ms)}"
        return (
            f"{kept}, beginning in {length(reservation.from_ms - self._now_ms)}. Until then, a job starts there only "
            "if its timeLimit ends in time or it is preemptible"
        )

    def notes(self, job: Job) -> Iterator[str]:
        """For a job that does not fit. They are the same for all jobs with its scheduling key."""
        if about_reservations := self.reservations(job):
            yield about_reservations
        if (last_ms := self._last_start_ms(job)) > self._now_ms:
            left = length(last_ms - self._now_ms)
            yield f"A job may start in held room if its timeLimit and grace end in time, which is within {left} at most"
        if are_paused(self._session, job.queue):
            left = length(self._state.holds_paused_until_ms[job.queue.name] - self._now_ms)
            yield f"A hold for queue {job.queue.name} has kept GPUs idle, so for {left} it gets one only by time limits"
        if self._moves_lose_work and may_try(self._session, job, "consolidate"):
            yield from filter(None, [self._about_moves(job)])
        rules: tuple[Rule, ...] = ("consolidate", "reclaim", "preempt")
        rules = tuple(it for it in rules if may_try(self._session, job, it) and patience_of(self._session, job, it))
        if self._moves_lose_work and rules:
            yield "Since GPU jobs keep ending, it spares a victim that would lose more than it has waited"

    def _about_moves(self, job: Job) -> str:
        most_ms = self._state.settings.max_move_loss_ms
        if most_ms == 0:
            return "No job is moved to make room for it, since maxMoveLoss is 0s"
        gpus, notes = self._session.layout.estimated_gpus(job) / MILLI, list[str]()
        if most_ms is not None:
            notes.append(
                f"Moving other jobs for it may lose at most {gpus * most_ms / 3_600_000:.3g} GPU hours (maxMoveLoss)"
            )
        if self._state.tree.top_down[1:] and not stays_in_quota(job.queue, self._session.layout.estimate(job)):
            notes.append("Since it would exceed its queue's quota, it may not move jobs that are within theirs")
        return ". ".join(notes)

    def _last_start_ms(self, job: Job) -> int:
        """Of the timed holds that keep GPUs idle where it could run."""
        fit = self._session.layout.fit(job.shape)
        return next((start_ms for start_ms, node in self._idle_in_holds if fit.options_on(node)), 0)

    @cached_property
    def _idle_in_holds(self) -> list[tuple[int, Node]]:
        """The latest start first."""
        places = {(it.start_ms, node) for it in self._state.holds.values() if it.start_ms for node, _, _ in it.bindings}
        return sorted((it for it in places if it[1].free_but_for_holds()[0][GPU] > 0), key=lambda it: -it[0])

    @cached_property
    def _moves_lose_work(self) -> bool:
        movable = (each for each in self._state.allocations.values() if each.job.record.preemptible and not each.stop)
        return any(self._state.settings.max_move_loss_ms == 0 or lost_ms(each, self._now_ms) for each in movable)
