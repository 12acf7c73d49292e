"""What an agent is told to run. Commands and environments are read from Postgres only here."""

from datetime import timedelta

import msgspec
from msgspec.structs import replace

from apportion.amounts import CPU, DISK, MEMORY, parse_amount
from apportion.durations import milliseconds, parse_duration
from apportion_engine import Allocation, translate
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.machine.rows import AllocationRow
from apportion_protocol.node_messages import Assignment, Desired, Launch, Sync, Terms
from apportion_runtime.database import Connection

_SPECS = "SELECT id, spec, submitted_by IS NOT NULL FROM jobs WHERE id = ANY($1)"
# For each job, the latest attempt of its first replica: its rendezvous, and whether that is still to come.
_RENDEZVOUS = """
    SELECT jobs.id, rendezvous, is_awaited FROM jobs, LATERAL (
        SELECT rendezvous, started_ms IS NULL AND ended_ms IS NULL AS is_awaited FROM allocations
        WHERE job = jobs.name AND job_id = jobs.id AND replica = 0 AND launched_ms IS NOT NULL ORDER BY id DESC LIMIT 1
    ) first WHERE jobs.id = ANY($1)
"""


class _Program(msgspec.Struct, rename="camel"):
    """The part of a job's spec that only its agent needs."""

    command: list[str] = []
    image: str | None = None
    env: dict[str, str] = {}
    workdir: str | None = None
    time_limit: str | None = None
    burst_cpu: float | str = 0
    duration: str | None = None
    exit_code: int = 0
    gpu_usage: float | None = None
    is_kept_apart: bool = False


_decode_program = msgspec.json.Decoder(_Program).decode


async def desired(ledger: Ledger, connection: Connection, sync: Sync) -> Desired:
    """A real replica of a gang is left out until the first one has started, and has said where the gang meets."""
    stamp, full, nodes = ledger.fleet.wanted(sync)

    def needs_launch(row: AllocationRow) -> bool:
        return row.stopping_ms is None and (full or row.started_ms is None)

    launching = [each for there in nodes.values() for each, row in there if needs_launch(row)]
    jobs, gangs = {each.job.id for each in launching}, {each.job.id for each in launching if _follows(each)}
    specs = await connection.fetch(_SPECS, list(jobs)) if jobs else []
    programs = {job: replace(_decode_program(spec), is_kept_apart=is_issued) for job, spec, is_issued in specs}
    meetings = {job: rest for job, *rest in await connection.fetch(_RENDEZVOUS, list(gangs))} if gangs else {}
    assignments: dict[str, list[Assignment]] = {name: [] for name in nodes}
    for name, there in nodes.items():
        for allocation, row in there:
            assignment = Assignment(
                row.id, "stopping" if allocation.stop else "running" if row.started_ms else "starting"
            )
            if needs_launch(row):
                rendezvous, is_awaited = (
                    meetings.get(row.job_id, (None, False)) if _follows(allocation) else (None, False)
                )
                if is_awaited and assignment.state == "starting":
                    continue
                grace_ms = ledger.shard(row.shard).state.grace_ms(allocation.job)
                assignment.launch = _launch(allocation, row, programs[row.job_id], grace_ms, rendezvous)
            assignments[name].append(assignment)
    return Desired(stamp, full, assignments)


def _follows(allocation: Allocation) -> bool:
    return allocation.replica > 0 and not allocation.node.spec.simulated


def _launch(it: Allocation, row: AllocationRow, program: _Program, grace_ms: int, rendezvous: str | None) -> Launch:
    time_limit = _length(program.time_limit)
    duration_ms, exit_code = translate.simulated_end(_length(program.duration), program.exit_code, time_limit)
    how = (
        [] if it.node.spec.simulated else program.command,
        list(row.gpus),
        grace_ms,
        duration_ms,
        row.started_ms,
        exit_code,
    )
    launch = Launch(
        row.job, row.queue, row.replica, it.job.record.replicas, *how, it.footprint.per_device, program.gpu_usage
    )
    launch.job_id = row.job_id
    if not it.node.spec.simulated:
        launch.terms = Terms(
            cpu=row.pool_cpu or row.resources.get(CPU, int(CPU in dict(it.job.shape.request.amounts))),
            pooled=row.pool_cpu is not None,
            burst_cpu=parse_amount(CPU, program.burst_cpu).value,
            memory=row.resources.get(MEMORY, 0),
            disk=row.resources.get(DISK, 0),
            time_limit_ms=None if time_limit is None else milliseconds(time_limit),
            env=program.env,
            workdir=program.workdir,
            image=program.image,
            rendezvous=rendezvous,
            is_kept_apart=program.is_kept_apart,
        )
    return launch


def _length(written: str | None) -> timedelta | None:
    return None if written is None else parse_duration(written)
