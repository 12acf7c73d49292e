"""Which waiting jobs may look for victims under each rule. Nothing here looks at nodes, so it is cheap.

    rule          the job may try if
    consolidate   it is preemptible, and the shard has enough free in total
    reclaim       its queue would stay within its fair share, or within what it deserves if that is more
    preempt       its own queue runs a preemptible job of a lower priority

A job that the damping has stopped may try none of them.
"""

from operator import sub

from apportion.views import Rule
from apportion_engine.model.columns import UNBOUNDED, Charge
from apportion_engine.model.entities import Job
from apportion_engine.model.queues import Queue
from apportion_engine.session import Session


def may_try(session: Session, job: Job, rule: Rule) -> bool:
    if session.state.damping.denies_victims(job.id):
        return False
    if rule == "consolidate":
        return job.record.preemptible and _fits_in(_free_in_total(session, job), session.layout.estimate(job))
    if rule == "reclaim":
        return stays_in_fair_share(session, job)
    return rule == "preempt" and _outranks_a_running_job(session, job)


def stays_in_fair_share(session: Session, job: Job) -> bool:
    """In every resource, even one that the job does not ask for."""
    left = _left_of_fair_share(session, job.queue)
    return min(left) >= 0 and _fits_in(left, session.layout.estimate(job))


def _fits_in(left: list[int], charge: Charge) -> bool:
    return all(amount <= left[column] for column, amount in charge)


def _left_of_fair_share(session: Session, leaf: Queue) -> list[int]:
    return list(map(sub, session.shares[leaf].reclaim_ceiling, leaf.allocated))


def _outranks_a_running_job(session: Session, job: Job) -> bool:
    """The last rank is that of the lowest priority."""
    ranks = session.backlog.running.get(job.queue)
    return ranks is not None and session.state.jobs.by_rank(ranks[-1]).record.priority < job.record.priority


def _free_in_total(session: Session, job: Job) -> list[int]:
    """Moving replicas frees nothing in total, unless one could be charged less elsewhere, or leave an unusable node."""
    state, layout = session.state, session.layout
    if layout.unusable or job.shape.varying:
        return [UNBOUNDED] * layout.width
    used = map(sum, zip(*[queue.allocated for queue in state.tree.root.children], strict=True))
    return [
        UNBOUNDED if varies else free
        for free, varies in zip(map(sub, layout.capacity, used), state.varying_columns, strict=True)
    ]
