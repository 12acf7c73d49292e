"""What a user can change in a job that has not ended. The caller has checked that it is allowed."""

from msgspec.structs import replace

from apportion_engine.applier.applier import Applier
from apportion_engine.model.entities import BY_ID, NEVER, Job
from apportion_engine.model.job_table import as_added
from apportion_engine.records import changes
from apportion_engine.records.job_record import JobRecord


def change_record(applier: Applier, job: Job, record: JobRecord) -> None:
    """Give it another priority or time limit.

    Its hold was granted for the old ones, and is lifted. A longer limit also ends what counted on the shorter one: its
    own nomination, which may be backfill, and other jobs' timed holds on its nodes. The next round makes new holds.
    """
    state, is_longer = applier.state, (record.time_limit_ms or NEVER) > (job.record.time_limit_ms or NEVER)
    lifted = {job} & state.holds.keys()
    if is_longer:
        applier.withdraw_nominations(job, "its time limit was raised")
        holders = (holder for each in job.active.values() for holder in each.node.holds)
        lifted.update(holder for holder in holders if state.holds[holder].start_ms is not None)
    for holder in sorted(lifted, key=BY_ID):
        applier.apply(changes.HoldLifted(holder.id))
    applier.apply(changes.JobChanged(job.id, record))


def move(source: Applier, job: Job, target: Applier, queue: str, record: JobRecord) -> None:
    """Put a job that has no process into another queue, of this shard or another. It keeps its id and its age."""
    backoff = source.state.backoffs.get(job)
    _give_up_room(source, job, f"it was moved to queue {queue}")
    source.apply(changes.JobRemoved(job.id))
    target.apply(replace(as_added(job), queue=queue, record=record))
    if backoff:
        target.apply(backoff)
    if job.gate:
        target.apply(changes.Gated((job.id,), job.gate))


def requeue(applier: Applier, job: Job, by: str) -> bool:
    """Stop its replicas, without using up a retry. False if none has a process."""
    replicas = [each for each in job.in_replica_order() if not each.is_nominated]
    applier.drain(replicas, f"{by} requeued its job", "requeue")
    return bool(replicas)


def set_gates(applier: Applier, jobs: list[int], reason: str | None) -> None:
    """What already runs goes on."""
    state = applier.state
    with_room = {job.id for job in (*state.holds, *state.nominated)} if reason else set[int]()
    for job in sorted(with_room.intersection(jobs)):
        _give_up_room(applier, state.jobs[job], "its job was paused")
    applier.apply(changes.Gated(tuple(jobs), reason, applier.now_ms))


def has_processes(applier: Applier, job: Job) -> bool:
    return job in applier.state.stopping or any(not each.is_nominated for each in job.active.values())


def _give_up_room(applier: Applier, job: Job, reason: str) -> None:
    applier.withdraw_nominations(job, reason)
    if job in applier.state.holds:
        applier.apply(changes.HoldLifted(job.id))
