# OLD NAME: delete this module. It is utilisation.py.
"""The GPU utilisation that agents report: the latest, and each queue's over time."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain

from apportion.amounts import MILLI
from apportion_protocol.audit_messages import Lookback, Reading, Readings, Usage
from apportion_runtime.buckets import GPU_HOUR, MINUTE_MS, Buckets, span
from apportion_runtime.database import Connection
from apportion_runtime.retention import Retention
from apportion_runtime.service import now_ms
from apportion_runtime.telemetry.metrics import Point

_READINGS_LAST_MS = 30_000
_HOURS = f"""
    SELECT queue, sum(measured) / {GPU_HOUR}, sum(busy) / {GPU_HOUR} FROM usage
    WHERE step_ms = $1 AND start_ms >= $2 GROUP BY queue
"""


class UsageBook:
    def __init__(self, connection: Connection) -> None:
        self._buckets = Buckets(connection, "usage", ["measured", "busy"])
        self._latest: dict[str, list[Reading]] = {}
        self._heard_ms: dict[str, int] = {}
        self._counted_ms: dict[str, int] = {}

    async def hear(self, message: Readings) -> None:
        agent, at_ms = message.agent, now_ms()
        if agent in self._latest:
            self._count(agent, at_ms)
        self._latest[agent], self._heard_ms[agent], self._counted_ms[agent] = message.readings, at_ms, at_ms

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._buckets.keep_only(Retention.read().samples_s))
            while True:
                await asyncio.sleep(MINUTE_MS / 1000)
                async with self._buckets.lock:
                    await self._write(now_ms())

    async def usage(self, query: Lookback) -> Usage:
        async with self._buckets.lock:
            await self._write(at_ms := now_ms())
            rows = await self._buckets.connection.fetch(_HOURS, *span(query.length_ms, at_ms))
        now = [reading for readings in self._latest.values() for reading in readings]
        return Usage(now, {queue: (measured, busy) for queue, measured, busy in rows})

    def points(self) -> Iterator[Point]:
        fresh = (it for agent, it in self._latest.items() if now_ms() - self._heard_ms[agent] <= _READINGS_LAST_MS)
        for queue, (measured, busy) in _levels(chain.from_iterable(fresh)).items():
            yield Point("queue_gpu_usage", busy / measured, {"queue": queue})
            yield Point("queue_measured_gpus", measured / MILLI, {"queue": queue})
            yield Point("queue_idle_gpus", (measured - busy) / MILLI, {"queue": queue})

    async def _write(self, at_ms: int) -> None:
        for agent in list(self._latest):
            self._count(agent, at_ms)
            if at_ms - self._heard_ms[agent] > _READINGS_LAST_MS:
                del self._latest[agent], self._heard_ms[agent], self._counted_ms[agent]
        await self._buckets.write(at_ms)

    def _count(self, agent: str, at_ms: int) -> None:
        levels = _levels(self._latest[agent])
        self._buckets.add(levels, self._counted_ms[agent], min(at_ms, self._heard_ms[agent] + _READINGS_LAST_MS))
        self._counted_ms[agent] = at_ms


def _levels(readings: Iterable[Reading]) -> dict[str, tuple[float, float]]:
    """Each queue's measured GPUs, and the busy part."""
    levels = defaultdict[str, tuple[float, float]](lambda: (0, 0))
    for it in readings:
        measured, busy = levels[it.queue]
        levels[it.queue] = measured + it.gpus, busy + it.gpus * it.usage
    return levels
