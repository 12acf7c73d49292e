"""Which hardware threads each job runs on.

Jobs with `cpuMode: shared` run on the pool, which has threads of its own. A dedicated job *owns* one thread for each
whole CPU that it asks for. If it also asks for a fraction, it *floats*: it may run on every thread that is neither
owned nor in the pool. The scheduler never allocates more CPU than is offered, so those are enough for all fractions.

For example, on threads 0 to 5 with a pool of 2:

    a shared job         runs on 0, 1
    a job with 2 CPUs    owns 4, 5
    a job with 1.5 CPUs  owns 3, and floats on 2
    a job with 0.5 CPUs  floats on 2
"""

from collections.abc import Iterable

from apportion.amounts import MILLI


class Cores:
    """`threads` lists those of one core side by side. If only some are offered, the first are left to the system."""

    def __init__(self, threads: list[int], offered_cpu: int, pool_cpu: int) -> None:
        needed = -(-offered_cpu // MILLI)
        self.can_pin = needed <= len(threads)  # An admin may offer more CPU than the machine has.
        self.pool_cpu = pool_cpu
        self._offered = threads[-needed:] if self.can_pin else threads
        self._pool_size = pool_cpu // MILLI if self.can_pin else 0
        self._owned: dict[int, list[int]] = {}
        self.floating: set[int] = set()
        self.choose_pool()

    def choose_pool(self) -> None:
        """The pool avoids owned threads, since running jobs may have got theirs under an agent with other settings."""
        owned = self._all_owned()
        self._pool = sorted(self._offered, key=owned.__contains__)[: self._pool_size]
        self._dedicated = [thread for thread in self._offered if thread not in self._pool]

    def assign(self, allocation: int, cpu: int, pooled: bool) -> list[int]:
        """Returns the threads that the job owns."""
        wanted = 0 if pooled or not self.can_pin else cpu // MILLI
        own = self._unowned()[::-1][:wanted]
        self.record(allocation, own, floats=not pooled and not 0 < cpu == len(own) * MILLI)
        return own

    def record(self, allocation: int, own: Iterable[int], floats: bool) -> None:
        self._owned[allocation] = list(own)
        if floats:
            self.floating.add(allocation)

    def release(self, allocation: int) -> None:
        self._owned.pop(allocation, None)
        self.floating.discard(allocation)

    def threads_of(self, allocation: int) -> list[int]:
        """The threads that the job may run on at present."""
        own = self._owned[allocation]
        if allocation in self.floating:
            return sorted(own + self._unowned()) or sorted(self._dedicated or self._offered)
        return sorted(own or self._pool or self._unowned() or self._offered)

    def cpuset(self, allocation: int) -> str:
        return ",".join(map(str, self.threads_of(allocation)))

    def _unowned(self) -> list[int]:
        owned = self._all_owned()
        return [thread for thread in self._dedicated if thread not in owned]

    def _all_owned(self) -> set[int]:
        return {thread for threads in self._owned.values() for thread in threads}
