"""A quick count of whether a step would fit with some units gone. It changes nothing in the state."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

from apportion_engine.model.columns import Footprint
from apportion_engine.model.jobs import Job
from apportion_engine.model.layout import Fit, Layout, count_in
from apportion_engine.model.nodes import Node, shift
from apportion_engine.policy.preemptor import Unit


class Clearing:
    """Exact where the charge is the same on every node. Elsewhere it takes limits at their mildest."""

    def __init__(self, job: Job, fit: Fit, fits_already: Counter[Node]) -> None:
        self._fit, self._step = fit, job.step
        self._counts: dict[Node, int] = dict(fits_already)
        self._count = fits_already.total()
        self._rooms: dict[Node, tuple[tuple[Footprint, ...], list[int], list[int]]] = {}
        self._over_limit = {
            (queue, column): over
            for queue in job.queue.path
            for column, amount in fit.cheapest
            if (over := queue.allocated[column] + amount * job.step - queue.limit[column]) > 0
        }
        self.is_over_limit = bool(self._over_limit)

    @classmethod
    def counted(cls, job: Job, layout: Layout) -> Self:
        """Looks at every node, where a large shard would ask its scorer."""
        fit = layout.fit(job.shape)
        counts = {node: count_in(fit.options_on(node), node.free, node.devices) for node in layout.nodes}
        return cls(job, fit, Counter(counts))

    @property
    def fits(self) -> bool:
        return self._count >= self._step and not (self.is_over_limit and max(self._over_limit.values()) > 0)

    def take(self, unit: Unit, sign: int = 1) -> None:
        """Count a unit as gone, or with -1 as back. A node's first unit must be taken while the state has it."""
        for allocation in unit.allocations:
            node = allocation.node
            room = self._rooms.get(node)
            if room is None:
                room = self._rooms[node] = self._fit.options_on(node), node.free.copy(), node.devices.copy()
            options, free, devices = room
            shift(free, devices, allocation.footprint, allocation.gpus, sign)
            count = count_in(options, free, devices)
            self._count += count - self._counts.get(node, 0)
            self._counts[node] = count
        if self.is_over_limit:
            for queue in unit.job.queue.path:
                for column, amount in unit.charge:
                    if (queue, column) in self._over_limit:
                        self._over_limit[queue, column] -= sign * amount

    def take_all(self, units: Iterable[Unit], sign: int = 1) -> None:
        for unit in units:
            self.take(unit, sign)

    def would_fit(self, units: Sequence[Unit]) -> bool:
        self.take_all(units)
        fits = self.fits
        self.take_all(units, -1)
        return fits

    def fits_without(self, unit: Unit) -> bool:
        """Put a taken unit back if the step can do without it."""
        self.take(unit, -1)
        if self.fits:
            return True
        self.take(unit)
        return False
