"""A job as `get jobs` shows it.

One statement reads a page of jobs with their allocations, so the whole page shows one moment. Only the reasons why jobs
wait come from the state in memory, a moment later.
"""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import msgspec

from apportion.callers import OWNER, Caller
from apportion.views import AllocationState, JobOutcome, JobState, LiveJobView, ReplicaView, moment
from apportion_engine import JobProgress, JobRecord, Outlook, allocation_state, job_state
from apportion_ledger.api.arrays import summaries
from apportion_ledger.reads.memory import Cost, Memory, MemoryReader
from apportion_ledger.reads.tables import TableReader

_SELECT_JOBS = """
    SELECT id, name, queue, record, coalesce(spec -> 'resources', '{}') AS resources,
           submitted_ms, submitted_by, array_name, array_size, paused_by,
           outcome, exit_code, reason, ended_ms, evicted, moved, succeeded, coalesce(live, '[]') AS allocations,
           cancelled_by, cpu_ms, peak_memory, gpu_utilisation, %s AS command
    FROM jobs, LATERAL (
        SELECT count(*) FILTER (WHERE rule IS NOT NULL AND stop_cause = 'evicted') AS evicted,
               count(*) FILTER (WHERE rule IS NOT NULL AND stop_cause = 'moved') AS moved,
               count(*) FILTER (WHERE a.outcome = 'succeeded' AND is_void IS NULL) AS succeeded,
               sum(cpu_ms) AS cpu_ms, max(peak_memory) AS peak_memory,
               sum(gpu_utilisation * gpu_time) / sum(gpu_time) FILTER (WHERE gpu_utilisation IS NOT NULL)
                   AS gpu_utilisation,
               json_agg(json_build_array(
                   a.id, replica, node, gpus, pool_cpu, a.reason, launched_ms, started_ms, stopping_ms
               )) FILTER (WHERE a.ended_ms IS NULL) AS live
        FROM allocations a, greatest(1, gpu_amount * (coalesce(a.ended_ms, $2) - started_ms)) gpu_time
        WHERE job = jobs.name AND job_id = jobs.id
    ) of_allocations
"""
_OF_ARRAYS = """
    SELECT name, coalesce(spec -> 'resources', '{}'), coalesce(spec -> 'command', '[]') FROM jobs WHERE name = ANY($1)
"""
# For a job that was pending when its page was read, and has started or ended before its reason was looked up. A small
# page is read again instead.
_WAIT_IS_OVER = "its wait is about to end", Outlook(None, 0)
# A reason can take a look at every node, and the other queries wait for it. The page ends where this time runs out.
_MAX_REASONS_S = 0.25


Wait = tuple[str, Outlook]
"""Why a job waits, and for how long."""


class Reasons(NamedTuple):
    """The waits of a page's pending jobs, by id. If time ran out, the page must end with the job `cut_after`."""

    by_job: dict[int, Wait]
    cut_after: int | None = None


class _Allocation(msgspec.Struct, array_like=True, gc=False):
    id: int
    replica: int
    node: str
    gpus: list[int]
    pool_cpu: int | None
    reason: str | None
    launched_ms: int | None
    started_ms: int | None
    stopping_ms: int | None
    ended_ms: int | None = None


class ListedJob(msgspec.Struct, gc=False):
    id: int
    name: str
    queue: str
    record: JobRecord
    resources: dict[str, int | float | str]
    submitted_ms: int
    submitted_by: str | None
    outcome: JobOutcome | None
    exit_code: int | None
    reason: str | None
    ended_ms: int | None
    evicted: int
    moved: int
    succeeded: int
    allocations: list[_Allocation]  # Those that have not ended.
    cancelled_by: str | None
    cpu_ms: int | None
    peak_memory: int | None
    gpu_utilisation: float | None
    command: list[str] | None
    array_name: str | None
    array_size: int | None
    paused_by: str | None
    state: JobState = "pending"  # Set by `decode_job`.
    summary: Any = None  # The `Summary` of an array, set by `summarise_arrays`.

    def is_in(self, state: JobState | None) -> bool:
        return state in (None, self.state) or bool(state and self.summary and self.summary.has(state))

    def allocations_in(self, *states: AllocationState) -> list[_Allocation]:
        return [each for each in self.allocations if allocation_state(each) in states]


_decode = msgspec.json.Decoder(ListedJob).decode


def select_jobs(*, with_commands: bool) -> str:
    """Its argument $2 is the present time."""
    return _SELECT_JOBS % ("coalesce(spec -> 'command', '[]')" if with_commands else "NULL")


def decode_job(row: str) -> ListedJob:
    job = _decode(row)
    progress = JobProgress(
        live=len(job.allocations_in("starting", "running")),
        started=len(job.allocations_in("running")),
        min_remaining=max(job.record.min_replicas - job.succeeded, 1),
        stopping=len(job.allocations_in("stopping")),
        outcome=job.outcome,
    )
    job.state = job_state(progress)
    return job


async def summarise_arrays(tables: TableReader, jobs: Sequence[ListedJob]) -> None:
    """An array runs while any of its members does."""
    arrays = [job for job in jobs if job.array_size is not None]
    found = await summaries(tables, [job.name for job in arrays])
    for job in arrays:
        if summary := found.get(job.name):
            job.summary, job.paused_by = summary, summary.paused_by
            job.state = "running" if summary.view.running and job.ended_ms is None else job.state


async def fill_in_members(tables: TableReader, jobs: Sequence[ListedJob]) -> None:
    """A member has its array's request and command. That spec may be large, so it is read once for the page."""
    if names := list({job.array_name for job in jobs if job.array_name}):
        rows = await tables.fetch(_OF_ARRAYS, names)
        of_array = {name: [msgspec.json.decode(it) for it in fields] for name, *fields in rows}
        for job in jobs:
            if fields := of_array.get(job.array_name):
                job.resources, job.command = fields[0], None if job.command is None else fields[1]


async def hide_commands(memory: MemoryReader, jobs: Collection[ListedJob], caller: Caller) -> None:
    """Of the jobs whose commands the caller may not see."""
    queues = {job.queue for job in jobs if job.command is not None}
    if queues and caller.role != "admin":
        lineages = await memory.read(_lineages, queues, cost=Cost(once=len(queues)))
        for job in jobs:
            if not caller.may_see_command(job.record.user, lineages[job.queue]):
                job.command = None


async def read_pending_reasons(memory: MemoryReader, jobs: Iterable[ListedJob], now_ms: int) -> Reasons:
    """An array waits for the reason that its oldest member does."""
    pending = {
        job.id: (job.summary and job.summary.first_live) or (job.id, job.queue)
        for job in jobs
        if job.state == "pending"
    }
    if not pending:
        return Reasons({})
    cost = Cost(once=20 * len(pending), queue=30, node=5 * len(pending), pending_group=3, allocation=1)
    return await memory.read(_pending_reasons, pending, now_ms, cost=cost)


def view(job: ListedJob, pending_reasons: Mapping[int, Wait]) -> LiveJobView:
    reason, start_ms, jobs_ahead = job.reason, None, None
    if job.state == "pending":
        reason, outlook = pending_reasons.get(job.id, _WAIT_IS_OVER)
        start_ms, jobs_ahead = outlook.start_ms, outlook.jobs_ahead
    elif job.state in ("starting", "running"):  # It has a reason if it runs in lent room.
        reason = next((each.reason for each in job.allocations_in("starting", "running") if each.reason), reason)
        reason = reason or (job.paused_by and f"paused by {job.paused_by}. Once it stops, it does not start again")
    elif job.state == "stopping":
        first = min(job.allocations_in("stopping"), key=lambda each: (each.stopping_ms, each.id))
        by = f" by {job.cancelled_by}" if job.cancelled_by else ""
        reason = f"The job was cancelled{by}." if job.outcome == "cancelled" else first.reason
    elif job.cancelled_by:
        reason = f"cancelled by {job.cancelled_by}"
    return LiveJobView(
        name=job.name,
        queue=job.queue,
        state=job.state,
        replicas=job.record.replicas,
        running=[
            ReplicaView(node=each.node, gpus=each.gpus, cpu_mode="dedicated" if each.pool_cpu is None else "shared")
            for each in sorted(job.allocations_in("starting", "running"), key=lambda each: each.replica)
        ],
        evicted=job.evicted,
        moved=job.moved,
        reason=reason,
        expected_start=None if start_ms is None else moment(start_ms),
        jobs_ahead=jobs_ahead,
        priority=job.record.priority,
        resources=job.resources,
        exit_code=job.exit_code,
        submitted_at=moment(job.submitted_ms),
        ended_at=None if job.ended_ms is None else moment(job.ended_ms),
        submitted_by=job.submitted_by or OWNER.name,
        user=job.record.user,
        cancelled_by=job.cancelled_by,
        command=job.command,
        time_limit_seconds=seconds(job.record.time_limit_ms),
        cpu_seconds=seconds(job.cpu_ms),
        peak_memory=job.peak_memory,
        gpu_utilisation=job.gpu_utilisation and round(job.gpu_utilisation, 6),
        array=job.summary.view if job.summary else None,
        member_of=job.array_name,
        paused_by=job.paused_by if job.ended_ms is None else None,
        run=job.record.run,
    )


def seconds(length_ms: int | None) -> float | None:
    return None if length_ms is None else length_ms / 1000


def _lineages(memory: Memory, queues: Iterable[str]) -> dict[str, list[str]]:
    return {queue: list(memory.ledger.catalog.lineage(queue)) for queue in queues}


def _pending_reasons(memory: Memory, pending: Mapping[int, tuple[int, str]], now_ms: int) -> Reasons:
    ledger, reasons, until_s = memory.ledger, dict[int, Wait](), inf
    for listed, (job_id, queue) in pending.items():
        if time.perf_counter() >= until_s:
            return Reasons(reasons, cut_after=max(reasons))
        if found := ledger.catalog.find(queue, job_id):
            applier, job = found
            if job.remaining and all(each.is_nominated for each in job.active.values()):
                of_shard = ledger.pending_reasons(applier, now_ms)
                reasons[listed] = of_shard.of(job), of_shard.outlook(job)
                # The first one is not timed, since it does the work that all of them share.
                until_s = min(until_s, time.perf_counter() + _MAX_REASONS_S)
    return Reasons(reasons)
