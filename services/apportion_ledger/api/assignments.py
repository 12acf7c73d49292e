"""What an agent is told to run. Commands and environments are not kept in memory, so they come from the store."""

from datetime import timedelta
from typing import Literal

import msgspec
from msgspec.structs import replace

from apportion.amounts import CPU, DISK, MEMORY, MILLI, parse_amount
from apportion.durations import milliseconds, parse_duration
from apportion_engine import Allocation, translate
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.machine.rows import AllocationRow
from apportion_ledger.storage.store import Rendezvous, Store
from apportion_protocol.node_messages import Assignment, Desired, Launch, ProcessSpec, Sync

_NO_RENDEZVOUS = Rendezvous()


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


async def desired(ledger: Ledger, store: Store, sync: Sync) -> Desired:
    """Call it between two batches, when the memory and the store agree.

    A real replica of a gang is left out until the first one has started, and has said where the gang meets.
    """
    stamp, full, nodes = ledger.fleet.updates_for(sync)
    # An agent that has synced before, even with an earlier leader, knows how its running attempts were launched.
    needs_launch = ("starting",) if sync.since else ("starting", "running")
    launching = [each for launched in nodes.values() for each, row in launched if _state(row) in needs_launch]
    programs = {
        job: replace(_decode_program(spec.text), is_kept_apart=spec.is_from_issued_credential)
        for job, spec in (await store.specs({each.job.id for each in launching})).items()
    }
    gangs = await store.rendezvous({each.job.id for each in launching if _needs_rendezvous(each)})
    assignments: dict[str, list[Assignment]] = {name: [] for name in nodes}
    for name, launched in nodes.items():
        for allocation, row in launched:
            assignment = Assignment(row.id, _state(row))
            if assignment.state in needs_launch:
                rendezvous = gangs.get(row.job_id, _NO_RENDEZVOUS) if _needs_rendezvous(allocation) else _NO_RENDEZVOUS
                if rendezvous.is_awaited and assignment.state == "starting":
                    continue
                grace_ms = ledger.shard(row.shard).state.grace_ms(allocation.job)
                assignment.launch = _launch(allocation, row, programs[row.job_id], grace_ms, rendezvous.address)
            assignments[name].append(assignment)
    return Desired(stamp, full, assignments)


def _state(row: AllocationRow) -> Literal["starting", "running", "stopping"]:
    """The allocation is launched and has not ended, so it has no other state."""
    if row.stopping_ms is not None:
        return "stopping"
    return "starting" if row.started_ms is None else "running"


def _needs_rendezvous(allocation: Allocation) -> bool:
    return allocation.replica > 0 and not allocation.node.spec.simulated


def _launch(it: Allocation, row: AllocationRow, program: _Program, grace_ms: int, rendezvous: str | None) -> Launch:
    time_limit = _duration(program.time_limit)
    duration_ms, exit_code = translate.simulated_end(_duration(program.duration), program.exit_code, time_limit)
    how = (
        [] if it.node.spec.simulated else program.command,
        list(row.gpus),
        grace_ms,
        duration_ms,
        row.started_ms,
        exit_code,
    )
    launch = Launch(
        row.job, row.queue, row.replica, it.job.record.replicas, *how, min(it.footprint.gpu, MILLI), program.gpu_usage
    )
    launch.job_id = row.job_id
    if not it.node.spec.simulated:
        launch.terms = ProcessSpec(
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
            resources=row.resources,
        )
    return launch


def _duration(written: str | None) -> timedelta | None:
    return None if written is None else parse_duration(written)
