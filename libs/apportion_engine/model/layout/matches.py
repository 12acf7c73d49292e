"""How well each node's labels suit each set of labels that jobs ask for."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from apportion_engine.arrays import RowNumbers, with_room
from apportion_engine.records.changes import NodeSet
from apportion_engine.records.values import Selector

EXCLUDED = -1
WORST_RANK = 33  # A job prefers at most 16 labels.
NOWHERE = 0
"""The match that excludes every node."""

_Label = tuple[str, str]
_REQUIRED, _PREFERRED, _HAS_COMMAND = range(3)


class Wanted(NamedTuple):
    require: Selector
    prefer: Selector
    has_command: bool


class Matches:
    """`ranks[match, node]` is `EXCLUDED`, or a rank of which the lowest is best. A node's state plays no part.

    A job without a command runs only on simulated nodes, and one with a command goes to those last.
    """

    def __init__(self) -> None:
        self.ranks = np.zeros((1, 1), np.int8)
        self._sizes = np.zeros((1, 3), np.int8)  # By match: how many labels it requires and prefers, and its command.
        self._simulated = np.zeros(1, np.int8)
        self._numbers, self._number_of = RowNumbers(NOWHERE + 1), dict[Wanted, int]()
        self._nodes_with: defaultdict[_Label, set[int]] = defaultdict(set)
        self._matches_with: defaultdict[_Label, set[tuple[int, int]]] = defaultdict(set)  # With _REQUIRED or not.

    def number(self, wanted: Wanted) -> int:
        if (match := self._number_of.get(wanted)) is None:
            match = self._number_of[wanted] = self._numbers.take()
            self.ranks, self._sizes = with_room(self.ranks, match + 1), with_room(self._sizes, match + 1)
            self._sizes[match] = len(wanted.require), len(wanted.prefer), wanted.has_command
            misses = np.repeat(self._sizes[match, :, None], self.ranks.shape[1], axis=1)
            for label, how in _labels(wanted):
                self._matches_with[label].add((match, how))
                misses[how, list(self._nodes_with.get(label, ()))] -= 1
            self.ranks[match] = _ranks(misses, self._simulated)
        return match

    def set_node(self, row: int, old: NodeSet | None, new: NodeSet | None) -> None:
        if old and new and (old.labels, old.simulated) == (new.labels, new.simulated):
            return
        for label in old.labels.items() if old else ():
            self._nodes_with[label].remove(row)
        if new:
            self.ranks, self._simulated = with_room(self.ranks, row + 1, axis=1), with_room(self._simulated, row + 1)
            self._simulated[row] = new.simulated
            misses = self._sizes.T.copy()
            for label in new.labels.items():
                self._nodes_with[label].add(row)
                for match, how in self._matches_with.get(label, ()):
                    misses[how, match] -= 1
            self.ranks[:, row] = _ranks(misses, self._simulated[row])
            self.ranks[NOWHERE, row] = EXCLUDED

    def keep_only(self, matches: Collection[int]) -> None:
        for wanted in [wanted for wanted, match in self._number_of.items() if match not in matches]:
            self._numbers.give_back(match := self._number_of.pop(wanted))
            for label, how in _labels(wanted):
                self._matches_with[label].remove((match, how))
                if not self._matches_with[label]:
                    del self._matches_with[label]


def _labels(wanted: Wanted) -> Iterator[tuple[_Label, int]]:
    for how, selector in ((_REQUIRED, wanted.require), (_PREFERRED, wanted.prefer)):
        yield from (((key, value), how) for key, values in selector for value in set(values))


def _ranks(misses: np.ndarray, simulated: np.ndarray) -> np.ndarray:
    required, preferred, has_command = misses
    return np.where(
        (required > 0) | (simulated | has_command == 0), EXCLUDED, 2 * preferred + (simulated & has_command)
    )
