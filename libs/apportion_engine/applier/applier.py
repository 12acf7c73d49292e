"""The applier: what becomes of a shard's jobs and allocations when a plan arrives, a replica exits, or time passes.

It turns each of those into changes, applies them to the state, and tells its observer. `model/life_cycle.py` has the
tables that it follows. An eviction, from start to end:

    applier.now_ms = now
    applier.commit_plan(decisions)  # The victim is told to stop, and the waiting job is nominated for its GPUs.
    applier.exited(victim, 143)     # Its agent reports the exit. The victim's job waits again.
    applier.advance()               # Nothing is in the way any more, so the nominated job is launched.

A job is *closed* when it is cancelled or fails. It *finishes* once it has no replica left to run and none is stopping.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from apportion.views import Eviction, Rule
from apportion.words import some
from apportion_engine.applier import stops
from apportion_engine.applier.backoff import next_backoff
from apportion_engine.applier.observer import Ending, Observer
from apportion_engine.applier.recheck import RefusedError, can_launch, recheck
from apportion_engine.applier.usage_meter import UsageMeter
from apportion_engine.model.entities import BY_ID, NEVER, Allocation, Job, Node
from apportion_engine.model.life_cycle import OUTCOME, End
from apportion_engine.model.queues import Shares
from apportion_engine.model.state import State
from apportion_engine.policy.admission import is_admitted_on
from apportion_engine.policy.eligibility import HEALTHY_RUN_MS
from apportion_engine.policy.holds import pause_after_ms
from apportion_engine.records import changes
from apportion_engine.records.changes import Change
from apportion_engine.records.decisions import Decision
from apportion_engine.records.values import ReservationSpec
from apportion_engine.reporting.evictions import describe_stop
from apportion_engine.session import Session

OVERDUE_AFTER_GRACE_MS = 60_000


class Applier:
    """`ids` numbers the allocations that it makes."""

    def __init__(self, state: State, ids: Iterator[int], observer: Observer) -> None:
        self.state = state
        self.now_ms = 0
        self.next_due_ms = 0  # `advance` has nothing to do before then, unless something else happens.
        self.endings: dict[Job, Ending] = {}  # Of the jobs that are closed.
        # For `Gates`. It is called when a job has finished, or without an ending when it waits again.
        self.when_idle: Callable[[Job, Ending | None], None] = lambda _job, _ending: None
        self._ids = ids
        self._observer = observer
        self._may_launch = True  # Whether anything has happened that could let a nominated job start.
        self._meter = UsageMeter(state)
        self._lenders_to_check: set[Job] = set()  # Holders that may be able to start, but for their borrowers.
        self._time_to_stop_ms: dict[Job, int] = {}  # For the jobs that have been overdue before.

    def apply(self, change: Change) -> None:
        self.state.apply(change)
        self._observer.changed(change)
        if isinstance(change, changes.Stopping):
            self._wake_at(self._overdue_at_ms(change))
            leaving = self.state.allocations[change.allocation]  # Borrowers can have their grace while it has its own.
            self._lenders_to_check.update(stops.holders_helped_by(self.state, leaving))
        elif isinstance(change, changes.Backoff | changes.HoldSet) and change.until_ms is not None:
            self._wake_at(change.until_ms)

    def commit_plan(self, decisions: list[Decision]) -> int:
        """Commit the decisions that are still valid, and return how many those were.

        The proposer made them all with one set of shares, so they are all checked with the shares from before the plan.
        """
        needs_shares = any(decision.victims or decision.rule in ("hold", "timedHold") for decision in decisions)
        shares = Session(self.state, self.now_ms).shares if needs_shares else None
        committed = 0
        for decision in decisions:
            with suppress(RefusedError):
                self.commit(decision, shares)
                committed += 1
        return committed

    def commit(self, decision: Decision, shares: Shares | None = None) -> list[Eviction]:
        """Raises RefusedError. The decision is checked with these shares, or else with the present ones."""
        state = self.state
        made, evictions, lender = recheck(
            Session(state, self.now_ms, lazy_shares=True, shares=shares), decision, self._ids
        )
        why = {(eviction.job, replica): eviction for eviction in evictions for replica in eviction.replicas}
        for change in made:
            if isinstance(change, changes.Released):
                reason = evictions[0].message if evictions else "other resources came free sooner"
                self._end(state.allocations[change.allocation], "withdraw", reason=reason, requeues=bool(evictions))
                continue
            holder = state.jobs[change.job] if isinstance(change, changes.HoldSet | changes.HoldLifted) else None
            had_a_hold = holder in state.holds
            if holder and holder.id == decision.job and isinstance(change, changes.HoldLifted) and decision.placements:
                self._pause_holds_after(holder)
            self.apply(change)
            if isinstance(change, changes.Placed):
                allocation = state.allocations[change.id]
                self._observer.placed(allocation)
                if lender:
                    self._observer.lent(allocation, lender)
                if change.nominated:
                    self._may_launch = True
                else:
                    self._observer.launched(allocation)
            elif isinstance(change, changes.Stopping):
                allocation = state.allocations[change.allocation]
                self._observer.stopping(allocation, why[allocation.job.name, allocation.replica])
            elif holder and isinstance(change, changes.HoldSet):
                self._lenders_to_check.add(holder)
                if not had_a_hold:
                    self._observer.held(holder)
        return evictions

    def exited(
        self, allocation: Allocation, exit_code: int | None, reason: str | None = None, *, was_told: bool = True
    ) -> None:
        """A victim that exits with 0 before it `was_told` to stop has finished its work, and does not run again."""
        job = allocation.job
        if allocation.stop and (was_told or exit_code != 0 or job in self.endings):
            self._end(allocation, "exit", exit_code)
        elif exit_code == 0:
            if allocation.stop and allocation.replica in job.active:  # It was being moved.
                self.withdraw_nominations(job, f"replica {allocation.replica} finished before it could be stopped")
            self._end(allocation, "succeed", 0)
        elif exit_code is None:
            self.lost(allocation, reason or "it ended without an exit status")
        elif reason is None and (silent := _silent_node_of_gang(allocation)):
            self.lost(allocation, f"it exited with status {exit_code} while node {silent.name} of its gang was silent")
        else:
            self._fail(allocation, exit_code, reason)
        self.finish_if_done(job)

    def lost(self, allocation: Allocation, reason: str) -> None:
        """Its process is gone through no fault of the job's. The job still backs off, since the cause may recur."""
        if allocation.stop:
            self._end(allocation, "lose")
        else:
            self._back_off(allocation, uses_a_retry=False)
            self._end(allocation, "lose", reason=reason)
            self._stop_rest_if_broken(allocation)
        self.finish_if_done(allocation.job)

    def cancel(self, job: Job, reason: str | None = None) -> None:
        """A job that is closed already keeps its ending."""
        if job not in self.endings:
            self._close(job, Ending("cancelled", None, reason), "The job was cancelled.")
            self.finish_if_done(job)

    def configure(self, settings: changes.Configured) -> None:
        """Nominations that exceed the new limits or quotas are withdrawn, the latest first."""
        if not settings.usage_half_life_ms and self.state.past_usage.by_queue:
            self.apply(changes.UsageSet({}, self.now_ms))
        self.apply(settings)
        self._clear_reserved_nodes()
        if self.state.nominated:
            self.state.tree.resolve(self.state.layout.capacity)
        for job, nominated in reversed(list(self.state.nominated.items())):
            if not all(is_admitted_on(job, each.node, each.footprint, replicas=0) for each in nominated):
                self.withdraw_nominations(job, "it no longer fits a limit or quota of its queue")

    def reserve(self, reservations: Iterable[ReservationSpec]) -> None:
        """Replace all the reservations. Those of other shards' nodes have no effect."""
        current = tuple(each for each in reservations if each.until_ms > self.now_ms)
        if current or self.state.reservations.reservations:
            self.apply(changes.ReservationsSet(current, self.now_ms))
            self._wake_at(stops.next_reservation_change_ms(self.state))
            self._clear_reserved_nodes()

    def set_node(self, spec: changes.NodeSet) -> None:
        """When a node changes, the nominations and holds on it are dropped."""
        node = self.state.nodes.get(spec.name)
        if node and spec != node.spec:
            change = "has changed" if spec.state == "ready" else f"is {spec.state}"
            self._drop_nominations_and_holds(node, f"node {node.name} {change}")
        self.apply(spec)
        self._clear_reserved_nodes(self.state.nodes[spec.name])

    def lose_node(self, node: Node, reason: str) -> None:
        """Nothing runs on the node any more. Its jobs wait again, without a backoff."""
        self._drop_nominations_and_holds(node, reason)
        for allocation in sorted(node.allocations | node.stopping, key=BY_ID):
            self._end(allocation, "lose", reason=None if allocation.stop else reason)
            self.finish_if_done(allocation.job)

    def drain(
        self, allocations: Iterable[Allocation], cause: str, rule: Rule = "drain", for_job: Job | None = None
    ) -> None:
        """Evict these live allocations, even protected ones, and the rest of each gang that this would break."""
        by_job: defaultdict[Job, list[Allocation]] = defaultdict(list)
        for allocation in sorted(allocations, key=BY_ID):
            by_job[allocation.job].append(allocation)
        for job, victims in by_job.items():
            if job.is_broken_without(len(victims)):
                victims = job.in_replica_order()
            self._stop(victims, "evicted", describe_stop(victims, rule, for_job, cause, self.now_ms), for_job)

    def advance(self) -> None:
        """Do what is due by `now_ms`, and launch the nominated jobs that nothing is in the way of any more."""
        state = self.state
        if self.next_due_ms <= self.now_ms:
            self._meet_deadlines()
        if self._lenders_to_check:
            self._take_back_loans()
        if (due_ms := self._meter.due_ms) is not None:
            self._meter_usage(due_ms)
        if self._may_launch and state.nominated:
            has_victims = {each.stop.for_job for each in self._stopping_in_time() if each.stop}
            for job in [job for job in state.nominated if job.id not in has_victims and job not in state.stopping]:
                self._launch_if_clear(job)
        self._may_launch = False

    def finish_if_done(self, job: Job) -> None:
        if not (job.remaining or job.active or job in self.state.stopping) and job.id in self.state.jobs:
            self.apply(changes.JobRemoved(job.id))
            self._time_to_stop_ms.pop(job, None)
            self._observer.finished(job, ending := self.endings.pop(job, Ending("succeeded", 0)))
            self.when_idle(job, ending)

    def withdraw_nominations(self, job: Job, reason: str) -> None:
        for allocation in list(self.state.nominated.get(job, ())):
            self._end(allocation, "withdraw", reason=reason)

    def _meet_deadlines(self) -> None:
        state, self.next_due_ms = self.state, NEVER
        for victim in list(self._stopping_in_time()):
            if victim.stop and self._is_due(self._overdue_at_ms(victim.stop)):
                self._mark_overdue(victim)
        for backoff in list(state.backoffs.values()):
            if backoff.until_ms is not None and self._is_due(backoff.until_ms):
                self.apply(replace(backoff, until_ms=None))
        for job, hold in list(state.holds.items()):
            if self._is_due(hold.until_ms):
                self._pause_holds_after(job)
                self.apply(changes.HoldLifted(job.id, expired_at_ms=self.now_ms))
            elif hold.lent_to:
                self._lenders_to_check.add(job)
        if self._is_due(stops.next_reservation_change_ms(state)):
            self.reserve(state.reservations.reservations)

    def _pause_holds_after(self, holder: Job) -> None:
        if pause_ms := pause_after_ms(self.state.holds[holder], self.now_ms):
            self.apply(changes.HoldsPaused(holder.queue.name, self.now_ms + pause_ms))

    def _take_back_loans(self) -> None:
        state, holders, self._lenders_to_check = self.state, self._lenders_to_check, set()
        for holder in sorted(holders, key=BY_ID):
            if holder in state.holds and stops.borrowers_of(state, holder):
                cause = f"it ran in room that is held for job {holder.name}, which needs it now"
                self.drain(stops.borrowers_in_the_way(state, holder, self.now_ms), cause, "backfill", holder)
                for each in stops.borrowers_of(state, holder):
                    self._is_due(stops.loan_ends_at_ms(state, holder, each))

    def _clear_reserved_nodes(self, only: Node | None = None) -> None:
        for reservation, others in stops.on_reserved_nodes(self.state, only):
            purpose = f"for queue {some(reservation.queues)}" if reservation.queues else "for maintenance"
            self.drain(others, f"reservation {reservation.name} keeps its node {purpose}", "reservation")

    def _meter_usage(self, due_ms: int) -> None:
        if due_ms <= self.now_ms:
            self.apply(self._meter.read(self.now_ms))
        if self._wakes_for_usage():
            self._wake_at(self._meter.due_ms or NEVER)

    def _wakes_for_usage(self) -> bool:
        """Whether past usage is kept up to date even while nothing else happens."""
        return True

    def _overdue_at_ms(self, stop: changes.Stopping) -> int:
        job = self.state.allocations[stop.allocation].job
        return stop.at_ms + self._time_to_stop_ms.get(job, self.state.grace_ms(job) + OVERDUE_AFTER_GRACE_MS)

    def _is_due(self, due_ms: int) -> bool:
        """If it is not due yet, `next_due_ms` is brought forward to it."""
        if due_ms > self.now_ms:
            self._wake_at(due_ms)
        return due_ms <= self.now_ms

    def _wake_at(self, due_ms: int) -> None:
        self.next_due_ms = min(self.next_due_ms, due_ms)

    def _stopping_in_time(self) -> Iterator[Allocation]:
        return (each for of_job in self.state.stopping.values() for each in of_job if each.phase == "stopping")

    def _launch_if_clear(self, job: Job) -> None:
        nominated = list(self.state.nominated[job])
        if not job.is_broken and can_launch(nominated):
            closed = Session(self.state, self.now_ms, lazy_shares=True).closed_to(job)
            if any(each.node in closed for each in nominated):
                self.withdraw_nominations(job, "it would no longer end before a reservation of its node")
                return
            for allocation in nominated:
                self.apply(changes.Launched(allocation.id, self.now_ms))
                self._observer.launched(allocation)

    def _mark_overdue(self, victim: Allocation) -> None:
        """Its resources no longer count as about to be free, so the jobs that waited for them can look elsewhere."""
        node = victim.node
        self.apply(changes.Overdue(victim.id))
        self._may_launch = True
        reason = f"job {victim.job.name} on node {node.name} has not stopped in time"
        if victim.job in self.state.nominated:
            self.withdraw_nominations(victim.job, reason)
        while overbooked := node.overbooked_nominations():
            self.withdraw_nominations(max(overbooked, key=BY_ID).job, reason)

    def _drop_nominations_and_holds(self, node: Node, reason: str) -> None:
        for job in sorted({each.job for each in node.allocations if each.is_nominated}, key=BY_ID):
            self.withdraw_nominations(job, reason)
        for job in sorted(node.holds, key=BY_ID):
            self.apply(changes.HoldLifted(job.id))

    def _fail(self, allocation: Allocation, exit_code: int, reason: str | None) -> None:
        job, backoff = allocation.job, self.state.backoffs.get(allocation.job)
        failures = (backoff.failures if backoff else 0) + 1
        if failures <= job.record.retries:
            self._back_off(allocation, uses_a_retry=True)
            self._end(allocation, "fail", exit_code, reason)
            self._stop_rest_if_broken(allocation)
            return
        subject = f"replica {allocation.replica}" if job.record.replicas > 1 else "it"
        why = reason or f"{subject} exited with status {exit_code}"
        self._end(allocation, "fail", exit_code, reason, requeues=False)
        ending = Ending("failed", exit_code, why + (f", after {failures} tries" if job.record.retries else ""))
        self._close(job, ending, f"The job failed: {why}.")

    def _back_off(self, ended: Allocation, uses_a_retry: bool) -> None:
        self.apply(next_backoff(self.state.backoffs.get(ended.job), ended, self.now_ms, uses_a_retry))

    def _stop_rest_if_broken(self, ended: Allocation) -> None:
        """A gang cannot be repaired while it backs off, so the rest of it would only waste its GPUs."""
        if ended.job.is_broken:
            why = f"Stopped because replica {ended.replica} of its gang has ended."
            self._stop(ended.job.in_replica_order(), "evicted", why)

    def _close(self, job: Job, ending: Ending, why: str) -> None:
        self.endings[job] = ending
        if job in self.state.holds:
            self.apply(changes.HoldLifted(job.id))
        self.apply(changes.JobClosed(job.id))
        self._observer.closed(job, ending)
        self._stop(job.in_replica_order(), "cancelled", why)

    def _stop(
        self,
        allocations: Iterable[Allocation],
        cause: changes.StopCause,
        why: Eviction | str,
        for_job: Job | None = None,
    ) -> None:
        for allocation in list(allocations):
            if allocation.is_nominated:
                self._end(allocation, "withdraw", reason=why if isinstance(why, str) else why.message)
            else:
                self.apply(changes.Stopping(allocation.id, self.now_ms, cause, for_job.id if for_job else None))
                self._observer.stopping(allocation, why)

    def _end(
        self,
        allocation: Allocation,
        end: End,
        exit_code: int | None = None,
        reason: str | None = None,
        *,
        requeues: bool = True,
    ) -> None:
        job, stop, outcome = allocation.job, allocation.stop, OUTCOME[allocation.phase, end]
        if outcome == "cause of stop":
            assert stop
            outcome = stop.cause
        if stop and allocation.phase == "overdue":
            # Next time it gets twice as long as it took. Otherwise it could be evicted in vain, again and again.
            self._time_to_stop_ms[job] = max(self._time_to_stop_ms.get(job, 0), 2 * (self.now_ms - stop.at_ms))
        self._meter.note_end(allocation, self.now_ms)
        self._lenders_to_check.update(stops.holders_helped_by(self.state, allocation))
        backoff, ran_ms = (
            self.state.backoffs.get(job),
            0 if allocation.is_nominated else self.now_ms - allocation.since_ms,
        )
        if backoff and backoff.streak and ran_ms >= HEALTHY_RUN_MS and outcome not in ("failed", "lost"):
            self.apply(replace(backoff, streak=0))
        self.apply(changes.Released(allocation.id, self.now_ms, succeeded=outcome == "succeeded"))
        self._may_launch = True
        self._observer.ended(allocation, outcome, exit_code, reason)
        restarts = requeues and job.record.restarts_all and self._restart_if_incomplete(allocation)
        if requeues and job.remaining and not job.active and job not in self.state.stopping:
            if outcome != "succeeded" or restarts:
                self._observer.requeued(job, outcome)
            self.when_idle(job, None)

    def _restart_if_incomplete(self, ended: Allocation) -> bool:
        """Under `restartAll`, no replica runs on or stays succeeded once another has to start again."""
        job, stopping = ended.job, self.state.stopping.get(ended.job, ())
        live = [each for each in job.in_replica_order() if not each.is_nominated]
        if job in self.endings or len(job.succeeded) + len(live) + len(stopping) >= job.record.replicas:
            return False
        if job.succeeded:
            if job in self.state.holds:
                self.apply(changes.HoldLifted(job.id))
            self.apply(changes.Restarted(job.id))
        self._stop(live, "evicted", "Stopped because another replica must start again, and its job has restartAll.")
        return True


def _silent_node_of_gang(allocation: Allocation) -> Node | None:
    """A gang crashes as soon as it loses touch with a member, long before that member's node is declared lost."""
    peers = allocation.job.active.values() if allocation.job.record.min_replicas > 1 else ()
    nodes = (each.node for each in peers if each.node is not allocation.node)
    return next((node for node in nodes if node.spec.state == "silent"), None)
