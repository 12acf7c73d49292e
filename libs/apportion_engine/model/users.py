"""What each user has in a queue. Every leaf counts that, and so does each queue above it that has `perUser`."""

from collections import defaultdict
from collections.abc import Iterable

from apportion_engine.model.columns import Charge

RUNNING = -1
"""Stands for a column, in which each job that has a replica counts as 1."""


class UserLoad:
    """It exists while the user has jobs in the queue. `holds` has what is held for those, by id."""

    __slots__ = ("allocated", "holds", "jobs")

    def __init__(self) -> None:
        self.allocated = defaultdict[int, int](int)  # By column.
        self.holds: dict[int, Charge] = {}
        self.jobs = 0

    def count(self, charge: Charge, sign: int, is_its_only_replica: bool) -> None:
        self.allocated[RUNNING] += sign * is_its_only_replica
        for column, amount in charge:
            self.allocated[column] += sign * amount

    def count_hold(self, job: int, charge: Charge, sign: int) -> None:
        if sign > 0:
            self.holds[job] = (*charge, (RUNNING, 1))
        else:
            del self.holds[job]

    @property
    def running(self) -> int:
        return self.allocated[RUNNING]

    @property
    def waiting(self) -> int:
        return self.jobs - self.running


def summed(of_leaves: Iterable[dict[str, UserLoad]]) -> dict[str, UserLoad]:
    """Without their holds."""
    users = defaultdict[str, UserLoad](UserLoad)
    for of_leaf in of_leaves:
        for user, load in of_leaf.items():
            users[user].jobs += load.jobs
            for column, amount in load.allocated.items():
                users[user].allocated[column] += amount
    return dict(users)
