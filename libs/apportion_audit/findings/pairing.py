"""Matching starved GPUs with borrowed ones, from the queues' figures alone.

Reclaim compares siblings, so siblings are matched here too, level by level from the top of the tree. On each level the
most starved queue meets the largest borrower, and each GPU is matched once. A match between two subtrees is then split
among the queues in them that are themselves starved, or borrow.

    research      starved of 6            batch     borrows 8
      vision      starved of 8
      speech      borrows 2

The top level matches research with batch for 6, and hands those down to vision. The next level matches the other 2 of
vision with speech. So the pairs are (vision, batch, 6) and (vision, speech, 2). A team that borrows only inside its
department, as speech does, is never blamed by another department.

Each GPU class is matched in the same way, by its own quotas, and before the shard as a whole. A GPU is reported once:
what a queue lacks or has borrowed in a class is taken off what it lacks or has borrowed of `gpu`, and a job that
accepts several classes counts only in the first whose quota covers it.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from apportion.amounts import MILLI
from apportion_audit import fairness
from apportion_audit.demand import Demand
from apportion_audit.findings.reservations import out_of_reach
from apportion_audit.tree import QueueTree
from apportion_engine import State

_Part = tuple[str, int]  # A queue's name, and some of its GPUs.


class Match(NamedTuple):
    """The subtrees are the two siblings, at or above the two queues, that reclaim compares."""

    starved: str
    borrower: str
    gpus: int
    starved_subtree: str
    borrower_subtree: str
    gpu_class: str | None = None


class Shortfall(NamedTuple):
    """Starved GPUs that no match covers."""

    queue: str
    gpus: int
    gpu_class: str | None = None


def pair(
    tree: QueueTree, classes: Sequence[QueueTree] = (), state: State | None = None
) -> tuple[list[Match], list[Shortfall]]:
    """The matches and the shortfalls of a shard and its classes, the largest first.

    GPUs that a reservation keeps from the starved queues are never matched.
    """
    demand = Demand(state) if state and classes else None
    matches, shortfalls, lacked, lent = list[Match](), list[Shortfall](), Counter[str](), Counter[str]()
    for each in (*classes, tree):
        starved, reserved = {it.name: fairness.starved(it) or 0 for it in each.order}, out_of_reach(state, each)
        borrowed = {
            it.name: min(fairness.borrowed(it) or 0, (it.allocated or 0) - reserved[it.name]) for it in each.order
        }
        if demand and each.gpu_class:
            waiting = demand.within_limits_below(each.gpu_class)
            starved = {name: min(gpus, waiting[name]) for name, gpus in starved.items()}
        else:
            starved, borrowed = Counter(starved) - lacked, Counter(borrowed) - lent
        found, unmatched = _pair(each, starved, borrowed)
        short = [Shortfall(name, int(gpus), each.gpu_class) for name, gpus in each.own_parts(unmatched).items()]
        matches, shortfalls = matches + found, shortfalls + short
        if demand and each.gpu_class:
            parts = [(it.starved, it.gpus) for it in found] + [(it.queue, it.gpus) for it in short]
            for name, gpus in sorted(parts, key=lambda part: -tree.depth[part[0]]):
                demand.take(name, each.gpu_class, gpus)
                lacked.update(dict.fromkeys(_lineage(tree, name), gpus))
            for it in found:
                lent.update(dict.fromkeys(_lineage(tree, it.borrower), it.gpus))
    matches.sort(key=lambda it: (-it.gpus, it.starved, it.borrower))
    return matches, sorted(shortfalls, key=lambda it: -it.gpus)


def _pair(tree: QueueTree, lacks: Mapping[str, int], has: Mapping[str, int]) -> tuple[list[Match], dict[str, int]]:
    """The matches, and the starved GPUs of each queue that none covers."""
    starved, borrowed = _Unmatched(tree, lacks), _Unmatched(tree, has)
    matches: list[Match] = []
    for parent in (None, *(queue.name for queue in tree.order if tree.children[queue.name])):
        for starved_subtree, borrower_subtree, gpus in _match(
            starved.children_of(parent), borrowed.children_of(parent)
        ):
            parts = _match(starved.take(starved_subtree, gpus), borrowed.take(borrower_subtree, gpus))
            matches += [Match(*part, starved_subtree, borrower_subtree, tree.gpu_class) for part in parts]
    # Three borrowers of a third each have 0.333, and the thousandth that their rounding leaves is no finding.
    rounding = Counter(name for it in matches if it.gpus % MILLI for name in _lineage(tree, it.starved))
    unmatched = {name: gpus if gpus >= rounding[name] else 0 for name, gpus in starved.gpus.items()}
    return matches, unmatched


def _lineage(tree: QueueTree, name: str) -> list[str]:
    return [name, *(it.name for it in tree.ancestors(tree.by_name[name]))]


class _Unmatched:
    """The starved GPUs, or the borrowed ones, that each queue has left to match."""

    def __init__(self, tree: QueueTree, amounts: Mapping[str, int]) -> None:
        self._tree = tree
        self.gpus = {queue.name: max(amounts[queue.name], 0) for queue in tree.order}
        self._heaps: dict[str | None, list[tuple[int, str]]] = {}

    def children_of(self, parent: str | None) -> list[_Part]:
        """The largest first."""
        return [(name, -negated) for negated, name in sorted(self._heap(parent))]

    def take(self, subtree: str, gpus: int) -> list[_Part]:
        """Take GPUs from the deepest queues of a subtree that have any, and return the parts, the largest first.

        What no child accounts for is the part of its parent.
        """
        parts, stack = [], [(subtree, gpus)]
        while stack:
            name, gpus = stack.pop()
            self.gpus[name] -= gpus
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
        """The children that have GPUs left. Amounts are negated, so that the largest is on top."""
        if parent not in self._heaps:
            children = (child.name for child in self._tree.children[parent])
            heapify(self._heaps.setdefault(parent, [(-self.gpus[name], name) for name in children if self.gpus[name]]))
        return self._heaps[parent]


def _match(starved: Iterable[_Part], borrowed: Iterable[_Part]) -> Iterator[tuple[str, str, int]]:
    """Match two lists in order: [(a, 5)] and [(x, 3), (y, 4)] give (a, x, 3) and (a, y, 2)."""
    sides = deque(starved), deque(borrowed)
    while all(sides):
        gpus = min(side[0][1] for side in sides)
        yield sides[0][0][0], sides[1][0][0], gpus
        for side in sides:
            name, had = side.popleft()
            if had > gpus:
                side.appendleft((name, had - gpus))
