"""Matching starved GPUs with borrowed ones.

Siblings are matched from the top of the tree down, the largest first and each GPU once. What two branches match is
handed down to the children that account for it. So a team that borrows only inside its department is never blamed by
another department.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from apportion_audit import terms
from apportion_audit.forest import Forest
from apportion_audit.survey import Account

_Part = tuple[str, int]


class Match(NamedTuple):
    """`ours` and `theirs` are the branches: the siblings at or above the two queues."""

    starved: str
    borrower: str
    gpus: int
    ours: str
    theirs: str


def pair(forest: Forest) -> tuple[list[Match], dict[str, int]]:
    """The matches, largest first, and what each queue is still starved of."""
    starved, borrowed, matches = _Side(forest, terms.starved), _Side(forest, terms.borrowed), list[Match]()
    for parent in (None, *(account.name for account in forest.order if forest.children[account.name])):
        for ours, theirs, gpus in _zipped(starved.of_children(parent), borrowed.of_children(parent)):
            parts = _zipped(starved.hand_down(ours, gpus), borrowed.hand_down(theirs, gpus))
            matches += [Match(*part, ours, theirs) for part in parts]
    return sorted(matches, key=lambda it: (-it.gpus, it.starved, it.borrower)), starved.left


class _Side:
    def __init__(self, forest: Forest, term: Callable[[Account], int | None]) -> None:
        self._forest = forest
        self.left = {account.name: term(account) or 0 for account in forest.order}
        self._heaps: dict[str | None, list[tuple[int, str]]] = {}

    def of_children(self, parent: str | None) -> list[_Part]:
        return [(name, -negated) for negated, name in sorted(self._heap(parent))]

    def hand_down(self, branch: str, gpus: int) -> list[_Part]:
        """What no child accounts for stays with its parent. The largest part comes first."""
        parts, stack = [], [(branch, gpus)]
        while stack:
            name, gpus = stack.pop()
            self.left[name] -= gpus
            heap = self._heap(name)
            while gpus and heap:
                negated, child = heappop(heap)
                stack.append((child, taken := min(gpus, -negated)))
                gpus -= taken
                if negated + taken:
                    heappush(heap, (negated + taken, child))
            if gpus:
                parts.append((name, gpus))
        return sorted(parts, key=lambda part: (-part[1], part[0]))

    def _heap(self, parent: str | None) -> list[tuple[int, str]]:
        if parent not in self._heaps:
            children = (child.name for child in self._forest.children[parent])
            heapify(self._heaps.setdefault(parent, [(-self.left[name], name) for name in children if self.left[name]]))
        return self._heaps[parent]


def _zipped(starved: Iterable[_Part], borrowed: Iterable[_Part]) -> Iterator[tuple[str, str, int]]:
    sides = deque(starved), deque(borrowed)
    while all(sides):
        gpus = min(side[0][1] for side in sides)
        yield sides[0][0][0], sides[1][0][0], gpus
        for side in sides:
            name, had = side.popleft()
            if had > gpus:
                side.appendleft((name, had - gpus))
