"""The time, as an argument that a test or the fault simulation can replace.

Sleeps and timeouts are the event loop's, so a simulated clock goes with a simulated loop.
"""

import time
from typing import Protocol


class Clock(Protocol):
    def now_ms(self) -> int:
        """Wall time since the Unix epoch, for what is stored or sent to another process. It may jump."""

    def monotonic_s(self) -> float:
        """For leases and durations. It never goes back, and means nothing on another machine."""


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class _SystemClock:
    def now_ms(self) -> int:
        return now_ms()

    def monotonic_s(self) -> float:
        return time.monotonic()


class _BootClock(_SystemClock):
    def monotonic_s(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME)


SYSTEM_CLOCK: Clock = _SystemClock()
BOOT_CLOCK: Clock = _BootClock()
"""For a node's lease. Its monotonic time keeps running while the machine is suspended, and the shims read it too."""
