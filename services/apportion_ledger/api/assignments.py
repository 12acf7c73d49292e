"""What an agent is told to run. Commands and environments are not kept in memory, so they come from the store."""

from datetime import timedelta
from typing import Literal

import msgspec

from apportion.amounts import CPU, DISK, MEMORY, MILLI, parse_amount
from apportion.cluster import OnDisconnect
from apportion.durations import parse_duration
from apportion_engine import Allocation, translate
from apportion_ledger.api.agent_features import refusals
from apportion_ledger.api.arrays import array_place
from apportion_ledger.api.output_files import Paths, output_files
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.machine.rows import AllocationRow
from apportion_ledger.storage.store import Rendezvous, Store, StoredSpec
from apportion_protocol.node_messages import Assignment, Desired, Launch, ProcessSpec, Report, Sync

_NO_RENDEZVOUS = Rendezvous()


class AgentTooOldError(Exception):
    """The agent would ignore what some jobs ask for. These reports fail their attempts instead."""

    def __init__(self, ends: list[Report]) -> None:
        self.ends = ends


class _Program(Paths, msgspec.Struct, rename="camel"):
    """The part of a job's spec that only its agent needs. Whom it runs as is never read from there."""

    command: list[str] = []
    image: str | None = None
    env: dict[str, str] = {}
    burst_cpu: float | str = 0
    duration: str | None = None
    exit_code: int = 0
    gpu_usage: float | None = None
    on_disconnect: OnDisconnect | None = None
    ports: list[str] = []
    stdin: bool = False
    tty: bool = False


_decode_program = msgspec.json.Decoder(_Program).decode


async def desired(ledger: Ledger, store: Store, sync: Sync) -> Desired:
    """Call it between two batches, when the memory and the store agree.

    A real replica of a gang is left out until the first one has started, and has said where the gang meets. Raises
    AgentTooOldError.
    """
    stamp, full, nodes = ledger.fleet.updates_for(sync)
    # An agent that has synced before, even with an earlier leader, knows how its running attempts were launched.
    needs_launch = ("starting",) if sync.since else ("starting", "running")
    launching = [each for launched in nodes.values() for each, row in launched if _state(row) in needs_launch]
    specs = await store.specs({each.job.id for each in launching})
    programs = {job: _decode_program(spec.text) for job, spec in specs.items()}
    gangs = await store.rendezvous({each.job.id for each in launching if _needs_rendezvous(each)})
    assignments: dict[str, list[Assignment]] = {name: [] for name in nodes}
    for name, launched in nodes.items():
        for allocation, row in launched:
            assignment = Assignment(row.id, _state(row), time_limit_ms=allocation.job.record.time_limit_ms or 0)
            if assignment.state in needs_launch:
                rendezvous = gangs.get(row.job_id, _NO_RENDEZVOUS) if _needs_rendezvous(allocation) else _NO_RENDEZVOUS
                if rendezvous.is_awaited and assignment.state == "starting":
                    continue
                assignment.launch = _launch(ledger, allocation, specs[row.job_id], programs[row.job_id], rendezvous)
            assignments[name].append(assignment)
    if ends := refusals(sync, assignments):
        raise AgentTooOldError(ends)
    await _note_repeats(store, [it for listed in assignments.values() for it in listed if it.launch])
    return Desired(stamp, full, assignments)


async def _note_repeats(store: Store, launching: list[Assignment]) -> None:
    """A shared file gets a mark only when a replica runs again, and not for each one that joins in."""
    processes = {it.allocation: it.launch.terms for it in launching if it.launch and it.launch.terms}
    if sharing := [id for id, it in processes.items() if any(file.is_shared for file in it.output_files)]:
        repeats = await store.repeats(sharing)
        for it in launching:
            if it.launch and it.allocation in repeats:
                it.launch.terms = msgspec.structs.replace(processes[it.allocation], is_repeat=True)


def _state(row: AllocationRow) -> Literal["starting", "running", "stopping"]:
    """The allocation is launched and has not ended, so it has no other state."""
    if row.stopping_ms is not None:
        return "stopping"
    return "starting" if row.started_ms is None else "running"


def _needs_rendezvous(allocation: Allocation) -> bool:
    return allocation.replica > 0 and not allocation.node.spec.simulated


def _launch(ledger: Ledger, it: Allocation, spec: StoredSpec, program: _Program, rendezvous: Rendezvous) -> Launch:
    row, limit_ms = ledger.allocations.rows[it.id], it.job.record.time_limit_ms
    duration = None if program.duration is None else parse_duration(program.duration)
    time_limit = None if limit_ms is None else timedelta(milliseconds=limit_ms)
    duration_ms, exit_code = translate.simulated_end(duration, program.exit_code, time_limit)
    how = (
        [] if it.node.spec.simulated else program.command,
        list(row.gpus),
        ledger.shard(row.shard).state.grace_ms(it.job),
        duration_ms,
        row.started_ms,
        exit_code,
    )
    launch = Launch(
        row.job, row.queue, row.replica, it.job.record.replicas, *how, min(it.footprint.gpu, MILLI), program.gpu_usage
    )
    launch.job_id, launch.array = row.job_id, array_place(row.job, spec)
    if it.node.spec.simulated:
        launch.unlimited_end = translate.simulated_end(duration, program.exit_code, None) if time_limit else None
    else:
        on_disconnect = program.on_disconnect or ledger.catalog.definitions.shards[row.shard].on_disconnect
        launch.terms = ProcessSpec(
            cpu=row.pool_cpu or row.resources.get(CPU, int(CPU in dict(it.job.shape.request.amounts))),
            pooled=row.pool_cpu is not None,
            burst_cpu=parse_amount(CPU, program.burst_cpu).value,
            memory=row.resources.get(MEMORY, 0),
            disk=row.resources.get(DISK, 0),
            time_limit_ms=limit_ms,
            env=program.env | ({"APPORTION_ARRAY_INDEX": str(launch.array.index)} if launch.array else {}),
            workdir=program.workdir,
            image=program.image,
            rendezvous=rendezvous.address,
            is_kept_apart=spec.is_from_issued_credential,
            resources=row.resources,
            account=spec.account,
            ports=program.ports,
            stdin=program.stdin,
            tty=program.tty,
            keeps_running=on_disconnect == "keepRunning",
            script=program.script and ("" if row.replica else program.script),
            output_files=output_files(program, row, launch.replicas, launch.array),
        )
    return launch
