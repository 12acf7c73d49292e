"""A table of scores for one layout, policy and mix: the host's side of the kernels."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from apportion.amounts import MILLI
from apportion_engine.arrays import Ints, with_room
from apportion_engine.model.columns import GPU, plus
from apportion_engine.model.entities import Binding, Node
from apportion_engine.model.free_resources import FreeResources
from apportion_engine.model.layout import OPEN, Access, Fit, Layout
from apportion_engine.model.shapes import Shape
from apportion_engine.scoring.arrays import GROUP, NO_FIT, NO_OPTION, POLICIES, SLOT_FIELDS, Arrays, Kernels
from apportion_engine.scoring.mix import Mix

MAX_ASKS = 1024
"""How many different asks one call may name."""

_MAX_SLOTS = 2048
_TABLE_CELLS = 1 << 24
_MAX_DEMAND_CELLS = 1 << 23


class Ask(NamedTuple):
    """A shape. `admitted` has a flag for each [kind, option] of its `Fit`, or is empty if its queue admits all."""

    shape: Shape
    access: Access = OPEN
    admitted: bytes = b""


class _Slot(NamedTuple):
    fit: Fit
    first_row: int  # Of demand.
    max_devices: int


class Table:
    """When it is full it forgets all its slots, since only the shapes that are being placed need one."""

    def __init__(
        self, kernels: Kernels, layout: Layout, policy: str, mix: Mix, free_on: Callable[[Node], FreeResources]
    ) -> None:
        self._kernels, self._layout, self._free_on = kernels, layout, free_on
        self._slots: dict[Ask, int] = {}
        self._details: list[_Slot] = []
        self._rankings: dict[tuple[int, Access], int] = {}  # By match and access.
        self._demand_rows = 0
        xp, nodes, width = kernels.xp, len(layout.rows), layout.width
        groups, expected = -(-nodes // GROUP), mix.shapes.shape[1]
        slots = min(max(_TABLE_CELLS // nodes, MAX_ASKS), _MAX_SLOTS)
        self._demand = np.empty((0, width + 1), np.int64)
        starts = np.cumsum([0, *(width + len(node.devices) for node in layout.rows)])
        self._arrays = Arrays(
            policy=POLICIES[policy],
            width=width,
            free_vectors=xp.zeros(int(starts[-1]), np.int64),
            starts=xp.asarray(starts, np.int64),
            kinds=xp.asarray(layout.kind_of[:nodes], np.int64),
            stamps=xp.zeros(nodes, np.int64),
            group_stamps=xp.zeros(groups, np.int64),
            clock=np.zeros(1, np.int64),
            idle=xp.zeros(nodes, np.int64),
            mix=xp.asarray(mix.shapes),
            worths=xp.asarray(mix.worths),
            suits=xp.asarray(mix.suits),
            reach=xp.zeros((nodes, expected), np.int32),
            usable=xp.zeros(nodes, np.int64),
            slots=xp.empty((slots, SLOT_FIELDS), np.int64),
            demand=xp.asarray(self._demand),
            ranks=xp.empty((slots, nodes), np.int8),
            scores=xp.empty((slots, nodes), np.int64),
            group_best=xp.empty((slots, groups), np.int64),
        )
        self.load(layout.rows)  # Unusable ones too, since a node that was never loaded is never scored.

    def load(self, nodes: Collection[Node]) -> None:
        """Copy in the free resources of nodes that have changed."""
        rows, offsets, vectors = list[int](), list[int](), list[int]()
        for node in nodes:
            if node.row >= 0:
                free, devices = self._free_on(node)
                rows.append(node.row)
                offsets.append(len(vectors))
                vectors += free
                vectors += devices
        if rows:
            self._kernels.load(self._arrays, rows, offsets, vectors)

    def has(self, ask: Ask) -> bool:
        return ask in self._slots

    def fitting(self, asks: Sequence[Ask]) -> list[bool]:
        """The asks are distinct."""
        slots = self._slots_of(asks)
        return [best != NO_FIT for best in self._kernels.fill(self._arrays, slots)]

    def place(self, asks: Sequence[Ask], counts: Sequence[int]) -> list[Binding]:
        slots = self._slots_of(asks)
        most = sum(count * (2 + self._details[slot].max_devices) for slot, count in zip(slots, counts, strict=True))
        written, bindings, at = self._kernels.place(self._arrays, slots, counts, most), list[Binding](), 0
        for slot, count in zip(slots, counts, strict=True):
            fit, first_row, _ = self._details[slot]
            uniform = fit.uniform
            for _ in range(count):
                if at == len(written):
                    return bindings
                kind, is_dedicated = divmod(written[at + 1] - first_row, 2)
                footprint = uniform or fit.options(kind)[-is_dedicated]
                end = at + 2 + footprint.devices
                bindings.append((self._layout.rows[written[at]], footprint, tuple(written[at + 2 : end])))
                at = end
        return bindings

    def _slots_of(self, asks: Sequence[Ask]) -> list[int]:
        if new := [ask for ask in dict.fromkeys(asks) if ask not in self._slots]:
            has_room = self._demand_rows * self._arrays.width < _MAX_DEMAND_CELLS
            if len(self._slots) + len(new) > len(self._arrays.slots) or not has_room:
                self._slots, self._details, self._rankings, self._demand_rows = {}, [], {}, 0
                new = list(dict.fromkeys(asks))
            self._add_slots(new)
        return [self._slots[ask] for ask in asks]

    def _add_slots(self, asks: list[Ask]) -> None:
        first_slot, first_row, slots = len(self._slots), self._demand_rows, []
        for ask in asks:
            fit, row = self._layout.fit(ask.shape), self._demand_rows
            demand = self._demand_of(fit, ask.admitted)
            self._demand_rows += len(demand)
            self._demand = with_room(self._demand, self._demand_rows)
            self._demand[row : self._demand_rows] = demand
            self._slots[ask] = len(self._slots)
            self._details.append(_Slot(fit, row, -(-dict(fit.most.charge).get(GPU, 0) // MILLI)))
            slots.append((row, 0 if fit.uniform else 2, self._ranking_of(fit, ask.access), 0))
        self._kernels.write(self._arrays.slots[first_slot : len(self._slots)], np.array(slots, np.int64))
        if len(self._demand) > len(self._arrays.demand):
            self._arrays = self._arrays._replace(demand=self._kernels.xp.asarray(self._demand))
        else:
            self._kernels.write(
                self._arrays.demand[first_row : self._demand_rows], self._demand[first_row : self._demand_rows]
            )

    def _demand_of(self, fit: Fit, admitted: bytes) -> Ints | list[list[int]]:
        if uniform := fit.uniform:
            return [[*plus([0] * self._arrays.width, uniform.on_node), uniform.per_device]]
        resolved = fit.on_kinds()
        demand = np.dstack((resolved.on_node, resolved.per_device)).reshape(-1, self._arrays.width + 1)
        demand[~(np.frombuffer(admitted, np.bool_) if admitted else resolved.possible.ravel()), GPU] = NO_OPTION
        return demand

    def _ranking_of(self, fit: Fit, access: Access) -> int:
        if (key := (fit.match, access)) not in self._rankings:
            self._kernels.write(self._arrays.ranks[len(self._rankings)], self._layout.reserved.ranks(fit.ranks, access))
            self._rankings[key] = len(self._rankings)
        return self._rankings[key]
