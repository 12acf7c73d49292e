"""Trying one set of victims: stop them, place the step, and bring back all that can come back."""

from apportion_engine.admission import breach
from apportion_engine.allocate import place_replicas, place_step
from apportion_engine.claims import Claim, Outcome, Unit
from apportion_engine.columns import total
from apportion_engine.jobs import Allocation, Shape
from apportion_engine.scoring.scorer import Ask, Scorer
from apportion_engine.trial import Trial


def rearrange(trial: Trial, scorer: Scorer, claim: Claim, units: list[Unit]) -> Outcome | None:
    """Leaves the moves in the trial if the claim allows them, and otherwise nothing."""
    mark = trial.mark()
    for unit in units:
        for allocation in unit.allocations:
            trial.stop(allocation)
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


class _Comeback:
    def __init__(self, trial: Trial, scorer: Scorer) -> None:
        self._trial, self._scorer = trial, scorer
        self._has_room: dict[Shape, bool] = {}  # Room only shrinks here, so False is final.
        self.away: dict[Unit, list[Allocation]] = {}

    def bring_back(self, units: list[Unit]) -> None:
        """First those whose own places are free, then the rest."""
        for unit in [unit for unit in units if self._return(unit, may_move=False) is None]:
            allocations = self._return(unit, may_move=True)
            if allocations != list(unit.allocations):
                self.away[unit] = allocations or []

    def _return(self, unit: Unit, may_move: bool) -> list[Allocation] | None:
        trial, job = self._trial, unit.job
        if not unit.core and len(job.held) < job.least:
            return None
        mark, placeless = trial.mark(), []
        for allocation in unit.allocations:
            footprint = allocation.footprint
            if allocation.node.has_room(footprint, allocation.gpus) and not breach(job.queue, True, footprint.charge):
                trial.resume(allocation)
            else:
                placeless.append(allocation.replica)
        if not placeless:
            return list(unit.allocations)
        # A move restarts the whole unit, which a node that takes no new work would not allow.
        if may_move and self._fits_somewhere(job.shape) and self._can_restart(unit, placeless):
            if place_replicas(trial, self._scorer, job, placeless):
                return [job.held[allocation.replica] for allocation in unit.allocations]
            del self._has_room[job.shape]
        trial.roll_back(mark)
        return None

    def _fits_somewhere(self, shape: Shape) -> bool:
        if shape not in self._has_room:
            self._has_room[shape] = bool(self._scorer.place([(Ask(shape), 1)]))
        return self._has_room[shape]

    def _can_restart(self, unit: Unit, placeless: list[int]) -> bool:
        fit, moving = self._trial.state.layout.fit(unit.job.shape), set(placeless)
        return all(
            each.footprint in fit.options_on(each.node) for each in unit.allocations if each.replica not in moving
        )
