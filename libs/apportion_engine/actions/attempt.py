"""Trying to start one waiting job under a rule: in the holds that it may take, or with victims."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Self

from apportion.views import Rule
from apportion_engine.actions.exhaustive_search import ExhaustiveSearch
from apportion_engine.actions.place import place_increment
from apportion_engine.actions.reprieve import restore_scenario
from apportion_engine.actions.tools import Tools
from apportion_engine.actions.victim_search import find_victims, find_victims_with_the_sieve
from apportion_engine.model.entities import Allocation, Hold, Job, Node
from apportion_engine.model.queues import Queue
from apportion_engine.policy.admission import is_admitted_on
from apportion_engine.policy.eligibility import claims_under, may_try
from apportion_engine.policy.forecast import ends_make_room_as_soon, is_too_late
from apportion_engine.policy.holds import holders_yielding_to
from apportion_engine.policy.patience import patience_of
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.policy.scenario import Scenario, VictimGroup
from apportion_engine.policy.subtrees import job_outranks
from apportion_engine.records.decisions import Decision, Victim
from apportion_engine.session import Session

_EXHAUSTIVE_SEARCH_BUDGET = 2000
_STEPS_PER_SEARCH = 30

_Search = Callable[[Preemptor], Scenario | None]
"""Finds a scenario that the preemptor allows, and leaves it in effect in the session."""


class Attempts:
    """They all use one kind of search. A decision that one returns is in effect in the session."""

    def __init__(self, session: Session, tools: Tools, search: _Search) -> None:
        self._session, self._tools, self._search = session, tools, search

    @classmethod
    def ordinary(cls, session: Session, tools: Tools) -> Self:
        if not tools.limits.allows_chains(session):
            return cls(session, tools, partial(find_victims_with_the_sieve, session, tools))
        return cls.among(session, tools, ())

    @classmethod
    def among(cls, session: Session, tools: Tools, leaves: Collection[Queue]) -> Self:
        """Without the sieve, and only with victims in these leaves, if any are given."""
        return cls(session, tools, lambda it: find_victims(session, tools, it, _with_victims(session, it, leaves)))

    @classmethod
    def exhaustive(cls, session: Session, tools: Tools) -> Self:
        search = ExhaustiveSearch(session, _EXHAUSTIVE_SEARCH_BUDGET).search
        return cls(session, tools, lambda it: search(it, _with_victims(session, it)))

    def try_rules(self, job: Job, rules: Sequence[Rule]) -> Decision | None:
        session = self._session
        each = (session.in_each(claims_under(session, job, it), partial(self._try_rule, job, it)) for it in rules)
        return next(filter(None, chain.from_iterable(each)), None)

    def _try_rule(self, job: Job, rule: Rule) -> Decision | None:
        session = self._session
        if rule != "allocate" and (self._tools.rests.has(session, job, rule) or not may_try(session, job, rule)):
            return None
        savepoint = session.savepoint()
        lifted = {holder: session.state.holds[holder] for holder in holders_yielding_to(session, job)}
        for holder in lifted:
            session.lift_hold(holder)
        had_a_hold = lifted.pop(job, None) is not None
        if rule != "allocate":
            if found := self._find(job, rule, had_a_hold):
                return self._decide(job, *found, lifted)
        elif (lifted or had_a_hold) and (started := place_increment(session, self._tools.scorer, job)):
            return self._decide(job, rule, Scenario(started, {}), lifted)
        session.roll_back(savepoint)
        return None

    def _find(self, job: Job, rule: Rule, had_a_hold: bool) -> tuple[Rule, Scenario] | None:
        """The first scenario that a search finds, unless the job had better wait, or move others."""
        session, savepoint = self._session, self._session.savepoint()
        for preemptor in self._preemptors(job, rule):
            if scenario := self._search_once(preemptor):
                break
        else:
            if preemptor.patience and not self._tools.limits.allows_chains(session):
                self._tools.rests.begin(session, job, rule)
            return None
        loss = sum(map(preemptor.loss, scenario.victims))
        if not scenario.victims or not (loss or session.state.ends or _have_limits(scenario.victims)):
            return None if is_too_late(session, scenario) else (preemptor.rule, scenario)
        session.roll_back(savepoint)
        with_room: Callable[[], Iterable[Node]] = partial(self._tools.sieve.nodes_with_room, session, job)
        # Room that is free now in a class beyond its limit hides later room, which the ledger's recheck does find.
        views = (with_room, lambda: {each.node for each in scenario.started})[: 1 + bool(session.state.classes)]
        if any(ends_make_room_as_soon(session, job, scenario.victims, nodes, had_a_hold) for nodes in views):
            return None
        # Patience may have kept the job from moves that are cheaper than this.
        if (
            rule != "consolidate"
            and loss
            and patience_of(session, job, "consolidate")
            and may_try(session, job, "consolidate")
        ):
            moves = self._search_once(Preemptor(session, job, "consolidate", most_loss=loss))
            if moves and not is_too_late(session, moves):
                return "consolidate", moves
            session.roll_back(savepoint)
        restore_scenario(session, scenario)
        return None if is_too_late(session, scenario) else (preemptor.rule, scenario)

    def _search_once(self, preemptor: Preemptor) -> Scenario | None:
        self._session.work += _STEPS_PER_SEARCH
        return self._search(preemptor)

    def _preemptors(self, job: Job, rule: Rule) -> Iterator[Preemptor]:
        """The ways to search under a rule, the mildest first."""
        session = self._session
        yield Preemptor(session, job, rule, patience=patience_of(session, job, rule))
        may_outrank = rule == "reclaim" and session.state.settings.in_quota_reclaim != "disabled"
        if may_outrank and any(job_outranks(session, job, leaf) for leaf in session.backlog.running):
            yield Preemptor(session, job, "inQuotaReclaim")
            yield Preemptor(session, job, "inQuotaReclaim", moves_anyone=True)

    def _decide(self, job: Job, rule: Rule, scenario: Scenario, lifted: dict[Job, Hold]) -> Decision:
        """Of the holds that were lifted for the search, the timed ones come back where they are not in its way."""
        session, started = self._session, list(chain(scenario.started, *scenario.victims.values()))
        nodes = {each.node for each in started}
        for holder, hold in lifted.items():
            if hold.start_ms is not None and nodes.isdisjoint(node for node, _, _ in hold.bindings):
                savepoint = session.savepoint()
                session.set_hold(holder, hold)
                if not all(is_admitted_on(it.job, it.node, it.footprint, replicas=0) for it in started):
                    session.roll_back(savepoint)
        still_lifted = tuple(it.id for it in lifted if it not in session.state.holds)
        return decision_of(job, rule, scenario, still_lifted, session.gpu_class)


def _have_limits(victims: Iterable[VictimGroup]) -> bool:
    return any(victim.job.record.time_limit_ms for victim in victims)


def _with_victims(session: Session, preemptor: Preemptor, among: Collection[Queue] = ()) -> list[Queue]:
    """The leaves that run preemptible jobs and that its rule could concern, among these or else among all."""
    running = session.backlog.running
    return [it for it in ([preemptor.job.queue] if preemptor.rule == "preempt" else among or running) if it in running]


def decision_of(
    job: Job, rule: Rule, scenario: Scenario, lifted_holds: tuple[int, ...], gpu_class: str | None = None
) -> Decision:
    victims = tuple(victim_of(group.allocations, moved_to) for group, moved_to in scenario.victims.items())
    placements = tuple(each.placement for each in scenario.started)
    return Decision(rule if victims else "allocate", job.id, placements, victims, lifted_holds, gpu_class)


def victim_of(allocations: Sequence[Allocation], moved_to: Sequence[Allocation]) -> Victim:
    replicas = tuple([(each.replica, each.node.name) for each in allocations])
    return Victim(allocations[0].job.id, replicas, tuple([each.placement for each in moved_to]))
