"""What one part of the queue tree may take from another.

Two leaves are compared by their *subtrees*: the siblings where their paths from the root diverge. For the leaves
`research/vision` and `batch/sweeps`, those are `research` and `batch`. So a department that is within its quota loses
nothing to another department, whatever its teams use.

Throughout, "ours" is the subtree of the waiting job, and "theirs" that of a possible victim.
"""

from collections.abc import Callable
from typing import Literal

from apportion.cluster import InQuotaReclaim
from apportion_engine.model.columns import Charge, plus, within
from apportion_engine.model.entities import Job
from apportion_engine.model.queues import Queue, Share
from apportion_engine.session import Session


def subtrees(our_leaf: Queue, their_leaf: Queue) -> tuple[Queue, Queue]:
    """Ours and theirs. For one and the same leaf, both are that leaf."""
    pairs = zip(reversed(our_leaf.path), reversed(their_leaf.path), strict=False)
    return next(((ours, theirs) for ours, theirs in pairs if ours is not theirs), (our_leaf, our_leaf))


def borrows_above(
    theirs: Queue, share: Share, usage: list[int], ours_stays_in_quota: bool
) -> Literal["entitlement", "quota"] | None:
    """The bound that makes their subtree reclaimable, if there is one.

    Anyone may reclaim from a subtree that is above its entitlement. One that is only above its quota, as when it uses
    6 GPUs with a quota of 4 and a fair share of 6, gives way only to a subtree that stays within its own quota.
    """
    if not within(usage, share.entitlement):
        return "entitlement"
    return "quota" if ours_stays_in_quota and not within(usage, theirs.quota) else None


def outranks(
    mode: InQuotaReclaim, our_leaf: Queue, ours: Queue, theirs: Queue, stays_in_quota: Callable[[Queue], bool]
) -> bool:
    """Whether queue priority lets our subtree take even what theirs uses within its quota.

    Under `withinQuota`, every queue from our leaf up to our subtree must also stay within its own quota.
    """
    if mode == "disabled" or ours.spec.priority <= theirs.spec.priority:
        return False
    return mode == "strictPriority" or all(map(stays_in_quota, our_leaf.up_to(ours)))


def job_outranks(session: Session, job: Job, their_leaf: Queue) -> bool:
    """`outranks`, for the job's next increment and the usage at this moment."""
    mode = session.state.settings.in_quota_reclaim
    if mode == "disabled":
        return False
    estimate = session.layout.estimate(job)
    return outranks(
        mode,
        job.queue,
        *subtrees(job.queue, their_leaf),
        lambda it: stays_in_quota(it.in_class(session.gpu_class), estimate),
    )


def stays_in_quota(queue: Queue, charge: Charge) -> bool:
    return within(plus(queue.allocated, charge), queue.quota)
