"""Resources as columns, and what a replica takes of each."""

from collections.abc import Iterable
from weakref import WeakValueDictionary

from apportion import amounts
from apportion_engine.model.changes import Holding

GPU, CPU, MEMORY, POOL = range(4)
UNBOUNDED = 1 << 120

Charge = tuple[tuple[int, int], ...]
"""(column, amount) pairs, without zeros."""


class Footprint:
    """A holding in columns: `charge` goes to the queue, and `take` comes out of the node. They differ in a pool."""

    __slots__ = ("__weakref__", "charge", "gpu", "holding", "share", "take")

    def __init__(self, holding: Holding, charge: Charge) -> None:
        self.holding = holding
        self.charge = self.take = charge
        if holding.pool is not None:
            booked = [(column, amount) for column, amount in (*charge, (POOL, holding.pool)) if column != CPU]
            self.take = tuple((column, amount) for column, amount in booked if amount)
        self.gpu = dict(charge).get(GPU, 0)
        self.share = min(self.gpu, amounts.MILLI)

    @property
    def devices(self) -> int:
        return -(-self.gpu // amounts.MILLI)

    def count_in(self, free: list[int], devices: list[int]) -> int:
        """How many replicas fit in this room."""
        count = UNBOUNDED
        for column, amount in self.take:
            if free[column] < amount:
                return 0
            if free[column] < amount * count:
                count = free[column] // amount
        return min(count, self.count_on(devices))

    def count_on(self, devices: list[int]) -> int:
        if self.share == amounts.MILLI:
            return devices.count(amounts.MILLI) * amounts.MILLI // self.gpu
        return sum(left // self.share for left in devices if left > 0) if self.share else UNBOUNDED


class Columns:
    """The resources that a shard's nodes and queues name. A column, once added, stays."""

    def __init__(self) -> None:
        self.names = [amounts.GPU, amounts.CPU, amounts.MEMORY, "cpu pool"]
        self.index = {name: column for column, name in enumerate(self.names)}
        self._footprints: WeakValueDictionary[Holding, Footprint] = WeakValueDictionary()

    def add(self, names: Iterable[str]) -> int:
        """Returns how many were new."""
        before = len(self.names)
        for name in names:
            if self.index.setdefault(name, len(self.names)) == len(self.names):
                self.names.append(name)
        return len(self.names) - before

    def footprint(self, holding: Holding) -> Footprint | None:
        """None if a resource has no column."""
        footprint = self._footprints.get(holding)
        if footprint is None and all(name in self.index for name, _ in holding.amounts):
            charge = tuple((self.index[name], amount) for name, amount in holding.amounts)
            footprint = self._footprints[holding] = Footprint(holding, charge)
        return footprint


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
