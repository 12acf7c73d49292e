"""The driver of simulated nodes: an attempt runs nothing, and ends when its timer does."""

import asyncio
import heapq
import signal

from apportion_protocol.node_messages import Launch, Measure, Report
from apportion_runtime.clock import now_ms
from apportion_runtime.waiting import wait_at_most

_STOPPED = 128 + signal.SIGTERM


class Timers:
    """When each attempt ends: after its duration or after it is stopped, whichever comes first."""

    def __init__(self, stop_delay_ms: int) -> None:
        self._stop_delay_ms = stop_delay_ms
        self._running: set[int] = set()
        self._deadlines: list[tuple[int, int, int]] = []

    @property
    def next_ms(self) -> int | None:
        return self._deadlines[0][0] if self._deadlines else None

    def start(self, allocation: int, launch: Launch, time_ms: int) -> None:
        self._running.add(allocation)
        if launch.duration_ms is not None:
            started_ms = time_ms if launch.started_ms is None else launch.started_ms
            heapq.heappush(self._deadlines, (started_ms + launch.duration_ms, allocation, launch.exit_code))

    def stop(self, allocation: int, time_ms: int) -> None:
        heapq.heappush(self._deadlines, (time_ms + self._stop_delay_ms, allocation, _STOPPED))

    def advance(self, time_ms: int) -> list[Report]:
        reports = []
        while self._deadlines and self._deadlines[0][0] <= time_ms:
            _, allocation, exit_code = heapq.heappop(self._deadlines)
            if allocation in self._running:
                self._running.remove(allocation)
                reports.append(Report(allocation, "exited", exit_code))
        return reports


class SimulatedDriver:
    """It stores nothing and ignores the lease, because the next agent can rebuild every timer from the ledger."""

    has_fixed_grace = False

    def __init__(self, stop_delay_ms: int) -> None:
        self._timers = Timers(stop_delay_ms)
        self._measures: dict[int, Measure] = {}
        self._changed = asyncio.Event()

    def start(self, allocation: int, launch: Launch) -> None:
        self._timers.start(allocation, launch, now_ms())
        if launch.gpus and launch.gpu_usage is not None:
            self._measures[allocation] = Measure(allocation, gpu_utilisation=launch.gpu_usage)
        self._changed.set()

    def stop(self, allocation: int, is_orphan: bool = False) -> None:
        self._timers.stop(allocation, now_ms())
        self._changed.set()

    async def next_ends(self) -> list[Report]:
        while not (reports := self._timers.advance(now_ms())):
            self._changed.clear()
            next_ms = self._timers.next_ms
            await wait_at_most(self._changed, None if next_ms is None else (next_ms - now_ms()) / 1000)
        return reports

    def measure(self, allocation: int) -> Measure | None:
        return self._measures.get(allocation)

    def delete(self, allocation: int) -> None:
        self._measures.pop(allocation, None)

    def renew(self, until_s: float, kill_by_s: float) -> None:
        pass

    def abandon(self) -> None:
        pass
