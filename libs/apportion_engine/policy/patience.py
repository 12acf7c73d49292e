"""How much work a job throws away at once, on a shard where room keeps coming free by itself.

Moving or reclaiming costs the victims' work, and waiting costs the job's own time. So a job stops others only once it
has waited as long as they lose, GPU for GPU: for 8 GPUs and a loss of 4 GPU hours, that is 30 minutes. Most jobs get
room before that, or cheaper victims turn up. It does not wait if fewer than `RECENT_ENDS` jobs have ended in the last
30 minutes, since waiting would then be in vain.

Taking back a quota, and preempting by priority, never wait. This is a preference of the search, like that for the least
loss, so the ledger accepts a decision that is less patient.
"""

from apportion.views import Rule
from apportion_engine.model.columns import GPU, UNBOUNDED
from apportion_engine.model.ends import LEAST_PATIENT_LOSS_MS, LONGEST_PATIENCE_MS
from apportion_engine.model.entities import Job
from apportion_engine.policy.subtrees import stays_in_quota
from apportion_engine.session import Session


def most_loss(session: Session, job: Job, rule: Rule) -> int:
    """In the unit of `loss.py`."""
    waited_ms, quiet_ms = session.now_ms - job.waiting_since_ms, session.state.ends.quiet_ms(session.now_ms)
    if rule not in ("consolidate", "reclaim") or job.is_broken or max(waited_ms, quiet_ms) >= LONGEST_PATIENCE_MS:
        return UNBOUNDED
    estimate = session.layout.estimate(job)
    if rule == "reclaim" and stays_in_quota(job.queue, estimate):
        return UNBOUNDED
    return dict(estimate).get(GPU, 1) * max(waited_ms, quiet_ms, LEAST_PATIENT_LOSS_MS)
