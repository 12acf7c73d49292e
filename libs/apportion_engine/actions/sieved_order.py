"""Serving only the groups that pass the sieve, and passing them through it again as room is used up.

Say one GPU comes free, and 100,000 groups could use it. Once the first has it, the second fails. Asking the sieve again
then drops the rest at once, where trying each would take seconds.
"""

from collections.abc import Callable

from apportion_engine.model.backlog import PendingGroup
from apportion_engine.model.entities import Job
from apportion_engine.policy.job_order import JobOrder
from apportion_engine.session import Session
from apportion_engine.sieve import Shortlist

# Ordering so many lines anew, or sifting so many groups, takes as long as one job that fails.
_LINES_PER_FAILURE, _GROUPS_PER_FAILURE = 4, 128


class SievedOrder(JobOrder):
    """It asks again after a success and some failures, and after ever more while that drops too little to pay."""

    def __init__(
        self, session: Session, shortlist: Shortlist, sits_out: Callable[[PendingGroup], bool] | None = None
    ) -> None:
        super().__init__(session, keys := shortlist.by_user(), sits_out)
        self._lines_count = len(keys)
        self._shortlist, self._listed = shortlist, len(shortlist)
        self._has_changed, self._failures, self._patience = False, 0, min(1 + len(shortlist) // _GROUPS_PER_FAILURE, 32)

    def update(self, job: Job) -> None:
        self._has_changed = True
        super().update(job)

    def skip(self, job: Job, alone: bool = False) -> None:
        super().skip(job, alone)
        self._failures += 1
        if self._has_changed and self._failures >= self._patience and self.first:
            self._shortlist.sift_again()
            self._has_changed, self._failures = False, 0
            if (self._listed - len(self._shortlist)) * _LINES_PER_FAILURE >= self._lines_count:
                self._listed = len(self._shortlist)
                self.keep_only(self._shortlist.by_user())
            else:
                self._patience *= 2
