"""The sets of victims that lose less work than the one that victim order gives, on a small shard.

Two things keep a cheap victim from only passing the loss on. One whose queue runs a job of a lower priority would go on
to preempt that, so it costs that job's loss too. And no victim comes from a subtree that is better protected than those
which victim order has needed, since it would reclaim from those. Where jobs are patient (`policy/patience.py`), a
victim would rather wait, so only quotas and queue priorities count.

`sieve/cheapest.py` does the same for a large shard, more roughly.
"""

from collections.abc import Iterable
from itertools import groupby

from apportion_engine.actions.candidates import by_node
from apportion_engine.actions.fit_check import FitCheck
from apportion_engine.model.columns import GPU, UNBOUNDED, within
from apportion_engine.model.queues import Queue
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.policy.scenario import Scenario, VictimGroup
from apportion_engine.policy.victim_order import victim_order
from apportion_engine.scoring.scorer import Ask, Scorer
from apportion_engine.session import Session

_MAX_STEPS, _MAX_SETS = 400, 6


def cheaper_sets(
    session: Session, scorer: Scorer, preemptor: Preemptor, check: FitCheck, usual: Scenario | None
) -> list[list[VictimGroup]]:
    """The cheapest first. `usual` is what victim order gives, and must not be in effect."""
    leaves, are_patient = preemptor.victim_leaves(), session.state.are_jobs_patient(session.now_ms)
    if usual and preemptor.reclaims and usual.evicted:
        last = max(victim_tier(preemptor, victim.job.queue, are_patient) for victim in usual.evicted)
        leaves = [leaf for leaf in leaves if victim_tier(preemptor, leaf, are_patient) <= last]
    candidates = list(victim_order(session, preemptor, leaves))
    costs = _costs(preemptor, {*candidates, *(usual.victims if usual else ())}, are_patient)
    if not any(costs.values()):
        return []
    most = sum(map(costs.__getitem__, usual.victims)) if usual else UNBOUNDED
    candidates = [victim for victim in candidates if costs[victim] < most]
    evictable = set(filter(preemptor.may_evict_alone, candidates))

    def could_move(victim: VictimGroup) -> bool:
        ask = Ask(victim.job.shape, session.access(victim.job))
        return preemptor.may_move(preemptor.estimate, [victim]) and bool(scorer.place([(ask, 1)]))

    candidates = [victim for victim in candidates if victim in evictable or could_move(victim)]
    session.work += len(costs)
    search = _Search(session, preemptor, check, costs, evictable, most)
    for pool in by_node(candidates) if preemptor.job.increment == 1 and not check.is_over_a_limit else [candidates]:
        search.run(pool)
    return search.found[::-1][:_MAX_SETS]


def victim_tier(preemptor: Preemptor, leaf: Queue, are_patient: bool) -> tuple[int, int, bool]:
    """How well its subtree is protected, as in queue order. One that is within its entitlement could reclaim."""
    theirs = preemptor.subtrees(leaf)[1]
    usage, priority = preemptor.usage[theirs], theirs.spec.priority
    in_quota, is_entitled = (
        within(usage, theirs.quota),
        not are_patient and within(usage, preemptor.shares[theirs].entitlement),
    )
    return (priority, in_quota, is_entitled) if preemptor.strict_priority else (in_quota, priority, is_entitled)


def _costs(preemptor: Preemptor, victims: Iterable[VictimGroup], are_patient: bool) -> dict[VictimGroup, int]:
    costs, least_in = dict[VictimGroup, int](), dict[Queue, int]()
    in_order = sorted(victims, key=_queue_and_priority)
    for _, equals in groupby(in_order, _queue_and_priority):
        losses = {victim: preemptor.loss(victim) for victim in equals}
        leaf, least = next(iter(losses)).job.queue, min(losses.values())
        knock_on = 0 if are_patient or preemptor.rule == "consolidate" else least_in.get(leaf, 0)
        costs |= {victim: loss + knock_on for victim, loss in losses.items()}
        least_in[leaf] = min(least_in.get(leaf, least), least)
    return costs


def _queue_and_priority(victim: VictimGroup) -> tuple[int, int]:
    return victim.job.queue.index, victim.job.record.priority


class _Search:
    """Branch and bound. Each set in `found` makes room, is allowed, and costs less than the one before it."""

    def __init__(
        self,
        session: Session,
        preemptor: Preemptor,
        check: FitCheck,
        costs: dict[VictimGroup, int],
        evictable: set[VictimGroup],
        most: int,
    ) -> None:
        self._session, self._preemptor, self._check = session, preemptor, check
        self._costs, self._evictable, self._most = costs, evictable, most
        self._needed, self._steps = dict(preemptor.estimate).get(GPU, 1), 0
        self.found: list[list[VictimGroup]] = []

    def run(self, pool: list[VictimGroup]) -> None:
        """The pool is in victim order."""
        self._pool = pool = [victim for victim in pool if self._costs[victim] < self._most]
        self._session.work += len(pool)
        if pool and self._check.would_fit(pool):
            self._steps = 0
            self._extend([], 0, sorted(pool, key=self._cost_for_each_gpu))
            self._session.work += self._steps

    def _cost_for_each_gpu(self, victim: VictimGroup) -> float:
        return self._costs[victim] / min(dict(victim.charge).get(GPU, 1), self._needed)

    def _extend(self, taken: list[VictimGroup], cost: int, others: list[VictimGroup]) -> None:
        for at, victim in enumerate(others):
            if self._steps >= _MAX_STEPS:
                return
            if victim in taken or cost + self._costs[victim] >= self._most:
                continue
            more = (
                [it for it in self._pool if it.job is victim.job and it not in taken] if victim.is_minimum else [victim]
            )
            more_cost = cost + sum(map(self._costs.__getitem__, more))
            self._steps += 1
            self._check.take_all(more)
            if not self._check.fits:
                self._extend(taken + more, more_cost, others[at + 1 :])
            elif more_cost < self._most:
                self._offer([it for it in self._pool if it in taken or it in more], more_cost)
            self._check.put_back_all(more)

    def _offer(self, victims: list[VictimGroup], cost: int) -> None:
        evicted = [victim for victim in victims if victim in self._evictable]
        moved = [victim for victim in victims if victim not in self._evictable]
        self._steps += len(victims)
        if self._preemptor.allows_victims(self._preemptor.estimate, evicted, moved):
            self.found.append(victims)
            self._most = cost
