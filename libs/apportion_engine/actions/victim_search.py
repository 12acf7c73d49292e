"""The search that consolidation, reclaim and preemption share.

Units are taken in victim order until the step would fit. The set is trimmed to those that the step needs, and tried; if
the claim refuses the result, so is the untrimmed set, which allows chains of moves; then the next unit is taken. Units
that may not be lost can hide a legal set from that search, so it is repeated on each node by itself, and on only the
units that may be lost. Whatever is accepted is shrunk until no victim can be spared.

Each pass always makes its first try. Further tries draw on a budget, so a hopeless step costs about one walk over the
candidates.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, tee

from apportion_engine.actions.exhaustive_search import Puzzle, is_small
from apportion_engine.actions.fit_check import Clearing
from apportion_engine.actions.scenario import rearrange, redo
from apportion_engine.model.jobs import Job
from apportion_engine.model.nodes import Node
from apportion_engine.policy.admission import breach
from apportion_engine.policy.preemptor import Claim, Outcome, Unit
from apportion_engine.policy.victim_order import victim_order
from apportion_engine.scoring.scorer import Ask, Scorer
from apportion_engine.session import Trial

_BUDGET = 2000
"""Units that one pass may put through trims and tries."""

_SEATS_TO_SPARE_A_VICTIM = 20_000
_FEW_ALLOCATIONS = 256
_MOST_MOVES_PER_REPLICA = 256


def find_room(trial: Trial, scorer: Scorer, claim: Claim) -> Outcome | None:
    """Leaves the accepted moves in the trial."""
    state, job = trial.state, claim.job
    state.backlog.sync()
    leaves = claim.reached()
    fit = state.layout.fit(job.shape)
    beyond = breach(job.queue, job.preemptible, fit.cheapest, job.step)
    if not leaves or (beyond and (beyond.bound == "quota" or claim.rule == "consolidate")):
        return None
    candidates = victim_order(state, claim, leaves)
    if claim.rule == "consolidate" and len(state.allocations) > _FEW_ALLOCATIONS:
        # In a large shard, give up chains of moves: look only at the first units that have somewhere to go now.
        movable = set(scorer.fitting(list(state.shapes.values())))
        movers = (unit for unit in candidates if unit.job.shape in movable)
        candidates = islice(movers, _MOST_MOVES_PER_REPLICA * job.step if movable else 0)
    fits_already = Counter(node for node, _, _ in scorer.place([(Ask(job.shape), job.step)]))
    return _Search(trial, scorer, claim, Clearing(job, fit, fits_already)).run(candidates)


class _Search:
    def __init__(self, trial: Trial, scorer: Scorer, claim: Claim, clearing: Clearing) -> None:
        self._trial, self._scorer, self._claim, self._clearing = trial, scorer, claim, clearing
        self._mark = trial.mark()
        self._budget = _BUDGET
        self._tried: set[tuple[Unit, ...]] = set()

    def run(self, candidates: Iterator[Unit]) -> Outcome | None:
        first, again = tee(candidates)
        outcome = self._walk(first)
        if outcome or not self._tried:  # Nothing was tried if the step does not fit even with every candidate gone.
            return outcome
        units = list(again)
        self._budget = _BUDGET
        for on_one_node in _by_node(units) if self._claim.job.step == 1 else ():
            if self._budget > 0 and (outcome := self._walk(on_one_node)):
                return outcome
        self._budget = _BUDGET
        return self._walk(self._losable(units)) if self._claim.reclaims else None

    def _walk(self, units: Iterable[Unit]) -> Outcome | None:
        clearing, taken, is_first_fit = self._clearing, [], not self._clearing.fits
        for unit in units:
            taken.append(unit)
            clearing.take(unit)
            if not clearing.fits:
                continue
            kept, spared = self._trim(taken)
            if outcome := self._try(kept):
                # At the first fit the newest unit is needed, and trimming has shown that the others are.
                return outcome if is_first_fit and not _has_untried_extras(kept) else self._shrink(outcome, kept)
            clearing.take_all(spared)
            if self._budget <= 0:
                break
            if spared and (outcome := self._try(taken)):
                return self._shrink(outcome, taken)
            self._budget -= len(taken)
            is_first_fit = False
        clearing.take_all(taken, -1)
        return None

    def _trim(self, taken: list[Unit]) -> tuple[list[Unit], list[Unit]]:
        """The units that stay taken, and those put back."""
        kept: list[Unit] = []
        spared: list[Unit] = []
        cores: set[Job] = set()
        for unit in reversed(taken):
            if kept and unit.job not in cores and self._clearing.fits_without(unit):
                spared.append(unit)
                continue
            kept.append(unit)
            if unit.core:
                cores.add(unit.job)
        return kept[::-1], spared

    def _try(self, units: list[Unit]) -> Outcome | None:
        if tuple(units) in self._tried:
            return None
        self._tried.add(tuple(units))
        self._budget -= len(units)
        return rearrange(self._trial, self._scorer, self._claim, units)

    def _shrink(self, outcome: Outcome, taken: list[Unit]) -> Outcome:
        """Spare each victim that the plan can do without."""
        trial, clearing, budget = self._trial, self._clearing, _BUDGET
        puzzle = Puzzle(trial, _SEATS_TO_SPARE_A_VICTIM) if is_small(trial.state) else None
        clearing.take_all((unit for unit in taken if unit not in outcome.disturbed), -1)
        unsure = list(outcome.disturbed)
        while unsure and budget > 0:
            unit = unsure.pop()
            if not clearing.fits_without(unit):
                continue
            fewer = [other for other in outcome.disturbed if other is not unit]
            budget -= len(fewer)
            trial.roll_back(self._mark)
            smaller = rearrange(trial, self._scorer, self._claim, fewer)
            if puzzle and not smaller:
                smaller = puzzle.solve(self._claim, fewer, [other for other in fewer if outcome.disturbed[other]])
            if smaller:
                clearing.take_all((other for other in fewer if other not in smaller.disturbed), -1)
                outcome, unsure = smaller, list(smaller.disturbed)
            else:
                clearing.take(unit)
                redo(trial, outcome)
        return outcome

    def _losable(self, units: list[Unit]) -> Iterator[Unit]:
        """Those that could be lost if they were the only loss. A core needs that of all its extras too."""
        stuck: set[Job] = set()
        for unit in units:
            if self._claim.grounds(self._claim.price, [unit]) is None:
                stuck.add(unit.job)
            elif not (unit.core and unit.job in stuck):
                yield unit


def _has_untried_extras(kept: list[Unit]) -> bool:
    """Trimming keeps the extras of a core that it keeps. But the core may move, or they may be enough without it."""
    extended = {unit.job for unit in kept if not unit.core}
    return bool(extended) and any(unit.core and unit.job in extended for unit in kept)


def _by_node(units: list[Unit]) -> Iterator[list[Unit]]:
    """For each node, in victim order: the units on it, and the extras elsewhere that go before one of its cores."""
    on_node: defaultdict[Node, set[int]] = defaultdict(set)
    of_job: defaultdict[Job, list[int]] = defaultdict(list)
    for index, unit in enumerate(units):
        of_job[unit.job].append(index)
        for node in dict.fromkeys(allocation.node for allocation in unit.allocations):
            on_node[node].update(of_job[unit.job] if unit.core else (index,))
    return ([units[index] for index in sorted(indexes)] for indexes in on_node.values())
