"""The order of sibling queues, and a tournament that applies it to the whole tree."""

from collections import Counter
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import count
from operator import le, truediv
from typing import Generic, TypeVar

from apportion_engine.model.columns import CPU, GPU, MEMORY
from apportion_engine.model.queues import Queue

T = TypeVar("T")
Standing = tuple[float, ...]


def within(amounts: list[int], bound: list[int]) -> bool:
    return all(map(le, amounts, bound))


def standing(queue: Queue, now: list[int], then: list[int], strict_priority: bool) -> Standing:
    """The lower standing is served first. `now` and `then` are what the queue holds before and after a change."""
    over_quota = not (within(now, queue.quota) and within(then, queue.quota))
    priority, entitlement = -queue.spec.priority, queue.entitlement
    return (
        priority if strict_priority else over_quota,
        over_quota if strict_priority else priority,
        max(map(truediv, then, queue.full_load)),
        max(map(truediv, now, queue.full_load)),
        entitlement[GPU],
        entitlement[CPU],
        entitlement[MEMORY],
        queue.index,
    )


class Tournament(Generic[T]):
    """Each leaf enters one item, and each parent sends up that of its child with the lowest key.

    Changing a leaf's item costs a key and a heap operation at each level where it has a rival, and nothing elsewhere.
    """

    def __init__(self, leaves: Iterable[Queue], key: Callable[[Queue, T], Standing]) -> None:
        entrants = Counter(queue.parent for queue in {queue for leaf in leaves for queue in leaf.path})
        self._heaps: dict[Queue, list[tuple[Standing, int, Queue, T]]] = {
            parent: [] for parent, children in entrants.items() if children > 1
        }
        self._key = key
        self._serials = count()
        self._current: dict[Queue, int] = {}
        self.winner: T | None = None

    def enter(self, leaf: Queue, item: T | None) -> None:
        """Call it again whenever the leaf's item, or what the leaf holds, has changed."""
        for queue in leaf.path if self._heaps else ():
            heap = self._heaps.get(queue.parent)
            if heap is None:
                continue
            serial = self._current[queue] = next(self._serials)
            if item is not None:
                heappush(heap, (self._key(queue, item), serial, queue, item))
            while heap and heap[0][1] != self._current[heap[0][2]]:
                heappop(heap)
            item = heap[0][3] if heap else None
        self.winner = item
