"""A shard's nodes as rows. Nodes with equal hardware are of one *kind*, on which a request resolves alike."""

from functools import cached_property

import numpy as np

from apportion.amounts import GPU_MEMORY
from apportion_engine.arrays import Flags, Ints, with_room
from apportion_engine.model.columns import CPU, GPU, POOL, Columns
from apportion_engine.model.entities import Node
from apportion_engine.model.free_resources import when_empty
from apportion_engine.model.layout.matches import EXCLUDED, Matches, Wanted
from apportion_engine.model.layout.request_rows import EMPTY, GPU_BYTES, KIND_FIELDS, OFFERED, OTHER, POOL_CORES
from apportion_engine.model.requests import Offers
from apportion_engine.records.changes import NodeSet
from apportion_engine.records.values import Hardware, Selector

_MAX_UNUSED = 64


class NodeTable:
    """A node keeps its row, whatever its state, and rows are in the order in which the nodes came.

    The arrays may be longer than `rows` and `kinds`. `version` counts the changes.
    """

    def __init__(self, columns: Columns) -> None:
        self.columns, self.width, self.version = columns, len(columns.names), 0
        self.rows: list[Node] = []  # Those that have been removed stay, and are not usable.
        self.is_usable, self.kind_of = np.zeros(1, np.bool_), np.zeros(1, np.int64)
        self.kinds: list[Hardware] = []
        self.kind_rows = np.zeros((1, KIND_FIELDS, self.width), np.int64)
        self.matches = Matches()
        self.capacity = [0] * self.width  # Of the usable nodes. A change makes a new list.
        self.offers = Offers(frozenset(), frozenset(), {}, 0)
        self._specs: dict[Node, NodeSet] = {}  # As each node was when its row was written.
        self._number_of_kind: dict[Hardware, int] = {}

    @cached_property
    def nodes(self) -> list[Node]:
        """The usable ones."""
        return [node for node, spec in self._specs.items() if spec.state == "ready"]

    @cached_property
    def unusable(self) -> list[Node]:
        return [node for node, spec in self._specs.items() if spec.state != "ready"]

    @property
    def is_mostly_unused(self) -> bool:
        """Whether so many nodes have left or changed their hardware that it should be built again."""
        return max(len(self.rows), len(self.kinds)) > 2 * len(self._specs) + _MAX_UNUSED

    def ranks(self, match: int) -> np.ndarray:
        """Each row's rank for a match, with the unusable nodes excluded."""
        rows = len(self.rows)
        return np.where(self.is_usable[:rows], self.matches.ranks[match, :rows], EXCLUDED)

    def with_labels(self, require: Selector) -> Flags:
        """By row: whether the node is usable, and has these labels."""
        has_them: Flags = self.ranks(self.matches.number(Wanted(require, (), True))) != EXCLUDED
        return has_them

    def kinds_among(self, rows: Flags) -> Ints:
        return np.flatnonzero(np.bincount(self.kind_of[: len(rows)][rows]))

    def most_offered(self, rows: Flags, shared_cpu: bool) -> dict[str, int]:
        """Of each resource that any of these nodes offers, the most that one replica could get on an empty one."""
        kinds = self.kind_rows[self.kinds_among(rows)].max(axis=0)
        if shared_cpu:
            kinds[EMPTY, CPU] = max(kinds[EMPTY, CPU], kinds[OTHER, POOL_CORES])
        by_name = zip(self.columns.names, kinds[EMPTY].tolist(), kinds[OFFERED], strict=True)
        return {name: most for name, most, offered in by_name if offered} | {GPU_MEMORY: int(kinds[OTHER, GPU_BYTES])}

    def row_of(self, node: Node) -> int | None:
        return node.row if node in self._specs else None

    def _write(self, node: Node, spec: NodeSet | None) -> None:
        """Without a spec, the node has been removed."""
        old = self._specs.get(node)
        if old is None:
            node.row = len(self.rows)
            self.rows.append(node)
            self.is_usable, self.kind_of = (
                with_room(self.is_usable, len(self.rows)),
                with_room(self.kind_of, len(self.rows)),
            )
        self.matches.set_node(node.row, old, spec)
        self.capacity = self.capacity.copy()
        for each, sign in ((old, -1), (spec, 1)):
            for name, amount in each.hardware.resources if each and each.state == "ready" else ():
                self.capacity[self.columns.index[name]] += sign * amount
        self.is_usable[node.row] = spec is not None and spec.state == "ready"
        if spec:
            self._specs[node], self.kind_of[node.row] = spec, self._kind(spec.hardware)
        else:
            del self._specs[node]

    def _sum_up(self) -> None:
        """Call it after the last `_write`."""
        self.version += 1
        vars(self).pop("nodes", None)
        vars(self).pop("unusable", None)
        kinds, names = self.kind_rows[self.kinds_among(self.is_usable[: len(self.rows)])], self.columns.names
        sizes, gpu_bytes = kinds[:, EMPTY], kinds[:, OTHER, GPU_BYTES]
        sizes[:, CPU] = np.where(sizes[:, CPU] > 0, sizes[:, CPU], kinds[:, OTHER, POOL_CORES])
        by_name = {name: sizes[:, it] for it, name in enumerate(names) if it != POOL} | {GPU_MEMORY: gpu_bytes}
        offering = dict(zip(names, kinds[:, OFFERED].sum(axis=0).tolist(), strict=True))
        offers = Offers(
            somewhere=frozenset(name for name, count in offering.items() if count),
            not_everywhere=frozenset(name for name, count in offering.items() if 0 < count < len(kinds)),
            smallest={name: int(it[it > 0].min()) for name, it in by_name.items() if it.any()},
            largest_gpu=int(gpu_bytes.max(initial=0)),
        )
        self.offers = self.offers if offers == self.offers else offers

    def _kind(self, hardware: Hardware) -> int:
        kind = self._number_of_kind.setdefault(hardware, len(self.kinds))
        if kind == len(self.kinds):
            self.kinds.append(hardware)
            empty, offered = when_empty(hardware, self.columns)[0], dict(hardware.resources)
            other = [hardware.gpu_memory if empty[GPU] else 0, hardware.pool_cores, hardware.overcommit]
            self.kind_rows = with_room(self.kind_rows, kind + 1)
            self.kind_rows[kind] = empty, [it in offered for it in self.columns.names], other + [0] * (self.width - 3)
        return kind
