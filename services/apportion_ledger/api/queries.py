"""The public queries for jobs, history, actions, queues, nodes and reservations. Each returns a `Page` as JSON.

`apportion_ledger.reads` explains how they avoid delaying commits.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import asyncpg
import msgspec
from pydantic import BaseModel

from apportion.amounts import GPU
from apportion.callers import OWNER, Caller
from apportion.messages import Action, ActionsQuery, HistoryQuery, JobsQuery, Query
from apportion.views import AllocationView, moment
from apportion_engine import allocation_state, views
from apportion_ledger.api import job_views
from apportion_ledger.api.arrays import arrays_among
from apportion_ledger.api.job_filters import job_filters
from apportion_ledger.machine.rows import AllocationRow
from apportion_ledger.reads.memory import Cost, Memory, MemoryReader
from apportion_ledger.reads.slices import Slicer
from apportion_ledger.reads.tables import TableReader
from apportion_ledger.storage.postgres import as_json
from apportion_protocol.audit_messages import MeasuredAttempt, MeasuredAttempts
from apportion_protocol.bodies import encode
from apportion_runtime.clock import Clock

_HISTORY = f"""
    SELECT *, (SELECT coalesce(submitted_by, '{OWNER.name}') FROM jobs WHERE jobs.id = job_id) AS submitted_by
    FROM allocations
"""
_FIRST_EFFECTS = {"created", "updated", "cancelled", "deleted", "cordoned", "uncordoned", "drained"}
_MAX_REREAD_ROWS = 100
_JOB_IS_CURRENT = "EXISTS (SELECT FROM jobs WHERE name = job AND job_id >= coalesce(first_id, jobs.id))"
# A slash follows the dot in ASCII.
_OF_MEMBERS = "job > {0} || '.' AND job < {0} || '/' AND (SELECT array_name FROM jobs WHERE name = job) = {0}"
# The page is cut before it is filtered, so that a search for a rare name does not read the whole table at once.
_ACTIONS = """
    WITH page AS (SELECT * FROM actions WHERE id > $1 ORDER BY id LIMIT $2)
    SELECT id, at_ms, caller, kind, effect, CASE WHEN $4::text IS NULL THEN names ELSE ARRAY[$4] END AS names,
           caller = coalesce($3, caller) AND ($4 IS NULL OR $4 = ANY(names)) AS is_wanted
    FROM page
"""


class _ListedAllocation(AllocationRow):
    submitted_by: str | None = None


_decode_allocation = msgspec.json.Decoder(_ListedAllocation).decode


class Queries:
    def __init__(self, tables: TableReader, memory: MemoryReader, slicer: Slicer, clock: Clock) -> None:
        self._tables, self._memory, self._slicer, self._clock = tables, memory, slicer, clock

    async def jobs(self, caller: Caller, query: JobsQuery) -> bytes:
        """A page may be short: if it is filtered by a live state, which SQL cannot do, or if its reasons take long."""
        filters, fixed = await job_filters(self._tables, query)
        source = job_views.select_jobs(with_commands=query.names is not None)
        for _ in range(2):
            rows = await self._tables.fetch(*_page_query(source, query, filters, fixed, self._clock.now_ms()))
            jobs = await self._slicer.map(lambda row: job_views.decode_job(row[0]), rows)
            await job_views.summarise_arrays(self._tables, jobs)
            wanted = [job for job in jobs if job.is_in(query.state)]
            reasons, cut_after = await job_views.read_pending_reasons(self._memory, wanted, self._clock.now_ms())
            if cut_after:
                wanted = [job for job in wanted if job.id <= cut_after]
            # A job that is looked up right after its submission often starts between the two reads.
            if len(rows) > _MAX_REREAD_ROWS or all(job.id in reasons for job in wanted if job.state == "pending"):
                break
        await job_views.fill_in_members(self._tables, wanted)
        await job_views.hide_commands(self._memory, wanted, caller)
        items = await self._slicer.map(lambda job: _json(job_views.view(job, reasons)), wanted)
        return _page(items, cut_after or (jobs[-1].id if len(jobs) == query.limit else None))

    async def history(self, query: HistoryQuery) -> bytes:
        is_array = await arrays_among(self._tables, [query.job] if query.job else [])
        filters = {
            _OF_MEMBERS if is_array else "job = {}": query.job,
            "node = {}": query.node,
            "queue = {}": query.queue,
        }
        fixed = [_JOB_IS_CURRENT] * query.current
        rows = await self._tables.fetch(*_page_query(_HISTORY, query, filters, fixed))
        items = await self._slicer.map(lambda row: _json(_allocation_view(_decode_allocation(row[0]))), rows)
        return _page(items, _decode_allocation(rows[-1][0]).id if len(rows) == query.limit else None)

    async def actions(self, query: ActionsQuery) -> bytes:
        rows = await self._tables.fetch(_ACTIONS, query.after, query.limit, query.by, query.name)
        wanted = [row for row in rows if row["is_wanted"] and (query.all_effects or row["effect"] in _FIRST_EFFECTS)]
        items = await self._slicer.map(lambda row: _json(_action(row)), wanted)
        return _page(items, rows[-1]["id"] if len(rows) == query.limit else None)

    async def queues(self, _: Query) -> bytes:
        return await self._memory.read(_queues_page, cost=Cost(queue=100, node=2, pending_group=3), shared=True)

    async def nodes(self, _: Query) -> bytes:
        return await self._memory.read(_nodes_page, cost=Cost(node=50, allocation=5, reservation=30), shared=True)

    async def measured_attempts(self, _: Query) -> bytes:
        return await self._memory.read(_measured_attempts, self._clock.now_ms(), cost=Cost(allocation=1))

    async def reservations(self, _: Query) -> bytes:
        return await self._memory.read(_reservations_page, cost=Cost(node=3, reservation=30), shared=True)


def _measured_attempts(memory: Memory, now_ms: int) -> bytes:
    attempts = [
        MeasuredAttempt(it.job, it.queue, it.user_name, gpus, max(now_ms - it.started_ms, 0), it.gpu_utilisation)
        for it in memory.ledger.allocations.rows.values()
        if it.started_ms is not None and it.gpu_utilisation is not None and (gpus := it.resources.get(GPU))
    ]
    return encode(MeasuredAttempts(attempts))


def _queues_page(memory: Memory) -> bytes:
    catalog = memory.ledger.catalog
    by_name = {view.name: view for shard, it in catalog.appliers.items() for view in views.queue_views(shard, it.state)}
    return _page(_json(by_name[name]) for name in catalog.definitions.queues)


def _nodes_page(memory: Memory) -> bytes:
    return _page(map(_json, memory.ledger.reservations.named_in(memory.ledger.fleet.views())))


def _reservations_page(memory: Memory) -> bytes:
    return _page(map(_json, memory.ledger.reservations.views()))


def _page_query(
    source: str, query: JobsQuery | HistoryQuery, filters: dict[str, Any], fixed: Sequence[str], *own: object
) -> tuple[Any, ...]:
    """A statement and its arguments. A filter without a value is left out, so each combination gets its own plan.

    `own` are the arguments of `source`, from $2 on.
    """
    every = {"id > {}": query.after, "user_name = {}": query.user, **filters}
    given = {condition: value for condition, value in every.items() if value is not None}
    conditions = [*(condition.format(f"${number}") for number, condition in enumerate(given, 2 + len(own))), *fixed]
    statement = as_json(f"{source} WHERE {' AND '.join(conditions)} ORDER BY id LIMIT $1")
    return statement, query.limit, *own, *given.values()


def _json(item: BaseModel) -> bytes:
    return item.model_dump_json().encode()


def _page(items: Iterable[bytes], next_id: int | None = None) -> bytes:
    """Built from encoded items, since encoding a whole `Page` cannot be cut into slices."""
    return b'{"items":[%b],"next":%b}' % (b",".join(items), msgspec.json.encode(next_id))


def _action(row: asyncpg.Record) -> Action:
    return Action(at=moment(row["at_ms"]), by=row["caller"], kind=row["kind"], effect=row["effect"], names=row["names"])


def _allocation_view(row: _ListedAllocation) -> AllocationView:
    return AllocationView(
        id=row.id,
        job=row.job,
        queue=row.queue,
        replica=row.replica,
        node=row.node,
        gpus=list(row.gpus),
        cpu_mode="dedicated" if row.pool_cpu is None else "shared",
        resources=views.numbers(row.resources.items()),
        state=allocation_state(row),
        outcome=row.outcome,
        exit_code=row.exit_code,
        rule=row.public_rule,
        for_job=row.for_job,
        lost_gpu_seconds=row.lost_gpu_seconds,
        reason=row.reason,
        placed_at=moment(row.placed_ms),
        started_at=None if row.started_ms is None else moment(row.started_ms),
        ended_at=None if row.ended_ms is None else moment(row.ended_ms),
        submitted_by=row.submitted_by,
        user=row.user_name,
        gpu_class=row.gpu_class,
        cpu_seconds=job_views.seconds(row.cpu_ms),
        peak_memory=row.peak_memory,
        gpu_utilisation=row.gpu_utilisation,
        run=row.run or 1,
    )
