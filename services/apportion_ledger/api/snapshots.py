"""`apportion snapshot`: the live cluster as a cluster file, as it will be once what is stopping has stopped.

One read of the state fixes the moment: the queues, the nodes, which jobs there are, and where they run. The jobs' specs
are then read from Postgres in pages. A spec never changes, so it does not matter that this happens later, unless the
job has been deleted meanwhile. For that case, the ledger keeps the specs of deleted jobs while a snapshot is taken.
"""

import asyncio
from collections.abc import Iterable, Mapping
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from apportion.callers import Caller
from apportion.cluster import Queue
from apportion.durations import write_duration
from apportion.errors import UnavailableError
from apportion.messages import SnapshotQuery
from apportion.model import Input
from apportion.views import GPU_HOUR, moment
from apportion_engine import Job, JobBatch, State, views
from apportion_ledger.api.snapshot_gaps import gaps, reservations_in_a_file
from apportion_ledger.machine import redaction
from apportion_ledger.machine.commands import Commands
from apportion_ledger.reads.memory import Cost, Memory, MemoryReader
from apportion_ledger.reads.slices import Slicer
from apportion_ledger.reads.tables import TableReader
from apportion_runtime.clock import Clock

_JOBS_PER_PAGE = 2000
_SPECS = "SELECT id, spec FROM jobs WHERE id = ANY($1)"
_COST = Cost(queue=20, node=30, job=2, allocation=50, reservation=50)


class _FromMemory(NamedTuple):
    """All of a snapshot but the jobs' specs."""

    sections: bytes  # A JSON object with the other sections, and the warnings if they were asked for.
    jobs: NDArray[np.int64]  # Their ids, in order.
    progress: dict[int, bytes]  # For each job that has any, a JSON object with `running` and `succeeded`.


class Snapshots:
    def __init__(
        self, commands: Commands, tables: TableReader, memory: MemoryReader, slicer: Slicer, clock: Clock
    ) -> None:
        self._commands, self._tables, self._memory, self._slicer, self._clock = commands, tables, memory, slicer, clock
        self._turn = asyncio.Lock()  # One at a time, since each may take hundreds of megabytes.

    async def take(self, caller: Caller, query: SnapshotQuery) -> bytes:
        async with self._turn:
            with self._commands.keeping_deleted_specs() as deleted:
                now_ms = self._clock.now_ms()
                sections, jobs, progress = await self._memory.read(_from_memory, now_ms, query.warnings, cost=_COST)
                parts = [sections.removesuffix(b"}"), b',"jobs":[']
                for start in range(0, len(jobs), _JOBS_PER_PAGE):
                    ids = jobs[start : start + _JOBS_PER_PAGE].tolist()
                    specs = {job: spec for job, spec in await self._tables.fetch(_SPECS, ids)}  # noqa: C416
                    write = partial(_write_job, specs, deleted, progress, caller.role == "admin", query.hide_env)
                    parts += [b"," if start else b"", b",".join(await self._slicer.map(write, ids))]
            return await asyncio.to_thread(b"".join, [*parts, b"]}"])  # A large join releases the GIL.


def _write_job(
    specs: Mapping[int, str],
    deleted_specs: Mapping[int, bytes],
    progress: Mapping[int, bytes],
    is_admin: bool,
    hide_env: bool,
    job: int,
) -> bytes:
    spec = specs[job].encode() if job in specs else deleted_specs.get(job)
    if spec is None:  # It has ended since, and retention has already deleted it.
        raise UnavailableError("the snapshot took longer than history is kept; try again")
    if not is_admin or (hide_env and b'"env"' in spec):
        spec = msgspec.json.encode(redaction.hidden(msgspec.json.decode(spec), command=not is_admin))
    return b"%b,%b" % (spec.removesuffix(b"}"), progress[job].removeprefix(b"{")) if job in progress else spec


def _from_memory(memory: Memory, now_ms: int, with_warnings: bool) -> _FromMemory:
    """A node that takes no new jobs counts as cordoned. A job that is closed is left out."""
    catalog, nodes, ids, progress = memory.ledger.catalog, [], [], {}
    for applier in catalog.appliers.values():
        state = applier.state
        for node in state.nodes.values():
            spec = memory.ledger.fleet.nodes[node.name].fact.spec
            assert spec
            nodes.append(spec.model_copy(update={"cordoned": node.spec.state != "ready"}))
        batch = JobBatch.unpack(state.jobs.as_batch())
        is_open = ~np.isin(batch.rows[JobBatch.ID], [job.id for job in applier.endings])
        ids.append(batch.rows[JobBatch.ID][is_open])
        has_succeeded = np.array([bool(it.succeeded) for it in batch.templates], np.bool_)
        with_progress = batch.rows[JobBatch.ID][has_succeeded[batch.rows[JobBatch.TEMPLATE]]].tolist()
        for job_id in {*with_progress, *(each.job.id for each in state.allocations.values() if not each.stop)}:
            progress[job_id] = _progress(state, state.jobs[job_id], max(now_ms, applier.now_ms))
    defined = catalog.definitions
    queues = [_with_usage(it, catalog.appliers[defined.shard_of[it.name]].state) for it in defined.queues.values()]
    sections: dict[str, Iterable[Input]] = {"shards": defined.shards.values(), "queues": queues, "nodes": nodes}
    reservations, differences = reservations_in_a_file(memory.ledger.reservations, moment(now_ms))
    if reservations:  # The client of an earlier release refuses a section that it does not know.
        sections["reservations"] = reservations
    written = {name: [msgspec.Raw(each.to_json()) for each in specs] for name, specs in sections.items()}
    of_shards = (gap for it in catalog.appliers.values() for gap in gaps(it.state))
    warnings = {"warnings": [*of_shards, *differences]} if with_warnings else {}
    return _FromMemory(msgspec.json.encode({**written, **warnings}), np.sort(np.concatenate(ids)), progress)


def _with_usage(queue: Queue, state: State) -> Queue:
    """Its own past use, without that of the queues below it."""
    used = state.past_usage.by_queue.get(queue.name) if state.settings.usage_half_life_ms else None
    return queue.model_copy(update={"used_gpu_hours": used / GPU_HOUR}) if used else queue


def _progress(state: State, job: Job, now_ms: int) -> bytes:
    running = [
        {
            "node": each.node.name,
            "gpus": each.gpus[: footprint.devices],
            "cpuMode": "shared" if footprint.is_pooled else "dedicated",
            "age": write_duration(timedelta(milliseconds=now_ms - each.since_ms)),
        }
        for each in job.in_replica_order()
        if (footprint := views.footprint_in_a_file(state, each))
    ]
    return msgspec.json.encode({"running": running, "succeeded": len(job.succeeded)})
