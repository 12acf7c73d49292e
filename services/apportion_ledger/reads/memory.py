"""Reads of the ledger's state. A quick one runs between two batches, and any other in a forked copy.

    await reader.read(count_nodes, cost=Cost(node=1))   # Calls `count_nodes(memory)`.

A fork stops the ledger while its page tables are copied, so forks are kept rare. Reads that wait together share one
copy, a copy is used again until the state changes, and each fork is followed by a pause many times as long as it took.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from apportion.errors import UnavailableError
from apportion_ledger.commit_loop import CommitLoop
from apportion_ledger.events.replication_log import ReplicationLog
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.reads.fork import ForkedCopy

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
_log = logging.getLogger(__name__)
MAX_QUICK_US = 3000  # About what a fork costs a small ledger.
_PAUSE_PER_FORK_SECOND = 25
_CLOSE_IDLE_COPY_AFTER_S = 2
_NO_RESULT = object()


class Memory(NamedTuple):
    """What a read is given."""

    ledger: Ledger
    log: ReplicationLog


class Cost(NamedTuple):
    """Roughly how many microseconds a read takes: once, and for each thing of a kind that the ledger has."""

    once: float = 0
    queue: float = 0
    node: float = 0
    job: float = 0
    pending_group: float = 0
    allocation: float = 0
    reservation: float = 0

    def estimate_us(self, ledger: Ledger) -> float:
        total = self.once + self.reservation * len(ledger.reservations.by_name)
        for applier in ledger.catalog.appliers.values():
            state = applier.state
            total += self.queue * len(state.tree.by_name) + self.node * len(state.nodes)
            total += self.job * len(state.jobs) + self.allocation * len(state.allocations)
            if self.pending_group and total <= MAX_QUICK_US:  # Counting them takes time too.
                total += self.pending_group * sum(map(len, state.backlog.by_leaf.values()))
        return total


class MemoryReader:
    """It has at most one forked copy, which serves its reads in the order of their arrival."""

    def __init__(self, commit_loop: CommitLoop, memory: Memory, max_quick_us: float = MAX_QUICK_US) -> None:
        self._commit_loop, self._memory, self._max_quick_us = commit_loop, memory, max_quick_us
        self._turn = asyncio.Lock()
        self._copy: ForkedCopy | None = None
        self._copy_version = -1
        self._shared_results: dict[Hashable, Any] = {}  # From the present copy.
        self._next_fork_s = 0.0
        self._idle_timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    def is_quick(self, cost: Cost) -> bool:
        return cost.estimate_us(self._memory.ledger) <= self._max_quick_us

    async def read(
        self, look: Callable[[Memory, *Arguments], T], *arguments: *Arguments, cost: Cost, shared: bool = False
    ) -> T:
        """`look` must be a function of a module, so that it can be pickled, and must not change the state.

        With `shared`, equal reads of one copy are computed once, and all get the same object.
        """

        def look_here() -> T:
            return look(self._memory, *arguments)

        def look_if_quick() -> tuple[int, Any]:
            return self._commit_loop.version, look_here() if self.is_quick(cost) else _NO_RESULT

        result: T
        version, result = await self._commit_loop.read(look_if_quick)
        if result is not _NO_RESULT:
            return result
        async with self._turn:
            if self._idle_timer:
                self._idle_timer.cancel()
            try:
                copy = await self._copy_as_new_as(version)
                if copy is None:
                    return await self._commit_loop.read(look_here)
                if not shared:
                    result = await copy.call(look, *arguments)
                elif (result := self._shared_results.get((look, arguments), _NO_RESULT)) is _NO_RESULT:
                    result = self._shared_results[look, arguments] = await copy.call(look, *arguments)
                return result
            finally:
                self._idle_timer = asyncio.get_running_loop().call_later(_CLOSE_IDLE_COPY_AFTER_S, self._close_copy)

    def close(self) -> None:
        self._is_closed = True
        self._close_copy()

    async def _copy_as_new_as(self, version: int) -> ForkedCopy | None:
        """None if the system refuses to fork. The read then delays commits, since proposers cannot start without it."""
        if self._copy is None or self._copy.is_closed or self._copy_version < version:
            self._close_copy()
            await asyncio.sleep(self._next_fork_s - time.perf_counter())
            await self._commit_loop.read(self._fork)
        return self._copy

    def _fork(self) -> None:
        if self._is_closed:
            raise UnavailableError("the ledger is starting again; try again")
        started_s, cpu_before_s = time.perf_counter(), time.thread_time()
        try:
            self._copy, self._copy_version = ForkedCopy(self._memory), self._commit_loop.version
        except OSError as error:
            _log.warning("cannot fork (%s), so commits wait for a large read", error)
        self._next_fork_s = started_s + _PAUSE_PER_FORK_SECOND * (time.thread_time() - cpu_before_s)

    def _close_copy(self) -> None:
        if self._copy:
            self._copy.close()
        self._copy, self._shared_results = None, {}
