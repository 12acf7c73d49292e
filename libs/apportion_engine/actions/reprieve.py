"""Trying one set of victims: stop them all, place the waiting job, and then reprieve as many of them as possible.

A victim whose own GPUs are still free stays where it is, and is no victim after all. One that fits on another node is
moved there. Only the rest are evicted. The last victim chosen is the first to be reprieved.
"""

from itertools import chain

from apportion_engine.actions.place import move_replicas, place_increment
from apportion_engine.model.columns import Charge, total
from apportion_engine.model.entities import Allocation
from apportion_engine.policy.admission import is_admitted_on
from apportion_engine.policy.class_rights import keeps_its_class
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.policy.scenario import Scenario, VictimGroup
from apportion_engine.scoring.scorer import Ask, Scorer
from apportion_engine.session import Session


def try_victims(session: Session, scorer: Scorer, preemptor: Preemptor, victims: list[VictimGroup]) -> Scenario | None:
    """If the preemptor allows the result, it stays in effect in the session. Otherwise it is rolled back."""
    savepoint = session.savepoint()
    session.stop_all(each for victim in victims for each in victim.allocations)
    if started := place_increment(session, scorer, preemptor.job):
        charge = total(allocation.footprint.charge for allocation in started)
        outranked = {leaf for leaf in {victim.job.queue for victim in victims} if preemptor.outranks(leaf, charge)}
        reprieve = _Reprieve(session, scorer, preemptor, charge)
        # Queues of a lower priority get what is left after the others.
        reprieve.offer([victim for victim in reversed(victims) if victim.job.queue not in outranked])
        reprieve.offer([victim for victim in reversed(victims) if victim.job.queue in outranked])
        displaced = reprieve.displaced
        scenario = Scenario(started, {victim: displaced[victim] for victim in victims if victim in displaced})
        if preemptor.allows(scenario):
            return scenario
    session.roll_back(savepoint)
    return None


def restore_scenario(session: Session, scenario: Scenario) -> None:
    """Put a scenario that was rolled back into effect again."""
    session.stop_all(each for victim in scenario.victims for each in victim.allocations)
    for allocation in chain(scenario.started, *scenario.victims.values()):
        session.resume(allocation)


class _Reprieve:
    def __init__(self, session: Session, scorer: Scorer, preemptor: Preemptor, charge: Charge) -> None:
        self._session, self._scorer, self._preemptor, self._charge = session, scorer, preemptor, charge
        self._fits_somewhere: dict[Ask, bool] = {}  # Free resources only shrink here, so False stays true.
        self.displaced: dict[VictimGroup, list[Allocation]] = {}  # With where each has moved to, if anywhere.

    def offer(self, victims: list[VictimGroup]) -> None:
        """First let all stay that can, so that no move takes the place of one that could have stayed."""
        displaced, preemptor = [victim for victim in victims if not self._stays(victim)], self._preemptor
        if not preemptor.is_within_move_loss(self._charge, displaced):  # Then those that cannot be evicted go first.
            displaced.sort(key=preemptor.may_evict_alone)
        for victim in displaced:
            # An elastic replica gets a second try, since its job's minimum may have been moved by now.
            if victim.is_minimum or not self._stays(victim):
                self.displaced[victim] = self._move(victim)

    def _stays(self, victim: VictimGroup) -> bool:
        if _is_elastic_without_minimum(victim):
            return False
        savepoint = self._session.savepoint()
        for allocation in victim.allocations:
            if not self._resumes(allocation):
                self._session.roll_back(savepoint)
                return False
        return True

    def _move(self, victim: VictimGroup) -> list[Allocation]:
        """The whole group restarts, so a replica keeps its node only if that would still take it as new work."""
        session, job = self._session, victim.job
        ask = Ask(job.shape, session.access(job))
        if _is_elastic_without_minimum(victim) or not (victim.may_start_again and self._could_move(ask)):
            return []
        if not keeps_its_class(session, victim.allocations, ()):
            return []
        if not self._preemptor.is_within_move_loss(self._charge, [victim, *filter(self.displaced.get, self.displaced)]):
            return []
        savepoint, fit, closed = session.savepoint(), session.layout.fit(job.shape), session.closed_to(job)
        to_place = [
            each
            for each in victim.allocations
            if each.node in closed or not (each.footprint in fit.options_on(each.node) and self._resumes(each))
        ]
        if to_place and move_replicas(session, self._scorer, to_place):
            return [job.active[each.replica] for each in victim.allocations]
        session.roll_back(savepoint)
        del self._fits_somewhere[ask]
        return []

    def _resumes(self, allocation: Allocation) -> bool:
        node, footprint = allocation.node, allocation.footprint
        if not (node.fits(footprint, allocation.gpus) and is_admitted_on(allocation.job, node, footprint)):
            return False
        self._session.resume(allocation)
        return True

    def _could_move(self, ask: Ask) -> bool:
        if ask not in self._fits_somewhere:
            self._fits_somewhere[ask] = bool(self._scorer.place([(ask, 1)]))
        return self._fits_somewhere[ask]


def _is_elastic_without_minimum(victim: VictimGroup) -> bool:
    return not victim.is_minimum and len(victim.job.active) < victim.job.min_remaining
