"""A scheduling session: one look at a shard at one moment, in which changes can be tried and undone.

It owns the three things that every rule needs, so that no caller has to refresh anything first:

- `shares`, which are those of the state as the session found it, however much is moved afterwards;
- `backlog`, which follows the tentative changes;
- the undo log. Leaving the `with` block undoes everything.

    with Session(state, now_ms) as session:
        before = session.savepoint()
        session.stop(victim)
        session.bind(session.charge(job, footprint), victim.node, victim.gpus)
        if not_good_enough:
            session.roll_back(before)

A session never commits. What it finds becomes a `Decision`, which the `Applier` checks again and applies.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Self, TypeVar

import numpy as np

from apportion_engine.fairshare import compute_shares
from apportion_engine.model.backlog import Backlog
from apportion_engine.model.columns import Footprint
from apportion_engine.model.entities import Allocation, Binding, Hold, Job, Node
from apportion_engine.model.layout import Access, ClassNodes
from apportion_engine.model.queues import Shares
from apportion_engine.model.reservations import access_of
from apportion_engine.model.state import State

T = TypeVar("T")

_FIRST_TENTATIVE_ID = 1 << 63


@dataclass(slots=True)
class _HoldBefore:
    job: Job
    hold: Hold | None


class Session:
    """While `nominates` is set, what it starts counts as nominated, and so cannot become a victim in its turn.

    Shares take time in a large tree, and plain placement often needs none. With `lazy_shares` they are computed when
    they are first read, which must then be before the first tentative change. `shares` overrides them.

    Inside `in_class`, it shows only the nodes and the shares of one GPU class.
    """

    def __init__(self, state: State, now_ms: int, *, lazy_shares: bool = False, shares: Shares | None = None) -> None:
        self.state, self.layout, self.now_ms = state, state.layout, now_ms
        self.nominates = False
        self.gpu_class: str | None = None
        self.work = 0  # In steps of a few microseconds. Each tentative change is one, and the searches add theirs.
        self.evicted_for: set[tuple[int, int]] = set()  # What `Damping` will note of the evictions decided so far.
        self._ids = count(_FIRST_TENTATIVE_ID)
        self._undo_log: list[tuple[Allocation, int] | _HoldBefore] = []
        self._shares = shares or (state.cached_shares if lazy_shares else self._current_shares())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.roll_back(0)

    @property
    def shares(self) -> Shares:
        return self.shares_in(self.gpu_class)

    def shares_in(self, gpu_class: str | None) -> Shares:
        """Of a class, or with None of the whole shard."""
        if self._shares is None:
            self._shares = self._current_shares()
        return (self._shares[self.state.tree.root].by_class or {})[gpu_class] if gpu_class else self._shares

    def divide_again(self) -> None:
        """Take the shares of the state as it now stands, as the next round would. Only a dry run needs that."""
        self._shares = compute_shares(self.state)

    @contextmanager
    def in_class(self, gpu_class: str | None) -> Iterator[None]:
        before, self.gpu_class = self.gpu_class, gpu_class
        try:
            yield
        finally:
            self.gpu_class = before

    def in_each(self, gpu_classes: Iterable[str | None], ask: Callable[[], T]) -> Iterator[T]:
        """The answer in each of these classes, lazily."""
        for gpu_class in gpu_classes:
            with self.in_class(gpu_class):
                answer = ask()
            yield answer

    @property
    def backlog(self) -> Backlog:
        return self.state.backlog

    def access(self, job: Job, begin_ms: int | None = None) -> Access:
        """What reservations and the session's class mean for a replica that would start at that time, or else now."""
        access = access_of(self.state, job, self.now_ms if begin_ms is None else begin_ms)
        return access._replace(other_classes=self.other_classes) if self.gpu_class else access

    @property
    def other_classes(self) -> tuple[ClassNodes, ...]:
        return (ClassNodes(frozenset((self.gpu_class,)), all_but=True),) if self.gpu_class else ()

    def closed_to(self, job: Job, begin_ms: int | None = None) -> frozenset[Node]:
        """The nodes that `access` keeps it from starting on."""
        return self.layout.reserved.nodes(self.access(job, begin_ms).barred)

    def ranks(self, job: Job) -> np.ndarray:
        """`Fit.ranks`, with the reservations."""
        return self.layout.reserved.ranks(self.layout.fit(job.shape).ranks, self.access(job))

    def savepoint(self) -> int:
        return len(self._undo_log)

    def roll_back(self, savepoint: int) -> None:
        state, undo_log = self.state, self._undo_log
        while len(undo_log) > savepoint:
            entry = undo_log.pop()
            if isinstance(entry, _HoldBefore):
                state.set_hold(entry.job, entry.hold)
                continue
            allocation, sign = entry
            state.charge(allocation, -sign)
            if hasattr(allocation, "node"):
                state.bind(allocation, -sign)

    def charge(self, job: Job, footprint: Footprint, replica: int | None = None) -> Allocation:
        """Charge a tentative allocation to the job's queues. `bind` gives it its node later."""
        replica = next(job.idle_replicas()) if replica is None else replica
        allocation = Allocation(next(self._ids), job, replica, footprint, self.now_ms, self.nominates)
        self.state.set_end(allocation)
        self._undo_log.append((allocation, 1))
        self.work += 1
        self.state.charge(allocation, 1)
        return allocation

    def bind(self, allocation: Allocation, node: Node, gpus: tuple[int, ...]) -> Allocation:
        allocation.node, allocation.gpus = node, gpus
        self.state.bind(allocation, 1)
        return allocation

    def start(self, job: Job, replicas: list[int], bindings: list[Binding]) -> list[Allocation]:
        return [
            self.bind(self.charge(job, footprint, replica), node, gpus)
            for replica, (node, footprint, gpus) in zip(replicas, bindings, strict=True)
        ]

    def stop(self, allocation: Allocation) -> None:
        self._count(allocation, -1)

    def stop_all(self, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            self._count(allocation, -1)

    def resume(self, allocation: Allocation) -> None:
        """Put an allocation that was stopped or rolled back on its node again."""
        self._count(allocation, 1)

    def set_hold(self, job: Job, hold: Hold) -> None:
        self._undo_log.append(_HoldBefore(job, self.state.holds.get(job)))
        self.state.set_hold(job, hold)

    def lift_hold(self, job: Job) -> None:
        self._undo_log.append(_HoldBefore(job, self.state.holds.get(job)))
        self.state.set_hold(job, None)

    def _count(self, allocation: Allocation, sign: int) -> None:
        self._undo_log.append((allocation, sign))
        self.work += 1
        self.state.charge(allocation, sign)
        self.state.bind(allocation, sign)

    def _current_shares(self) -> Shares:
        if self.state.cached_shares is None:
            assert not self._undo_log, "lazy shares were first read after a tentative change"
            self.state.cached_shares = compute_shares(self.state)
        return self.state.cached_shares
