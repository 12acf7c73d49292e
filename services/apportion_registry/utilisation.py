"""The GPU utilisation that agents report: the latest readings, and each queue's total over time.

An agent's readings count from when they arrive until its next ones do, but for at most 30 s.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from apportion.amounts import MILLI
from apportion_protocol.audit_messages import Lookback, Reading, Readings, UtilisationReport
from apportion_registry.store import UtilisationStore
from apportion_runtime.clock import Clock
from apportion_runtime.telemetry.metrics import Point

_READINGS_LAST_MS = 30_000


@dataclass(slots=True)
class _Latest:
    readings: list[Reading]
    expires_ms: int
    counted_until_ms: int


class UtilisationRecorder:
    def __init__(self, store: UtilisationStore, clock: Clock) -> None:
        self._store, self._clock = store, clock
        self._latest: dict[str, _Latest] = {}  # By agent.

    def record(self, message: Readings) -> None:
        now_ms = self._clock.now_ms()
        if previous := self._latest.get(message.agent):
            self._count(previous, now_ms)
        self._latest[message.agent] = _Latest(message.readings, now_ms + _READINGS_LAST_MS, now_ms)

    async def run(self, write_every_s: float) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._store.keep_deleting_old_hours(self._clock))
            while True:
                await asyncio.sleep(write_every_s)
                await self._write(self._clock.now_ms())

    async def look_back(self, query: Lookback) -> UtilisationReport:
        await self._write(now_ms := self._clock.now_ms())
        hours = await self._store.gpu_hours(query.length_ms, now_ms)
        return UtilisationReport(self._current_readings(now_ms), hours)

    def points(self) -> Iterator[Point]:
        for queue, (measured, busy) in _levels(self._current_readings(self._clock.now_ms())).items():
            yield Point("queue_gpu_usage", busy / measured, {"queue": queue})
            yield Point("queue_measured_gpus", measured / MILLI, {"queue": queue})
            yield Point("queue_idle_gpus", (measured - busy) / MILLI, {"queue": queue})

    def _current_readings(self, now_ms: int) -> list[Reading]:
        return [it for latest in self._latest.values() if now_ms <= latest.expires_ms for it in latest.readings]

    async def _write(self, now_ms: int) -> None:
        for agent, latest in list(self._latest.items()):
            self._count(latest, now_ms)
            if now_ms > latest.expires_ms:
                del self._latest[agent]
        await self._store.write(now_ms)

    def _count(self, latest: _Latest, now_ms: int) -> None:
        self._store.add(_levels(latest.readings), latest.counted_until_ms, min(now_ms, latest.expires_ms))
        latest.counted_until_ms = now_ms


def _levels(readings: Iterable[Reading]) -> dict[str, tuple[float, float]]:
    """Each queue's measured GPUs, and the busy part."""
    levels = defaultdict[str, tuple[float, float]](lambda: (0, 0))
    for it in readings:
        measured, busy = levels[it.queue]
        levels[it.queue] = measured + it.gpus, busy + it.gpus * it.utilisation
    return levels
