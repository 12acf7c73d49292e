"""The rules for holds, which keep a stream of small jobs from starving a large one.

Say a job needs all 8 GPUs of a node, and may not evict anyone. Whenever one GPU comes free, a small job that was
submitted later takes it, and so *overtakes* the large one. After the shard's `holdAfter`, the node is held for the
large job: nothing is stopped, and nothing starts there that would delay it (`backfill.py`). A leaf has one hold at a
time.

If time limits say when room will be free, the first job of the leaf gets a *timed* hold. That is a promise, so it gives
way only to a job that comes later and goes before the holder. Otherwise the hold's start is unknown, and:

- The job must be one that would run within its queue's fair share, if it had not been overtaken.
- Small jobs get holds too, so a hold gives way to a job that has waited longer, unless the holder comes first by
  priority.
- What overtook the job may never end, so a hold expires after twice the time that the job had waited. The next one
  counts only work that started after that. So resources are never kept idle twice behind the same long job, and behind
  jobs that do end, a hold soon lasts long enough.
- After a hold that nobody could borrow from, the leaf gets no other for a while. In a backlog every job is due one, and
  without the pause the shard would be draining all the time.

`actions/hold.py` and `actions/timed_holds.py` choose the nodes.
"""

from apportion_engine.model.columns import plus, within
from apportion_engine.model.ends import OVERRUN_MS
from apportion_engine.model.entities import BY_ID, NEVER, Binding, Hold, Job
from apportion_engine.model.queues import Queue
from apportion_engine.policy.admission import exceeded_cap, is_capped
from apportion_engine.policy.eligibility import keeps_failing
from apportion_engine.policy.forecast import free_by_ms
from apportion_engine.policy.hold_bounds import closed_to_a_hold, overtook, share_for_holds
from apportion_engine.policy.subtrees import job_outranks, stays_in_quota
from apportion_engine.session import Session
from apportion_engine.turns import last_start_ms, take_turns, turn_of_job

_SHORTEST_HOLD_MS = 1000
_PAUSE_PER_IDLE_MS, _IDLE_WITHOUT_A_PAUSE_MS = 8, 600_000
_WAIT_PER_SLACK_MS = 1000


def new_hold(session: Session, job: Job, bindings: list[Binding], is_timed: bool) -> Hold | None:
    """None if it would be lifted again at once, or is to be timed and it is unknown when those places are free."""
    now_ms, waited_ms = session.now_ms, session.now_ms - job.waiting_since_ms
    if not is_timed:
        hold = Hold(bindings, now_ms + max(2 * waited_ms, _SHORTEST_HOLD_MS), now_ms)
    elif (free_ms := free_by_ms(session, job, bindings)) is not None:
        start_ms = free_ms + slack_ms(job, now_ms)
        hold = Hold(bindings, start_ms + OVERRUN_MS, now_ms, start_ms)
    else:
        return None
    if is_on_closed_nodes(session, job, hold) or exceeded_cap(job, hold.charge, 1):
        return None
    return hold if fits_fair_share_but_for_overtakers(session, job, hold.start_ms) else None


def is_on_closed_nodes(session: Session, job: Job, hold: Hold) -> bool:
    closed = closed_to_a_hold(session, job, max(hold.start_ms or 0, session.now_ms))
    return bool(closed) and any(node in closed for node, _, _ in hold.bindings)


def slack_ms(job: Job, now_ms: int) -> int:
    """What a start time allows on top: a thousandth of the job's wait, in whole seconds, which is 36 s after 10 hours.

    Without it, a job of a few seconds that needs most of the shard could never backfill. That much is free only at the
    moment when the holder starts.
    """
    return max(now_ms - job.waiting_since_ms, 0) // _WAIT_PER_SLACK_MS // 1000 * 1000


def pause_after_ms(hold: Hold, now_ms: int) -> int:
    """For a hold whose job has started, or which has expired."""
    if hold.start_ms is not None or hold.lent_to:
        return 0
    return _PAUSE_PER_IDLE_MS * max(now_ms - hold.since_ms - _IDLE_WITHOUT_A_PAUSE_MS, 0)


def are_paused(session: Session, leaf: Queue) -> bool:
    return session.now_ms < session.state.holds_paused_until_ms.get(leaf.name, session.now_ms)


def is_due_a_hold(session: Session, job: Job) -> bool:
    """The conditions that do not depend on what else runs."""
    has_waited = session.now_ms - job.waiting_since_ms >= session.state.settings.hold_after_ms
    return has_waited and could_get_a_hold(session, job)


def could_get_a_hold(session: Session, job: Job) -> bool:
    """Once it has waited for long enough."""
    state, nothing = session.state, [0] * len(job.queue.allocated)
    return (
        not job.active
        and job not in state.stopping
        and job.increment > 0
        and not keeps_failing(session, job)
        and not is_capped(job, session.layout.fit(job.shape))
        and within(plus(nothing, session.layout.estimate(job)), share_for_holds(session, job))
    )


def fits_fair_share_but_for_overtakers(session: Session, job: Job, start_ms: int | None = None) -> bool:
    """What ends by the start of a timed hold does not count either."""
    state, fair_share = session.state, share_for_holds(session, job)
    start_ms = -NEVER if start_ms is None else start_ms
    usage = plus(job.queue.allocated, session.layout.estimate(job))
    overtakers = (it for it in reversed(state.running[job.queue]) if it.end_ms <= start_ms or overtook(state, it, job))
    while not within(usage, fair_share):
        if (overtaker := next(overtakers, None)) is None:
            return False
        usage = plus(usage, overtaker.footprint.charge, -1)
    return True


def is_promised(session: Session, holder: Job) -> bool:
    """A timed hold outlasts a fall in its queue's fair share, unless that is to give another queue its quota.

    So it is no promise while it takes its queue above the quota, and a job that has come since waits within its own.
    """
    state, hold = session.state, session.state.holds[holder]
    if hold.start_ms is None or holder.active or not holder.increment or exceeded_cap(holder, hold.charge, 1, False):
        return False
    if all(stays_in_quota(queue, hold.charge) for queue in holder.queue.path):
        return True
    leaves = (it for it in session.backlog.by_leaf if it is not holder.queue and stays_in_quota(it, ()))
    newcomers = (job for leaf in leaves for job, _ in state.first_pending_jobs(leaf) if _is_newcomer(job, hold))
    return not any(stays_in_quota(job.queue, session.layout.estimate(job)) for job in newcomers)


def _is_newcomer(job: Job, hold: Hold) -> bool:
    """It was submitted after the hold was made, and has not run yet."""
    return job.waiting_since_ms == job.submitted_ms > hold.since_ms and not job.active


def holders_yielding_to(session: Session, job: Job) -> list[Job]:
    """The jobs whose holds this job may take: itself, and those that it goes before."""
    return sorted((it for it in session.state.holds if it is job or _goes_before(session, job, it)), key=BY_ID)


def _goes_before(session: Session, job: Job, holder: Job) -> bool:
    """If it could evict the holder by priority, its user has the turn, or it is a smaller job that came since."""
    hold = session.state.holds[holder]
    if hold.start_ms is not None and job.waiting_since_ms > max(hold.since_ms, job.submitted_ms):
        return False  # It was running when the promise was made.
    if holder.queue is not job.queue:
        return job_outranks(session, job, holder.queue)
    if take_turns(job, holder):
        return (hold.start_ms is None or _is_newcomer(job, hold)) and _has_the_turn_over(session, job, holder)
    if holder.record.priority != job.record.priority or not job.queue.smallest_first:
        return holder.record.priority < job.record.priority
    return job.rank < holder.rank and _is_newcomer(job, hold)


def _has_the_turn_over(session: Session, job: Job, holder: Job) -> bool:
    """A smaller job needs more than the turn: its user must hold less, and have had no start while the holder waited.

    Or small jobs would starve a gang, since whoever has just made room for it holds least.
    """
    ours, theirs = (turn_of_job(session.state, it) for it in (job, holder))
    gpus, held = (session.layout.estimated_gpus(it) for it in (job, holder))
    if gpus >= held:
        return ours < theirs
    return ours[:-1] < theirs[:-1] and last_start_ms(job) < holder.waiting_since_ms


def _comes_before_holder(session: Session, job: Job, holder: Job) -> bool:
    """For two jobs of one leaf, as if neither had any replicas."""
    if take_turns(job, holder) and turn_of_job(session.state, job) != turn_of_job(session.state, holder):
        return _has_the_turn_over(session, job, holder)
    return job.base_rank < holder.base_rank


def goes_before_in_its_leaf(session: Session, job: Job, holder: Job) -> bool:
    """Whether a job of the holder's own queue may take its room, or get the hold in its place, now or in its turn."""
    if take_turns(job, holder):
        return _is_newcomer(job, session.state.holds[holder])
    return _goes_before(session, job, holder) or hold_gives_way(session, holder, job)


def hold_gives_way(session: Session, holder: Job, job: Job) -> bool:
    """Whether the job's hold may replace the holder's."""
    if session.state.holds[holder].start_ms is None:
        return has_waited_longer(session, job, holder)
    is_new = _is_newcomer(job, session.state.holds[holder])
    return is_new and holder.queue is job.queue and _comes_before_holder(session, job, holder)


def has_waited_longer(session: Session, job: Job, holder: Job) -> bool:
    """And the holder does not come first by priority or by turn. So this cannot go in a circle."""
    if (holder.waiting_since_ms, holder.id) < (job.waiting_since_ms, job.id):
        return False
    if holder.queue is job.queue:
        return _comes_before_holder(session, job, holder)
    return not job_outranks(session, holder, job.queue)
