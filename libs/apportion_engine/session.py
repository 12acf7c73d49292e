"""Trial moves on a state, through one journal that undoes them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import Self

from apportion_engine.model.columns import Footprint
from apportion_engine.model.decisions import Seat
from apportion_engine.model.jobs import Allocation, Hold, Job, Place
from apportion_engine.model.nodes import Node
from apportion_engine.model.state import State

FIRST_TRIAL_ID = 1 << 63


@dataclass(slots=True)
class _HoldBefore:
    job: Job
    hold: Hold | None


class Trial:
    """A context that leaves the state as it found it. What it starts counts as reserved while `reserving` is set."""

    def __init__(self, state: State, now_ms: int) -> None:
        self.state = state
        self.now_ms = now_ms
        self.reserving = False
        self._ids = count(FIRST_TRIAL_ID)
        self._journal: list[tuple[Allocation, int] | _HoldBefore] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.roll_back(0)

    def mark(self) -> int:
        return len(self._journal)

    def roll_back(self, mark: int) -> None:
        state, journal = self.state, self._journal
        while len(journal) > mark:
            entry = journal.pop()
            if isinstance(entry, _HoldBefore):
                state.set_hold(entry.job, entry.hold)
                continue
            allocation, sign = entry
            state.charge(allocation, -sign)
            if hasattr(allocation, "node"):
                state.seat(allocation, -sign)

    def charge(self, job: Job, footprint: Footprint, replica: int | None = None) -> Allocation:
        """Start a replica in the books of its queues. It has no node until `seat` gives it one."""
        replica = next(job.idle_replicas()) if replica is None else replica
        allocation = Allocation(next(self._ids), job, replica, footprint, self.now_ms, self.reserving)
        self._journal.append((allocation, 1))
        self.state.charge(allocation, 1)
        return allocation

    def seat(self, allocation: Allocation, node: Node, gpus: tuple[int, ...]) -> Allocation:
        allocation.node, allocation.gpus = node, gpus
        self.state.seat(allocation, 1)
        return allocation

    def stop(self, allocation: Allocation) -> None:
        self._move(allocation, -1)

    def stop_all(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            self._move(allocation, -1)

    def resume(self, allocation: Allocation) -> None:
        self._move(allocation, 1)

    def hold(self, job: Job, places: list[Place]) -> None:
        self._journal.append(_HoldBefore(job, self.state.holds.get(job)))
        self.state.set_hold(job, Hold(places, self.now_ms))

    def lift(self, job: Job) -> None:
        self._journal.append(_HoldBefore(job, self.state.holds.get(job)))
        self.state.set_hold(job, None)

    def _move(self, allocation: Allocation, sign: int) -> None:
        self._journal.append((allocation, sign))
        self.state.charge(allocation, sign)
        self.state.seat(allocation, sign)


def seat_of(allocation: Allocation) -> Seat:
    return Seat(allocation.node.name, allocation.gpus, allocation.footprint.holding.pool is not None)
