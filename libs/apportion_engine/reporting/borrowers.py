"""Counting the replicas in the subtrees that a waiting job may reclaim from, for that job's pending reason."""

from collections.abc import Iterable
from typing import NamedTuple

from apportion_engine.model.entities import LONG_AGO_MS, Allocation, Job
from apportion_engine.model.queues import Queue
from apportion_engine.policy.subtrees import borrows_above, stays_in_quota
from apportion_engine.session import Session


class ReplicaCounts(NamedTuple):
    evictable: int = 0
    non_preemptible: int = 0
    within_min_runtime: int = 0
    protected_until_ms: int = LONG_AGO_MS  # When the last of those minimum runtimes ends.

    @property
    def total(self) -> int:
        return self.evictable + self.non_preemptible + self.within_min_runtime


class Borrowers:
    """In one GPU class, or with None in the whole shard. Valid until the state changes."""

    def __init__(self, session: Session, gpu_class: str | None) -> None:
        self._session, self._gpu_class = session, gpu_class
        self._count_for(None)

    def _count_for(self, job: Job | None) -> None:
        state, now_ms = self._session.state, self._session.now_ms
        imported = state.protected_until_ms
        parts: dict[Queue, list[ReplicaCounts]] = {queue: [] for queue in (state.tree.root, *state.tree.top_down)}
        for allocation in state.allocations.values():
            if not allocation.stop and self._gpu_class in (None, allocation.node.gpu_class):
                until_ms = imported(allocation, job, "reclaim") if imported and job else allocation.protected_until_ms
                parts[allocation.job.queue].append(_count(allocation, until_ms, now_ms))
        self._in_subtree: dict[Queue, ReplicaCounts] = {}
        for queue in reversed(state.tree.top_down):
            self._in_subtree[queue] = _sum(parts[queue])
            parts[queue.parent].append(self._in_subtree[queue])
        self._borrowing: dict[tuple[Queue, bool], tuple[set[Queue], ReplicaCounts]] = {}

    def replicas_for(self, job: Job) -> ReplicaCounts:
        if self._session.state.protected_until_ms:
            self._count_for(job)
        estimate = self._session.layout.estimate(job)
        in_quota = {ours: stays_in_quota(ours.in_class(self._gpu_class), estimate) for ours in job.queue.path}
        return _sum([self._in_siblings(*each) for each in in_quota.items()])

    def _in_siblings(self, ours: Queue, in_quota: bool) -> ReplicaCounts:
        key, shares = (ours.parent, in_quota), self._session.shares_in(self._gpu_class)
        if key not in self._borrowing:
            siblings = ((it, it.in_class(self._gpu_class)) for it in ours.parent.children)
            found = {it for it, terms in siblings if borrows_above(terms, shares[it], terms.allocated, in_quota)}
            self._borrowing[key] = found, _sum(self._in_subtree[each] for each in found)
        borrowing, counts = self._borrowing[key]
        return _sum(self._in_subtree[each] for each in borrowing - {ours}) if ours in borrowing else counts


def _count(allocation: Allocation, until_ms: int, now_ms: int) -> ReplicaCounts:
    if not allocation.job.record.preemptible:
        return ReplicaCounts(non_preemptible=1)
    if until_ms > now_ms:
        return ReplicaCounts(within_min_runtime=1, protected_until_ms=until_ms)
    return ReplicaCounts(evictable=1)


def _sum(parts: Iterable[ReplicaCounts]) -> ReplicaCounts:
    evictable, non_preemptible, within_min_runtime, until_ms = zip(ReplicaCounts(), *parts, strict=True)
    return ReplicaCounts(sum(evictable), sum(non_preemptible), sum(within_min_runtime), max(until_ms))
