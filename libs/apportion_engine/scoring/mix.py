"""The jobs that `defrag` expects: the commonest GPU shapes among those that run or wait."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from apportion.amounts import MILLI
from apportion_engine.columns import CPU, GPU, MEMORY
from apportion_engine.jobs import Shape
from apportion_engine.layout import EXCLUDED, Layout
from apportion_engine.scoring.arrays import MOST_MIX_AMOUNT

MOST_SHAPES = 63
_TOTAL_WEIGHT = 4096


class Mix(NamedTuple):
    shapes: NDArray[np.int64]
    waste: NDArray[np.int64]
    suits: NDArray[np.int64]


def expected_mix(layout: Layout, shapes: Iterable[Shape]) -> Mix:
    common = Counter[tuple[int, int, int, tuple[tuple[str, tuple[str, ...]], ...]]]()
    for shape in shapes:
        fit = layout.fit(shape)
        price = dict(fit.price)
        possible = shape.jobs - sum(gangs for minimum, gangs in shape.gangs.items() if not fit.holds(minimum))
        if GPU in price and possible and fit.holds(1):
            cpu, mebibytes = min(price.get(CPU, 0), MOST_MIX_AMOUNT), price.get(MEMORY, 0) >> 20
            common[price[GPU], cpu, mebibytes, shape.request.require] += possible
    chosen = sorted(common.items(), key=lambda item: (-item[1], item[0]))[:MOST_SHAPES]
    jobs = sum(count for _, count in chosen)

    rows, suits, fractions = [], np.zeros(len(layout.nodes), np.int64), Counter[int]()
    for bit, ((gpu, cpu, mebibytes, require), count) in enumerate(chosen):
        weight = max(count * _TOTAL_WEIGHT // jobs, 1)
        rows.append((gpu, cpu, mebibytes, weight))
        suits[layout.match(require, (), True).ranks != EXCLUDED] |= 1 << bit
        if gpu < MILLI:
            fractions[gpu] += weight
    waste = _waste(fractions, sum(row[-1] for row in rows))
    return Mix(np.array(rows, np.int64).reshape(-1, 4), np.array(waste, np.int64), suits)


def _waste(fractions: Counter[int], total_weight: int) -> list[int]:
    """What stays empty of each remainder, if fractions that fit are drawn from the mix until none does."""
    waste = [left * total_weight for left in range(min(fractions, default=MILLI))]
    for left in range(len(waste), MILLI):
        fitting = [(share, weight) for share, weight in fractions.items() if share <= left]
        weights = sum(weight for _, weight in fitting)
        after = sum(weight * waste[left - share] for share, weight in fitting)
        waste.append(after // weights)
    return [*waste, 0]
