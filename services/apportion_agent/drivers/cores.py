"""Which hardware threads each job runs on.

The pool has threads of its own. A dedicated job gets one for each whole CPU that it asks for. With a fraction it also
*floats* on those that nobody owns, and since the books never exceed the offer, there are enough of those for all.
"""

from collections.abc import Iterable

from apportion.amounts import MILLI


class Cores:
    """`threads` has those of one core side by side. An offer of part of them leaves the first to the system."""

    def __init__(self, threads: list[int], cpu: int, pool_cpu: int) -> None:
        needed = -(-cpu // MILLI)
        self.are_enough = needed <= len(threads)
        self._offered = threads[-needed:] if self.are_enough else threads
        self._pooled = pool_cpu // MILLI if self.are_enough else 0
        self._owned: dict[int, list[int]] = {}
        self.floating: set[int] = set()
        self.divide()

    def divide(self) -> None:
        """Choose the pool, away from the threads that jobs own, as they may from before it was set."""
        owned = self._all_owned()
        self._pool = sorted(self._offered, key=owned.__contains__)[: self._pooled]
        self._dedicated = [thread for thread in self._offered if thread not in self._pool]

    def take(self, allocation: int, cpu: int, pooled: bool) -> list[int]:
        """Returns the threads that it owns."""
        wanted = 0 if pooled or not self.are_enough else cpu // MILLI
        own = self._unowned()[::-1][:wanted]
        self.keep(allocation, own, floats=not pooled and not 0 < cpu == len(own) * MILLI)
        return own

    def keep(self, allocation: int, own: Iterable[int], floats: bool) -> None:
        self._owned[allocation] = list(own)
        if floats:
            self.floating.add(allocation)

    def release(self, allocation: int) -> None:
        self._owned.pop(allocation, None)
        self.floating.discard(allocation)

    def threads_of(self, allocation: int) -> list[int]:
        own = self._owned[allocation]
        if allocation in self.floating:
            return sorted(own + self._unowned()) or sorted(self._dedicated or self._offered)
        return sorted(own or self._pool or self._unowned() or self._offered)

    def _unowned(self) -> list[int]:
        owned = self._all_owned()
        return [thread for thread in self._dedicated if thread not in owned]

    def _all_owned(self) -> set[int]:
        return {thread for threads in self._owned.values() for thread in threads}
