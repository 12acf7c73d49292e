"""The jobs that `defrag` expects: the commonest GPU shapes among those that run or wait.

`defrag` puts a replica where it least reduces what this mix could still use. If half the jobs need 8 GPUs, a job of one
GPU goes to a node that is already in use, since on an empty one it would spoil all 8 for them.
"""

from collections import Counter
from collections.abc import Iterable
from heapq import nlargest
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from apportion.amounts import MILLI
from apportion_engine.model.columns import CPU, GPU, MEMORY
from apportion_engine.model.layout import Layout
from apportion_engine.model.shapes import Shape
from apportion_engine.records.values import Selector
from apportion_engine.scoring.arrays import LOSS_SHIFT, MIX_FIELDS, RATE_SHIFT

MAX_SHAPES = 63
MAX_SHARES = 32
_MAX_SHAPES_READ = 1024
_TOTAL_WEIGHT = 4096
_MAX_SCARCITY = 4
_MAX_RATE = (1 << 30) - 1  # Times `MAX_CARRYING`, this still fits in 63 bits.


class Mix(NamedTuple):
    shapes: NDArray[np.int64]
    worths: NDArray[np.int64]
    suits: NDArray[np.int64]


class _Expected(NamedTuple):
    gpu: int
    cpu: int
    mebibytes: int
    require: Selector


Needs = Counter[_Expected]


def expected_mix(layout: Layout, needs: Needs) -> Mix:
    # Ranking by devices keeps in the shapes of many GPUs, which are few, and which need whole nodes kept for them.
    chosen = sorted(needs, key=lambda need: (-needs[need] * max(need.gpu // MILLI, 1), need))[:MAX_SHAPES]
    jobs = sum(needs[need] for need in chosen)
    devices = np.array([len(node.devices) for node in layout.rows], np.int64) * layout.with_labels(())
    suitable_for = {require: layout.with_labels(require) for require in {need.require for need in chosen}}

    columns, suits = np.zeros((MIX_FIELDS, len(chosen)), np.int64), np.zeros(len(layout.rows), np.int64)
    for bit, need in enumerate(chosen):
        suitable = suitable_for[need.require]
        suits[suitable] |= 1 << bit
        weight = max(needs[need] * _TOTAL_WEIGHT // jobs, 1)
        weight = min(weight * int(devices.sum()) // max(int(devices[suitable].sum()), 1), weight * _MAX_SCARCITY)
        rates = _rate(need.gpu, need.cpu), _rate(need.gpu, need.mebibytes)
        columns[:, bit] = need.gpu, need.cpu, need.mebibytes, *rates, weight
    return Mix(columns, _worths(needs), suits)


def count_needs(layout: Layout, shapes: Iterable[Shape]) -> Needs:
    """The jobs with GPUs that the shard could hold, among those of the commonest shapes."""
    needs = Counter[_Expected]()
    for fit in list(map(layout.fit, nlargest(_MAX_SHAPES_READ, shapes, key=attrgetter("jobs")))):
        shape, estimate = fit.shape, dict(fit.estimate)
        possible = shape.jobs - sum(gangs for minimum, gangs in shape.gangs.items() if not fit.could_ever_fit(minimum))
        if GPU in estimate and possible and fit.could_ever_fit(1):
            cpu, mebibytes = estimate.get(CPU, 0), estimate.get(MEMORY, 0) >> 20
            needs[_Expected(estimate[GPU], cpu, mebibytes, shape.request.require)] += possible
    return needs


def _rate(gpu: int, amount: int) -> int:
    """The GPU that one unit of CPU or memory carries: half as much again as asked, since lighter jobs share a node."""
    return min((3 * gpu << RATE_SHIFT) // (2 * amount), _MAX_RATE) if amount else 0


def _worths(needs: Needs) -> NDArray[np.int64]:
    from apportion_engine.scoring.prices import remainder_worths  # It loads Numba.

    shares = Counter[int]()
    for need, jobs in needs.items():
        if need.gpu < MILLI:
            shares[need.gpu] += jobs
    commonest = sorted(shares.items(), key=lambda item: (-item[1], item[0]))[:MAX_SHARES]
    return np.array(remainder_worths(tuple(commonest), MILLI << LOSS_SHIFT), np.int64)
