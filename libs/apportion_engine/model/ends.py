"""When allocations end: those that must, because their jobs have a time limit, and those that lately have."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from sortedcontainers import SortedList

from apportion_engine.model.entities import LONG_AGO_MS, NEVER, Allocation

OVERRUN_MS = 300_000
"""An allocation that is still there so long after its latest end counts as one whose end is unknown."""

RECENT_ENDS = 8
LEAST_PATIENT_LOSS_MS, MOST_PATIENCE_TO_PREEMPT_MS = 60_000, 1_800_000
"""See `policy/patience.py`. A loss of a minute for each GPU is not worth a wait."""

_EARLY_MS = 60_000
_REMEMBERED_ENDS = 64


class Patience(NamedTuple):
    """What a waiting job of so many `gpus`, in thousandths, lets one victim group lose.

    That is `affords_ms` for each of the job's GPUs, but for at most twice the victim's own, since a job may need
    several small victims. A victim of up to `exempt_gpus` may lose anything.
    """

    affords_ms: int
    gpus: int
    exempt_gpus: int

    def allows(self, loss: int, victim_gpus: int) -> bool:
        return victim_gpus <= self.exempt_gpus or loss <= self.affords_ms * min(self.gpus, 2 * victim_gpus)


class Ends:
    """It has the nominated and the live ones, tentative ones too, in the order of their `end_ms`."""

    def __init__(self) -> None:
        self._sorted: SortedList[tuple[int, int, Allocation]] = SortedList()
        self.early = 0  # How many allocations have ended well before they had to, which may bring a hold forward.
        self.recent: tuple[tuple[int, str], ...] = ()  # When and where the last GPU jobs ended by themselves.

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def count(self, allocation: Allocation, sign: int) -> None:
        (self._sorted.add if sign > 0 else self._sorted.remove)((allocation.end_ms, allocation.id, allocation))

    def note_end(self, allocation: Allocation, now_ms: int) -> None:
        self.early += allocation.end_ms - now_ms > _EARLY_MS
        if allocation.phase == "live" and allocation.footprint.gpu and not allocation.job.active:
            self.recent = (*self.recent, (now_ms, allocation.node.name))[-_REMEMBERED_ENDS:]

    def quiet_ms(self, now_ms: int, counts: Callable[[str], bool] | None = None) -> int:
        """How far back one must look to see `RECENT_ENDS` jobs end, on the nodes that count."""
        times = (
            [at_ms for at_ms, node in self.recent if counts(node)]
            if counts
            else [it[0] for it in self.recent[-RECENT_ENDS:]]
        )
        return now_ms - times[-RECENT_ENDS] if len(times) >= RECENT_ENDS else NEVER

    def soonest_first(self, now_ms: int, until_ms: int = NEVER) -> Iterator[Allocation]:
        """Nothing may start or stop while this is read."""
        return (each for _, _, each in self._sorted.irange((now_ms - OVERRUN_MS,), (until_ms + 1,)))  # type: ignore[arg-type]


def latest_end_ms(begin_ms: int, time_limit_ms: int | None, grace_ms: int) -> int:
    """A replica of unknown age began at a file's time 0 at the latest."""
    return NEVER if time_limit_ms is None else (0 if begin_ms <= LONG_AGO_MS else begin_ms) + time_limit_ms + grace_ms
