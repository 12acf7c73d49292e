"""The sets of victims that lose less work than the one that victim order gives, on a small shard.

A cheap victim is no gain if it only passes the loss on. So one that could go on to evict another candidate costs that
one's loss too, unless jobs are patient (`policy/patience.py`), when it would rather wait. And an in-quota reclaim takes
from no subtree that is better protected than those which victim order has needed.

`sieve/cheapest.py` does the same for a large shard, more roughly.
"""

from collections.abc import Iterable

from apportion_engine.actions.candidates import by_node
from apportion_engine.actions.fit_check import FitCheck
from apportion_engine.model.columns import GPU, UNBOUNDED, within
from apportion_engine.model.entities import Job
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
    leaves = preemptor.victim_leaves()
    if usual and preemptor.rule == "inQuotaReclaim" and usual.evicted:
        last = max(victim_tier(preemptor, victim.job.queue)[:2] for victim in usual.evicted)
        leaves = [leaf for leaf in leaves if victim_tier(preemptor, leaf)[:2] <= last]
    candidates = list(victim_order(session, preemptor, leaves))
    costs = _costs(session, preemptor, {*candidates, *(usual.victims if usual else ())})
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


def victim_tier(preemptor: Preemptor, leaf: Queue) -> tuple[int, int, bool]:
    """How well its subtree is protected, as in queue order. One that is within its entitlement could reclaim."""
    theirs = preemptor.subtrees(leaf)[1]
    usage, priority = preemptor.usage[theirs], theirs.spec.priority
    in_quota, is_entitled = (
        within(usage, preemptor.terms(theirs).quota),
        within(usage, preemptor.shares[theirs].entitlement),
    )
    return (priority, in_quota, is_entitled) if preemptor.strict_priority else (in_quota, priority, is_entitled)


def _costs(session: Session, preemptor: Preemptor, victims: Iterable[VictimGroup]) -> dict[VictimGroup, int]:
    losses = {victim: preemptor.loss(victim) for victim in victims}
    if preemptor.rule == "consolidate" or not any(losses.values()) or session.state.are_jobs_patient(session.now_ms):
        return losses
    tiers = {leaf: victim_tier(preemptor, leaf) for leaf in {victim.job.queue for victim in losses}}
    cheapest_first = sorted(losses, key=losses.__getitem__)

    def could_evict(job: Job, other: VictimGroup) -> bool:
        if other.job.queue is job.queue:
            is_weaker = other.job.record.priority < job.record.priority
        else:
            is_weaker = tiers[other.job.queue] < tiers[job.queue]
        return is_weaker and any(session.layout.fit(job.shape).options_on(each.node) for each in other.allocations)

    return {
        victim: loss + next((losses[other] for other in cheapest_first if could_evict(victim.job, other)), 0)
        for victim, loss in losses.items()
    }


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
