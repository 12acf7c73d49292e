"""The evict action. Start reading here to see how an eviction is decided.

The rules are tried from the mildest to the harshest, each for all waiting jobs before the next:

    consolidate   move running jobs to other nodes, so that the free GPUs lie together
    reclaim       evict jobs of queues that have borrowed, or with `inQuotaReclaim`, of a lower queue priority
    preempt       evict jobs of a lower priority in the job's own queue

Say `vision` is 4 GPUs below its quota, its job `train` needs 4, and `batch` has borrowed them. Under "reclaim":

1. `policy/job_order.py` gives the next waiting job, `train`.
2. `policy/eligibility.py` checks that it may try this rule: `vision` would stay within its fair share.
3. `policy/preemptor.py` says whom it may take from: `batch`, which is above its entitlement.
4. `policy/victim_order.py` lists the jobs of `batch`, the most expendable first.
5. `victim_search.py` takes from that list until `train` fits, and `reprieve.py` puts back or moves all that it can.
6. The preemptor checks the whole scenario, which then becomes a `Decision`.

The ledger makes a `Preemptor` of its own and checks that decision again (`applier/recheck.py`). It then tells the
victims to stop, nominates `train` for their GPUs, and launches it when they have exited (`applier/applier.py`).
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain, islice

from apportion.views import Rule
from apportion_engine.actions.exhaustive_search import ExhaustiveSearch
from apportion_engine.actions.place import place_increment
from apportion_engine.actions.search_budget import SearchBudget
from apportion_engine.actions.search_limits import SearchLimits
from apportion_engine.actions.victim_search import find_victims
from apportion_engine.model.backlog import PendingGroup
from apportion_engine.model.entities import BY_ID, Allocation, Job
from apportion_engine.model.queues import Queue
from apportion_engine.policy.eligibility import may_try, prefilter
from apportion_engine.policy.holds import holders_yielding_to
from apportion_engine.policy.job_order import JobOrder
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.policy.scenario import Scenario
from apportion_engine.records.decisions import Decision, Victim
from apportion_engine.scoring.scorer import Scorer
from apportion_engine.session import Session

_RULES: tuple[Rule, ...] = ("consolidate", "reclaim", "preempt")
_EXHAUSTIVE_SEARCH_BUDGET = 2000

_Search = Callable[[Preemptor], Scenario | None]
"""Finds a scenario that the preemptor allows, and leaves it in effect in the session."""


def evict(session: Session, scorer: Scorer, limits: SearchLimits, budget: SearchBudget | None) -> Iterator[Decision]:
    """Each decision stays in effect in the session. Without a budget, it searches for every job that waits."""
    savepoint, evictor = session.savepoint(), _Evictor.ordinary(session, scorer, limits)
    if budget:
        budget.begin_round()
    if session.state.holds:
        # Placement sees held resources as taken, so the jobs that may use them are placed here. "allocate"
        # is the rule of a start that has no victims.
        yield from evictor.serve("allocate")
    for rule in _RULES:
        yield from evictor.serve(rule, budget)
    if budget:
        yield from evictor.repair_broken_gangs(budget.rules_cut_short)
    yield from _stop_broken_gangs(session)
    has_decided_nothing = session.savepoint() == savepoint
    if has_decided_nothing and limits.is_small(session.state):
        # A last resort, for one decision only: after any change, the ordinary search comes first again.
        yield from islice(chain.from_iterable(map(_Evictor.exhaustive(session, scorer, limits).serve, _RULES)), 1)


def reclaim_between(
    session: Session, scorer: Scorer, limits: SearchLimits, waiting: Collection[Queue], running: Collection[Queue]
) -> Iterator[Decision]:
    """Reclaim only for the jobs that wait in some leaves, and only from others. Its cost is that of those leaves."""
    search = partial(find_victims, session, scorer, limits)
    return _Evictor(session, scorer, limits, search, running).serve("reclaim", leaves=waiting)


def decide_for(session: Session, scorer: Scorer, limits: SearchLimits, job: Job) -> Decision | None:
    """How the job would start its next increment, if it were first in the order."""
    if started := place_increment(session, scorer, job):
        return _decision(job, "allocate", Scenario(started, {}), ())
    evictors = [_Evictor.ordinary(session, scorer, limits)]
    if limits.is_small(session.state):
        evictors.append(_Evictor.exhaustive(session, scorer, limits))
    return next(filter(None, (evictor.try_rules(job, ("allocate", *_RULES)) for evictor in evictors)), None)


class _Evictor:
    """Serves waiting jobs with one kind of search. Victims come from `victim_leaves`, or if that is empty, from all."""

    def __init__(
        self,
        session: Session,
        scorer: Scorer,
        limits: SearchLimits,
        search: _Search,
        victim_leaves: Collection[Queue] = (),
    ) -> None:
        self._session, self._scorer, self._limits = session, scorer, limits
        self._search, self._victim_leaves = search, victim_leaves
        self._searches = 0

    @classmethod
    def ordinary(cls, session: Session, scorer: Scorer, limits: SearchLimits) -> "_Evictor":
        return cls(session, scorer, limits, partial(find_victims, session, scorer, limits))

    @classmethod
    def exhaustive(cls, session: Session, scorer: Scorer, limits: SearchLimits) -> "_Evictor":
        return cls(session, scorer, limits, ExhaustiveSearch(session, _EXHAUSTIVE_SEARCH_BUDGET).search)

    def serve(
        self, rule: Rule, budget: SearchBudget | None = None, leaves: Collection[Queue] = ()
    ) -> Iterator[Decision]:
        """Try one rule for each job that waits in these leaves, or in any, in order."""
        session, state = self._session, self._session.state
        groups = self._waiting_groups(rule, leaves)
        # If the budget kept a milder rule from reaching a job, that rule gets its try before this one is used.
        milder = budget.rules_cut_short.copy() if budget else []
        groups = budget.begin_rule(state, rule, groups) if budget else groups
        fit = session.layout.fit
        order = JobOrder(session, [it for it in groups if fit(it.key.shape).could_ever_fit(it.key.increment)])
        while job := order.first:
            searches_before = self._searches
            if decision := self.try_rules(job, [*milder, rule] if milder and may_try(session, job, rule) else [rule]):
                yield decision
                order.update(job)
                for leaf in {state.jobs[victim.job].queue for victim in decision.victims}:
                    order.update_queue(leaf)
                continue
            # Skip all jobs with this key, unless the failure may be this job's own: it is damped, or it has running
            # replicas, which it cannot move but the next job can.
            is_damped = state.damping.denies_victims(job.id)
            order.skip(job, alone=is_damped or (bool(job.active) and self._limits.is_small(state)))
            if budget and self._searches > searches_before and not budget.count_failure(rule, job):
                return

    def repair_broken_gangs(self, rules: Sequence[Rule]) -> Iterator[Decision]:
        """A broken gang is about to be stopped, so it cannot wait for its turn under the rules that were cut short."""
        for job in sorted(self._session.backlog.broken, key=BY_ID) if rules else ():
            if job.is_broken and job.increment and (repair := self.try_rules(job, rules)):
                yield repair

    def try_rules(self, job: Job, rules: Sequence[Rule]) -> Decision | None:
        return next(filter(None, (self._try_rule(job, rule) for rule in rules)), None)

    def _try_rule(self, job: Job, rule: Rule) -> Decision | None:
        session = self._session
        savepoint, holders = session.savepoint(), holders_yielding_to(session, job) if session.state.holds else []
        lifted = tuple(holder.id for holder in holders if holder is not job)
        for holder in holders:
            session.lift_hold(holder)
        if rule == "allocate" and holders and (started := place_increment(session, self._scorer, job)):
            return _decision(job, rule, Scenario(started, {}), lifted)
        for preemptor in self._preemptors(job, rule) if may_try(session, job, rule) else ():
            self._searches += 1
            if scenario := self._search(preemptor):
                return _decision(job, preemptor.rule, scenario, lifted)
        session.roll_back(savepoint)
        return None

    def _preemptors(self, job: Job, rule: Rule) -> Iterator[Preemptor]:
        """The ways to search under a rule, the mildest first."""
        session, running = self._session, self._session.backlog.running
        leaves = [job.queue] if rule == "preempt" else [it for it in self._victim_leaves or running if it in running]
        yield Preemptor(session, job, rule, leaves)
        if rule == "reclaim" and session.state.settings.in_quota_reclaim != "disabled":
            by_priority = Preemptor(session, job, "inQuotaReclaim", leaves)
            if any(by_priority.outranks(leaf, by_priority.estimate) for leaf in leaves):
                yield by_priority
                yield Preemptor(session, job, "inQuotaReclaim", leaves, moves_anyone=True)

    def _waiting_groups(self, rule: Rule, leaves: Collection[Queue]) -> list[PendingGroup]:
        state, by_leaf = self._session.state, self._session.backlog.by_leaf
        groups = [group for leaf in leaves or by_leaf for group in by_leaf.get(leaf, {}).values()]
        if len(groups) <= self._limits.unfiltered_groups:
            return groups
        if rule != "allocate":
            return list(prefilter(self._session, rule, groups))
        if state.settings.in_quota_reclaim != "disabled":
            return groups
        with_holds = {holder.queue for holder in state.holds}  # Only queue priority gives a claim to another's hold.
        return [group for group in groups if group.key.queue in with_holds]


def _stop_broken_gangs(session: Session) -> Iterator[Decision]:
    """A gang that is still below its minimum does no useful work, so the rest of it is stopped."""
    for job in sorted(session.backlog.broken, key=BY_ID):
        allocations = job.in_replica_order()
        session.stop_all(allocations)
        yield Decision("brokenGang", job.id, (), (_victim(allocations, ()),))


def _decision(job: Job, rule: Rule, scenario: Scenario, lifted_holds: tuple[int, ...]) -> Decision:
    victims = tuple(_victim(group.allocations, moved_to) for group, moved_to in scenario.victims.items())
    placements = tuple(each.placement for each in scenario.started)
    return Decision(rule if victims else "allocate", job.id, placements, victims, lifted_holds)


def _victim(allocations: Sequence[Allocation], moved_to: Sequence[Allocation]) -> Victim:
    replicas = tuple([(each.replica, each.node.name) for each in allocations])
    return Victim(allocations[0].job.id, replicas, tuple([each.placement for each in moved_to]))
