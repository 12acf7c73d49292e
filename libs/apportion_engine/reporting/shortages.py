"""What each node lacks for one more replica of a shape, for pending reasons. It looks at all nodes at once."""

from typing import NamedTuple

import numpy as np

from apportion.amounts import MILLI
from apportion_engine.arrays import Flags, Ints
from apportion_engine.model.columns import GPU, POOL, plus
from apportion_engine.model.entities import Node
from apportion_engine.model.layout import DEDICATED, EXCLUDED, POOLED, Fit, Layout
from apportion_engine.records.values import PART_SHIFT, WHOLE_GPU


class Shortage(NamedTuple):
    column: int
    nodes: int
    most_free: int


class Shortages(NamedTuple):
    """Each of the `matching` nodes is counted once: it has enough free, is too small, or lacks one resource first."""

    matching: int
    with_enough: list[Node]
    too_small: int
    lacking: list[Shortage]


class ShortageFinder:
    """Valid until the state changes."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        free = [[_most_gpu(node.devices), *node.free[1:]] for node in layout.rows]
        self._free = np.array(free, np.int64).T.copy()  # [column, node]
        self._most_parts = np.array([max(node.devices, default=0) for node in layout.rows], np.int64)
        self._known: dict[Fit, Shortages] = {}

    def of(self, fit: Fit) -> Shortages:
        if fit not in self._known:
            self._known[fit] = self._find(fit)
        return self._known[fit]

    def _find(self, fit: Fit) -> Shortages:
        matching = fit.ranks != EXCLUDED
        if uniform := fit.uniform:
            is_short = self._is_short(
                np.array(plus([0] * len(self._free), uniform.on_node))[:, None], uniform.per_device
            )
            candidates, has_enough = matching, matching & ~is_short.any(axis=0)
        else:
            resolved, kinds = fit.on_kinds(), self._layout.kind_of[: len(matching)]
            possible, needs, parts = (
                resolved.possible[kinds].T & matching,
                resolved.on_node[kinds].T,
                resolved.per_device[kinds].T,
            )
            in_pool, is_short = (self._is_short(needs[:, option], parts[option]) for option in (POOLED, DEDICATED))
            has_enough = possible[POOLED] & ~in_pool.any(axis=0) | possible[DEDICATED] & ~is_short.any(axis=0)
            candidates, is_short = possible.any(axis=0), np.where(possible[DEDICATED], is_short, in_pool)
        uncounted, lacking = candidates & ~has_enough, []
        for column, free in enumerate(self._free):
            if column != POOL and (count := int(np.count_nonzero(nodes := uncounted & is_short[column]))):
                lacking.append(Shortage(column, count, max(int(free[nodes].max()), 0)))
                uncounted &= ~nodes
        with_enough = [self._layout.rows[row] for row in has_enough.nonzero()[0].tolist()]
        count = int(np.count_nonzero(matching))
        return Shortages(count, with_enough, count - int(np.count_nonzero(candidates)), lacking)

    def _is_short(self, needs: Ints, parts: Ints | int) -> Flags:
        """By [column, node]."""
        is_short: Flags = (needs > 0) & (needs > self._free)
        is_short[GPU] |= (parts > 0) & (parts > self._most_parts)
        return is_short


def _most_gpu(devices: list[int]) -> int:
    """The most that one replica could get: all the idle GPUs, or else the largest remainder of one."""
    return devices.count(WHOLE_GPU) * MILLI or max(devices, default=0) >> PART_SHIFT
