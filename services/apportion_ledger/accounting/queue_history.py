"""What each queue used, requested and lacked over time, for the audit.

Demand and quotas leave no trace in the other tables, so they are sampled. Each sample holds until the next, and is
added up by the minute and by the hour.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from math import inf, isfinite
from typing import NoReturn

from apportion.errors import UnavailableError
from apportion_engine import views
from apportion_ledger.accounting import queue_figures
from apportion_ledger.core import Core
from apportion_ledger.reads.memory import Memory
from apportion_protocol.audit_messages import Evicted, Evictions, Lookback, Totals, Window, WindowStep
from apportion_runtime.buckets import GPU_HOUR, HOUR_MS, MINUTE_MS, Buckets, Level, span
from apportion_runtime.clock import Clock
from apportion_runtime.database import Connection

_SAMPLE_EVERY_S, _MAX_PAUSE_S = 1, 30
_PAUSE_PER_SAMPLE_SECOND = 50  # So a large cluster is sampled less often.
_FIRST_SLOW_SAMPLE_AFTER_S = 10  # After a start, placement and preemption need the cores to load their copies.
_LONGEST_GAP_MS = 2 * MINUTE_MS  # If the process was frozen for longer, that time counts as not observed.
_MAX_PLOTTED = 12
_MAX_STEPS = 170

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


class QueueHistory:
    """`connection` must not be the one that commits."""

    def __init__(self, core: Core, connection: Connection, clock: Clock) -> None:
        self._core, self._clock = core, clock
        sums = "observed_ms", "allocated", "requested", "starved", "borrowed", "quota"
        self._buckets = Buckets(connection, "levels", sums, peaks=["peak_requested"])
        self._levels: Mapping[str, Level] = {}
        self._since_ms = clock.now_ms()

    async def run(self, kept_s: float | None) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._buckets.keep_only(kept_s, self._clock))
            await self._keep_sampling()

    async def sample(self) -> None:
        levels = await self._core.query_reader.read(_levels, cost=queue_figures.COST)
        self._count_until(self._clock.now_ms())
        self._levels = levels

    async def _keep_sampling(self) -> NoReturn:
        clock, written_ms, sampled_version = self._clock, self._clock.now_ms(), None
        if not self._core.query_reader.is_quick(queue_figures.COST):
            await asyncio.sleep(_FIRST_SLOW_SAMPLE_AFTER_S)
        while True:
            started_s, version = clock.monotonic_s(), self._core.commit_loop.version
            if version != sampled_version:
                with suppress(UnavailableError):  # The forked copy has died. The last sample holds a little longer.
                    await self.sample()
                    sampled_version = version
            # A quick sample spends nearly all its time waiting for a commit, which is no reason to take fewer.
            is_quick = self._core.query_reader.is_quick(queue_figures.COST)
            pause_s = 0 if is_quick else _PAUSE_PER_SAMPLE_SECOND * (clock.monotonic_s() - started_s)
            await asyncio.sleep(min(max(pause_s, _SAMPLE_EVERY_S), _MAX_PAUSE_S))
            if clock.now_ms() - written_ms >= MINUTE_MS:
                async with self._buckets.lock:
                    await self._write(written_ms := clock.now_ms())

    async def evictions(self, query: Lookback) -> Evictions:
        async with self._buckets.lock:
            rows = await self._buckets.connection.fetch(_EVICTIONS, self._clock.now_ms() - query.length_ms)
        return Evictions(self._clock.now_ms(), [Evicted(*row) for row in rows])

    async def window(self, query: Lookback) -> Window:
        connection = self._buckets.connection
        async with self._buckets.lock:
            await self._write(at_ms := self._clock.now_ms())
            row_ms, since_ms = span(query.length_ms, at_ms)
            first = f"SELECT min(start_ms) {_IN_WINDOW}"
            since_ms = await connection.fetchval(first, row_ms, since_ms) or at_ms
            if row_ms != MINUTE_MS and span(at_ms - since_ms, at_ms)[0] == MINUTE_MS:  # Little is recorded yet.
                row_ms = MINUTE_MS
                since_ms = await connection.fetchval(first, row_ms, since_ms) or at_ms
            totals = {queue: Totals(*rest) for queue, *rest in await connection.fetch(_TOTALS, row_ms, since_ms)}
            step_ms = row_ms * (1 + (at_ms - since_ms) // row_ms // _MAX_STEPS)
            rows = await connection.fetch(_STEPS, row_ms, since_ms, step_ms, self._busiest(totals))
        steps = [
            WindowStep(queue, number, allocated, requested, quota if isfinite(quota) else None)
            for queue, number, allocated, requested, quota in rows
        ]
        return Window(since_ms, totals, step_ms, steps)

    def _busiest(self, totals: dict[str, Totals]) -> list[str]:
        definitions = self._core.ledger.catalog.definitions
        gpu_hours = {name: it.allocated + it.starved for name, it in totals.items()}
        leaves = (name for name in definitions.queues if name not in definitions.child_of and gpu_hours.get(name))
        return sorted(leaves, key=lambda name: -gpu_hours[name])[:_MAX_PLOTTED]

    async def _write(self, at_ms: int) -> None:
        self._count_until(at_ms)
        await self._buckets.write(at_ms)

    def _count_until(self, at_ms: int) -> None:
        if at_ms - self._since_ms <= _LONGEST_GAP_MS:
            self._buckets.add(self._levels, self._since_ms, at_ms)
        self._since_ms = max(at_ms, self._since_ms)


def _levels(memory: Memory) -> dict[str, Level]:
    appliers = memory.ledger.catalog.appliers.values()
    return {it.queue.name: _level(it) for applier in appliers for it in views.queue_gpus(applier.state)}


def _level(it: views.QueueGpus) -> Level:
    """In the order of the table's columns."""
    starved, borrowed = queue_figures.starved(it), queue_figures.borrowed(it)
    return 1, it.allocated, it.requested, starved, borrowed, inf if it.quota is None else it.quota, it.requested
