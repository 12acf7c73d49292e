"""What follows from a shard's usable nodes, however full they are. It is built afresh when a node changes."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from apportion_engine.model.changes import Hardware, Request, Selector
from apportion_engine.model.columns import Charge, Columns, Footprint
from apportion_engine.model.jobs import Shape
from apportion_engine.model.nodes import Node, empty_room
from apportion_engine.model.requests import depends_on_node, holding_on, waiting_price

EXCLUDED = -1
_MOST_CACHED_MATCHES = 4096


class Match(NamedTuple):
    """How each node suits a request's labels: `EXCLUDED`, or a rank of which the lowest is best."""

    ranks: NDArray[np.int8]
    nodes_of_kind: dict[int, int]


class Layout:
    """Nodes with equal hardware are of one kind."""

    def __init__(self, nodes: Iterable[Node], columns: Columns) -> None:
        self.columns = columns
        self.nodes: list[Node] = []
        self.unusable: list[Node] = []
        for node in nodes:
            usable = node.spec.state == "ready"
            node.row = len(self.nodes) if usable else -1
            (self.nodes if usable else self.unusable).append(node)
        kinds: dict[Hardware, int] = {}
        self.kind_of = [kinds.setdefault(node.spec.hardware, len(kinds)) for node in self.nodes]
        self.kinds = list(kinds)
        self.empty_rooms = [empty_room(kind, columns) for kind in self.kinds]
        self.capacity = [0] * len(columns.names)
        for node in self.nodes:
            for name, amount in node.spec.hardware.resources:
                self.capacity[columns.index[name]] += amount
        self._matches: dict[tuple[Selector, Selector, bool], Match] = {}
        self._fits: WeakKeyDictionary[Shape, Fit] = WeakKeyDictionary()

    def fit(self, shape: Shape) -> "Fit":
        fit = self._fits.get(shape)
        if fit is None:
            fit = self._fits[shape] = Fit(self, shape.request)
        return fit

    def match(self, require: Selector, prefer: Selector, has_command: bool) -> Match:
        """A job without a command runs only on simulated nodes, and one with a command goes to those last."""
        key = require, prefer, has_command
        if key not in self._matches:
            if len(self._matches) >= _MOST_CACHED_MATCHES:
                self._matches.clear()
            simulated = self._simulated
            ranks = 2 * self._misses(prefer) + (simulated & has_command)
            ranks[(self._misses(require) > 0) | ~(simulated | has_command)] = EXCLUDED
            counts = np.bincount(np.array(self.kind_of, np.intp)[ranks != EXCLUDED]).tolist()
            self._matches[key] = Match(ranks, {kind: count for kind, count in enumerate(counts) if count})
        return self._matches[key]

    def _misses(self, selector: Selector) -> NDArray[np.int8]:
        misses = np.full(len(self.nodes), len(selector), np.int8)
        for key, values in selector:
            for value in values:
                misses[self._labelled.get((key, value), [])] -= 1
        return misses

    @cached_property
    def _simulated(self) -> NDArray[np.bool_]:
        return np.array([node.spec.simulated for node in self.nodes], np.bool_)

    @cached_property
    def _labelled(self) -> dict[tuple[str, str], list[int]]:
        rows = defaultdict(list)
        for node in self.nodes:
            for label in node.spec.labels.items():
                rows[label].append(node.row)
        return rows


class Fit:
    """How one shape lies on a layout. `uniform` is its footprint, if that is the same on every node."""

    def __init__(self, layout: Layout, request: Request) -> None:
        self._layout = layout
        self._request = request
        self._options: dict[int, tuple[Footprint, ...]] = {}
        self._holds: dict[int, bool] = {}
        self.match = layout.match(request.require, request.prefer, request.has_command)
        self.price_by_name = waiting_price(layout.kinds, request)
        index = layout.columns.index
        self.price: Charge = tuple((index[name], value) for name, value in self.price_by_name.items() if name in index)
        everywhere = self.options(0) if layout.kinds and not depends_on_node(layout.kinds, request) else ()
        self.uniform = everywhere[0] if everywhere else None

    def options(self, kind: int) -> tuple[Footprint, ...]:
        """Its footprints on a kind of node: in the pool, if it can go there, and then on dedicated cores."""
        if kind not in self._options:
            holdings = (holding_on(self._layout.kinds[kind], self._request, pooled) for pooled in (True, False))
            footprints = (self._layout.columns.footprint(holding) for holding in holdings if holding)
            self._options[kind] = tuple(filter(None, footprints))
        return self._options[kind]

    def options_on(self, node: Node) -> tuple[Footprint, ...]:
        """Nothing if the node is unusable or does not match."""
        if node.row < 0 or self.match.ranks[node.row] == EXCLUDED:
            return ()
        return (self.uniform,) if self.uniform else self.options(self._layout.kind_of[node.row])

    @cached_property
    def footprints(self) -> tuple[Footprint, ...]:
        """Every footprint that it could have."""
        if self.uniform:
            return (self.uniform,)
        return tuple(dict.fromkeys(option for kind in self.match.nodes_of_kind for option in self.options(kind)))

    @cached_property
    def cheapest(self) -> Charge:
        """What it is charged at the least, column by column."""
        charges = [dict(footprint.charge) for footprint in self.footprints]
        least = ((column, min(charge.get(column, 0) for charge in charges)) for column in (charges or [{}])[0])
        return tuple((column, amount) for column, amount in least if amount)

    def holds(self, replicas: int) -> bool:
        """Whether so many would fit the shard if it were empty."""
        if replicas not in self._holds:
            self._holds[replicas] = self.count_when_empty(replicas) >= replicas
        return self._holds[replicas]

    def count_when_empty(self, enough: int) -> int:
        count = 0
        for kind, nodes in self.match.nodes_of_kind.items():
            count += nodes * count_in(self.options(kind), *self._layout.empty_rooms[kind])
            if count >= enough:
                break
        return count


def count_in(options: tuple[Footprint, ...], free: list[int], devices: list[int]) -> int:
    """How many replicas fit in a node's room, the pool being filled first."""
    if len(options) < 2:
        return options[0].count_in(free, devices) if options else 0
    pooled, dedicated = options
    in_pool = pooled.count_in(free, devices)
    left = free.copy()
    for column, amount in pooled.take:
        left[column] -= amount * in_pool
    return min(in_pool + dedicated.count_in(left, devices), dedicated.count_on(devices))
