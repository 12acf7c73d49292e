"""Resources as columns of integer vectors, and what one replica takes of each.

Every shard has the columns GPU, CPU, MEMORY and POOL (the CPU that shared pools may book). Any other resource, such as
`disk` or `fpga`, gets the next column when a node or a queue first names it. GPUs and CPUs are in thousandths, so a
node with 8 GPUs and 64 threads starts with `[8000, 64000, ...]` free.
"""

from collections.abc import Iterable
from operator import le
from weakref import WeakValueDictionary

from apportion import amounts
from apportion_engine.records.values import PART_SHIFT, WHOLE_GPU, AllocatedResources

GPU, CPU, MEMORY, POOL = range(4)
UNBOUNDED = 1 << 120

Charge = tuple[tuple[int, int], ...]
"""Amounts as (column, amount) pairs, without zeros. Two GPUs are `((GPU, 2000),)`."""


class Footprint:
    """One replica's allocated resources, in columns.

    `charge` counts against its queue, and `on_node` against its node. They differ only in a shared CPU pool: 2 threads
    in a pool that is overcommitted 4 times book 2 of the node's POOL, and cost the queue 0.5 CPU.

    `gpu` is its GPUs in all, in thousandths. `per_device` is what it takes of each device that it uses, in parts.
    `extra_parts` is what a share of GPU memory takes beyond its whole thousandths.
    """

    __slots__ = ("__weakref__", "charge", "extra_parts", "gpu", "is_pooled", "on_node", "per_device", "resources")

    def __init__(self, resources: AllocatedResources, charge: Charge) -> None:
        self.resources, self.is_pooled = resources, resources.pool is not None
        self.charge = self.on_node = charge
        if resources.pool is not None:
            booked = [(column, amount) for column, amount in (*charge, (POOL, resources.pool)) if column != CPU]
            self.on_node = tuple((column, amount) for column, amount in booked if amount)
        self.gpu, self.extra_parts = dict(charge).get(GPU, 0), resources.extra_parts
        self.per_device = (min(self.gpu, amounts.MILLI) << PART_SHIFT) + resources.extra_parts

    @property
    def devices(self) -> int:
        return -(-self.gpu // amounts.MILLI)

    def count_in(self, free: list[int], devices: list[int]) -> int:
        """How many such replicas fit in these free resources."""
        count = UNBOUNDED
        for column, amount in self.on_node:
            if free[column] < amount:
                return 0
            if free[column] < amount * count:
                count = free[column] // amount
        return min(count, self.count_on(devices))

    def count_on(self, devices: list[int]) -> int:
        """How many such replicas fit on GPUs with this much left of each."""
        if self.per_device == WHOLE_GPU:
            return devices.count(WHOLE_GPU) * amounts.MILLI // self.gpu
        return sum(left // self.per_device for left in devices if left > 0) if self.per_device else UNBOUNDED


class Columns:
    """The resources that a shard's nodes and queues name. A column, once added, stays."""

    def __init__(self) -> None:
        self.names = [amounts.GPU, amounts.CPU, amounts.MEMORY, "cpu pool"]
        self.index = {name: column for column, name in enumerate(self.names)}
        self._footprints: WeakValueDictionary[AllocatedResources, Footprint] = WeakValueDictionary()

    @property
    def resources(self) -> list[str]:
        """The names that users know, which is all but POOL's."""
        return self.names[:POOL] + self.names[POOL + 1 :]

    def add(self, names: Iterable[str]) -> int:
        """Returns how many were new."""
        before = len(self.names)
        for name in names:
            if self.index.setdefault(name, len(self.names)) == len(self.names):
                self.names.append(name)
        return len(self.names) - before

    def footprint(self, resources: AllocatedResources) -> Footprint | None:
        """Equal resources get the same object. None if one of them has no column."""
        footprint = self._footprints.get(resources)
        if footprint is None and all(name in self.index for name, _ in resources.amounts):
            charge = tuple((self.index[name], amount) for name, amount in resources.amounts)
            footprint = self._footprints[resources] = Footprint(resources, charge)
        return footprint

    def name_in_class(self, column: int, gpu_class: str | None) -> str:
        """Such as "gpu" or "h100 gpu"."""
        return f"{gpu_class} {self.names[column]}" if gpu_class else self.names[column]

    def show(self, column: int, amount: int) -> str:
        """An amount as people write it, such as "0.5" or "16Gi"."""
        return "unlimited" if amount >= UNBOUNDED else amounts.show(self.names[column], amount)


def plus(vector: list[int], charge: Charge, times: int = 1) -> list[int]:
    result = vector.copy()
    for column, amount in charge:
        result[column] += amount * times
    return result


def total(charges: Iterable[Charge]) -> Charge:
    sums: dict[int, int] = {}
    for charge in charges:
        for column, amount in charge:
            sums[column] = sums.get(column, 0) + amount
    return tuple(sums.items())


def within(vector: list[int], bound: list[int]) -> bool:
    """Whether every resource is at or below its bound."""
    return all(map(le, vector, bound))
