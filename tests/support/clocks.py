"""Clocks to give to a service in place of the system's."""

from apportion_runtime.clock import SYSTEM_CLOCK


class ManualClock:
    """Stands still until the test changes `ms`."""

    def __init__(self, ms=0):
        self.ms = ms

    def now_ms(self):
        return self.ms

    def monotonic_s(self):
        return self.ms / 1000


class SkippingClock:
    """Runs like the system's, and jumps ahead when the test says so, as a frozen process sees it."""

    def __init__(self):
        self._skipped_s = 0

    def skip(self, seconds):
        self._skipped_s += seconds

    def now_ms(self):
        return SYSTEM_CLOCK.now_ms() + round(self._skipped_s * 1000)

    def monotonic_s(self):
        return SYSTEM_CLOCK.monotonic_s() + self._skipped_s
