"""The rules for holds, which keep a stream of small jobs from starving a large one.

Say a job needs all 8 GPUs of a node, and may not evict anyone. Whenever one GPU comes free, a small job that was
submitted later takes it, and so *overtakes* the large one. After the shard's `holdAfter`, the node is held for the
large job: nothing is stopped, but nothing new starts there.

- The job must be one that would run within its queue's fair share, if it had not been overtaken.
- A leaf has one hold at a time. Small jobs get holds too, so a hold gives way to a job that has waited longer, unless
  the holder comes first by priority.
- What overtook the job may never end, so a hold expires after twice the time that the job had waited. The next one
  counts only work that started after that. So resources are never kept idle twice behind the same long job, and behind
  jobs that do end, a hold soon lasts long enough.

`actions/hold.py` chooses the nodes.
"""

from apportion_engine.model.columns import plus, within
from apportion_engine.model.entities import BY_ID, Allocation, Job
from apportion_engine.model.state import State
from apportion_engine.policy.subtrees import job_outranks
from apportion_engine.session import Session

_SHORTEST_HOLD_MS = 1000


def expires_at_ms(job: Job, now_ms: int) -> int:
    return now_ms + max(2 * (now_ms - job.waiting_since_ms), _SHORTEST_HOLD_MS)


def is_due_a_hold(session: Session, job: Job) -> bool:
    """The conditions that do not depend on what else runs."""
    state, nothing = session.state, [0] * len(job.queue.allocated)
    return (
        not job.active
        and job not in state.stopping
        and job.increment > 0
        and session.now_ms - job.waiting_since_ms >= state.settings.hold_after_ms
        and within(plus(nothing, session.layout.estimate(job)), session.shares[job.queue].fair_share)
    )


def fits_fair_share_but_for_overtakers(session: Session, job: Job) -> bool:
    state, fair_share = session.state, session.shares[job.queue].fair_share
    usage = plus(job.queue.allocated, session.layout.estimate(job))
    overtakers = (each for each in reversed(state.running[job.queue]) if overtook(state, each, job))
    while not within(usage, fair_share):
        if (overtaker := next(overtakers, None)) is None:
            return False
        usage = plus(usage, overtaker.footprint.charge, -1)
    return True


def overtook(state: State, allocation: Allocation, job: Job) -> bool:
    """Whether it started after the job began to wait, though it was not ahead of the job in their own queue."""
    other = allocation.job
    is_ahead = other.queue is job.queue and other.base_rank < job.base_rank and len(other.active) <= other.min_remaining
    return not is_ahead and allocation.since_ms > state.hold_expired_ms.get(job, job.waiting_since_ms)


def holders_yielding_to(session: Session, job: Job) -> list[Job]:
    """The jobs whose holds this job may use: itself, and those that it could evict by priority if they ran."""
    state = session.state
    if state.settings.in_quota_reclaim == "disabled":
        holders = [holder for holder in state.holds if holder.queue is job.queue]
    else:
        holders = [it for it in state.holds if it.queue is job.queue or job_outranks(session, job, it.queue)]
    yielding = (
        it for it in holders if it is job or it.queue is not job.queue or it.record.priority < job.record.priority
    )
    return sorted(yielding, key=BY_ID)


def hold_gives_way(session: Session, holder: Job, job: Job) -> bool:
    """Whether the job's hold may replace the holder's. It must have waited longer, so this cannot go in a circle."""
    if (holder.waiting_since_ms, holder.id) < (job.waiting_since_ms, job.id):
        return False
    if holder.queue is job.queue:
        return holder.base_rank > job.base_rank
    return not job_outranks(session, holder, job.queue)
