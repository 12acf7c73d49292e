"""Bounding a round of preemption, however many jobs wait.

A search for victims that fails can cost a walk over all that runs. So a round makes only so many under each rule, and
the needs that it has searched for in vain sit out the next rounds, until every other has had its turn. A need that is
new, or that has a job of a higher priority now, has not had one.
"""

from collections import defaultdict

from apportion.views import Rule
from apportion_engine.model.backlog import Group, Need, need_of
from apportion_engine.model.jobs import ID_MASK, Job
from apportion_engine.model.state import State

_VISITS_PER_ROUND = 200_000
_FEWEST_SEARCHES = 4


class Sweep:
    """It belongs to one state, and lasts from round to round."""

    def __init__(self) -> None:
        self.partial: list[Rule] = []  # The rules that have left jobs out in this round.
        self._tried: defaultdict[Rule, dict[Need, int]] = defaultdict(dict)  # With the priority that was tried.
        self._searches_left = 0
        self._unfinished: set[Rule] = set()

    @property
    def is_unfinished(self) -> bool:
        """Whether another round could find something although nothing has changed."""
        return bool(self._unfinished)

    def begin(self, state: State, rule: Rule, groups: list[Group]) -> list[Group]:
        """Returns those of the groups whose turn it is."""
        self._searches_left = max(_VISITS_PER_ROUND // (len(state.allocations) + 1), _FEWEST_SEARCHES)
        tried = self._tried[rule]
        if rule not in self._unfinished:
            tried.clear()
            return groups
        self._unfinished.remove(rule)
        self.partial.append(rule)
        return [
            group
            for group in groups
            if group.need not in tried or state.jobs[group.read_after(None)[0] & ID_MASK].priority > tried[group.need]
        ]

    def failed(self, rule: Rule, job: Job) -> bool:
        """False once the round has had its searches under this rule."""
        self._tried[rule][need_of(job)] = job.priority
        self._searches_left -= 1
        if self._searches_left <= 0:
            self._unfinished.add(rule)
            self.partial += [rule] * (rule not in self.partial)
        return self._searches_left > 0
