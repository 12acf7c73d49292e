"""The allocations whose latest end is known, because their jobs have a time limit."""

from collections.abc import Iterator

from sortedcontainers import SortedList

from apportion_engine.model.entities import LONG_AGO_MS, NEVER, Allocation

OVERRUN_MS = 300_000
"""An allocation that is still there so long after its latest end counts as one whose end is unknown."""

_EARLY_MS = 60_000


class Ends:
    """It has the nominated and the live ones, tentative ones too, in the order of their `end_ms`."""

    def __init__(self) -> None:
        self._sorted: SortedList[tuple[int, int, Allocation]] = SortedList()
        self.early = 0  # How many allocations have ended well before they had to, which may bring a hold forward.

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def count(self, allocation: Allocation, sign: int) -> None:
        (self._sorted.add if sign > 0 else self._sorted.remove)((allocation.end_ms, allocation.id, allocation))

    def note_end(self, allocation: Allocation, now_ms: int) -> None:
        self.early += allocation.end_ms - now_ms > _EARLY_MS

    def soonest_first(self, now_ms: int, until_ms: int = NEVER) -> Iterator[Allocation]:
        """Nothing may start or stop while this is read."""
        return (each for _, _, each in self._sorted.irange((now_ms - OVERRUN_MS,), (until_ms + 1,)))  # type: ignore[arg-type]


def latest_end_ms(begin_ms: int, time_limit_ms: int | None, grace_ms: int) -> int:
    return NEVER if time_limit_ms is None or begin_ms <= LONG_AGO_MS else begin_ms + time_limit_ms + grace_ms
