"""`apportion snapshot`: the live cluster as a cluster file, as it will be once what is stopping has stopped.

One read of the state fixes the moment: the queues, the nodes, which jobs there are, and where they run. The jobs' specs
are then read from Postgres in pages. A spec never changes, so it does not matter that this happens later, unless the
job has been deleted meanwhile. For that case, the ledger keeps the specs of deleted jobs while a snapshot is taken.
"""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from apportion.callers import Caller
from apportion.cluster import Queue
from apportion.durations import write_duration
from apportion.errors import UnavailableError
from apportion.messages import SnapshotQuery
from apportion.model import Input
from apportion.queues import webhooks
from apportion.queues.terms import Terms
from apportion.views import GPU_HOUR, moment
from apportion_engine import Job, JobBatch, JobRecord, State, views
from apportion_ledger.api.snapshot_gaps import gaps, reservations_in_a_file
from apportion_ledger.api.snapshot_ties import Fields, ties_in_a_file, with_ties
from apportion_ledger.machine import redaction
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.commands import Commands
from apportion_ledger.machine.jobs.intake import settled_fields
from apportion_ledger.reads.memory import Cost, Memory, MemoryReader
from apportion_ledger.reads.slices import Slicer
from apportion_ledger.reads.tables import TableReader
from apportion_runtime.clock import Clock

_JOBS_PER_PAGE = 2000
_SPECS = "SELECT id, spec FROM jobs WHERE id = ANY($1)"
_COST = Cost(queue=20, node=30, job=2, allocation=50, reservation=50)


class _Kind(NamedTuple):
    """How the specs of the jobs of one queue and record are written."""

    queue: str
    settled: dict[str, Any]
    hides_command: bool


class _FromMemory(NamedTuple):
    """All of a snapshot but the jobs' specs."""

    sections: bytes  # A JSON object with the other sections, and the warnings if they were asked for.
    jobs: NDArray[np.int64]  # A row for each, in order: its id, and its index in `kinds`.
    kinds: list[_Kind]
    progress: dict[int, bytes]  # For each job that has any, a JSON object with `running` and `succeeded`.
    ties: dict[int, Fields]


class Snapshots:
    def __init__(
        self, commands: Commands, tables: TableReader, memory: MemoryReader, slicer: Slicer, clock: Clock
    ) -> None:
        self._commands, self._tables, self._memory, self._slicer, self._clock = commands, tables, memory, slicer, clock
        self._turn = asyncio.Lock()  # One at a time, since each may take hundreds of megabytes.

    async def take(self, caller: Caller, query: SnapshotQuery) -> bytes:
        async with self._turn:
            with self._commands.known.keeping_deleted_specs() as deleted:
                now_ms = self._clock.now_ms()
                taken = await self._memory.read(_from_memory, now_ms, caller, query, cost=_COST)
                parts = [taken.sections.removesuffix(b"}"), b',"jobs":[']
                for start in range(0, len(taken.jobs), _JOBS_PER_PAGE):
                    page = taken.jobs[start : start + _JOBS_PER_PAGE]
                    rows = await self._tables.fetch(_SPECS, page[:, 0].tolist())
                    specs = {job: spec for job, spec in rows}  # noqa: C416
                    write = partial(_write_job, specs, deleted, taken, query.hide_env or caller.role != "admin")
                    parts += [b"," if start else b"", b",".join(await self._slicer.map(write, page.tolist()))]
            return await asyncio.to_thread(b"".join, [*parts, b"]}"])  # A large join releases the GIL.


def _write_job(
    specs: Mapping[int, str],
    deleted_specs: Mapping[int, bytes],
    taken: _FromMemory,
    hide_env: bool,
    row: list[int],
) -> bytes:
    job, kind, progress = row[0], taken.kinds[row[1]], taken.progress
    spec = specs[job].encode() if job in specs else deleted_specs.get(job)
    if spec is None:  # It has ended since, and retention has already deleted it.
        raise UnavailableError("the snapshot took longer than history is kept; try again")
    has_moved = f'"queue":"{kind.queue}"'.encode() not in spec
    may_have_changed = has_moved or kind.settled or job in taken.ties or b'"after' in spec or b'"priority"' in spec
    if may_have_changed or kind.hides_command or (hide_env and b'"env"' in spec):
        now = {"priority": None, **kind.settled, "queue": kind.queue}
        fields = {name: it for name, it in (msgspec.json.decode(spec) | now).items() if it is not None}
        fields = with_ties(fields, taken.ties.get(job, {}))
        spec = msgspec.json.encode(redaction.hidden(fields, command=kind.hides_command) if hide_env else fields)
    return b"%b,%b" % (spec.removesuffix(b"}"), progress[job].removeprefix(b"{")) if job in progress else spec


def _from_memory(memory: Memory, now_ms: int, caller: Caller, query: SnapshotQuery) -> _FromMemory:
    """A node that takes no new jobs counts as cordoned. A job that is closed is left out, with those that it dooms."""
    catalog, nodes, pages, kinds, progress = memory.ledger.catalog, [], [], list[_Kind](), {}
    closed = {job.id: it.outcome for applier in catalog.appliers.values() for job, it in applier.endings.items()}
    left_out = {*closed, *memory.ledger.gates.doomed_by([job for job, it in closed.items() if it != "succeeded"])}
    now_ms = max(now_ms, memory.ledger.builder.now_ms)
    ties = ties_in_a_file(memory.ledger.gates, left_out, partial(_progress, now_ms=now_ms))
    for array in ties.arrays:
        pages.append(np.array([[array.id, len(kinds)]], np.int64))
        kinds.append(_kind(catalog, array.state, array.queue, array.record, caller, query))
    for applier in catalog.appliers.values():
        state = applier.state
        for node in state.nodes.values():
            spec = memory.ledger.fleet.nodes[node.name].fact.spec
            assert spec
            nodes.append(spec.model_copy(update={"cordoned": node.spec.state != "ready"}))
        batch = JobBatch.unpack(state.jobs.as_batch())
        is_open = ~np.isin(batch.rows[JobBatch.ID], [*left_out, *ties.members])
        cells = batch.rows[JobBatch.QUEUE] * len(batch.templates) + batch.rows[JobBatch.TEMPLATE]
        cells, kind_of = np.unique(cells[is_open], return_inverse=True)
        pages.append(np.column_stack([batch.rows[JobBatch.ID][is_open], kind_of + len(kinds)]))
        kinds += _kinds(catalog, state, batch, cells.tolist(), caller, query)
        has_succeeded = np.array([bool(it.succeeded) for it in batch.templates], np.bool_)
        with_progress = batch.rows[JobBatch.ID][has_succeeded[batch.rows[JobBatch.TEMPLATE]]].tolist()
        for job_id in {*with_progress, *(each.job.id for each in state.allocations.values() if not each.stop)}:
            progress[job_id] = msgspec.json.encode(_progress(state, state.jobs[job_id], now_ms))
    defined = catalog.definitions
    queues = [_with_usage(it, catalog.appliers[defined.shard_of[it.name]].state) for it in defined.queues.values()]
    if query.hide_env or caller.role != "admin":
        queues = list(map(webhooks.hidden, queues))
    sections: dict[str, Iterable[Input]] = {"shards": defined.shards.values(), "queues": queues, "nodes": nodes}
    reservations, differences = reservations_in_a_file(memory.ledger.reservations, moment(now_ms))
    if reservations:  # The client of an earlier release refuses a section that it does not know.
        sections["reservations"] = reservations
    written = {name: [msgspec.Raw(each.to_json()) for each in specs] for name, specs in sections.items()}
    of_shards = (gap for it in catalog.appliers.values() for gap in gaps(it.state))
    warnings = {"warnings": [*of_shards, *differences]} if query.warnings else {}
    jobs = np.concatenate(pages)
    return _FromMemory(
        msgspec.json.encode({**written, **warnings}), jobs[jobs[:, 0].argsort()], kinds, progress, ties.fields
    )


def _kinds(
    catalog: Catalog, state: State, batch: JobBatch, cells: list[int], caller: Caller, query: SnapshotQuery
) -> Iterator[_Kind]:
    """A cell stands for a queue and a template of the batch."""
    names = {queue.index: name for name, queue in state.tree.by_name.items()}
    for queue, template in (divmod(cell, len(batch.templates)) for cell in cells):
        yield _kind(catalog, state, names[queue], batch.templates[template].record, caller, query)


def _kind(catalog: Catalog, state: State, queue: str, record: JobRecord, caller: Caller, query: SnapshotQuery) -> _Kind:
    settled = settled_fields(record)
    if _needs_exemption(state, catalog.definitions.terms_of[queue], record):
        settled["accepted"] = True
    if not query.users:
        settled.pop("user", None)
    return _Kind(queue, settled, not caller.may_see_command(record.user, catalog.lineage(queue)))


def _needs_exemption(state: State, its: Terms, record: JobRecord) -> bool:
    """Whether its queue's present terms would refuse such a job in a file, or would give it a time limit."""
    gets_a_limit = not record.time_limit_ms and (its.default_time_limit or its.max_time_limit)
    is_past_waiting = its.waiting and state.waiting_jobs(its.waiting.queue, record.user) > its.waiting.value
    return bool(gets_a_limit or is_past_waiting or its.refusal(record.priority, record.time_limit_ms))


def _with_usage(queue: Queue, state: State) -> Queue:
    """Its own past use, without that of the queues below it."""
    used = state.past_usage.by_queue.get(queue.name) if state.settings.usage_half_life_ms else None
    return queue.model_copy(update={"used_gpu_hours": used / GPU_HOUR}) if used else queue


def _progress(state: State, job: Job, now_ms: int) -> Fields:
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
    return {"running": running, "succeeded": len(job.succeeded)}
