"""The order in which queues are served. Victims are chosen in the same order backwards."""

from collections import Counter
from collections.abc import Callable, Mapping
from heapq import heappop, heappush
from itertools import count
from operator import truediv
from typing import Generic, TypeVar

from apportion_engine.model.columns import CPU, GPU, MEMORY, within
from apportion_engine.model.queues import Queue, Share

T = TypeVar("T")
OrderKey = tuple[float, ...]


def order_key(queue: Queue, share: Share, before: list[int], after: list[int], strict_priority: bool) -> OrderKey:
    """Sorts sibling queues, the first to be served lowest. `before` and `after` are its usage around the change.

    The first difference decides: within its quota; a higher priority; a lower load (usage over entitlement) after the
    change, then before it; a smaller entitlement; listed earlier. `strict_priority` swaps the first two.
    """
    over_quota = not (within(before, queue.quota) and within(after, queue.quota))
    priority, entitlement = -queue.spec.priority, share.entitlement
    return (
        priority if strict_priority else over_quota,
        over_quota if strict_priority else priority,
        max(map(truediv, after, share.full_load)),
        max(map(truediv, before, share.full_load)),
        entitlement[GPU],
        entitlement[CPU],
        entitlement[MEMORY],
        queue.index,
    )


def with_past_usage(key: OrderKey, queue: Queue, step: int, takes_all: bool) -> OrderKey:
    """Of the siblings that would go beyond their entitlements, the one that has used least for its weight goes first.

    Half of the `step` that its next job is likely to add counts too, or long jobs would favour the lower weights.
    A job that `takes_all` of the parent's share counts as beyond, even if rounding has given its queue that much.

    Within the entitlements, past usage has counted already, in the fair shares, and only breaks ties. If it counted
    again, one queue would get all free GPUs for a while, and the others would have to reclaim their shares.
    """
    is_beyond, used = key[2] > 1 or takes_all, (queue.past_usage + step // 2) / (queue.gpu_weight or 1)
    return *key[:2], is_beyond, is_beyond * used, *key[2:4], used, *key[4:]


class Tournament(Generic[T]):
    """Applies an order of siblings to the whole tree, and keeps the `winner` up to date.

    Each leaf enters one item, such as its first job. Each parent passes up the item of its child with the lowest key.
    So if `research` sorts before `batch`, the best job of any team in `research` wins.

    Changing a leaf's item costs one key and one heap operation at each level where it has a rival.
    """

    def __init__(self, items: Mapping[Queue, T | None], key: Callable[[Queue, T], OrderKey]) -> None:
        """`items` has every leaf that will take part, with its first item."""
        queues = sorted({queue for leaf in items for queue in leaf.path}, key=lambda queue: -len(queue.path))
        entrants = Counter(queue.parent for queue in queues)
        self._heaps: dict[Queue, list[tuple[OrderKey, int, Queue, T]]] = {
            parent: [] for parent, children in entrants.items() if children > 1
        }
        self._key = key
        self._serials = count(1)
        self._latest = dict.fromkeys(queues, 0)  # A queue's earlier entries stay in the heap, and are skipped.
        best = dict(items)
        for queue in queues:
            if (item := best.get(queue)) is None:
                continue
            if (heap := self._heaps.get(queue.parent)) is not None:
                heappush(heap, (key(queue, item), 0, queue, item))
            best[queue.parent] = heap[0][3] if heap else item
        self.winner = best.get(queues[-1].parent) if queues else None

    def enter(self, leaf: Queue, item: T | None) -> None:
        """Set the leaf's item, or with None withdraw it. Its keys are computed from the usage at this moment."""
        for queue in leaf.path if self._heaps else ():
            heap = self._heaps.get(queue.parent)
            if heap is None:
                continue
            serial = self._latest[queue] = next(self._serials)
            if item is not None:
                heappush(heap, (self._key(queue, item), serial, queue, item))
            while heap and heap[0][1] != self._latest[heap[0][2]]:
                heappop(heap)
            item = heap[0][3] if heap else None
        self.winner = item
