"""What the branches that have borrowed run, and how much of it reclaim may not touch."""

from collections.abc import Iterable
from typing import NamedTuple

from apportion_engine.model.columns import Charge, plus
from apportion_engine.model.jobs import LONG_AGO_MS, Allocation
from apportion_engine.model.queues import Queue
from apportion_engine.model.state import State
from apportion_engine.policy.fairshare import update_shares
from apportion_engine.policy.queue_order import within


class Owed(NamedTuple):
    """Replicas. The `young` are inside their minimum runtime, the last of them until `until_ms`."""

    loose: int = 0
    fixed: int = 0
    young: int = 0
    until_ms: int = LONG_AGO_MS

    @property
    def total(self) -> int:
        return self.loose + self.fixed + self.young


class Debts:
    """Valid until the state changes."""

    def __init__(self, state: State, now_ms: int) -> None:
        update_shares(state)
        parts: dict[Queue, list[Owed]] = {queue: [] for queue in (state.tree.root, *state.tree.top_down)}
        for allocation in state.allocations.values():
            if not allocation.stop:
                parts[allocation.job.queue].append(_owed(allocation, now_ms))
        self._below: dict[Queue, Owed] = {}
        for queue in reversed(state.tree.top_down):
            self._below[queue] = _added(parts[queue])
            parts[queue.parent].append(self._below[queue])
        self._liable: dict[tuple[Queue, bool], tuple[set[Queue], Owed]] = {}

    def to(self, leaf: Queue, step: Charge) -> Owed:
        """All that runs in the branches which are liable to this step."""
        return _added([self._beside(ours, within(plus(ours.allocated, step), ours.quota)) for ours in leaf.path])

    def _beside(self, ours: Queue, in_quota: bool) -> Owed:
        key = ours.parent, in_quota
        if key not in self._liable:
            liable = {each for each in ours.parent.children if _is_liable(each, in_quota)}
            self._liable[key] = liable, _added(self._below[each] for each in liable)
        liable, owed = self._liable[key]
        return _added(self._below[each] for each in liable - {ours}) if ours in liable else owed


def _is_liable(theirs: Queue, we_are_in_quota: bool) -> bool:
    held = theirs.allocated
    return not within(held, theirs.entitlement) or (we_are_in_quota and not within(held, theirs.quota))


def _owed(allocation: Allocation, now_ms: int) -> Owed:
    if not allocation.job.preemptible:
        return Owed(fixed=1)
    until_ms = allocation.since_ms + allocation.job.queue.min_runtime_ms
    return Owed(young=1, until_ms=until_ms) if until_ms > now_ms else Owed(loose=1)


def _added(parts: Iterable[Owed]) -> Owed:
    loose, fixed, young, untils_ms = zip(Owed(), *parts, strict=True)
    return Owed(sum(loose), sum(fixed), sum(young), max(untils_ms))
