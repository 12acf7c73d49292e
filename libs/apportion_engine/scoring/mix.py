"""The jobs that `defrag` expects: the commonest GPU shapes among those that run or wait."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from apportion.amounts import MILLI
from apportion_engine.model.changes import Selector
from apportion_engine.model.columns import CPU, GPU, MEMORY
from apportion_engine.model.jobs import Shape
from apportion_engine.model.layout import EXCLUDED, Layout
from apportion_engine.scoring.arrays import LOSS_SHIFT, MIX_FIELDS, RATE_SHIFT

MOST_SHAPES = 63
MOST_SHARES = 32
_TOTAL_WEIGHT = 4096
_MOST_SCARCITY = 4
_MOST_RATE = (1 << 30) - 1  # Times `MOST_CARRYING`, this still fits in 63 bits.


class Mix(NamedTuple):
    shapes: NDArray[np.int64]
    worths: NDArray[np.int64]
    suits: NDArray[np.int64]


class _Need(NamedTuple):
    gpu: int
    cpu: int
    mebibytes: int
    require: Selector


def expected_mix(layout: Layout, shapes: Iterable[Shape]) -> Mix:
    needs = _needs(layout, shapes)
    # Ranking by devices keeps in the shapes of many GPUs, which are few, and which need whole nodes kept for them.
    chosen = sorted(needs, key=lambda need: (-needs[need] * max(need.gpu // MILLI, 1), need))[:MOST_SHAPES]
    jobs = sum(needs[need] for need in chosen)
    devices = np.array([len(room[1]) for room in layout.empty_rooms], np.int64)[layout.kind_of]

    columns, suits = np.zeros((MIX_FIELDS, len(chosen)), np.int64), np.zeros(len(layout.nodes), np.int64)
    for bit, need in enumerate(chosen):
        suitable = layout.match(need.require, (), True).ranks != EXCLUDED
        suits[suitable] |= 1 << bit
        weight = max(needs[need] * _TOTAL_WEIGHT // jobs, 1)
        weight = min(weight * int(devices.sum()) // int(devices[suitable].sum()), weight * _MOST_SCARCITY)
        rates = _rate(need.gpu, need.cpu), _rate(need.gpu, need.mebibytes)
        columns[:, bit] = need.gpu, need.cpu, need.mebibytes, *rates, weight
    return Mix(columns, _worths(needs), suits)


def _needs(layout: Layout, shapes: Iterable[Shape]) -> Counter[_Need]:
    """The jobs with GPUs that the shard could hold."""
    needs = Counter[_Need]()
    for shape in shapes:
        fit = layout.fit(shape)
        price = dict(fit.price)
        possible = shape.jobs - sum(gangs for minimum, gangs in shape.gangs.items() if not fit.holds(minimum))
        if GPU in price and possible and fit.holds(1):
            needs[_Need(price[GPU], price.get(CPU, 0), price.get(MEMORY, 0) >> 20, shape.request.require)] += possible
    return needs


def _rate(gpu: int, amount: int) -> int:
    """The GPU that one unit of CPU or memory carries: half as much again as asked, since lighter jobs share a node."""
    return min((3 * gpu << RATE_SHIFT) // (2 * amount), _MOST_RATE) if amount else 0


def _worths(needs: Counter[_Need]) -> NDArray[np.int64]:
    from apportion_engine.scoring.prices import remainder_worths  # It loads Numba.

    shares = Counter[int]()
    for need, jobs in needs.items():
        if need.gpu < MILLI:
            shares[need.gpu] += jobs
    commonest = sorted(shares.items(), key=lambda item: (-item[1], item[0]))[:MOST_SHARES]
    return np.array(remainder_worths(tuple(commonest), MILLI << LOSS_SHIFT), np.int64)
