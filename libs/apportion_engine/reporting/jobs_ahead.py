"""How many of its leaf's waiting jobs go before a job.

With several users that is an estimate, which assumes that they start one job each in their present order. So bob's
third job has his first two ahead of it, and two of ann's 300, or three if it is her turn now.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from functools import cache
from itertools import chain

import numpy as np

from apportion_engine.arrays import Ints
from apportion_engine.model.backlog import PendingGroup
from apportion_engine.model.entities import Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.ranks import STANDING_SHIFT
from apportion_engine.model.state import State
from apportion_engine.turns import Turn, turn_of_user

_FEW_GROUPS = 64


class JobsAhead:
    """Valid until the state changes. A *tier* is the jobs of one priority and standing."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._groups_by_user, self._ranks = cache(self._find_groups_by_user), cache(self._find_ranks)
        self._tier = cache(self._find_tier)

    def of(self, job: Job) -> int:
        leaf, user, tier = job.queue, job.record.user, job.rank >> STANDING_SHIFT
        own = self._before(leaf, user, job.rank)
        if len(leaf.users) < 2:
            return own
        in_better_tiers, places, counts = self._tier(leaf, tier, job.shape.wants_gpus)
        own -= self._before(leaf, user, tier << STANDING_SHIFT)
        place = places.get(user, len(counts))
        others = np.minimum(counts[:place], own + 1).sum() + np.minimum(counts[place + 1 :], own).sum()
        return in_better_tiers + own + int(others)

    def _before(self, leaf: Queue, user: str, rank: int) -> int:
        groups = self._groups_by_user(leaf).get(user, [])
        if len(groups) <= _FEW_GROUPS:
            return sum(group.ranks.bisect_left(rank) for group in groups)
        return bisect_left(self._ranks(leaf, user), rank)

    def _find_groups_by_user(self, leaf: Queue) -> dict[str, list[PendingGroup]]:
        by_user = defaultdict(list)
        for key, group in self._state.backlog.by_leaf.get(leaf, {}).items():
            by_user[key.user].append(group)
        return by_user

    def _find_ranks(self, leaf: Queue, user: str) -> list[int]:
        return sorted(chain.from_iterable(group.ranks for group in self._groups_by_user(leaf)[user]))

    def _find_tier(self, leaf: Queue, tier: int, wants_gpus: bool) -> tuple[int, dict[str, int], Ints]:
        """The jobs in better tiers; the users who wait in this one, each with their place; and their jobs, by place."""
        better, counts, order = 0, Counter[str](), dict[str, tuple[Turn, int]]()
        for key, group in self._state.backlog.by_leaf.get(leaf, {}).items():
            first, end = (group.ranks.bisect_left(it << STANDING_SHIFT) for it in (tier, tier + 1))
            better += first
            if first < end:
                counts[key.user] += end - first
                place = turn_of_user(self._state, leaf, key.user, wants_gpus), group.ranks[first]
                order[key.user] = min(place, order.get(key.user, place))
        users = sorted(order, key=order.__getitem__)
        return better, {user: at for at, user in enumerate(users)}, np.array([counts[it] for it in users], np.int64)
