"""Runs the actions, in rounds. The services, `simulate`, `plan` and the audit differ only in their `Mode`.

A round reads the state, leaves it as it was, and returns decisions for the `Applier`:

    scheduler = Scheduler(state, Mode.LIVE)
    applier.commit_plan(scheduler.placement_round(now_ms) or scheduler.preemption_round(now_ms))

A new action goes into `place` or `make_room`, and is then part of all four.
"""

from collections.abc import Iterator
from enum import Enum, auto

from msgspec.structs import replace

from apportion_engine.actions.allocate import STEPS_PER_REPLICA, allocate, before_a_needless_risk, rebind
from apportion_engine.actions.backfill import backfill, backfill_before_holders, lend
from apportion_engine.actions.evict import RULES, evict
from apportion_engine.actions.hold import StaleHolds, new_holds
from apportion_engine.actions.search_budget import Rests, SearchBudget
from apportion_engine.actions.search_limits import SearchLimits
from apportion_engine.actions.timed_holds import TimedHolds
from apportion_engine.actions.tools import Tools
from apportion_engine.model.state import State
from apportion_engine.records.decisions import Decision, Victim
from apportion_engine.scoring.backends import Scoring
from apportion_engine.scoring.crossover import Clock
from apportion_engine.scoring.scorer import Scorer
from apportion_engine.session import Session
from apportion_engine.sieve import Sieve

_WORK_PER_PLACEMENT_ROUND = 1000 * STEPS_PER_REPLICA
_LEND_EVERY_MS = 10_000  # On a large shard. Room is lent for 10 minutes or more, so these seconds matter little.
_DEFAULT_LIMITS = SearchLimits()


class Mode(Enum):
    LIVE = auto()
    """The services. A round comes at least every second, so the search for holds is spread over the seconds."""

    SIMULATED = auto()
    """`simulate`. A round takes no time, and none comes until something changes, so each looks for every hold."""

    INSTANT = auto()
    """`plan` and the audit. Victims stop at once and no job ever ends, so nothing is nominated and no hold is made."""


class Scheduler:
    """It belongs to one state, and keeps that state's score tables, sieve and search budget from round to round.

    `scoring` says where placement scores nodes. Under "auto" it needs a `clock` to find out that a GPU is faster.
    """

    def __init__(
        self,
        state: State,
        mode: Mode,
        scoring: Scoring = "cpu",
        clock: Clock | None = None,
        limits: SearchLimits = _DEFAULT_LIMITS,
    ) -> None:
        self.state, self._mode = state, mode
        self._budget, self.stale_holds = SearchBudget(RULES), StaleHolds()
        self._timed_holds = TimedHolds()
        self._next_lending_ms = 0
        # Placement can use only what is free now. Preemption also counts on what stopping replicas are about to free.
        is_instant = mode is Mode.INSTANT
        self.scorer = Scorer(state, scoring, counts_stopping_as_free=is_instant, clock=clock)
        preemption_scorer = self.scorer if is_instant else Scorer(state, "cpu", counts_stopping_as_free=True)
        self.tools = Tools(preemption_scorer, Sieve(state, limits.runs_per_sifting), limits, Rests())

    @property
    def has_unsearched_jobs(self) -> bool:
        """Whether the next round of preemption could find something even though nothing has changed."""
        return self._budget.is_unfinished

    def placement_round(self, now_ms: int) -> list[Decision]:
        """Start what fits in free resources."""
        with Session(self.state, now_ms, lazy_shares=not self.state.classes) as session:
            rebound = list(rebind(session, self.scorer, self.tools.sieve))
            return rebound or before_a_needless_risk(session, self.place(session, _WORK_PER_PLACEMENT_ROUND))

    def preemption_round(self, now_ms: int) -> list[Decision]:
        """Evict, move and hold for the jobs that do not fit. While `has_unsearched_jobs`, the next round goes on."""
        with Session(self.state, now_ms) as session:
            if self._mode is Mode.INSTANT:  # Its callers have let placement finish.
                return list(self.make_room(session, self._budget))
            lifts = list(self.stale_holds.lift(session))  # On the real state, by which the ledger accepts a hold too.
            # Placement runs at the same time. Assume its work done, so that nothing stops for a job that fits anyway.
            if self._mode is Mode.LIVE or self.state.stopping:  # A simulation has let placement finish.
                allocate(session, self.tools.scorer, self.tools.sieve, _WORK_PER_PLACEMENT_ROUND)
            if session.work >= _WORK_PER_PLACEMENT_ROUND:
                return lifts
            session.nominates = True
            decisions = [*lifts, *self.make_room(session, self._budget)]
        # A victim that was only assumed to run need not be stopped. The nomination on its node keeps it from starting.
        return [replace(each, victims=tuple(filter(self._really_runs, each.victims))) for each in decisions]

    def place(self, session: Session, max_work: int) -> list[Decision]:
        """The actions of placement. Their decisions stay in effect in the session."""
        return allocate(session, self.scorer, self.tools.sieve, max_work)

    def make_room(self, session: Session, budget: SearchBudget | None = None) -> Iterator[Decision]:
        """The actions of preemption, in order. Their decisions stay in effect in the session."""
        manages_holds, victims = self._mode is not Mode.INSTANT, set[int]()
        if manages_holds:
            yield from backfill_before_holders(session, self.tools)
        for decision in evict(session, self.tools, budget):
            victims.update(victim.job for victim in decision.victims)
            yield decision
        # While there is more to evict, a job may start without a hold.
        if manages_holds and not (victims and self.has_unsearched_jobs):
            yield from (timed := list(self._timed_holds.make(session, self.tools, victims)))
            yield from new_holds(session, self.tools, victims, is_live=self._mode is Mode.LIVE)
            if timed and not victims:  # Before placement gives what is left to longer jobs.
                yield from backfill(session, self.tools)
            if session.now_ms >= self._next_lending_ms or self.tools.limits.is_small(self.state):
                self._next_lending_ms = session.now_ms + _LEND_EVERY_MS
                yield from lend(session, self.tools)

    def _really_runs(self, victim: Victim) -> bool:
        active = self.state.jobs[victim.job].active
        return all(replica in active for replica, _ in victim.replicas)
