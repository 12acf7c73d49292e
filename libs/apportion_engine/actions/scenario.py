"""Trying one set of victims: stop them, place the step, and bring back all that can come back."""

from itertools import chain

from apportion_engine.actions.allocate import place_replicas, place_step
from apportion_engine.model.columns import total
from apportion_engine.model.jobs import Allocation, Shape
from apportion_engine.policy.admission import breach
from apportion_engine.policy.preemptor import Claim, Outcome, Unit
from apportion_engine.scoring.scorer import Ask, Scorer
from apportion_engine.session import Trial


def rearrange(trial: Trial, scorer: Scorer, claim: Claim, units: list[Unit]) -> Outcome | None:
    """Leaves the moves in the trial if the claim allows them, and otherwise nothing."""
    mark = trial.mark()
    trial.stop_all(each for unit in units for each in unit.allocations)
    if started := place_step(trial, scorer, claim.job):
        step = total(allocation.footprint.charge for allocation in started)
        outranked = {leaf for leaf in {unit.job.queue for unit in units} if claim.outranks(leaf, step)}
        comeback = _Comeback(trial, scorer)
        for last in (False, True):
            comeback.bring_back([unit for unit in reversed(units) if (unit.job.queue in outranked) == last])
        outcome = Outcome(started, {unit: comeback.away[unit] for unit in units if unit in comeback.away})
        if claim.allows(outcome):
            return outcome
    trial.roll_back(mark)
    return None


def redo(trial: Trial, outcome: Outcome) -> None:
    """Put an outcome that was rolled back in the trial again."""
    trial.stop_all(each for unit in outcome.disturbed for each in unit.allocations)
    for allocation in chain(outcome.started, *outcome.disturbed.values()):
        trial.resume(allocation)


class _Comeback:
    def __init__(self, trial: Trial, scorer: Scorer) -> None:
        self._trial, self._scorer = trial, scorer
        self._has_room: dict[Shape, bool] = {}  # Room only shrinks here, so False is final.
        self.away: dict[Unit, list[Allocation]] = {}

    def bring_back(self, units: list[Unit]) -> None:
        """First those whose own places are free, then the rest."""
        for unit in [unit for unit in units if not self._stays(unit)]:
            # An extra may only have lacked its core.
            if unit.core or not self._stays(unit):
                self.away[unit] = self._move(unit)

    def _stays(self, unit: Unit) -> bool:
        if _lacks_its_core(unit):
            return False
        mark = self._trial.mark()
        for allocation in unit.allocations:
            if not self._resumes(allocation):
                self._trial.roll_back(mark)
                return False
        return True

    def _move(self, unit: Unit) -> list[Allocation]:
        """The whole unit restarts, so a replica keeps its place only on a node that would take it as new work."""
        trial, job = self._trial, unit.job
        if _lacks_its_core(unit) or not self._fits_somewhere(job.shape):
            return []
        mark, fit = trial.mark(), trial.state.layout.fit(job.shape)
        placeless = [
            each.replica
            for each in unit.allocations
            if not (each.footprint in fit.options_on(each.node) and self._resumes(each))
        ]
        if place_replicas(trial, self._scorer, job, placeless):
            return [job.held[each.replica] for each in unit.allocations]
        trial.roll_back(mark)
        del self._has_room[job.shape]
        return []

    def _resumes(self, allocation: Allocation) -> bool:
        footprint, leaf = allocation.footprint, allocation.job.queue
        if not allocation.node.has_room(footprint, allocation.gpus) or breach(leaf, True, footprint.charge):
            return False
        self._trial.resume(allocation)
        return True

    def _fits_somewhere(self, shape: Shape) -> bool:
        if shape not in self._has_room:
            self._has_room[shape] = bool(self._scorer.place([(Ask(shape), 1)]))
        return self._has_room[shape]


def _lacks_its_core(unit: Unit) -> bool:
    return not unit.core and len(unit.job.held) < unit.job.least
