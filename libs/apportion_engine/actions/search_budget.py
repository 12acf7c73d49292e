"""Bounding a round of preemption, however many jobs wait.

A search for victims that fails can cost a walk over everything that runs. So a round allows only so many failures under
each rule. The scheduling keys that have failed then sit out the next rounds, until every other key has had its turn.

With 20,000 allocations, a round allows 9 failures. If 25 keys wait and none can start, the first round tries 9, the
second the next 9, the third the last 7, and the fourth starts over. A key that is new, or whose first job has a higher
priority than the one that failed, does not sit out.
"""

from collections import defaultdict

from apportion.views import Rule
from apportion_engine.actions.search_limits import SearchLimits
from apportion_engine.model.backlog import PendingGroup
from apportion_engine.model.entities import Job
from apportion_engine.model.shapes import SchedulingKey
from apportion_engine.model.state import State


class SearchBudget:
    """It belongs to one state, and lasts from round to round."""

    def __init__(self, limits: SearchLimits) -> None:
        self.rules_cut_short: list[Rule] = []  # The rules that have left some jobs out in this round.
        self._limits = limits
        self._failed: defaultdict[Rule, dict[SchedulingKey, int]] = defaultdict(dict)  # With the job's priority.
        self._failures_left = 0
        self._unfinished: set[Rule] = set()

    @property
    def is_unfinished(self) -> bool:
        """Whether some keys have yet to have their turn, so that another round could succeed on the same state."""
        return bool(self._unfinished)

    def begin_round(self) -> None:
        self.rules_cut_short.clear()

    def begin_rule(self, state: State, rule: Rule, groups: list[PendingGroup]) -> list[PendingGroup]:
        """Returns those of the groups whose turn it is."""
        affordable = self._limits.visits_per_round // (len(state.allocations) + 1)
        self._failures_left = max(affordable, self._limits.min_failures_per_round)
        failed = self._failed[rule]
        if rule not in self._unfinished:
            failed.clear()
            return groups
        self._unfinished.remove(rule)
        self.rules_cut_short.append(rule)
        return [
            group
            for group in groups
            if group.key not in failed or state.jobs.by_rank(group.first_rank).record.priority > failed[group.key]
        ]

    def count_failure(self, rule: Rule, job: Job) -> bool:
        """Returns whether the rule may search again in this round."""
        self._failed[rule][job.key] = job.record.priority
        self._failures_left -= 1
        if self._failures_left > 0:
            return True
        self._unfinished.add(rule)
        if rule not in self.rules_cut_short:
            self.rules_cut_short.append(rule)
        return False
