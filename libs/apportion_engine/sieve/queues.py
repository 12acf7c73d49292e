"""The queue tree with its usage, bounds and shares, in arrays."""

from collections.abc import Iterable, Mapping
from operator import sub

import numpy as np

from apportion_engine.arrays import Floats
from apportion_engine.model.columns import GPU
from apportion_engine.model.queues import Queue, Shares
from apportion_engine.model.state import State
from apportion_engine.records.values import PART_SHIFT
from apportion_engine.sieve import tables as t


class QueueArrays:
    """A queue keeps its `number` when the tree is edited, so that the rows which name it stay true."""

    def __init__(self, state: State) -> None:
        self._state, self._layout = state, state.layout
        self.number: dict[Queue, int] = {state.tree.root: t.ROOT}
        self.columns = np.zeros((t.COLUMN_FIELDS, self._layout.width))
        self.tree = np.zeros((1, t.TREE_FIELDS), np.int64)
        self.top_down = self.heaps = np.zeros(0, np.int64)
        self._settings: object = None
        self._version = -1
        self._tables: dict[str | None, _Amounts] = {}

    def amounts(self, gpu_class: str | None, shares: Shares | None) -> Floats:
        """The table `queues` of a class, or of the whole shard. Its shares are up to date only if they are given."""
        state, layout = self._state, self._layout
        if self._version != layout.version:
            self._version = layout.version
            self._tables.clear()
            self.columns[t.IS_EVERYWHERE] = [name not in layout.offers.not_everywhere for name in state.columns.names]
            self.columns[t.LARGEST_GPU] = max(layout.offers.largest_gpu, 1)
        if gpu_class not in self._tables:
            self._tables[gpu_class] = _Amounts(state, self.number, gpu_class)
        table = self._tables[gpu_class]
        table.update_usage()
        if shares:
            table.update_shares(shares)
            # Then a job may hold more than its fair share (`policy/hold_bounds.py`).
            self.columns[t.MAY_EXCEED_SHARE] = bool(state.reservations.begun or state.settings.usage_half_life_ms)
            self.columns[t.VARIES] = state.varying_columns
        return table.queues

    def left_of_limits(self, gpu_class: str) -> Floats:
        """By queue: the least that is left of the class's limits on its path."""
        left = self.amounts(gpu_class, None)[:, t.LEFT_OF_LIMIT, GPU].copy()
        left[t.ROOT], parents = np.inf, self.tree[:, t.PARENT]
        while ((with_parents := np.minimum(left, left[parents])) < left).any():
            left = with_parents
        return left

    def leaves_of(self, names: Iterable[str]) -> list[int]:
        """The numbers of the leaves that are, or are below, these queues."""
        by_name = self._state.tree.by_name
        return [self.number[leaf] for name in names if name in by_name for leaf in by_name[name].leaves()]

    def update_tree(self) -> None:
        """Call it first."""
        state, number = self._state, self.number
        if self._settings is state.settings:
            return
        self._settings, self._version = state.settings, -1
        self.top_down = np.array([number.setdefault(queue, len(number)) for queue in state.tree.top_down], np.int64)
        self.heaps = np.append(self.top_down, 0)  # Siblings are next to each other in `top_down`.
        self.tree = np.zeros((len(number), t.TREE_FIELDS), np.int64)
        first_child = 0
        for queue in (state.tree.root, *state.tree.top_down):
            min_runtime_ms = 0 if state.protected_until_ms else queue.min_runtime_ms
            own = number[queue.parent], queue.spec.priority, queue.index, min_runtime_ms, queue.shrinks_for_waiting
            self.tree[number[queue], : t.FIRST_RUN] = *own, len(queue.children), first_child
            self.tree[[number[child] for child in queue.children], t.HEAP_PLACE] = range(len(queue.children))
            first_child += len(queue.children)


class _Amounts:
    def __init__(self, state: State, number: Mapping[Queue, int], gpu_class: str | None) -> None:
        self._state, self._number, self._gpu_class = state, number, gpu_class
        self.queues = np.zeros((len(number), t.QUEUE_FIELDS, len(state.columns.names)))
        self._shares: Shares = {}

    def update_usage(self) -> None:
        leaves = self._state.changed_leaves.take(self)
        if stale := self._state.tree.top_down if leaves is None else list({it for leaf in leaves for it in leaf.path}):
            amounts: list[int] = []
            for queue in stale:
                amounts += self._usage(queue.in_class(self._gpu_class))
            rows = np.fromiter(amounts, float, len(amounts)).reshape(len(stale), t.CEILING, -1)
            self.queues[[self._number[queue] for queue in stale], : t.CEILING] = rows

    def update_shares(self, shares: Shares) -> None:
        if shares is not self._shares:
            old, self._shares = self._shares, shares
            if stale := [it for it in self._state.tree.top_down if shares[it] is not old.get(it)]:
                rows = [
                    (it.reclaim_ceiling, it.fair_share, it.entitlement, it.full_load)
                    for it in map(shares.__getitem__, stale)
                ]
                self.queues[[self._number[queue] for queue in stale], t.CEILING : t.SPARE] = rows

    def _usage(self, queue: Queue) -> list[int]:
        of_limit = list(map(sub, queue.limit, queue.allocated))
        of_quota = list(map(sub, queue.for_non_preemptible, queue.non_preemptible))
        of_limit[GPU] -= queue.extra_parts >> PART_SHIFT
        of_quota[GPU] -= queue.non_preemptible_extra_parts >> PART_SHIFT
        held = queue.held + queue.held_non_preemptible
        return [*queue.allocated, *queue.quota, *of_limit, *of_quota, *held, *queue.floor]
