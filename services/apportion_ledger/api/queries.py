"""The public queries. Each runs between two batches, so the tables and the memory agree."""

import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import msgspec

from apportion.callers import OWNER, Caller
from apportion.durations import write_duration
from apportion.messages import Action, ActionsQuery, HistoryQuery, JobsQuery, Page, PagedQuery, Query, SnapshotQuery
from apportion.views import (
    AllocationView,
    JobOutcome,
    LiveJobView,
    NodeView,
    QueueView,
    moment,
)
from apportion_engine import Allocation, Applier, Job, JobProgress, PendingReasons, allocation_state, job_state, views
from apportion_ledger.events.replication_log import Feed
from apportion_ledger.machine import redaction
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.machine.rows import AllocationRow, Row
from apportion_ledger.storage.store import select
from apportion_runtime.database import Connection

_JOBS = """
    SELECT id, name, queue, priority, replicas, coalesce(spec -> 'resources', '{}') AS resources, submitted_ms, outcome,
           exit_code, reason, ended_ms, evicted, moved, submitted_by
    FROM jobs, LATERAL (
        SELECT count(*) FILTER (WHERE rule IS NOT NULL AND stop_cause = 'evicted') AS evicted,
               count(*) FILTER (WHERE rule IS NOT NULL AND stop_cause = 'moved') AS moved
        FROM allocations WHERE job = jobs.name AND job_id = jobs.id
    ) counts
"""
_HISTORY = f"""
    SELECT *, (SELECT coalesce(submitted_by, '{OWNER.name}') FROM jobs WHERE jobs.id = job_id) AS submitted_by
    FROM allocations
"""
# The page is cut before it is filtered, so that a rare name does not hold up the next batch.
_ACTIONS = """
    WITH page AS (SELECT * FROM actions WHERE id > $1 ORDER BY id LIMIT $2)
    SELECT id, at_ms, caller, kind, effect, CASE WHEN $4::text IS NULL THEN names ELSE ARRAY[$4] END,
           caller = coalesce($3, caller) AND ($4 IS NULL OR $4 = ANY(names))
    FROM page
"""
_LONGEST_PAGE_S = 0.25
_JOB_IS_CURRENT = "EXISTS (SELECT FROM jobs WHERE jobs.id = job_id)"


class _ListedJob(Row):
    id: int
    name: str
    queue: str
    priority: int
    replicas: int
    resources: dict[str, int | float | str]
    submitted_ms: int
    outcome: JobOutcome | None
    exit_code: int | None
    reason: str | None
    ended_ms: int | None
    evicted: int
    moved: int
    submitted_by: str | None


class _ListedAllocation(AllocationRow):
    submitted_by: str | None = None


class Queries:
    def __init__(self, ledger: Ledger, feed: Feed, connection: Connection) -> None:
        self._ledger, self._feed, self._connection = ledger, feed, connection
        self._reasons: tuple[object, dict[Applier, PendingReasons]] = None, {}

    async def jobs(self, query: JobsQuery) -> Page[LiveJobView]:
        """The state of a live job is not in the tables, so a page that is filtered by one may come up short.

        So may one whose reasons take long to work out, since no batch is committed meanwhile.
        """
        has_ended = query.state in ("succeeded", "failed", "cancelled")
        filters = {"name = ANY({})": query.names, "outcome = {}": query.state if has_ended else None}
        fixed = [] if query.state is None else ["ended_ms IS NOT NULL" if has_ended else "ended_ms IS NULL"]
        rows = await select(self._connection, _ListedJob, *_page(_JOBS, query, filters, fixed))
        if self._reasons[0] != (as_of := (self._feed.heads(), self._ledger.journal.now_ms // 1000)):
            self._reasons = (
                as_of,
                {life: PendingReasons(life.state, life.now_ms) for life in self._ledger.catalog.lives.values()},
            )
        items, give_way_s = [], time.monotonic() + _LONGEST_PAGE_S
        for row in rows:
            if query.state in (None, (view := self._job_view(row, self._reasons[1])).state):
                items.append(view)
            if row is not rows[-1] and time.monotonic() > give_way_s:
                return Page[LiveJobView](items=items, next=row.id)
        return Page[LiveJobView](items=items, next=rows[-1].id if len(rows) == query.limit else None)

    async def history(self, query: HistoryQuery) -> Page[AllocationView]:
        filters, fixed = {"job = {}": query.job, "node = {}": query.node}, [_JOB_IS_CURRENT] * query.current
        rows = await select(self._connection, _ListedAllocation, *_page(_HISTORY, query, filters, fixed))
        items = list(map(_allocation_view, rows))
        return Page[AllocationView](items=items, next=rows[-1].id if len(rows) == query.limit else None)

    async def actions(self, query: ActionsQuery) -> Page[Action]:
        rows = await self._connection.fetch(_ACTIONS, query.after, query.limit, query.by, query.name)
        items = [
            Action(at=moment(at_ms), by=by, kind=kind, effect=effect, names=names)
            for _, at_ms, by, kind, effect, names, is_wanted in rows
            if is_wanted
        ]
        return Page[Action](items=items, next=rows[-1][0] if len(rows) == query.limit else None)

    async def queues(self, _: Query) -> Page[QueueView]:
        catalog = self._ledger.catalog
        by_name = {
            view.name: view for shard, life in catalog.lives.items() for view in views.queue_views(shard, life.state)
        }
        return Page[QueueView](items=[by_name[name] for name in catalog.outline.queues])

    async def nodes(self, _: Query) -> Page[NodeView]:
        return Page[NodeView](items=list(self._ledger.fleet.views()))

    async def snapshot(self, caller: Caller, query: SnapshotQuery) -> bytes:
        """The cluster as it will be once what is stopping has stopped. A node that takes no work counts as cordoned."""
        catalog, nodes, jobs = self._ledger.catalog, [], []
        for life in catalog.lives.values():
            for node in life.state.nodes.values():
                spec = self._ledger.fleet.known[node.name].fact.spec
                assert spec
                nodes.append(spec.model_copy(update={"cordoned": node.spec.state != "ready"}))
        open_jobs = "SELECT id, queue, spec FROM jobs WHERE ended_ms IS NULL AND outcome IS NULL ORDER BY id"
        for job_id, queue, text in await self._connection.fetch(open_jobs):
            found = catalog.find(queue, job_id)
            assert found
            if caller.role != "admin" or (query.hide_env and '"env"' in text):
                text = msgspec.json.encode(redaction.hidden(msgspec.json.decode(text), command=caller.role != "admin"))
            jobs.append(_with_progress(text, *found))
        sections = {
            "shards": catalog.outline.shards.values(),
            "queues": catalog.outline.queues.values(),
            "nodes": nodes,
        }
        written = {name: [msgspec.Raw(each.to_json()) for each in specs] for name, specs in sections.items()}
        return msgspec.json.encode({**written, "jobs": jobs})

    def _job_view(self, row: _ListedJob, reasons: dict[Applier, PendingReasons]) -> LiveJobView:
        progress, reason, launched = JobProgress(outcome=row.outcome), row.reason, list[Allocation]()
        if found := self._ledger.catalog.find(row.queue, row.id):
            life, job = found
            launched = [each for each in job.in_replica_order() if not each.is_nominated]
            started = sum(each.started_ms is not None for each in self._rows(launched))
            stopping = self._rows(life.state.stopping.get(job, ()))
            progress = JobProgress(len(launched), started, job.min_remaining, len(stopping), row.outcome)
            if stopping and not launched:
                reason = "The job was cancelled." if row.outcome == "cancelled" else stopping[0].reason
            elif not launched:
                reason = reasons[life].of(job)
        return LiveJobView(
            name=row.name,
            queue=row.queue,
            state=job_state(progress),
            replicas=row.replicas,
            running=list(map(views.replica_view, launched)),
            evicted=row.evicted,
            moved=row.moved,
            reason=reason,
            priority=row.priority,
            resources=row.resources,
            exit_code=row.exit_code,
            submitted_at=moment(row.submitted_ms),
            ended_at=None if row.ended_ms is None else moment(row.ended_ms),
            submitted_by=row.submitted_by or OWNER.name,
        )

    def _rows(self, allocations: Iterable[Allocation]) -> list[AllocationRow]:
        return [self._ledger.attempts.rows[each.id] for each in allocations]


def _page(source: str, query: PagedQuery, filters: dict[str, Any], fixed: list[str]) -> tuple[Any, ...]:
    """A statement and its arguments. A filter without a value is left out, so each combination gets its own plan."""
    every = {"id > {}": query.after, "queue = {}": query.queue, **filters}
    given = {condition: value for condition, value in every.items() if value is not None}
    conditions = [condition.format(f"${number}") for number, condition in enumerate(given, 2)] + fixed
    return f"{source} WHERE {' AND '.join(conditions)} ORDER BY id LIMIT $1", query.limit, *given.values()


def _with_progress(spec: str | bytes, life: Applier, job: Job) -> msgspec.Raw:
    if not job.active and not job.succeeded:
        return msgspec.Raw(spec)
    running = [
        views.replica_view(each).model_dump()
        | {"age": write_duration(timedelta(milliseconds=life.now_ms - each.since_ms))}
        for _, each in sorted(job.active.items())
        if views.matches_its_node(each)  # A file cannot say that a replica uses what its node no longer has.
    ]
    return msgspec.Raw(
        msgspec.json.encode(msgspec.json.decode(spec) | {"running": running, "succeeded": len(job.succeeded)})
    )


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
        rule=row.rule,
        for_job=row.for_job,
        lost_gpu_seconds=row.lost_gpu_seconds,
        reason=row.reason,
        placed_at=moment(row.placed_ms),
        started_at=None if row.started_ms is None else moment(row.started_ms),
        ended_at=None if row.ended_ms is None else moment(row.ended_ms),
        submitted_by=row.submitted_by,
    )
