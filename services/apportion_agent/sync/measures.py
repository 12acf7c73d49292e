"""Which attempts' measures go with a sync.

An attempt's last one goes with the report of its end. Before that, each costs the ledger a write, so they grow
rarer: 5 s after its start, then 10 s later, and so on up to every 5 minutes. One that has not changed is left out.
"""

import heapq
from collections.abc import Callable

from apportion_protocol.node_messages import Measure, Report, Sync
from apportion_runtime.clock import BOOT_CLOCK, Clock

_FIRST_PAUSE_S, _MAX_PAUSE_S = 5, 300
_MAX_RUNNING_PER_SYNC = 1000


class MeasureSchedule:
    """`measure` is the driver's. It gives what an attempt has used so far, if anything is known."""

    def __init__(self, measure: Callable[[int], Measure | None] = lambda _: None, clock: Clock = BOOT_CLOCK) -> None:
        self._measure, self._clock = measure, clock
        self._last_sent: dict[int, Measure | None] = {}  # For each running attempt.
        self._turns: list[tuple[float, int, int]] = []  # A heap of the time, the allocation and the pause before it.
        self._due: dict[int, int] = {}  # The turns that have come, until a sync is answered.

    def to_send(self, reports: list[Report]) -> list[Measure]:
        now_s = self._clock.monotonic_s()
        while self._turns and self._turns[0][0] <= now_s and len(self._due) < _MAX_RUNNING_PER_SYNC:
            _, allocation, pause_s = heapq.heappop(self._turns)
            if allocation in self._last_sent:
                self._due[allocation] = pause_s
        ended = {report.allocation for report in reports if report.event != "started"}
        found = filter(None, map(self._measure, sorted(self._due.keys() | ended)))
        return [it for it in found if it.allocation in ended or it != self._last_sent[it.allocation]]

    def acknowledged(self, sync: Sync) -> None:
        now_s = self._clock.monotonic_s()
        pauses = {allocation: min(2 * pause_s, _MAX_PAUSE_S) for allocation, pause_s in self._due.items()}
        self._due.clear()
        self._last_sent.update((measure.allocation, measure) for measure in sync.measures)
        for report in sync.reports:
            if report.event == "started":
                self._last_sent.setdefault(report.allocation)
                pauses[report.allocation] = _FIRST_PAUSE_S
            else:
                self._last_sent.pop(report.allocation, None)
        for allocation, pause_s in pauses.items():
            heapq.heappush(self._turns, (now_s + pause_s, allocation, pause_s))
