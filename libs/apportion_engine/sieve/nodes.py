"""What is free on each node, in arrays."""

from collections.abc import Callable
from types import ModuleType

import numpy as np

from apportion_engine.arrays import with_room
from apportion_engine.model.entities import Node
from apportion_engine.model.free_resources import FreeResources
from apportion_engine.model.layout import Fences
from apportion_engine.model.state import State
from apportion_engine.sieve import tables as t

_REMEMBERED_GAINS = 1 << 12
_MAX_VIEWS = 64

FreeOn = Callable[[Node], FreeResources]


class NodeArrays:
    def __init__(self, state: State, kernels: ModuleType, free_on: FreeOn) -> None:
        self._state, self._layout, self._kernels, self._free_on = state, state.layout, kernels, free_on
        self._version = -1
        self._devices_of: dict[int, tuple[int, int]] = {}  # By row: where its devices begin, and the room for them.
        self._devices_end = 0
        self._nodes, self._free = np.zeros((0, t.NODE_FIELDS), np.int64), np.zeros((0, 2, self._layout.width), np.int64)
        self._devices, self._known = np.zeros((2, 8), np.int64), np.zeros((0, t.KNOWN_FIELDS), np.int64)
        self._most, self._gains, self._counters = (
            np.zeros(it, np.int64) for it in (self._layout.width, _REMEMBERED_GAINS, t.COUNTER_FIELDS)
        )
        self._room = self._views_of = self._arrays()
        self._views: dict[Fences, t.Room] = {}

    def current(self) -> t.Room:
        layout, changed = self._layout, self._state.changed_nodes.take(self)
        has_new_nodes, self._version = self._version != layout.version, layout.version
        given: list[int] = []
        for node in layout.rows if changed is None else changed:
            if layout.row_of(node) is not None:
                free, devices = self._free_on(node)
                first, room = self._devices_of.get(node.row, (0, 0))
                if len(devices) > room:
                    first, self._devices_end = self._devices_end, self._devices_end + len(devices)
                    self._devices_of[node.row], has_new_nodes = (first, len(devices)), True
                given += node.row, first, len(devices), *free, *devices
        if has_new_nodes or self._room.requests is not layout.requests or self._room.ranks is not layout.matches.ranks:
            self._room = self._arrays()
        if given or has_new_nodes:
            self._kernels.load(self._room, np.array(given, np.int64), has_new_nodes)
        return self._room

    def without(self, closed: Fences) -> t.Room:
        """`current`, with these nodes unusable. Each such view remembers for itself what fits."""
        room = self.current()
        if not closed:
            return room
        if self._views_of is not room or len(self._views) > _MAX_VIEWS:
            self._views_of, self._views = room, {}
        if closed not in self._views:
            is_usable = room.is_usable.copy()
            is_usable[self._layout.reserved.rows(closed).nonzero()] = False
            self._views[closed] = room._replace(is_usable=is_usable, known=np.zeros_like(room.known))
        return self._views[closed]

    def _arrays(self) -> t.Room:
        layout, rows = self._layout, len(self._layout.rows)
        self._nodes, self._free = with_room(self._nodes, rows), with_room(self._free, rows)
        self._devices = with_room(self._devices, self._devices_end, axis=1)
        self._known = with_room(self._known, len(layout.requests))
        shared = layout.requests, layout.counts, layout.matches.ranks, layout.is_usable, layout.kind_of
        own = self._nodes[:rows], self._free, self._devices, self._most, self._gains, self._known, self._counters
        return t.Room(*shared, layout.kind_rows, *own)
