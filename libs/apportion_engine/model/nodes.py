"""A node and the room that is left on it.

`free` and `devices` are the room that there will be: reservations and holds are taken out, and stopping replicas are
already given back, unless they are overdue. Every scheduling rule works on that. Only starting a process needs the room
that there is now.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from apportion.amounts import MILLI
from apportion_engine.model.changes import Hardware, NodeSet
from apportion_engine.model.columns import CPU, GPU, POOL, Columns, Footprint

if TYPE_CHECKING:
    from apportion_engine.model.jobs import Allocation, Job

Room = tuple[list[int], list[int]]
"""What is free in each column, and on each device."""


class Node:
    __slots__ = ("allocations", "devices", "free", "holds", "name", "overdue", "row", "spec", "stopping")

    def __init__(self, spec: NodeSet, columns: Columns) -> None:
        self.name = spec.name
        self.allocations: set[Allocation] = set()
        self.stopping: set[Allocation] = set()
        self.overdue: frozenset[Allocation] = frozenset()  # Of those that are stopping.
        self.holds: dict[Job, list[tuple[Footprint, tuple[int, ...]]]] = {}
        self.row = -1  # Its place in the layout, if it is usable.
        self.update(spec, columns)

    def update(self, spec: NodeSet, columns: Columns) -> None:
        """A node that shrinks below its load keeps its books, with less than nothing free."""
        self.spec = spec
        self.free, self.devices = empty_room(spec.hardware, columns)
        in_use = [device for allocation in self.allocations | self.stopping for device in allocation.gpus]
        self.devices += [0] * (max(in_use, default=-1) + 1 - len(self.devices))
        for allocation in self.allocations | self.overdue:
            shift(self.free, self.devices, allocation.footprint, allocation.gpus, -1)
        self._shift_holds(self.free, self.devices, -1)

    def has_room(self, footprint: Footprint, gpus: tuple[int, ...]) -> bool:
        for device in gpus:
            if self.devices[device] < footprint.share:
                return False
        return all(self.free[column] >= amount for column, amount in footprint.take)

    def room_now(self) -> Room:
        """What a new replica could start in at once, and keep."""
        if not self.stopping:
            return self.free, self.devices
        free, devices = self._unoccupied()
        return list(map(min, free, self.free)), list(map(min, devices, self.devices))

    def can_start(self, reserved: Iterable[Allocation]) -> bool:
        """Whether no stopping replica still stands in the way of these reservations."""
        if not self.stopping:
            return True
        free, devices = self._unoccupied()
        for allocation in reserved:
            shift(free, devices, allocation.footprint, allocation.gpus, -1)
            columns_left = (free[column] for column, _ in allocation.footprint.take)
            if any(left < 0 for left in (*columns_left, *(devices[device] for device in allocation.gpus))):
                return False
        return True

    def _unoccupied(self) -> Room:
        free, devices = self.free.copy(), self.devices.copy()
        for allocation in self.allocations:
            if allocation.reserved:
                shift(free, devices, allocation.footprint, allocation.gpus, 1)
        for allocation in self.stopping - self.overdue:
            shift(free, devices, allocation.footprint, allocation.gpus, -1)
        self._shift_holds(free, devices, 1)
        return free, devices

    def _shift_holds(self, free: list[int], devices: list[int], sign: int) -> None:
        for places in self.holds.values():
            for footprint, gpus in places:
                shift(free, devices, footprint, gpus, sign)


def empty_room(hardware: Hardware, columns: Columns) -> Room:
    free = [0] * len(columns.names)
    for name, amount in hardware.resources:
        free[columns.index[name]] = amount
    free[CPU] -= hardware.pool_cores
    free[POOL] = hardware.pool_cores * hardware.overcommit // MILLI
    devices = [MILLI] * (free[GPU] // MILLI)
    for device in hardware.failed_gpus:
        devices.insert(device, 0)
    return free, devices


def shift(free: list[int], devices: list[int], footprint: Footprint, gpus: tuple[int, ...], sign: int) -> None:
    """Give a replica's room back (1), or take it (-1)."""
    for column, amount in footprint.take:
        free[column] += sign * amount
    for device in gpus:
        devices[device] += sign * footprint.share
