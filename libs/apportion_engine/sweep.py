"""Bounding a round of preemption, however many jobs wait.

A search for victims that fails can cost a walk over all that runs. So a round makes only so many, and the groups that
it has searched for in vain sit out the next rounds, until every other group has had its turn. A group that is new has
not had one, so it is served at once if it is first in line.
"""

from collections import defaultdict

from apportion.views import Rule
from apportion_engine.backlog import Group

_VISITS_PER_ROUND = 200_000
_FEWEST_SEARCHES = 4


class Sweep:
    """It belongs to one state, and lasts from round to round."""

    def __init__(self) -> None:
        self._tried: defaultdict[Rule, set[Group]] = defaultdict(set)
        self._searches_left = 0
        self._unfinished: set[Rule] = set()

    @property
    def is_unfinished(self) -> bool:
        """Whether another round could find something although nothing has changed."""
        return bool(self._unfinished)

    def begin(self, rule: Rule, allocations: int) -> set[Group]:
        """Returns the groups that sit this round out."""
        if rule not in self._unfinished:
            self._tried[rule].clear()
        self._unfinished.discard(rule)
        self._searches_left = max(_VISITS_PER_ROUND // (allocations + 1), _FEWEST_SEARCHES)
        return self._tried[rule]

    def failed(self, rule: Rule, group: Group) -> bool:
        """False once the round has had its searches under this rule."""
        self._tried[rule].add(group)
        self._searches_left -= 1
        if self._searches_left <= 0:
            self._unfinished.add(rule)
        return self._searches_left > 0
