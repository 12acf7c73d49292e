"""Choosing nodes for one job's replicas, all or none. Admission is checked here, and the scorer ranks the nodes."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import groupby, islice

import numpy as np

from apportion_engine.model.entities import Allocation, Binding, Job
from apportion_engine.model.layout import Access, Fit
from apportion_engine.policy.admission import admitted_options, exceeded_at_most, exceeded_in_class
from apportion_engine.policy.class_rights import rights_by_class
from apportion_engine.scoring.scorer import Ask, Scorer
from apportion_engine.session import Session


def place_increment(session: Session, scorer: Scorer, job: Job) -> list[Allocation] | None:
    return place_replicas(session, scorer, job, list(islice(job.idle_replicas(), job.increment)))


def place_replicas(session: Session, scorer: Scorer, job: Job, replicas: list[int]) -> list[Allocation] | None:
    """Start each of these replicas in the session, on the best node where it is admitted. None if one does not fit."""
    access = session.access(job)
    if session.gpu_class or not (job.shape.wants_gpus and session.state.classes):
        return _place(session, scorer, job, replicas, access, session.gpu_class)
    if access.last_resort:  # Not even the best right is worth being stopped for a reservation.
        safe = access._replace(last_resort=(), closed=access.closed + access.last_resort)
        if started := _place_by_right(session, scorer, job, replicas, safe):
            return started
    return _place_by_right(session, scorer, job, replicas, access)


def move_replicas(session: Session, scorer: Scorer, old: list[Allocation]) -> list[Allocation] | None:
    """As `place_replicas`, for replicas of one job and one class that have been stopped. They keep that class."""
    job, classes, replicas = old[0].job, session.state.classes, [each.replica for each in old]
    if not (classes and (of_gpus := classes.of_replicas(old))):
        return place_replicas(session, scorer, job, replicas)
    access = session.access(job)._replace(other_classes=(*session.other_classes, classes.outside(of_gpus)))
    return _place(session, scorer, job, replicas, access, of_gpus.pop())


def _place_by_right(
    session: Session, scorer: Scorer, job: Job, replicas: list[int], access: Access
) -> list[Allocation] | None:
    """In the GPU class where its queue has the best right. A gang spans classes only if no single one has room."""
    fit, rights = session.layout.fit(job.shape), rights_by_class(session, job, len(replicas))
    if job.shape.classes and all(it in session.state.classes.trees for it in job.shape.classes):
        del rights[None]
    classes = sorted(rights, key=lambda it: (rights[it], not job.shape.prefers(it)))
    if fit.uniform and not replicas[1:]:  # Among equal rights, the scorer chooses.
        admitted = (it for it in classes if not exceeded_in_class(job, it, fit.most))
        choices = [list(equal) for _, equal in groupby(admitted, rights.__getitem__)]
    else:
        choices = [[it] for it in classes]
    for choice in choices:
        there = access._replace(other_classes=(session.state.classes.outside(choice),))
        if started := _place(session, scorer, job, replicas, there, choice[0]):
            return started
    if not (replicas[1:] and classes[1:]):
        return None
    return _one_by_one(session, replicas, lambda it: _place_by_right(session, scorer, job, [it], access))


def _place(
    session: Session, scorer: Scorer, job: Job, replicas: list[int], access: Access, gpu_class: str | None
) -> list[Allocation] | None:
    """On the nodes that `access` leaves, within the bounds of the job's queues and of that class."""
    fit = session.layout.fit(job.shape)
    if fit.uniform:
        is_admitted = not exceeded_at_most(job, fit, len(replicas), gpu_class)
        bindings = scorer.place([(Ask(job.shape, access), len(replicas))]) if is_admitted else []
        return session.start(job, replicas, bindings) if len(bindings) == len(replicas) else None

    def start_each(choose: Callable[[], list[Binding]]) -> list[Allocation] | None:
        return _one_by_one(session, replicas, lambda it: session.start(job, [it], at) if (at := choose()) else None)

    # The charge depends on the node, so where one replica goes decides where the next is still admitted.
    started = start_each(partial(_best_admitted, scorer, job, fit, access, gpu_class))
    # The best nodes may have used up the queue's limit, where cheaper ones would not have.
    if not started and replicas[1:] and (exceeded := exceeded_at_most(job, fit, len(replicas), gpu_class)):
        return start_each(partial(_cheapest_admitted, scorer, job, fit, access, gpu_class, exceeded.column))
    return started


def _one_by_one(
    session: Session, replicas: list[int], start: Callable[[int], list[Allocation] | None]
) -> list[Allocation] | None:
    savepoint, started = session.savepoint(), list[Allocation]()
    for replica in replicas:
        if not (one := start(replica)):
            session.roll_back(savepoint)
            return None
        started += one
    return started


def _best_admitted(scorer: Scorer, job: Job, fit: Fit, access: Access, gpu_class: str | None) -> list[Binding]:
    may_exceed = exceeded_at_most(job, fit, 1, gpu_class)
    admitted = admitted_options(job, fit, 1, gpu_class).tobytes() if may_exceed else b""
    return scorer.place([(Ask(job.shape, access, admitted), 1)])


def _cheapest_admitted(
    scorer: Scorer, job: Job, fit: Fit, access: Access, gpu_class: str | None, column: int
) -> list[Binding]:
    """The best of the nodes with room on which one replica is charged least of this resource."""
    admitted, charges = admitted_options(job, fit, 1, gpu_class), fit.on_kinds().charge[..., column]

    def at_most(charge: int) -> list[Binding]:
        return scorer.place([(Ask(job.shape, access, (admitted & (charges <= charge)).tobytes()), 1)])

    levels = np.unique(charges[admitted]).tolist()
    lowest = bisect_left(levels, True, key=lambda charge: bool(at_most(charge)))
    return at_most(levels[lowest]) if lowest < len(levels) else []
