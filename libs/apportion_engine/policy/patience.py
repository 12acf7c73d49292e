"""How much work a job throws away at once, on a shard where room keeps coming free by itself.

Stopping others costs their work, and waiting costs the job's own time. So a job stops others only once it has waited as
long as they lose, GPU for GPU: for 8 GPUs and a loss of 4 GPU hours, that is 30 minutes. Most jobs get room before
that, or cheaper victims turn up. It does not wait if fewer than `RECENT_ENDS` jobs have ended in the last 30 minutes,
since waiting would then be in vain.

The shard's `maxPatience` bounds the wait. Preempting by priority waits half an hour at most, and reclaiming within the
quota not at all. This is a preference of the search, like that for the least loss, so the ledger does not check it.
"""

from apportion.views import Rule
from apportion_engine.model.columns import GPU, UNBOUNDED
from apportion_engine.model.ends import LEAST_PATIENT_LOSS_MS, MOST_PATIENCE_TO_PREEMPT_MS
from apportion_engine.model.entities import Job
from apportion_engine.policy.subtrees import stays_in_quota
from apportion_engine.session import Session


def most_loss(session: Session, job: Job, rule: Rule) -> int:
    """In the unit of `loss.py`."""
    settings, waited_ms = session.state.settings, session.now_ms - job.waiting_since_ms
    affords_ms = max(waited_ms, session.state.ends.quiet_ms(session.now_ms), LEAST_PATIENT_LOSS_MS)
    if job.is_broken or affords_ms >= settings.max_patience_ms:
        return UNBOUNDED
    estimate = session.layout.estimate(job)
    is_patient = {
        "consolidate": settings.max_move_loss_ms is not None,
        "reclaim": not stays_in_quota(job.queue, estimate),
        "preempt": affords_ms < MOST_PATIENCE_TO_PREEMPT_MS,
    }
    return dict(estimate).get(GPU, 1) * affords_ms if is_patient.get(rule) else UNBOUNDED
