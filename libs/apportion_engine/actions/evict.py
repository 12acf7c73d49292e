"""The evict action. Start reading here to see how an eviction is decided.

The rules are tried from the mildest to the harshest, each for all waiting jobs before the next:

    consolidate   move running jobs to other nodes, so that the free GPUs lie together
    reclaim       evict jobs of queues that have borrowed, or with `inQuotaReclaim`, of a lower queue priority
    preempt       evict jobs of a lower priority in the job's own queue

Say `vision` is 4 GPUs below its quota, its job `train` needs 4, and `batch` has borrowed them. Under "reclaim":

1. The sieve drops the jobs that have no chance, and `policy/job_order.py` gives the first of the rest, `train`.
2. `attempt.py` asks `policy/eligibility.py` whether it may try this rule: `vision` would stay within its fair share.
3. `policy/preemptor.py` says whom it may take from: `batch`, which is above its entitlement.
4. `candidates.py`, or on a large shard `walks.py`, lists the jobs of `batch`, the most expendable first.
5. `victim_search.py` takes from that list until `train` fits, and `reprieve.py` puts back or moves all that it can.
6. The preemptor checks the whole scenario, which then becomes a `Decision`.

The ledger makes a `Preemptor` of its own and checks that decision again (`applier/recheck.py`). It then tells the
victims to stop, nominates `train` for their GPUs, and launches it when they have exited (`applier/applier.py`).
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice

from apportion.views import Rule
from apportion_engine.actions.attempt import Attempts, decision_of, victim_of
from apportion_engine.actions.backfill import backfill, claim_holds
from apportion_engine.actions.place import place_increment
from apportion_engine.actions.search_budget import SearchBudget, Sweep
from apportion_engine.actions.sieved_order import SievedOrder
from apportion_engine.actions.tools import Tools
from apportion_engine.model.entities import BY_ID, Job
from apportion_engine.model.queues import Queue
from apportion_engine.policy.eligibility import may_have_victims, may_try_somewhere
from apportion_engine.policy.job_order import JobOrder, keys_by_user
from apportion_engine.policy.scenario import Scenario
from apportion_engine.records.decisions import Decision
from apportion_engine.session import Session
from apportion_engine.sieve import Moves, Way

RULES: tuple[Rule, ...] = ("allocate", "consolidate", "reclaim", "preempt")
"""Placement sees held resources as taken, so the jobs that may use them start here, under the rule "allocate"."""

_WITH_VICTIMS = RULES[1:]
_EXHAUSTIVE_JOBS = 100
_NEWEST_GROUPS = 64
_STEPS_PER_JOB = 8


def evict(session: Session, tools: Tools, budget: SearchBudget | None) -> Iterator[Decision]:
    """Each decision stays in effect in the session. Without a budget, it searches for every job that waits."""
    savepoint, evictor = session.savepoint(), _Evictor(session, tools, Attempts.ordinary(session, tools))
    if budget:
        budget.begin_round(session.state.version)
    session.evicted_for.clear()
    work = tools.limits.work_per_rule
    for rule in RULES:
        before = session.savepoint()
        yield from evictor.serve_within(budget, rule, work) if budget else evictor.serve(rule)
        if rule == "allocate":
            yield from evictor.serve_holders()
            yield from claim_holds(session)
            yield from backfill(session, tools)
        if budget and rule in budget.rules_cut_short and session.savepoint() > before:
            work //= 8  # A milder rule has more to do, so this round should soon end.
    if budget:
        yield from evictor.repair_broken_gangs(budget.rules_cut_short)
    yield from _stop_broken_gangs(session)
    if session.savepoint() == savepoint and tools.limits.is_small(session.state):
        # A last resort, for one decision only: after any change, the ordinary search comes first again.
        serve = _Evictor(session, tools, Attempts.exhaustive(session, tools)).serve_the_first
        yield from islice(chain.from_iterable(map(serve, _WITH_VICTIMS)), 1)


def reclaim_between(
    session: Session, tools: Tools, waiting: Collection[Queue], running: Collection[Queue]
) -> Iterator[Decision]:
    """Reclaim only for the jobs that wait in some leaves, and only from others. Its cost is that of those leaves."""
    by_leaf = session.backlog.by_leaf
    order = JobOrder(session, keys_by_user(group for leaf in waiting for group in by_leaf.get(leaf, {}).values()))
    return _Evictor(session, tools, Attempts.among(session, tools, running)).serve("reclaim", order)


def decide_for(session: Session, tools: Tools, job: Job) -> Decision | None:
    """How the job would start its next increment, if it were first in the order."""
    if started := place_increment(session, tools.scorer, job):
        return decision_of(job, "allocate", Scenario(started, {}), ())
    kinds = [Attempts.ordinary, *[Attempts.exhaustive] * tools.limits.is_small(session.state)]
    return next(filter(None, (kind(session, tools).try_rules(job, RULES) for kind in kinds)), None)


class _Evictor:
    """Gives each waiting job its attempt, in order."""

    def __init__(self, session: Session, tools: Tools, attempts: Attempts) -> None:
        self._session, self._tools, self._try_rules = session, tools, attempts.try_rules
        self._uses_the_sieve = tools.limits.needs_the_sieve(session)
        self._failed_at: dict[object, int] = {}  # The savepoint at which each kind of job has last failed.

    def serve(self, rule: Rule, order: JobOrder | None = None) -> Iterator[Decision]:
        """Try one rule for each job that waits, in order."""
        order = order or self._order(rule, None)
        while order and (job := order.first):
            if decision := self._serve_one(order, job, [rule], None):
                yield decision

    def serve_within(self, budget: SearchBudget, rule: Rule, work: int) -> Iterator[Decision]:
        if (sweep := budget.begin_rule(rule)) is None:
            return
        if sweep.is_stuck and self._uses_the_sieve:
            yield from self._serve_some(self._order(rule, sweep, _NEWEST_GROUPS), budget, rule, sweep, work // 2)
        order, before = self._order(rule, sweep), self._session.savepoint()
        yield from self._serve_some(order, budget, rule, sweep, work)
        sweep.is_stuck = self._session.savepoint() == before
        budget.end_rule(rule, has_ended_its_sweep=not (order and order.first))

    def serve_holders(self) -> Iterator[Decision]:
        """The order gives up on a group when its first job fails. But a hold may be for another of its jobs."""
        state = self._session.state
        for job in sorted(state.holds, key=BY_ID):
            group = self._session.backlog.by_leaf.get(job.queue, {}).get(job.key) if job.increment else None
            is_behind = group and group.first_rank != job.rank and job in state.holds and job not in state.stopping
            if is_behind and (decision := self._try_rules(job, ["allocate"])):
                yield decision

    def _serve_some(
        self, order: JobOrder | None, budget: SearchBudget, rule: Rule, sweep: Sweep, work: int
    ) -> Iterator[Decision]:
        session, until, may_stop = self._session, self._session.work + work, False
        milder = budget.rules_cut_short  # If one has not reached a job, it gets its try before this rule is used.
        while order and (job := order.first) and not (may_stop and session.work >= until):
            key, rules = job.key, [*milder, rule] if milder and may_try_somewhere(session, job, rule) else [rule]
            if decision := self._serve_one(order, job, rules, sweep):
                yield decision
            may_stop = decision is not None or key in sweep.failed  # Only then does the next round get further.

    def serve_the_first(self, rule: Rule) -> Iterator[Decision]:
        """As `serve` without the sieve, for the first few jobs."""
        session = self._session
        keys = (
            self._tools.sieve.everything().by_user() if self._uses_the_sieve else keys_by_user(session.backlog.groups())
        )
        if not session.state.reservations.reservations:  # Of keys that differ only in their times, the best will do.
            # A job that runs cannot stand for one that does not, since it may not move its own replicas.
            best = {(key.kind, key.user, key.is_running): key for its in keys.values() for key in its}
            kept = set(best.values())
            keys = {line: [key for key in its if key in kept] for line, its in keys.items()}
        order = JobOrder(session, keys)
        for _ in range(_EXHAUSTIVE_JOBS):
            if (job := order.first) and (decision := self._serve_one(order, job, [rule], None)):
                yield decision

    def repair_broken_gangs(self, rules: Sequence[Rule]) -> Iterator[Decision]:
        """A broken gang is about to be stopped, so it cannot wait for its turn under the rules that were cut short."""
        for job in sorted(self._session.backlog.broken, key=BY_ID) if rules else ():
            if job.is_broken and job.increment and (repair := self._try_rules(job, rules)):
                yield repair

    def _order(self, rule: Rule, sweep: Sweep | None, newest: int = 0) -> JobOrder | None:
        """None if no job could use the rule."""
        session, sits_out = self._session, sweep.sits_out if sweep and sweep.failed else None
        if rule == "allocate" and not session.state.holds:
            return None
        if not self._uses_the_sieve:
            fit = session.layout.fit
            groups = [it for it in session.backlog.groups() if fit(it.key.shape).could_ever_fit(it.key.increment)]
            return JobOrder(session, keys_by_user(groups), sits_out) if groups else None
        way = Way.HELD if rule == "allocate" else Way[rule.upper()]
        if way is Way.RECLAIM and session.state.settings.in_quota_reclaim != "disabled":
            way = Way.IN_QUOTA_MOVING_ANYONE
        moves = Moves.ANYWHERE if self._tools.limits.allows_chains(session) else Moves.TO_WHAT_IS_FREE
        hopeful = self._tools.sieve.hopeful(session, way, moves, newest)
        return SievedOrder(session, hopeful, sits_out) if hopeful else None

    def _serve_one(self, order: JobOrder, job: Job, rules: Sequence[Rule], sweep: Sweep | None) -> Decision | None:
        session, state = self._session, self._session.state
        session.work += _STEPS_PER_JOB
        alike = rules[-1], job.key.kind, session.access(job)
        has_a_chance = session.layout.fit(job.shape).could_ever_fit(job.increment)
        has_a_chance = has_a_chance and self._failed_at.get(alike) != session.savepoint()
        if has_a_chance and (decision := self._try_rules(job, rules)):
            order.update(job)
            session.evicted_for.update((victim.job, job.id) for victim in decision.victims if not victim.moves_to)
            for leaf in {state.jobs[victim.job].queue for victim in decision.victims}:
                order.update_queue(leaf)
            return decision
        # Skip all jobs with this key, unless the failure may be this job's own: it may have no victims, or it has
        # running replicas, which it cannot move but the next job can.
        alone = not may_have_victims(session, job) or (bool(job.active) and self._tools.limits.is_small(state))
        if not alone and "allocate" not in rules and not job.active:
            self._failed_at[alike] = session.savepoint()
        if sweep and not alone:
            sweep.count_failure(session.backlog.by_leaf[job.queue][job.key])
        order.skip(job, alone)
        return None


def _stop_broken_gangs(session: Session) -> Iterator[Decision]:
    """A gang that is still below its minimum does no useful work, so the rest of it is stopped."""
    for job in sorted(session.backlog.broken, key=BY_ID):
        allocations = job.in_replica_order()
        session.stop_all(allocations)
        yield Decision("brokenGang", job.id, (), (victim_of(allocations, ()),))
