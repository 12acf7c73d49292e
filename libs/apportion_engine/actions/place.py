"""Choosing nodes for one job's replicas, all or none. Admission is checked here, and the scorer ranks the nodes."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import islice

import numpy as np

from apportion_engine.model.entities import Allocation, Binding, Job
from apportion_engine.model.layout import Access, Fit
from apportion_engine.policy.admission import admitted_options, exceeded_at_most
from apportion_engine.scoring.scorer import Ask, Scorer
from apportion_engine.session import Session


def place_increment(session: Session, scorer: Scorer, job: Job) -> list[Allocation] | None:
    return place_replicas(session, scorer, job, list(islice(job.idle_replicas(), job.increment)))


def place_replicas(session: Session, scorer: Scorer, job: Job, replicas: list[int]) -> list[Allocation] | None:
    """Start each of these replicas in the session, on the best node where it is admitted. None if one does not fit."""
    fit, access = session.layout.fit(job.shape), session.access(job)
    if fit.uniform:
        bindings = (
            [] if exceeded_at_most(job, fit, len(replicas)) else scorer.place([(Ask(job.shape, access), len(replicas))])
        )
        return session.start(job, replicas, bindings) if len(bindings) == len(replicas) else None
    # The charge depends on the node, so where one replica goes decides where the next is still admitted.
    started = _place_one_by_one(session, job, replicas, partial(_best_admitted, scorer, job, fit, access))
    # The best nodes may have used up the queue's limit, where cheaper ones would not have.
    if not started and replicas[1:] and (exceeded := exceeded_at_most(job, fit, len(replicas))):
        return _place_one_by_one(
            session, job, replicas, partial(_cheapest_admitted, scorer, job, fit, access, exceeded.column)
        )
    return started


def _place_one_by_one(
    session: Session, job: Job, replicas: list[int], choose: Callable[[], list[Binding]]
) -> list[Allocation] | None:
    savepoint, started = session.savepoint(), list[Allocation]()
    for replica in replicas:
        if not (binding := choose()):
            session.roll_back(savepoint)
            return None
        started += session.start(job, [replica], binding)
    return started


def _best_admitted(scorer: Scorer, job: Job, fit: Fit, access: Access) -> list[Binding]:
    admitted = admitted_options(job, fit, 1).tobytes() if exceeded_at_most(job, fit, 1) else b""
    return scorer.place([(Ask(job.shape, access, admitted), 1)])


def _cheapest_admitted(scorer: Scorer, job: Job, fit: Fit, access: Access, column: int) -> list[Binding]:
    """The best of the nodes with room on which one replica is charged least of this resource."""
    admitted, charges = admitted_options(job, fit, 1), fit.on_kinds().charge[..., column]

    def at_most(charge: int) -> list[Binding]:
        return scorer.place([(Ask(job.shape, access, (admitted & (charges <= charge)).tobytes()), 1)])

    levels = np.unique(charges[admitted]).tolist()
    lowest = bisect_left(levels, True, key=lambda charge: bool(at_most(charge)))
    return at_most(levels[lowest]) if lowest < len(levels) else []
