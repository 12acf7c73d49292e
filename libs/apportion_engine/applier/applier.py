"""What becomes of a shard's jobs and allocations as things happen. The ledger, `plan` and `simulate` all run on this.

    an allocation that is   and then                                      becomes
    reserved                all that stood in its way has stopped         live
    reserved                its node or bounds change, a victim is overdue,
                            or other room is free sooner                  released
    live                    is evicted, moved or drained, or its job
                            is closed                                     stopping
    live                    exits with 0                                  succeeded
    live                    exits otherwise                               failed; without retries left, so does its job
    live or stopping        its node or its process is lost               lost, and its replica waits again
    stopping                exits                                         evicted, moved or cancelled

A job is closed when it is cancelled, fails, or has no replica left to succeed. It ends once it holds nothing.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from apportion.views import AllocationOutcome, Eviction, JobOutcome
from apportion_engine.applier.recheck import RefusedError, can_launch, recheck
from apportion_engine.model import changes
from apportion_engine.model.changes import Change
from apportion_engine.model.decisions import Decision
from apportion_engine.model.jobs import Allocation, Job
from apportion_engine.model.nodes import Node, shift
from apportion_engine.model.state import State
from apportion_engine.policy.admission import breach
from apportion_engine.policy.fairshare import update_shares
from apportion_engine.reporting.evictions import explain_drain

NEVER = 1 << 62
OVERDUE_AFTER_GRACE_MS = 60_000
FIRST_BACKOFF_MS = 1000
LONGEST_BACKOFF_MS = 600_000
"""An attempt that ran for this long also starts the backoff afresh."""


class Ending(NamedTuple):
    outcome: JobOutcome
    exit_code: int | None = None
    reason: str | None = None


class Observer:
    """Hears of each change just after the state has taken it."""

    def changed(self, change: Change) -> None: ...

    def placed(self, allocation: Allocation) -> None: ...

    def launched(self, allocation: Allocation) -> None:
        """Its node may start it. For one that was never reserved, this follows `placed` at once."""

    def stopping(self, allocation: Allocation, why: Eviction | str) -> None: ...

    def ended(
        self, allocation: Allocation, outcome: AllocationOutcome, exit_code: int | None, reason: str | None
    ) -> None: ...

    def held(self, job: Job) -> None: ...

    def requeued(self, job: Job, cause: AllocationOutcome) -> None: ...

    def closed(self, job: Job, ending: Ending) -> None: ...

    def finished(self, job: Job, ending: Ending) -> None: ...


class Lifecycle:
    """The caller sets `now_ms`, tells what has happened, and then calls `advance`."""

    def __init__(self, state: State, ids: Iterator[int], observer: Observer) -> None:
        self.state = state
        self.now_ms = 0
        self.next_due_ms = 0  # `advance` has nothing to do before then, unless something else happens.
        self.endings: dict[Job, Ending] = {}  # Of the jobs that are closed.
        self._ids = ids
        self._observer = observer
        self._may_launch = True
        self._patience_ms: dict[Job, int] = {}

    def apply(self, change: Change) -> None:
        self.state.apply(change)
        self._observer.changed(change)
        if isinstance(change, changes.Stopping):
            self._expect(self._overdue_at_ms(change))
        elif isinstance(change, changes.Setback | changes.Held) and change.until_ms is not None:
            self._expect(change.until_ms)

    def commit(self, decision: Decision) -> list[Eviction]:
        """Raises RefusedError. The shares must be those of the moment before the decision's plan."""
        made, evictions = recheck(self.state, decision, self.now_ms, self._ids)
        why = {(eviction.job, replica): eviction for eviction in evictions for replica in eviction.replicas}
        for change in made:
            if isinstance(change, changes.Released):
                reason = evictions[0].message if evictions else "other room has come free sooner"
                allocation = self.state.allocations[change.allocation]
                self._release(allocation, "released", reason=reason, requeues=bool(evictions))
                continue
            self.apply(change)
            if isinstance(change, changes.Placed):
                allocation = self.state.allocations[change.id]
                self._observer.placed(allocation)
                if change.reserved:
                    self._may_launch = True
                else:
                    self._observer.launched(allocation)
            elif isinstance(change, changes.Stopping):
                allocation = self.state.allocations[change.allocation]
                self._observer.stopping(allocation, why[allocation.job.name, allocation.replica])
            elif isinstance(change, changes.Held):
                self._observer.held(self.state.jobs[change.job])
        return evictions

    def commit_plan(self, decisions: list[Decision]) -> int:
        """Take the decisions that still hold, and return how many those were."""
        if any(decision.victims or decision.lifts or decision.rule == "hold" for decision in decisions):
            update_shares(self.state)
        taken = 0
        for decision in decisions:
            with suppress(RefusedError):
                self.commit(decision)
                taken += 1
        return taken

    def exited(
        self, allocation: Allocation, exit_code: int | None, reason: str | None = None, *, was_told: bool = True
    ) -> None:
        """Unless it `was_told` to stop, a victim that exits with 0 has finished its work, and does not run again."""
        job, stop = allocation.job, allocation.stop
        if stop and (was_told or exit_code != 0 or job in self.endings):
            self._release(allocation, stop.cause, exit_code)
        elif exit_code == 0:
            if stop and allocation.replica in job.held:
                self._release_reservations(job, f"replica {allocation.replica} finished before it could be stopped")
            self._release(allocation, "succeeded", 0)
        elif exit_code is None:
            self.lost(allocation, reason or "it ended without an exit status")
        elif reason is None and (silent := _silent_peer(allocation)):
            self.lost(allocation, f"it exited with status {exit_code} while node {silent.name} of its gang was silent")
        else:
            self._fail(allocation, exit_code, reason)
        self._settle(job)

    def lost(self, allocation: Allocation, reason: str) -> None:
        """The attempt ended through no fault of the job's. It still backs off, since the cause may recur."""
        if allocation.stop:
            self._release(allocation, allocation.stop.cause)
        else:
            self._back_off(allocation, failures=0)
            self._release(allocation, "lost", reason=reason)
            self._stop_if_broken(allocation)
        self._settle(allocation.job)

    def cancel(self, job: Job) -> None:
        """A job that is closed already keeps its ending."""
        if job not in self.endings:
            self._close(job, Ending("cancelled"), "The job was cancelled.")
            self._settle(job)

    def configure(self, settings: changes.Configured) -> None:
        """Reservations that the new bounds do not admit are given up, the latest first."""
        self.apply(settings)
        if self.state.reserved:
            self.state.tree.resolve(self.state.layout.capacity)
        for job, reserved in reversed(list(self.state.reserved.items())):
            if any(breach(job.queue, job.preemptible, each.footprint.charge, 0) for each in reserved):
                self._release_reservations(job, "it no longer fits a limit or quota of its queue")

    def set_node(self, spec: changes.NodeSet) -> None:
        """What is promised on a node is given up when the node changes."""
        node = self.state.nodes.get(spec.name)
        if node and spec != node.spec:
            self._drop_promises(node, f"node {node.name} is {'changed' if spec.state == 'ready' else spec.state}")
        self.apply(spec)

    def evacuate(self, node: Node, reason: str) -> None:
        """Nothing runs on the node any more."""
        self._drop_promises(node, reason)
        for allocation in sorted(node.allocations | node.stopping, key=lambda each: each.id):
            if allocation.stop:
                self._release(allocation, allocation.stop.cause)
            else:
                self._release(allocation, "lost", reason=reason)
            self._settle(allocation.job)

    def drain(self, allocations: Iterable[Allocation], cause: str) -> None:
        """Evict these live allocations, whatever protects them, and the rest of each gang that this breaks."""
        by_job: defaultdict[Job, list[Allocation]] = defaultdict(list)
        for allocation in sorted(allocations, key=lambda each: each.id):
            by_job[allocation.job].append(allocation)
        for job, victims in by_job.items():
            if len(job.held) - len(victims) < job.least:
                victims = list(job.held.values())
            self._stop(victims, "evicted", explain_drain(victims, cause, self.now_ms))

    def advance(self) -> None:
        """Do what is due by now, and launch the reservations that nothing stands in the way of."""
        state = self.state
        if self.next_due_ms <= self.now_ms:
            self._meet_deadlines()
        if self._may_launch and state.reserved:
            stopping = (each for each in self._stopping() if each not in each.node.overdue)
            awaiting = {each.stop.for_job for each in stopping if each.stop}
            for job in [job for job in state.reserved if job.id not in awaiting and job not in state.stopping]:
                self._launch_if_clear(job)
        self._may_launch = False

    def _meet_deadlines(self) -> None:
        state, self.next_due_ms = self.state, NEVER
        for victim in list(self._stopping()):
            if victim.stop and victim not in victim.node.overdue and self._is_due(self._overdue_at_ms(victim.stop)):
                self._give_up_on(victim)
        for setback in list(state.setbacks.values()):
            if setback.until_ms is not None and self._is_due(setback.until_ms):
                self.apply(replace(setback, until_ms=None))
        for job, hold in list(state.holds.items()):
            if self._is_due(hold.until_ms):
                self.apply(changes.Lifted(job.id, lapsed_at_ms=self.now_ms))

    def _overdue_at_ms(self, stop: changes.Stopping) -> int:
        job = self.state.allocations[stop.allocation].job
        return stop.at_ms + self._patience_ms.get(job, self.state.grace_ms(job) + OVERDUE_AFTER_GRACE_MS)

    def _is_due(self, due_ms: int) -> bool:
        if due_ms > self.now_ms:
            self._expect(due_ms)
        return due_ms <= self.now_ms

    def _expect(self, due_ms: int) -> None:
        self.next_due_ms = min(self.next_due_ms, due_ms)

    def _stopping(self) -> Iterator[Allocation]:
        return (allocation for allocations in self.state.stopping.values() for allocation in allocations)

    def _launch_if_clear(self, job: Job) -> None:
        reserved = list(self.state.reserved[job])
        if not job.is_broken and can_launch(reserved):
            for allocation in reserved:
                self.apply(changes.Launched(allocation.id, self.now_ms))
                self._observer.launched(allocation)

    def _give_up_on(self, victim: Allocation) -> None:
        """Its room no longer counts as room to come, so whoever waited for it can look elsewhere."""
        node = victim.node
        self.apply(changes.Overdue(victim.id))
        self._may_launch = True
        reason = f"job {victim.job.name} on node {node.name} has not stopped in time"
        if victim.job in self.state.reserved:
            self._release_reservations(victim.job, reason)
        while blocked := _overbooked(node):
            self._release_reservations(max(blocked, key=lambda each: each.id).job, reason)

    def _drop_promises(self, node: Node, reason: str) -> None:
        for job in _jobs_of(each for each in node.allocations if each.reserved):
            self._release_reservations(job, reason)
        for job in sorted(node.holds, key=lambda job: job.id):
            self.apply(changes.Lifted(job.id))

    def _release_reservations(self, job: Job, reason: str) -> None:
        for allocation in list(self.state.reserved[job]):
            self._release(allocation, "released", reason=reason)

    def _fail(self, allocation: Allocation, exit_code: int, reason: str | None) -> None:
        job, setback = allocation.job, self.state.setbacks.get(allocation.job)
        failures = (setback.failures if setback else 0) + 1
        if failures <= job.retries:
            self._back_off(allocation, failures=1)
            self._release(allocation, "failed", exit_code, reason)
            self._stop_if_broken(allocation)
            return
        subject = f"replica {allocation.replica}" if job.replicas > 1 else "it"
        why = reason or f"{subject} exited with status {exit_code}"
        self._release(allocation, "failed", exit_code, reason, requeues=False)
        ending = Ending("failed", exit_code, why + (f", after {failures} tries" if job.retries else ""))
        self._close(job, ending, f"The job failed: {why}.")

    def _back_off(self, allocation: Allocation, failures: int) -> None:
        job = allocation.job
        before = self.state.setbacks.get(job) or changes.Setback(job.id, 0, 0, None)
        strikes, until_ms = before.strikes, before.until_ms
        if until_ms is None or until_ms <= self.now_ms:  # Replicas that go down together count once.
            strikes = 1 if self.now_ms - allocation.since_ms >= LONGEST_BACKOFF_MS else strikes + 1
            until_ms = self.now_ms + min(FIRST_BACKOFF_MS << min(strikes - 1, 32), LONGEST_BACKOFF_MS)
        self.apply(changes.Setback(job.id, before.failures + failures, strikes, until_ms))

    def _stop_if_broken(self, gone: Allocation) -> None:
        """A gang that backs off cannot be repaired meanwhile, so it frees all its room."""
        if gone.job.is_broken:
            why = f"Stopped because replica {gone.replica} of its gang has gone."
            self._stop(gone.job.held.values(), "evicted", why)

    def _close(self, job: Job, ending: Ending, why: str) -> None:
        self.endings[job] = ending
        if job in self.state.holds:
            self.apply(changes.Lifted(job.id))
        self.apply(changes.JobClosed(job.id))
        self._observer.closed(job, ending)
        self._stop(job.held.values(), "cancelled", why)

    def _stop(self, allocations: Iterable[Allocation], cause: changes.StopCause, why: Eviction | str) -> None:
        for allocation in list(allocations):
            if allocation.reserved:
                self._release(allocation, "released", reason=why if isinstance(why, str) else why.message)
            else:
                self.apply(changes.Stopping(allocation.id, self.now_ms, cause))
                self._observer.stopping(allocation, why)

    def _release(
        self,
        allocation: Allocation,
        outcome: AllocationOutcome,
        exit_code: int | None = None,
        reason: str | None = None,
        *,
        requeues: bool = True,
    ) -> None:
        job = allocation.job
        if allocation.stop and allocation in allocation.node.overdue:
            # Giving up on it every time would let it start again and be evicted again, for ever.
            self._patience_ms[job] = max(self._patience_ms.get(job, 0), 2 * (self.now_ms - allocation.stop.at_ms))
        self.apply(changes.Released(allocation.id, self.now_ms, succeeded=outcome == "succeeded"))
        self._may_launch = True
        self._observer.ended(allocation, outcome, exit_code, reason)
        if requeues and job.wanted and outcome != "succeeded" and not job.held and job not in self.state.stopping:
            self._observer.requeued(job, outcome)

    def _settle(self, job: Job) -> None:
        if not (job.wanted or job.held or job in self.state.stopping) and job.id in self.state.jobs:
            self.apply(changes.JobRemoved(job.id))
            self._patience_ms.pop(job, None)
            self._observer.finished(job, self.endings.pop(job, Ending("succeeded", 0)))


def _jobs_of(allocations: Iterable[Allocation]) -> list[Job]:
    return sorted({allocation.job for allocation in allocations}, key=lambda job: job.id)


def _silent_peer(allocation: Allocation) -> Node | None:
    """A gang that loses touch with a member fails at once, long before that member is known to be lost."""
    peers = allocation.job.held.values() if allocation.job.minimum > 1 else ()
    nodes = (each.node for each in peers if each.node is not allocation.node)
    return next((node for node in nodes if node.spec.state == "silent"), None)


def _overbooked(node: Node) -> list[Allocation]:
    """The reservations that take something of which more is promised than there will be. Holds promise nothing."""
    free, devices = node.free.copy(), node.devices.copy()
    for places in node.holds.values():
        for footprint, gpus in places:
            shift(free, devices, footprint, gpus, 1)
    return [
        each
        for each in node.allocations
        if each.reserved
        and (any(free[column] < 0 for column, _ in each.footprint.take) or any(devices[gpu] < 0 for gpu in each.gpus))
    ]
