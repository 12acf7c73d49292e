"""Which waiting jobs may look for victims under each rule. Nothing here looks at nodes, so it is cheap.

    rule          the job may try if
    consolidate   it is preemptible, and the shard has enough free in total
    reclaim       its queue would stay within its fair share, or within what it deserves if that is more
    preempt       its own queue runs a preemptible job of a lower priority

A job that the damping has stopped may try none of them.
"""

from collections.abc import Iterator
from operator import sub

from apportion.views import Rule
from apportion_engine.model.backlog import PendingGroup
from apportion_engine.model.columns import UNBOUNDED, Charge
from apportion_engine.model.entities import Job
from apportion_engine.model.queues import Queue
from apportion_engine.session import Session


def may_try(session: Session, job: Job, rule: Rule) -> bool:
    if session.state.damping.denies_victims(job.id):
        return False
    if rule == "consolidate":
        return job.record.preemptible and _fits_in(_free_in_total(session), session.layout.estimate(job))
    if rule == "reclaim":
        return stays_in_fair_share(session, job)
    return rule == "preempt" and _outranks_a_running_job(session, job)


def stays_in_fair_share(session: Session, job: Job) -> bool:
    """In every resource, even one that the job does not ask for."""
    left = _left_of_fair_share(session, job.queue)
    return min(left) >= 0 and _fits_in(left, session.layout.estimate(job))


def prefilter(session: Session, rule: Rule, groups: list[PendingGroup]) -> Iterator[PendingGroup]:
    """Drop the groups that fail the same tests, at a fraction of the cost of asking for each job.

    A group that would become eligible in the middle of the round, because its queue loses a victim, waits for the next.
    """
    state, backlog = session.state, session.backlog
    if not backlog.running:
        return
    if rule == "preempt":
        rivalled = (group for group in groups if group.key.queue in backlog.running)
        yield from (it for it in rivalled if _outranks_a_running_job(session, state.jobs.by_rank(it.first_rank)))
        return
    if rule == "consolidate":
        left = dict.fromkeys(backlog.by_leaf, _free_in_total(session))
    else:
        left = {leaf: _left_of_fair_share(session, leaf) for leaf in backlog.by_leaf}
    estimates = {shape: session.layout.fit(shape).estimate for shape in backlog.by_shape}
    for group in groups:
        shape, leaf, increment, _, _ = group.key
        if _fits_in(left[leaf], estimates[shape], increment):
            yield group


def _fits_in(left: list[int], charge: Charge, replicas: int = 1) -> bool:
    for column, amount in charge:  # noqa: SIM110 - It runs for every group, and `all` takes three times as long.
        if amount * replicas > left[column]:
            return False
    return True


def _left_of_fair_share(session: Session, leaf: Queue) -> list[int]:
    return list(map(sub, session.shares[leaf].reclaim_ceiling, leaf.allocated))


def _outranks_a_running_job(session: Session, job: Job) -> bool:
    """The last rank is that of the lowest priority."""
    ranks = session.backlog.running.get(job.queue)
    return ranks is not None and session.state.jobs.by_rank(ranks[-1]).record.priority < job.record.priority


def _free_in_total(session: Session) -> list[int]:
    """Moving replicas frees nothing in total, unless one could be charged less elsewhere, or leave an unusable node."""
    state, layout = session.state, session.layout
    if layout.unusable or any(not layout.fit(shape).uniform for shape in state.jobs.shapes.values()):
        return [UNBOUNDED] * len(layout.capacity)
    return [whole - state.tree.allocated(column) for column, whole in enumerate(layout.capacity)]
