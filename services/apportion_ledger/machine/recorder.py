"""Turns what happens in a shard into log entries, rows and events."""

from collections.abc import Callable

from msgspec.structs import replace

from apportion.durations import write_time
from apportion.events import EventKind
from apportion.views import AllocationOutcome, Eviction, moment
from apportion_engine import Allocation, Change, Ending, Job, Observer, State, changes, gpu_seconds
from apportion_ledger.machine.batch import BatchBuilder, EventData, Placement, TracedEvent
from apportion_ledger.machine.node_assignments import NodeAssignments
from apportion_ledger.machine.rows import AllocationRow, JobEndRow
from apportion_ledger.machine.standing import StandingEntries
from apportion_protocol.node_messages import Measure

_REQUEUED = {
    "evicted": "its eviction",
    "moved": "its move was called off",
    "lost": "an attempt was lost",
    "failed": "a failure, since it has retries left",
    "succeeded": "part of its gang was stopped",
    "released": "its planned start was called off",
}
_LENT = "runs in room that is held for job {}, and is stopped when that can start."


class LiveAllocations:
    """The rows of the allocations that have not ended, in all shards."""

    def __init__(self, builder: BatchBuilder) -> None:
        self._builder = builder
        self.rows: dict[int, AllocationRow] = {}
        self.stopped_in: dict[int, int] = {}  # The batch in which each was told to stop.

    def edit(self, allocation: int) -> AllocationRow:
        """The row, which the current batch will write."""
        row = self._builder.batch.allocations[allocation] = self.rows[allocation]
        self._builder.batch.only_progress.discard(allocation)
        return row

    def start(self, allocation: int, rendezvous: str | None) -> None:
        row = self._edit_progress(allocation) if rendezvous is None else self.edit(allocation)
        row.started_ms, row.rendezvous = self._builder.now_ms, rendezvous

    def measure(self, measure: Measure) -> None:
        """A figure that is missing keeps its last value, since a process that has gone may leave none."""
        for figure in ("cpu_ms", "peak_memory", "gpu_utilisation"):
            if (value := getattr(measure, figure)) not in (None, getattr(self.rows[measure.allocation], figure)):
                setattr(self._edit_progress(measure.allocation), figure, value)

    def _edit_progress(self, allocation: int) -> AllocationRow:
        """As `edit`, for the columns of a `ProgressRow`, which are quicker to write than the whole row."""
        batch = self._builder.batch
        if allocation not in batch.allocations:
            batch.only_progress.add(allocation)
        return batch.allocations.setdefault(allocation, self.rows[allocation])

    def emit(self, kind: EventKind, row: AllocationRow, message: str, since_ms: int | None = None) -> None:
        placement = Placement(row.node, row.gpus, "dedicated" if row.pool_cpu is None else "shared")
        why = row.public_rule, row.for_job, row.lost_gpu_seconds
        data = EventData(row.job, row.queue, message, row.user_name, row.replica, placement, row.exit_code, *why)
        self._builder.emit_traced(TracedEvent(kind, data, row.job_id, since_ms, row.for_job_id))


class Recorder(Observer):
    def __init__(
        self,
        shard: str,
        builder: BatchBuilder,
        allocations: LiveAllocations,
        assignments: NodeAssignments,
        standing: StandingEntries,
        state: Callable[[], State],
        cancelled_by: dict[int, str],
    ) -> None:
        self._standing, self._state, self._cancelled_by = standing, state, cancelled_by
        self._shard, self._builder, self._allocations, self._assignments = shard, builder, allocations, assignments

    def changed(self, change: Change) -> None:
        self._builder.batch.changes[self._shard].append(change)
        if isinstance(change, changes.HoldSet | changes.HoldLifted):
            self._tell_borrowers(change)
        elif isinstance(change, changes.LeafRenamed):
            self._move_jobs(change)
        elif isinstance(change, changes.Restarted):
            self._builder.batch.restarted_jobs.append(change.job)
        elif isinstance(change, changes.JobChanged):  # Its agents must hear of a new time limit.
            for allocation in self._state().jobs[change.job].in_replica_order():
                self._assignments.touch(allocation.node.name, nudge=True)
        self._standing.note(change)

    def placed(self, allocation: Allocation) -> None:
        job, resources, node = allocation.job, allocation.footprint.resources, allocation.node.name
        whose = job.id, job.name, job.queue.name, self._shard, allocation.replica
        where = node, allocation.gpus, dict(resources.amounts), resources.pool
        rest = self._builder.now_ms, job.record.user, allocation.node.gpu_class
        run = job.record.run if job.record.run > 1 else None
        self._allocations.rows[allocation.id] = AllocationRow(allocation.id, *whose, *where, *rest, run=run)
        waits = ", and starts when the replicas in its way have stopped" if allocation.is_nominated else ""
        message = f"Replica {allocation.replica} is placed on {node}{waits}."
        waited_since_ms = self._state().waits_since_ms(job) if len(job.active) == 1 and not job.succeeded else None
        self._allocations.emit("placed", self._allocations.edit(allocation.id), message, waited_since_ms)

    def lent(self, allocation: Allocation, holder: Job) -> None:
        row, lent = self._allocations.edit(allocation.id), _LENT.format(holder.name)
        row.reason = f"It {lent}"
        self._allocations.emit("lent", replace(row, for_job=holder.name), f"Replica {row.replica} {lent}")

    def launched(self, allocation: Allocation) -> None:
        self._allocations.edit(allocation.id).launched_ms = self._builder.now_ms
        self._assignments.touch(allocation.node.name, nudge=True)

    def stopping(self, allocation: Allocation, why: Eviction | str) -> None:
        row, stop = self._allocations.edit(allocation.id), allocation.stop
        assert stop
        row.stopping_ms, row.stop_cause, row.for_job_id = stop.at_ms, stop.cause, stop.for_job
        row.reason = why if isinstance(why, str) else why.message
        if by := self._cancelled_by.get(row.job_id):
            row.reason = f"The job was cancelled by {by}."
        if stop.cause != "cancelled":
            row.rule, row.for_job = ("brokenGang", None) if isinstance(why, str) else (why.rule, why.for_job)
            row.lost_gpu_seconds = gpu_seconds([allocation], stop.at_ms)
            self._allocations.emit("evicted", row, row.reason)
        self._allocations.stopped_in[allocation.id] = self._builder.number
        self._assignments.touch(row.node, nudge=True)

    def ended(
        self, allocation: Allocation, outcome: AllocationOutcome, exit_code: int | None, reason: str | None
    ) -> None:
        row = self._allocations.edit(allocation.id)
        del self._allocations.rows[row.id]
        self._allocations.stopped_in.pop(row.id, None)
        row.outcome, row.exit_code, row.ended_ms = outcome, exit_code, self._builder.now_ms
        row.reason = reason or (row.reason if row.stop_cause else None)
        if outcome == "succeeded":  # It may have been a victim that finished first.
            row.rule = row.for_job = row.lost_gpu_seconds = row.reason = None
        if row.launched_ms is not None:
            self._standing.attempt_ended(row.job_id)
            self._assignments.touch(row.node, nudge=False)
            if row.started_ms is None:
                self._assignments.wake_gang(allocation)
            how = "was lost" if outcome == "lost" else "has stopped" if row.stop_cause else "exited"
            status = "" if exit_code is None else f" with status {exit_code}"
            message = f"Replica {row.replica} {how}{status}{f': {reason}' if reason else ''}."
            self._allocations.emit("exited", row, message, row.started_ms)

    def held(self, job: Job) -> None:
        if (start_ms := self._standing.holds[job.id].start_ms) is None:
            message = "Later jobs keep overtaking it, so resources are held for it as they become free."
        else:
            start = write_time(moment(-(-start_ms // 1000) * 1000))
            message = f"Resources are held for it, and by the time limits it is expected to start by {start}."
        self._builder.emit_traced(TracedEvent("held", _about(job, message), job.id))

    def requeued(self, job: Job, cause: AllocationOutcome) -> None:
        message = f"Waits in queue {job.queue.name} again, after {_REQUEUED.get(cause, 'a stop')}."
        self._builder.emit_traced(TracedEvent("requeued", _about(job, message), job.id))

    def closed(self, job: Job, ending: Ending) -> None:
        self._builder.batch.job_ends[job.id] = JobEndRow(job.id, *ending, None, self._cancelled_by.get(job.id))

    def finished(self, job: Job, ending: Ending) -> None:
        by = self._cancelled_by.pop(job.id, None)
        self._builder.batch.job_ends[job.id] = JobEndRow(job.id, *ending, self._builder.now_ms, by)
        why = f" by {by}" if by else f": {ending.reason}" if ending.reason else ""
        data = _about(job, f"{ending.outcome.capitalize()}{why}.")
        data.exit_code, data.cancelled_by = ending.exit_code, by
        self._builder.emit_traced(TracedEvent(ending.outcome, data, job.id))

    def _move_jobs(self, change: changes.LeafRenamed) -> None:
        """Ended jobs and ended attempts stay in the history of the old queue."""
        state, (old, new) = self._state(), (change.old, change.new)
        message = f"Moved from queue {old}, which now has children, to queue {new}."
        for job in state.jobs.values():
            if job.queue.name == new:
                self._builder.batch.moved_jobs[job.id] = new
                self._builder.emit("reassigned", _about(job, message))
        for allocation in state.allocations.values():
            if allocation.job.queue.name == new:
                self._allocations.edit(allocation.id).queue = new
        self._standing.leaf_renamed(state, old, new)

    def _tell_borrowers(self, change: changes.HoldSet | changes.HoldLifted) -> None:
        """A running allocation has a reason for as long as its room is lent."""
        old = self._standing.holds.get(change.job)
        before, after = old.lent_to if old else (), change.lent_to if isinstance(change, changes.HoldSet) else ()
        for allocation in sorted(set(before).symmetric_difference(after)):
            if (row := self._allocations.rows.get(allocation)) and not row.stop_cause:
                lent = f"It {_LENT.format(self._state().jobs[change.job].name)}"
                if allocation in after or row.reason == lent:  # It may be another hold's borrower too.
                    self._allocations.edit(allocation).reason = lent if allocation in after else None


def _about(job: Job, message: str) -> EventData:
    return EventData(job.name, job.queue.name, message, job.record.user)
