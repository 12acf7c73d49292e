"""How a queue's terms for a GPU class and its terms for `gpu` bear on each other.

A waiting job has a claim in the whole shard, and one in each class that it accepts. Each is judged by the ordinary
rules, on its own figures. So a queue that has borrowed A100s still reclaims its quota of H100s. Where two claims
conflict, the stronger wins, so that nothing is reclaimed back and forth:

1. a quota of a class;
2. the quota of `gpu`;
3. a fair share of a class, beyond its quota;
4. the fair share of `gpu`.

For example, `vision` has a quota of 4 H100s, and `speech` runs 8 of them within its `gpu` quota of 8. Then `vision` may
take 4, but no fifth, and `speech` cannot take those 4 back. Two subtrees of which neither has terms for a class go by
`gpu` alone. And a move keeps a job in its class, or it would be a way round all this.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

from apportion_engine.model.columns import GPU, Charge, plus, total, within
from apportion_engine.model.entities import Allocation, Job
from apportion_engine.model.layout import EXCLUDED, ClassNodes
from apportion_engine.model.queues import Queue
from apportion_engine.policy.admission import ExceededBound, exceeded_in_class
from apportion_engine.policy.scenario import Justification, VictimGroup
from apportion_engine.session import Session


class Right(IntEnum):
    """How safe a job would be on the GPUs of a class. The best is lowest."""

    QUOTA = 0
    NO_TERMS = 1  # No queue has terms for those nodes, so only `gpu` counts there.
    FAIR_SHARE = 2
    BORROWED = 3


def right_in(session: Session, job: Job, gpu_class: str | None, gpus: int) -> Right:
    """For so many more GPUs. A child without terms for the class has the right of its parent."""
    if gpu_class is None:
        return Right.NO_TERMS
    shares, path = session.shares_in(gpu_class), job.queue.path
    with_quotas = [it for it in job.queue.by_class[gpu_class].path if it.quota[GPU] or gpu_class in it.spec.gpu_classes]
    if with_quotas and all(it.allocated[GPU] + gpus <= it.quota[GPU] for it in with_quotas):
        return Right.QUOTA
    is_entitled = all(it.by_class[gpu_class].allocated[GPU] + gpus <= shares[it].entitlement[GPU] for it in path)
    return Right.FAIR_SHARE if is_entitled else Right.BORROWED


def rights_by_class(session: Session, job: Job, replicas: int) -> dict[str | None, Right]:
    """For so many replicas, in each class whose bounds have room for one. None stands for all other nodes."""
    classes, fit = session.state.classes, session.layout.fit(job.shape)
    if not job.shape.wants_gpus:
        return dict.fromkeys((None, *classes.trees), Right.NO_TERMS)
    gpus = dict(fit.estimate).get(GPU, 0) * replicas
    admitted = (it for it in classes.accepted_by(job) if not exceeded_in_class(job, it, fit.least, 1, _without_holds))
    return {it: right_in(session, job, it, gpus) for it in (*admitted, None)}


def _without_holds(queue: Queue) -> tuple[list[int], list[int]]:
    return queue.allocated, queue.non_preemptible


def exceeded_in_every_class(session: Session, job: Job) -> dict[str, ExceededBound]:
    """The bound that its increment would exceed in each class, if that leaves it no node at all. Otherwise nothing."""
    fit, accepted = session.layout.fit(job.shape), session.state.classes.accepted_by(job)
    replicas = job.increment if job.shape.only_class else 1
    bounds = {it: bound for it in accepted if (bound := exceeded_in_class(job, it, fit.least, replicas))}
    if not bounds or ((fit.ranks != EXCLUDED) & ~session.layout.reserved.rows((ClassNodes(frozenset(bounds)),))).any():
        return {}
    return bounds


def claims_of(session: Session, job: Job) -> Sequence[str | None]:
    """The classes in which the job may reclaim, the best first. None stands for the whole shard."""
    if not session.state.classes or not (accepted := session.state.classes.accepted_by(job)):
        return (None,)
    gpus = session.layout.estimated_gpus(job)
    return sorted((*accepted, None), key=lambda it: (right_in(session, job, it, gpus), not job.shape.prefers(it)))


def keeps_its_class(session: Session, before: Iterable[Allocation], after: Iterable[Allocation]) -> bool:
    """For a move. A gang that spans classes is not moved."""
    return len(session.state.classes.of_replicas((*before, *after))) < 2


class OtherClaims:
    """What a reclaim must leave alone because of the victims' other claims.

    Like a `Preemptor`, it judges by what each queue used when it was included.
    """

    def __init__(self, session: Session, subtrees: Callable[[Queue], tuple[Queue, Queue]]) -> None:
        self._session, self._classes, self._gpu_class = session, session.state.classes, session.gpu_class
        self._subtrees = subtrees
        self._usage: dict[Queue, list[int]] = {}  # In the whole shard, and in each class's copy of the queue.

    def include(self, queue: Queue) -> None:
        for each in (queue, *queue.by_class.values()):
            self._usage[each] = each.allocated.copy()

    def allow(self, charge: Charge, evicted: Sequence[VictimGroup], justifications: Sequence[Justification]) -> bool:
        usage = self._usage.copy() if evicted[1:] else self._usage
        for victim, why in zip(evicted, justifications, strict=True):
            if not (self._allow_in_class if self._gpu_class else self._allow_in_shard)(charge, victim, why, usage):
                return False
            for each in victim.allocations if evicted[1:] else ():
                leaf = each.job.queue
                for queue in {*leaf.path, *leaf.in_class(self._classes.of(each.node)).path}:
                    usage[queue] = plus(usage[queue], each.footprint.charge, -1)
        return True

    def _allow_in_shard(self, charge: Charge, victim: VictimGroup, _: object, usage: dict[Queue, list[int]]) -> bool:
        """They must have borrowed in a class that the victim uses, too."""
        ours, theirs = self._subtrees(victim.job.queue)
        is_within_quota = within(plus(self._usage[ours], charge), ours.quota)

        def has_borrowed(gpu_class: str | None) -> bool:
            if gpu_class is None or not _have_terms(gpu_class, ours, theirs):
                return True
            terms, entitlement = theirs.by_class[gpu_class], self._session.shares_in(gpu_class)[theirs].entitlement[GPU]
            return usage[terms][GPU] > (min(terms.quota[GPU], entitlement) if is_within_quota else entitlement)

        classes = self._classes.of_replicas(victim.allocations)
        return not classes or any(map(has_borrowed, classes))

    def _allow_in_class(
        self, charge: Charge, victim: VictimGroup, why: Justification, usage: dict[Queue, list[int]]
    ) -> bool:
        """Beyond our quota of the class, we take nothing that their quota of `gpu` would let them take back."""
        leaf, gpu_class = victim.job.queue, self._gpu_class
        ours, theirs = self._subtrees(leaf)
        assert gpu_class
        if not _have_terms(gpu_class, ours, theirs):
            return False
        if why == "queuePriority":
            lost = total(each.footprint.charge for each in victim.allocations)
            return all(usage[it][at] - amount >= it.floor[at] for it in leaf.up_to(theirs) for at, amount in lost)
        if within(plus(self._usage[terms := ours.by_class[gpu_class]], charge), terms.quota):
            return True
        has_in_quota_reclaim = self._session.state.settings.in_quota_reclaim != "disabled"
        are_outranked = has_in_quota_reclaim and theirs.spec.priority > ours.spec.priority
        we_borrow = not within(plus(self._usage[ours], charge), ours.quota)
        return not (within(usage[theirs], theirs.quota) and (we_borrow or are_outranked))


def _have_terms(gpu_class: str, ours: Queue, theirs: Queue) -> bool:
    return ours.by_class[gpu_class].has_terms or theirs.by_class[gpu_class].has_terms
