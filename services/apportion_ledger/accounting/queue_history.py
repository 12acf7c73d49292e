"""The past: what the queues held and lacked over time, and removing what is too old.

It has its own connection, so that neither a long window nor a removal delays a commit.
"""

import asyncio
import time
from collections.abc import Mapping
from math import inf, isfinite
from typing import NoReturn

from apportion_audit import terms
from apportion_audit.sources.engine_states import accounts_of
from apportion_audit.survey import Account
from apportion_ledger.events.replication_log import Feed
from apportion_ledger.machine.ledger import Ledger
from apportion_protocol.audit_messages import Evicted, Evictions, Lookback, Step, Totals, Window
from apportion_protocol.log_messages import Heads
from apportion_runtime.buckets import GPU_HOUR, HOUR_MS, MINUTE_MS, Buckets, Level, span
from apportion_runtime.database import Connection
from apportion_runtime.retention import Past, Retention, keep_removing
from apportion_runtime.service import now_ms

_LOOK_EVERY_S = 1
_REST_AFTER_A_LOOK = 50  # Times its length.
_LONGEST_GAP_MS = 2 * MINUTE_MS  # A process that was frozen for longer has not seen that time.
_MOST_PLOTTED = 12
_MOST_STEPS = 170

# A batch only reads or deletes an ended job, so one that has just looked it up counts as coming before its removal.
# Attempts stay for as long as their job does, since they hold its progress, its rendezvous and its count of evictions.
_HISTORY = (
    Past("jobs", "ended_ms"),
    Past("allocations", "ended_ms", "NOT EXISTS (SELECT FROM jobs WHERE jobs.id = job_id)"),
    Past("actions", "at_ms"),
)
_EVICTIONS = """
    SELECT rule, count(*), queue, coalesce(sum(lost_gpu_seconds), 0) / 3600 FROM allocations
    WHERE rule IS NOT NULL AND stopping_ms >= $1 GROUP BY rule, queue ORDER BY rule, queue
"""
_IN_WINDOW = "FROM levels WHERE step_ms = $1 AND start_ms >= $2"
_TOTALS = f"""
    SELECT queue, sum(observed_ms) / {HOUR_MS}, sum(allocated) / {GPU_HOUR}, sum(starved) / {GPU_HOUR},
           sum(borrowed) / {GPU_HOUR}, max(peak_requested)::bigint
    {_IN_WINDOW} GROUP BY queue
"""
_STEPS = f"""
    SELECT queue, (start_ms - $2) / $3, sum(allocated) / sum(observed_ms) / 1000,
           sum(requested) / sum(observed_ms) / 1000, sum(quota) / sum(observed_ms) / 1000
    {_IN_WINDOW} AND queue = ANY($4) GROUP BY 1, 2 ORDER BY array_position($4, queue), 2
"""


class Chronicle:
    def __init__(self, ledger: Ledger, feed: Feed, connection: Connection) -> None:
        self._ledger, self._feed = ledger, feed
        sums = "observed_ms", "allocated", "requested", "starved", "borrowed", "quota"
        self._buckets = Buckets(connection, "levels", sums, peaks=["peak_requested"])
        self._levels: Mapping[str, Level] = {}
        self._seen: Heads | None = None
        self._since_ms = now_ms()

    async def run(self) -> None:
        kept, buckets = Retention.read(), self._buckets
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(keep_removing(buckets.connection, buckets.lock, _HISTORY, kept.history_s))
            tasks.create_task(buckets.keep_only(kept.samples_s))
            await self._keep_looking()

    async def _keep_looking(self) -> NoReturn:
        written_ms = now_ms()
        while True:
            started_s = time.monotonic()
            if self._feed.heads() != self._seen:
                self.look(now_ms())
            await asyncio.sleep(max(_LOOK_EVERY_S, _REST_AFTER_A_LOOK * (time.monotonic() - started_s)))
            if now_ms() - written_ms >= MINUTE_MS:
                async with self._buckets.lock:
                    await self._write(written_ms := now_ms())

    def look(self, at_ms: int) -> None:
        self._count_until(at_ms)
        self._seen, lives = self._feed.heads(), self._ledger.catalog.lives.items()
        self._levels = {it.name: _level(it) for shard, life in lives for it in accounts_of(shard, life.state)}

    async def evictions(self, query: Lookback) -> Evictions:
        async with self._buckets.lock:
            rows = await self._buckets.connection.fetch(_EVICTIONS, now_ms() - query.length_ms)
        return Evictions(now_ms(), [Evicted(*row) for row in rows])

    async def window(self, query: Lookback) -> Window:
        connection = self._buckets.connection
        async with self._buckets.lock:
            await self._write(at_ms := now_ms())
            row_ms, since_ms = span(query.length_ms, at_ms)
            first = f"SELECT min(start_ms) {_IN_WINDOW}"
            since_ms = await connection.fetchval(first, row_ms, since_ms) or at_ms
            if row_ms != MINUTE_MS and span(at_ms - since_ms, at_ms)[0] == MINUTE_MS:  # The records are young.
                row_ms = MINUTE_MS
                since_ms = await connection.fetchval(first, row_ms, since_ms) or at_ms
            totals = {queue: Totals(*rest) for queue, *rest in await connection.fetch(_TOTALS, row_ms, since_ms)}
            step_ms = row_ms * (1 + (at_ms - since_ms) // row_ms // _MOST_STEPS)
            rows = await connection.fetch(_STEPS, row_ms, since_ms, step_ms, self._busiest(totals))
        steps = [
            Step(queue, n, held, asked, quota if isfinite(quota) else None) for queue, n, held, asked, quota in rows
        ]
        return Window(since_ms, totals, step_ms, steps)

    def _busiest(self, totals: dict[str, Totals]) -> list[str]:
        outline = self._ledger.catalog.outline
        at_stake = {name: it.allocated + it.starved for name, it in totals.items()}
        leaves = (name for name in outline.queues if name not in outline.child_of and at_stake.get(name))
        return sorted(leaves, key=lambda name: -at_stake[name])[:_MOST_PLOTTED]

    async def _write(self, at_ms: int) -> None:
        self._count_until(at_ms)
        await self._buckets.write(at_ms)

    def _count_until(self, at_ms: int) -> None:
        if at_ms - self._since_ms <= _LONGEST_GAP_MS:
            self._buckets.add(self._levels, self._since_ms, at_ms)
        self._since_ms = max(at_ms, self._since_ms)


def _level(it: Account) -> Level:
    amounts = (amount or 0 for amount in (it.allocated, it.requested, terms.starved(it), terms.borrowed(it)))
    return 1, *amounts, inf if it.quota is None else it.quota, it.requested or 0
