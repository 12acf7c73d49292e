"""The allocate action: start the waiting jobs that fit in free resources, in order.

The order depends on how much each queue uses, but not on which nodes. So a batch of increments is first charged to the
queues, as if all will fit, and the scorer then finds nodes for the whole batch in one call. If the fifth of 16 does not
fit, the first four stand, and the rest are rolled back. Batches grow while they succeed, and shrink when they fail.
"""

from collections.abc import Iterator
from itertools import compress

from apportion_engine.actions.place import place_increment, place_replicas
from apportion_engine.actions.sieved_order import SievedOrder
from apportion_engine.model.columns import Footprint
from apportion_engine.model.entities import BY_ID, Allocation, Job
from apportion_engine.policy.admission import exceeded_bound
from apportion_engine.records.decisions import Decision
from apportion_engine.scoring.scorer import MAX_ASKS, Ask, Scorer
from apportion_engine.session import Session
from apportion_engine.sieve import Sieve

_NODES_PER_STEP = 30  # Scoring a shape on so many takes as long as one step of `Session.work`.
STEPS_PER_REPLICA = 20


def allocate(session: Session, scorer: Scorer, sieve: Sieve, max_work: int) -> list[Decision]:
    """Stops after the increment with which its work is used up. The decisions stay in effect in the session."""
    if not (fitting := sieve.fitting(session, scorer.counts_stopping_as_free)):
        return []
    # Putting many groups in order takes long. A round then places more, so that most of its time is not spent on that.
    max_work += min(len(fitting), 2 * max_work)
    return _Allocator(session, scorer, SievedOrder(session, fitting), max_work).run()


def before_a_needless_risk(session: Session, decisions: list[Decision]) -> list[Decision]:
    """A holder that starts gives up its held room, which only the next round sees.

    So after a holder, the round ends before the first job that a reservation may stop: it might be safe in that room.
    """
    state, has_freed_room = session.state, False
    for index, decision in enumerate(decisions if state.holds else ()):
        job = state.jobs[decision.job]
        if has_freed_room:
            risky = session.layout.reserved.nodes(session.access(job).last_resort)
            if any(state.nodes[each.node] in risky for each in decision.placements):
                return decisions[:index]
        has_freed_room |= job in state.holds
    return decisions


def rebind(session: Session, scorer: Scorer, sieve: Sieve) -> Iterator[Decision]:
    """A job that is waiting for slow victims to exit takes other resources that have come free meanwhile."""
    state = session.state
    jobs = [job for job in state.nominated if job not in state.stopping and not job.is_broken]
    may_fit = sieve.may_fit([job.shape for job in jobs], counts_stopping_as_free=False) if jobs else []
    for job in sorted(compress(jobs, may_fit), key=BY_ID):
        savepoint = session.savepoint()
        session.stop_all(state.nominated[job])
        if started := place_replicas(session, scorer, job, sorted(each.replica for each in state.nominated[job])):
            yield Decision("rebind", job.id, tuple(each.placement for each in started))
        else:
            session.roll_back(savepoint)


_Charged = tuple[Job, int, list[Allocation]]
"""An increment that is charged but has no nodes yet: its job, the savepoint from before it, and its allocations."""


class _Allocator:
    def __init__(self, session: Session, scorer: Scorer, order: SievedOrder, max_work: int) -> None:
        self._session, self._scorer, self._order = session, scorer, order
        self._max_work = self._work_left = max_work
        self._batch_size = 1
        self._too_many: dict[Ask, int] = {}  # The smallest increment of each that did not fit.
        self._decisions: list[Decision] = []

    def run(self) -> list[Decision]:
        work_before = self._session.work
        while (self._work_left > 0 or not self._decisions) and (job := self._order.first):
            if batch := self._charge_batch():
                self._bind_batch(batch)
                continue
            scoring = self._work_of_scoring(job)
            if not self._known_footprint(job) and (started := place_increment(self._session, self._scorer, job)):
                self._work_left -= scoring
                self._decide(job, started)
                self._order.update(job)
            else:
                self._order.skip(job)
        if self._decisions:  # Without any, it has gone through all, and the next round would get no further.
            work_before += self._max_work - self._work_left
        self._session.work = work_before
        return self._decisions

    def _charge_batch(self) -> list[_Charged]:
        """It ends before the first increment that is not admitted, cannot fit, or whose charge depends on its node."""
        session, batch, work_left = self._session, list[_Charged](), self._work_left
        while (work_left > 0 or not batch) and len(batch) < self._batch_size and (job := self._order.first):
            footprint, increment = self._known_footprint(job), job.increment
            if not footprint or increment >= self._too_many.get(self._ask(job), increment + 1):
                break
            if exceeded_bound(job, footprint.charge, increment, footprint.extra_parts):
                break
            batch.append((job, session.savepoint(), [session.charge(job, footprint) for _ in range(increment)]))
            work_left -= increment * STEPS_PER_REPLICA + self._work_of_scoring(job)
            self._order.update(job)
        return batch

    def _bind_batch(self, batch: list[_Charged]) -> None:
        self._work_left -= sum(map(self._work_of_scoring, {self._ask(job): job for job, _, _ in batch}.values()))
        bindings = self._scorer.place([(self._ask(job), len(allocations)) for job, _, allocations in batch])
        bound = 0
        for index, (job, savepoint, allocations) in enumerate(batch):
            if bound + len(allocations) > len(bindings):
                self._too_many[self._ask(job)] = len(allocations)
                self._session.roll_back(savepoint)
                for undone in dict.fromkeys(job for job, _, _ in batch[index:]):
                    self._order.update(undone)
                self._batch_size = max(self._batch_size // 4, 1)
                return
            for allocation in allocations:
                node, _, gpus = bindings[bound]
                self._session.bind(allocation, node, gpus)
                bound += 1
            self._decide(job, allocations)
        self._batch_size = min(self._batch_size * 2, MAX_ASKS)

    def _decide(self, job: Job, started: list[Allocation]) -> None:
        self._decisions.append(Decision("allocate", job.id, tuple([each.placement for each in started])))
        self._work_left -= len(started) * STEPS_PER_REPLICA

    def _known_footprint(self, job: Job) -> Footprint | None:
        """None if what it is charged, or in which class, depends on its node."""
        session = self._session
        return None if session.state.classes.trees and job.shape.wants_gpus else session.layout.fit(job.shape).uniform

    def _ask(self, job: Job) -> Ask:
        return Ask(job.shape, self._session.access(job))

    def _work_of_scoring(self, job: Job) -> int:
        return 0 if self._scorer.has_scores_for(self._ask(job)) else len(self._session.layout.rows) // _NODES_PER_STEP
