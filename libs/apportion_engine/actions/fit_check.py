"""A quick count of whether a job's increment would fit if some victims were gone. It changes nothing in the state.

For each node that a victim is on, it keeps a copy of the free resources and the number of replicas that fit there. So
taking or putting back a victim costs only that victim's nodes.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

from apportion_engine.model.columns import GPU, Footprint
from apportion_engine.model.entities import Job, Node
from apportion_engine.model.free_resources import count_in, shift
from apportion_engine.policy.admission import excess_over_limits
from apportion_engine.policy.scenario import VictimGroup
from apportion_engine.records.values import PART_SHIFT
from apportion_engine.session import Session


class FitCheck:
    """Exact if the job's charge is the same on every node. Otherwise it assumes the lowest, and may say yes wrongly.

    A node is copied when its first victim is taken, so that victim must not be stopped in the session at that moment.
    """

    def __init__(self, session: Session, job: Job, fit_already: Counter[Node]) -> None:
        fit = session.layout.fit(job.shape)
        self._fit, self._increment, self._closed = fit, job.increment, session.closed_to(job)
        self._count_on: dict[Node, int] = dict(fit_already)
        self._count = fit_already.total()
        self._copies: dict[Node, tuple[tuple[Footprint, ...], list[int], list[int]]] = {}
        self._over_limit = excess_over_limits(job, fit.least, session.gpu_class)

    @classmethod
    def over_all_nodes(cls, session: Session, job: Job) -> Self:
        """For a small shard. A large one asks its scorer what fits already."""
        fit, closed = session.layout.fit(job.shape), session.closed_to(job)
        nodes = (node for node in session.layout.nodes if node not in closed)
        return cls(session, job, Counter({it: count_in(fit.options_on(it), it.free, it.devices) for it in nodes}))

    @property
    def is_over_a_limit(self) -> bool:
        """Whether it needs victims for that too, which may be on any node."""
        return bool(self._over_limit)

    @property
    def fits(self) -> bool:
        return self._count >= self._increment and not (self._over_limit and max(self._over_limit.values()) > 0)

    def take(self, victim: VictimGroup, sign: int = 1) -> None:
        """Count a victim as gone, or with -1 as back."""
        for allocation in victim.allocations:
            node = allocation.node
            copy = self._copies.get(node)
            if copy is None:
                options = () if node in self._closed else self._fit.options_on(node)
                copy = self._copies[node] = options, node.free.copy(), node.devices.copy()
            options, free, devices = copy
            shift(free, devices, allocation.footprint, allocation.gpus, sign)
            count = count_in(options, free, devices)
            self._count += count - self._count_on.get(node, 0)
            self._count_on[node] = count
        if self._over_limit:
            extra_parts = sum(each.footprint.extra_parts for each in victim.allocations)
            freed = [
                (it, (amount << PART_SHIFT) + extra_parts if it == GPU else amount) for it, amount in victim.charge
            ]
            for queue in victim.job.queue.path:
                for column, amount in freed:
                    if (queue, column) in self._over_limit:
                        self._over_limit[queue, column] -= sign * amount

    def take_all(self, victims: Iterable[VictimGroup]) -> None:
        for victim in victims:
            self.take(victim)

    def put_back_all(self, victims: Iterable[VictimGroup]) -> None:
        for victim in victims:
            self.take(victim, -1)

    def put_back_if_spare(self, victim: VictimGroup) -> bool:
        """Put a victim back if the increment still fits then, and return whether it did."""
        self.take(victim, -1)
        if self.fits:
            return True
        self.take(victim)
        return False

    def would_fit(self, victims: Sequence[VictimGroup]) -> bool:
        self.take_all(victims)
        fits = self.fits
        self.put_back_all(victims)
        return fits
