"""Whether a GPU is faster than the CPU for one shard on this machine, found by giving both the same work."""

from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from apportion_engine.model.layout import Layout
from apportion_engine.scoring.table import Ask, Table

Clock = Callable[[], float]
"""In seconds. It only ever picks where to score, so it changes no decision."""

MAX_SHAPES = 16
_BATCH, _SINGLES = 256, 8
_UNNOTICED_S = 0.0005  # Beside the milliseconds that a commit takes.


class Times(NamedTuple):
    """For building the table, for a batch, and for a round with one job."""

    fill_s: float
    batch_s: float
    single_s: float

    def beat(self, other: "Times") -> bool:
        is_prompt = self.single_s < other.single_s + _UNNOTICED_S
        return self.fill_s < other.fill_s and self.batch_s < other.batch_s and is_prompt


def timed(build: Callable[[], Table], layout: Layout, asks: Sequence[Ask], clock: Clock) -> Times:
    """The second of two runs, since the first may compile or load kernels."""
    for _ in range(2):
        table, started_s = build(), clock()
        fitting = [ask for ask, fits in zip(asks, table.fitting(asks), strict=True) if fits] or list(asks)
        filled_s = clock()
        table.place(list(islice(cycle(fitting), _BATCH)), [1] * _BATCH)
        placed_s = clock()
        for node in islice(cycle(layout.nodes), _SINGLES):
            table.load([node])
            table.fitting(asks)
            table.place(fitting[:1], [1])
        times = Times(filled_s - started_s, placed_s - filled_s, (clock() - placed_s) / _SINGLES)
    return times
