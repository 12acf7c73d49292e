"""Adding up each queue's and each user's past use, under `usageHalfLife`.

Use fades as it is added, so one GPU that runs for ever comes to 1.44 half-lives of GPU time, and no more. Only the
applier works this out, in floats. Everyone else gets the integers of its `UsageSet`.
"""

from collections import Counter, defaultdict
from math import expm1, log

from apportion_engine.model.entities import Allocation
from apportion_engine.model.state import State
from apportion_engine.records.changes import UsageSet

_SHORTEST_PERIOD_MS, _LONGEST_PERIOD_MS, _PERIODS_PER_HALF_LIFE = 1000, 600_000, 32
_RUNS_REMEMBERED = 8


class UsageMeter:
    def __init__(self, state: State) -> None:
        self._state = state
        self._of_ended = Counter[tuple[str, str]]()  # By leaf and user, since the last `UsageSet`.
        self._runs_ms: list[int] = []  # The same.

    @property
    def due_ms(self) -> int | None:
        """When the next `UsageSet` is due. That is soon after a replica has ended, when a job may start."""
        state, half_life_ms = self._state, self._state.settings.usage_half_life_ms
        if not half_life_ms or not (self._of_ended or state.allocations or state.past_usage.by_queue):
            return None
        period_ms = 0 if self._of_ended else min(half_life_ms // _PERIODS_PER_HALF_LIFE, _LONGEST_PERIOD_MS)
        return state.past_usage.at_ms + max(period_ms, _SHORTEST_PERIOD_MS)

    def note_end(self, allocation: Allocation, now_ms: int) -> None:
        """A replica counts from its launch until it has exited."""
        if self._state.settings.usage_half_life_ms and (used := self._used(allocation, now_ms)):
            self._of_ended[_whose(allocation)] += used
            self._runs_ms.append(round(self._faded_ms(now_ms - max(allocation.since_ms, 0))))

    def read(self, now_ms: int) -> UsageSet:
        state, new, self._of_ended = self._state, self._of_ended, Counter()
        left = 1 + expm1(-(now_ms - state.past_usage.at_ms) / self._mean_life_ms)
        for allocation in state.allocations.values():
            new[_whose(allocation)] += self._used(allocation, now_ms)
        used, by_user = _faded(state.past_usage.by_queue, left), defaultdict[str, Counter[str]](Counter)
        by_user.update({leaf: _faded(users, left) for leaf, users in state.past_usage.by_user.items()})
        for (leaf, user), amount in new.items():
            used[leaf] += amount
            by_user[leaf][user] += amount
        typical_ms = state.past_usage.typical_run_ms
        for run_ms in self._runs_ms:
            typical_ms += (run_ms - typical_ms) // _RUNS_REMEMBERED if typical_ms else run_ms
        self._runs_ms.clear()
        by_queue = {name: used[name] for name in state.tree.by_name if used[name]}
        of_users = {name: dict(sorted((+by_user[name]).items())) for name in by_queue if name in by_user}
        return UsageSet(by_queue, now_ms, typical_ms, of_users)

    @property
    def _mean_life_ms(self) -> float:
        return (self._state.settings.usage_half_life_ms or 1) / log(2)

    def _used(self, allocation: Allocation, now_ms: int) -> int:
        faded_ms = self._faded_ms(now_ms - max(allocation.since_ms, self._state.past_usage.at_ms))
        return 0 if allocation.is_nominated else round(allocation.footprint.gpu * faded_ms)

    def _faded_ms(self, ran_ms: int) -> float:
        return -expm1(-max(ran_ms, 0) / self._mean_life_ms) * self._mean_life_ms


def _whose(allocation: Allocation) -> tuple[str, str]:
    return allocation.job.queue.name, allocation.job.record.user


def _faded(used: dict[str, int], left: float) -> Counter[str]:
    return Counter({name: int(amount * left) for name, amount in used.items()})
