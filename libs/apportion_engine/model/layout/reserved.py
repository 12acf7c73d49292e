"""The nodes of reservations and of GPU classes, and what they mean for one job's choice of nodes."""

from typing import NamedTuple

import numpy as np

from apportion_engine.arrays import Flags
from apportion_engine.model.entities import Node
from apportion_engine.model.layout.matches import EXCLUDED, WORST_RANK, Wanted
from apportion_engine.model.layout.node_table import NodeTable
from apportion_engine.records.values import ReservationSpec

Reservations = tuple[ReservationSpec, ...]
_MAX_REMEMBERED = 1024


class ClassNodes(NamedTuple):
    """The nodes of these classes or, with `all_but`, every other node."""

    classes: frozenset[str]
    all_but: bool = False


Fences = tuple[ReservationSpec | ClassNodes, ...]
"""Sets of nodes."""


class Access(NamedTuple):
    """The reservations whose nodes a job takes first, those that it takes last, and those that it may not use.

    `other_classes` are the nodes that it does not use because it is being tried in certain classes.
    """

    own: Reservations = ()
    last_resort: Reservations = ()
    closed: Reservations = ()
    other_classes: tuple[ClassNodes, ...] = ()

    @property
    def barred(self) -> Fences:
        return self.closed + self.other_classes


OPEN = Access()


class ReservedNodes:
    """It follows the nodes' changes. A node's state plays no part."""

    def __init__(self, table: NodeTable) -> None:
        self._table, self._version = table, -1
        self._known: dict[Fences, tuple[Flags, frozenset[Node]]] = {}

    def rows(self, reservations: Fences) -> Flags:
        """By row of the layout: whether the node is in any of these."""
        return self._find(reservations)[0]

    def nodes(self, reservations: Fences) -> frozenset[Node]:
        return self._find(reservations)[1] if reservations else frozenset()

    def ranks(self, by_labels: np.ndarray, access: Access) -> np.ndarray:
        """A shape's ranks, with the reservations counting for more than its `prefer`."""
        if access == OPEN:
            return by_labels
        tier = np.where(self.rows(access.last_resort), 2, ~self.rows(access.own))
        is_excluded = (by_labels == EXCLUDED) | self.rows(access.barred)
        return np.where(is_excluded, EXCLUDED, by_labels + tier * (WORST_RANK + 1)).astype(np.int8)

    def _find(self, reservations: Fences) -> tuple[Flags, frozenset[Node]]:
        table = self._table
        if self._version != table.version or len(self._known) > _MAX_REMEMBERED:
            self._version, self._known = table.version, {}
        if reservations not in self._known:
            rows = np.zeros(len(table.rows), np.bool_)
            for each in reservations:
                rows |= self.rows((each,)) if reservations[1:] else self._rows_of(each)
            nodes = (table.rows[row] for row in rows.nonzero()[0].tolist())
            self._known[reservations] = rows, frozenset(it for it in nodes if table.row_of(it) is not None)
        return self._known[reservations]

    def _rows_of(self, reservation: ReservationSpec | ClassNodes) -> Flags:
        table = self._table
        if isinstance(reservation, ClassNodes):
            classes, all_but = reservation
            return np.array([(node.gpu_class in classes) != all_but for node in table.rows], np.bool_)
        names = set(reservation.nodes)
        match = table.matches.number(Wanted(reservation.require, (), has_command=True))
        rows: Flags = table.matches.ranks[match, : len(table.rows)] != EXCLUDED
        return rows & np.array([node.name in names for node in table.rows], np.bool_) if names else rows
