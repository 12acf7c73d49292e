"""The search for a small, legal set of victims. Consolidation, reclaim and preemption all use it.

One *pass* goes like this:

1. Take candidates in victim order until the job would fit without them.
2. Trim: put back each one that the job does not need, the last taken first.
3. Try the trimmed set for real (`reprieve.py`). If the preemptor refuses the result, try the untrimmed set, which
   allows chains of moves. If it refuses that too, take the next candidate and go back to 2.
4. Shrink what was accepted, until no victim can be spared.

For example, a job needs 2 GPUs on one node, and the candidates, of one GPU each, are A on node 1, and B and C on
node 2. It fits once all three are taken. Trimming puts A back, so the victims are B and C.

If the victims lose work, sets that lose less get a pass too (`cheapest.py`). On a large shard those go first.

If a pass fails, the next list of candidates gets one. Each pass always makes its first try. Further tries draw on a
budget, so a legal set can be missed; docs/performance.md says how often.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from apportion_engine.actions.candidates import Candidates, in_victim_order
from apportion_engine.actions.cheapest import cheaper_sets
from apportion_engine.actions.exhaustive_search import ExhaustiveSearch
from apportion_engine.actions.fit_check import FitCheck
from apportion_engine.actions.place import place_increment
from apportion_engine.actions.reprieve import restore_scenario, try_victims
from apportion_engine.actions.tools import Tools
from apportion_engine.actions.walks import Walks, for_limits
from apportion_engine.model.columns import total
from apportion_engine.model.entities import Job, Node
from apportion_engine.model.queues import Queue
from apportion_engine.policy.admission import ExceededBound, exceeded_at_least
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.policy.scenario import Scenario, VictimGroup
from apportion_engine.scoring.scorer import Ask
from apportion_engine.session import Session

_PASS_BUDGET = 2000
"""How many victims one pass may put through trims and tries, in all."""

_PASS_BUDGET_WITH_THE_SIEVE = 200
_EXHAUSTIVE_SHRINK_BUDGET = 20_000
_STEPS_PER_TRY = 20


def find_victims(session: Session, tools: Tools, preemptor: Preemptor, leaves: Collection[Queue]) -> Scenario | None:
    """Among all that runs in these leaves. The scenario that it returns is in effect in the session."""
    job, fit = preemptor.job, session.layout.fit(preemptor.job.shape)
    preemptor.include(leaves)
    if not (leaves := preemptor.victim_leaves()) or _no_victim_helps(
        preemptor, exceeded_at_least(job, fit, session.gpu_class)
    ):
        return None
    savepoint, fit_already = session.savepoint(), _fit_already(session, tools, job)
    check = FitCheck(session, job, fit_already)
    search = _VictimSearch(session, tools, preemptor, check, _PASS_BUDGET)
    usual = search.run(in_victim_order(session, preemptor, leaves, check.would_fit))
    if not (any(map(preemptor.loss, usual.victims)) if usual else search.has_tried):
        return usual
    session.roll_back(savepoint)
    check = FitCheck(session, job, fit_already)
    sets = cheaper_sets(session, tools.scorer, preemptor, check, usual)
    cheaper = _VictimSearch(session, tools, preemptor, check, 0).run(sets)
    if usual and not cheaper:
        restore_scenario(session, usual)
    return cheaper or usual


def find_victims_with_the_sieve(session: Session, tools: Tools, preemptor: Preemptor) -> Scenario | None:
    """As `find_victims` in all leaves, at the cost of the nodes that it tries."""
    job, fit = preemptor.job, session.layout.fit(preemptor.job.shape)
    if _no_victim_helps(preemptor, exceeded := exceeded_at_least(job, fit, session.gpu_class)):
        return None
    (may_fit,) = tools.sieve.may_fit([job.shape], counts_stopping_as_free=True)
    if may_fit and not exceeded and (started := place_increment(session, tools.scorer, job)):
        return Scenario(started, {})  # An earlier decision's victims have freed enough.
    fit_already = _fit_already(session, tools, job) if may_fit else Counter[Node]()
    missing, in_queue = job.increment - fit_already.total(), list[VictimGroup]()
    if exceeded or not missing:  # If it fits and was not admitted, it is over a limit on the nodes that have room.
        in_queue, suffice = for_limits(session, preemptor, fit.least if exceeded else fit.most)
        if exceeded and not suffice:
            return None
    check = FitCheck(session, job, fit_already)
    on_nodes = Walks(session, tools.sieve, preemptor, check).lists(missing) if missing else [[]]
    search = _VictimSearch(session, tools, preemptor, check, _PASS_BUDGET_WITH_THE_SIEVE)
    return search.run(dict.fromkeys((*victims, *in_queue)) for victims in on_nodes)


def _no_victim_helps(preemptor: Preemptor, exceeded: ExceededBound | None) -> bool:
    """No victim is non-preemptible, so none frees quota for such a job. And a move frees nothing of a limit.

    Nobody is evicted to make room under a user's cap.
    """
    return exceeded is not None and (exceeded.bound != "limit" or preemptor.rule == "consolidate")


def _fit_already(session: Session, tools: Tools, job: Job) -> Counter[Node]:
    return Counter(node for node, _, _ in tools.scorer.place([(Ask(job.shape, session.access(job)), job.increment)]))


class _VictimSearch:
    def __init__(self, session: Session, tools: Tools, preemptor: Preemptor, check: FitCheck, budget: int) -> None:
        self._session, self._scorer, self._preemptor = session, tools.scorer, preemptor
        self._check, self._is_small = check, tools.limits.is_small(session.state)
        self._savepoint = session.savepoint()
        self._budget = self._pass_budget = budget
        self._most = total([session.layout.fit(preemptor.job.shape).most.charge] * preemptor.job.increment)
        self._tried: set[tuple[VictimGroup, ...]] = set()

    @property
    def has_tried(self) -> bool:
        """Whether any candidates have made room, allowed or not."""
        return bool(self._tried)

    def run(self, lists: Iterable[Candidates]) -> Scenario | None:
        for candidates in lists:
            self._budget = self._pass_budget
            if scenario := self._pass(candidates):
                return scenario
        return None

    def _pass(self, candidates: Iterable[VictimGroup]) -> Scenario | None:
        check, taken, is_first_fit = self._check, [], not self._check.fits
        for candidate in candidates:
            taken.append(candidate)
            check.take(candidate)
            self._session.work += 2
            if not check.fits:
                continue
            needed, spared = self._trim(taken)
            if scenario := self._try(needed):
                # The first time that the job fits, the last victim is needed, and trimming has shown that the rest are.
                is_minimal = is_first_fit and not _has_minimum_and_elastic(needed)
                return scenario if is_minimal else self._shrink(scenario, needed)
            check.take_all(spared)
            if self._budget <= 0:
                break
            if spared and (scenario := self._try(taken)):
                return self._shrink(scenario, taken)
            self._budget -= len(taken)
            is_first_fit = False
        check.put_back_all(taken)
        return None

    def _trim(self, taken: list[VictimGroup]) -> tuple[list[VictimGroup], list[VictimGroup]]:
        """The victims that are needed, and those put back. A job that loses its minimum keeps no elastic replica."""
        needed: list[VictimGroup] = []
        spared: list[VictimGroup] = []
        stopped_whole: set[Job] = set()
        for victim in reversed(taken):
            if needed and victim.job not in stopped_whole and self._check.put_back_if_spare(victim):
                spared.append(victim)
                continue
            needed.append(victim)
            if victim.is_minimum:
                stopped_whole.add(victim.job)
        return needed[::-1], spared

    def _try(self, victims: list[VictimGroup]) -> Scenario | None:
        if tuple(victims) in self._tried:
            return None
        self._tried.add(tuple(victims))
        self._budget -= len(victims)
        if self._preemptor.rule == "consolidate" and not self._preemptor.is_within_move_loss(self._most, victims):
            return None
        self._session.work += _STEPS_PER_TRY
        return try_victims(self._session, self._scorer, self._preemptor, victims)

    def _shrink(self, scenario: Scenario, taken: list[VictimGroup]) -> Scenario:
        """Try the scenario without each of its victims in turn, and start over whenever that works."""
        session, check, budget = self._session, self._check, _PASS_BUDGET
        exhaustive = ExhaustiveSearch(session, _EXHAUSTIVE_SHRINK_BUDGET) if self._is_small else None
        check.put_back_all(victim for victim in taken if victim not in scenario.victims)
        untried = list(scenario.victims)
        while untried and budget > 0:
            victim = untried.pop()
            if not check.put_back_if_spare(victim):
                continue
            fewer = [other for other in scenario.victims if other is not victim]
            budget -= len(fewer)
            session.roll_back(self._savepoint)
            smaller = try_victims(session, self._scorer, self._preemptor, fewer)
            if exhaustive and not smaller:
                smaller = exhaustive.place(self._preemptor, fewer, [it for it in fewer if scenario.victims[it]])
            if smaller:
                check.put_back_all(other for other in fewer if other not in smaller.victims)
                scenario, untried = smaller, list(smaller.victims)
            else:
                check.take(victim)
                restore_scenario(session, scenario)
        return scenario


def _has_minimum_and_elastic(victims: list[VictimGroup]) -> bool:
    """Trimming keeps a job's minimum and its elastic replicas together, so only shrinking can spare one of them."""
    with_elastic = {victim.job for victim in victims if not victim.is_minimum}
    return bool(with_elastic) and any(victim.is_minimum and victim.job in with_elastic for victim in victims)
