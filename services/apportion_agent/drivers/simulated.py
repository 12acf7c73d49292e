"""The driver of simulated nodes: an attempt runs nothing, and ends when its timer does."""

import asyncio
import heapq
import signal
from typing import NamedTuple

from apportion_protocol.node_messages import Launch, Measure, Report
from apportion_runtime.clock import now_ms
from apportion_runtime.waiting import wait_at_most

_STOPPED, _TIMED_OUT = 128 + signal.SIGTERM, 124


class _Timer(NamedTuple):
    """`duration_ms` and `exit_code` are those that it would have without a time limit."""

    started_ms: int
    duration_ms: int | None
    exit_code: int
    deadline: tuple[int, int, int] | None  # Its entry in the heap. Any other of its entries is outdated, or a stop.


class Timers:
    """When each attempt ends: after its duration or after it is stopped, whichever comes first."""

    def __init__(self, stop_delay_ms: int) -> None:
        self._stop_delay_ms = stop_delay_ms
        self._running: dict[int, _Timer] = {}
        self._stops: set[tuple[int, int, int]] = set()
        self._deadlines: list[tuple[int, int, int]] = []

    @property
    def next_ms(self) -> int | None:
        return self._deadlines[0][0] if self._deadlines else None

    def start(self, allocation: int, launch: Launch, time_ms: int) -> None:
        started_ms = time_ms if launch.started_ms is None else launch.started_ms
        duration_ms, exit_code = launch.unlimited_end or (launch.duration_ms, launch.exit_code)
        timer = _Timer(started_ms, duration_ms, exit_code, None)
        self._end_after(allocation, timer, launch.duration_ms, launch.exit_code)

    def set_time_limit(self, allocation: int, limit_ms: int) -> None:
        if timer := self._running.get(allocation):
            if limit_ms and (timer.duration_ms is None or timer.duration_ms > limit_ms):
                self._end_after(allocation, timer, limit_ms, _TIMED_OUT)
            else:
                self._end_after(allocation, timer, timer.duration_ms, timer.exit_code)

    def stop(self, allocation: int, time_ms: int) -> None:
        self._stops.add(deadline := (time_ms + self._stop_delay_ms, allocation, _STOPPED))
        heapq.heappush(self._deadlines, deadline)

    def advance(self, time_ms: int) -> list[Report]:
        reports = []
        while self._deadlines and self._deadlines[0][0] <= time_ms:
            _, allocation, exit_code = deadline = heapq.heappop(self._deadlines)
            if (timer := self._running.get(allocation)) and (deadline == timer.deadline or deadline in self._stops):
                del self._running[allocation]
                reports.append(Report(allocation, "exited", exit_code))
            self._stops.discard(deadline)
        return reports

    def _end_after(self, allocation: int, timer: _Timer, length_ms: int | None, exit_code: int) -> None:
        deadline = None if length_ms is None else (timer.started_ms + length_ms, allocation, exit_code)
        self._running[allocation] = timer._replace(deadline=deadline)
        if deadline:
            heapq.heappush(self._deadlines, deadline)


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

    def set_time_limit(self, allocation: int, limit_ms: int) -> None:
        self._timers.set_time_limit(allocation, limit_ms)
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
