"""Which waiting jobs may look for victims under each rule. Nothing here looks at nodes, so it is cheap.

    rule          the job may try if
    consolidate   it is preemptible, and the shard has enough free in total
    reclaim       its queue would stay within its fair share, or within what it deserves if that is more
    preempt       its own queue runs a preemptible job of a lower priority, or one that must shrink for it

A job that the damping has stopped, that keeps failing, or whose user is at a cap may try none of them.
"""

from collections.abc import Sequence
from operator import sub

from apportion.views import Rule
from apportion_engine.model.columns import UNBOUNDED, Charge
from apportion_engine.model.entities import Job
from apportion_engine.model.queues import Queue
from apportion_engine.policy.admission import exceeded_in_class, is_capped
from apportion_engine.policy.class_rights import claims_of
from apportion_engine.session import Session

FAILURES_IN_A_ROW = 3
HEALTHY_RUN_MS = 600_000
"""An attempt that runs for so long ends a job's streak of failures."""


def keeps_failing(session: Session, job: Job) -> bool:
    """Such a job only takes free room. Otherwise a missing program could evict a healthy job at every retry."""
    backoff = session.state.backoffs.get(job)
    if backoff is None or backoff.streak < FAILURES_IN_A_ROW:
        return False
    return all(it.is_nominated or session.now_ms - it.since_ms < HEALTHY_RUN_MS for it in job.active.values())


def may_have_victims(session: Session, job: Job) -> bool:
    return not (keeps_failing(session, job) or session.state.damping.denies_victims(job.id, session.now_ms))


def may_shrink_others(job: Job) -> bool:
    """Whether it may take the elastic replicas of its queue's jobs of equal priority."""
    return job.queue.shrinks_for_waiting and len(job.active) < job.min_remaining


def claims_under(session: Session, job: Job, rule: Rule) -> Sequence[str | None]:
    """Where the job tries the rule, in order: in these GPU classes, and with None in the whole shard.

    Preempting needs a class only to get below its limit.
    """
    classes = session.state.classes
    if rule == "reclaim":
        return claims_of(session, job)
    if rule != "preempt" or not classes.limited:
        return (None,)
    cost = session.layout.fit(job.shape).most
    return None, *(it for it in classes.accepted_by(job) if exceeded_in_class(job, it, cost, job.increment))


def may_try_somewhere(session: Session, job: Job, rule: Rule) -> bool:
    return any(session.in_each(claims_under(session, job, rule), lambda: may_try(session, job, rule)))


def may_try(session: Session, job: Job, rule: Rule) -> bool:
    """In the session's class."""
    if not may_have_victims(session, job) or is_capped(job, session.layout.fit(job.shape)):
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
    return list(map(sub, session.shares[leaf].reclaim_ceiling, leaf.in_class(session.gpu_class).allocated))


def _outranks_a_running_job(session: Session, job: Job) -> bool:
    """The last rank is that of the lowest priority, and among those of a job with elastic replicas."""
    ranks = session.backlog.running.get(job.queue)
    if ranks is None:
        return False
    last = session.state.jobs.by_rank(ranks[-1])
    if last.record.priority == job.record.priority:
        return may_shrink_others(job) and len(last.active) > last.min_remaining
    return last.record.priority < job.record.priority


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
