"""Where one shape could run, and what a replica would take there."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from apportion_engine.arrays import Flags
from apportion_engine.model.columns import GPU, Charge, Footprint
from apportion_engine.model.entities import Node
from apportion_engine.model.layout.matches import EXCLUDED
from apportion_engine.model.layout.node_table import NodeTable
from apportion_engine.model.layout.request_rows import MANY, Resolved
from apportion_engine.model.requests import Offers, estimate_extra_parts, estimate_request, resolve_request
from apportion_engine.model.shapes import Shape
from apportion_engine.records.values import AllocatedResources

POOLED, DEDICATED = range(2)
"""A replica has up to two *options* on a kind of node, and takes the first that fits."""


class Cost(NamedTuple):
    """What a replica counts as against its queues. See `Footprint`."""

    charge: Charge
    extra_parts: int


class Resolver(Protocol):
    def count_when_empty(self, fit: "Fit", enough: int) -> int: ...

    def resolve_on_kinds(self, fit: "Fit") -> Resolved: ...


class Fit:
    """It lasts as long as its shape, and follows the nodes' changes. `row` is its place in `Layout.requests`."""

    __slots__ = (
        "_costs",
        "_costs_version",
        "_fits_up_to",
        "_never_fits_from",
        "_nodes",
        "_options",
        "_resolver",
        "_uniform",
        "_uniform_for",
        "estimate",
        "estimate_by_name",
        "extra_parts",
        "match",
        "row",
        "shape",
    )

    def __init__(self, nodes: NodeTable, resolver: Resolver, shape: Shape, row: int, match: int) -> None:
        self._nodes, self._resolver, self.shape, self.row, self.match = nodes, resolver, shape, row, match
        self._options: dict[int, tuple[Footprint, ...]] | None = None
        self._uniform: Footprint | None = None
        self._uniform_for: Offers | None = None
        self._costs: tuple[Cost, Cost] | None = None
        self._costs_version = -1
        self.forget_count()
        self.update_estimate()

    def update_estimate(self) -> None:
        offers, request, index = self._nodes.offers, self.shape.request, self._nodes.columns.index
        self.estimate_by_name = estimate_request(offers, request)
        self.extra_parts = estimate_extra_parts(offers, request)
        self.estimate: Charge = tuple(
            [(index[name], it) for name, it in self.estimate_by_name.items() if name in index]
        )

    def forget_count(self) -> None:
        self._fits_up_to, self._never_fits_from = 0, MANY

    @property
    def uniform(self) -> Footprint | None:
        """Its footprint if that is the same on every node, as for `gpu: 1`. It is None for `gpu: 50%`."""
        if self._uniform_for is not (offers := self._nodes.offers):
            self._uniform_for, self._uniform = offers, None
            if not (
                self.shape.varying or any(name in offers.not_everywhere for name, _ in self.shape.request.defaults)
            ):
                resources = AllocatedResources(tuple(sorted(self.estimate_by_name.items())))
                self._uniform = self._nodes.columns.footprint(resources)
        return self._uniform

    @property
    def ranks(self) -> np.ndarray:
        """By row of the layout: `EXCLUDED`, or how well the node's labels suit it, the lowest best."""
        return self._nodes.ranks(self.match)

    def options(self, kind: int) -> tuple[Footprint, ...]:
        """Its footprints on a kind of node: in the shared pool, if it can go there, and then on dedicated cores."""
        self._options = self._options or {}
        if kind not in self._options:
            hardware, request = self._nodes.kinds[kind], self.shape.request
            resolved = (resolve_request(hardware, request, pooled) for pooled in (True, False))
            self._options[kind] = tuple(filter(None, map(self._nodes.columns.footprint, filter(None, resolved))))
        return self._options[kind]

    def options_on(self, node: Node) -> tuple[Footprint, ...]:
        """Empty if the node is unusable, or its labels do not match."""
        nodes = self._nodes
        if node.spec.state != "ready" or nodes.matches.ranks.item(self.match, node.row) == EXCLUDED:
            return ()
        return (uniform,) if (uniform := self.uniform) else self.options(nodes.kind_of.item(node.row))

    def on_kinds(self) -> Resolved:
        """Its options on every kind, as [kind, option]. Only those on nodes that it could use are `possible`."""
        return self._resolver.resolve_on_kinds(self)

    @property
    def least(self) -> Cost:
        """The least that a replica is charged on any node, column by column."""
        return self._least_and_most()[0]

    @property
    def most(self) -> Cost:
        return self._least_and_most()[1]

    def could_ever_fit(self, replicas: int) -> bool:
        """Whether so many replicas would fit if the shard were empty."""
        if self._fits_up_to < replicas < self._never_fits_from:
            if self.count_when_empty(replicas) >= replicas:
                self._fits_up_to = replicas
            else:
                self._never_fits_from = replicas
        return replicas <= self._fits_up_to

    def count_when_empty(self, enough: int) -> int:
        """How many replicas the empty shard fits. It stops counting once there are `enough`."""
        return self._resolver.count_when_empty(self, enough)

    def _least_and_most(self) -> tuple[Cost, Cost]:
        if self._costs is None or self._costs_version != self._nodes.version:
            self._costs_version = self._nodes.version
            if uniform := self.uniform:
                self._costs = (Cost(uniform.charge, 0),) * 2
            else:
                self._costs = _extreme(self.on_kinds(), np.min), _extreme(self.on_kinds(), np.max)
        return self._costs


def _extreme(resolved: Resolved, pick: Callable[..., Any]) -> Cost:
    possible: Flags = resolved.possible
    if not possible.any():
        return Cost((), 0)
    charges = resolved.charge[possible]
    amounts = pick(charges, axis=0).tolist()
    extra_parts = int(pick(resolved.extra_parts[possible][charges[:, GPU] == amounts[GPU]]))
    return Cost(tuple((column, amount) for column, amount in enumerate(amounts) if amount), extra_parts)
