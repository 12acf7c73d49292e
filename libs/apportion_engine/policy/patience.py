"""Whose work a job throws away at once, on a shard where room keeps coming free by itself.

Stopping others costs their work, and waiting costs the job's own time. So a job stops a victim only once it has waited
as long as that loses, GPU for GPU: a job of 8 GPUs waits for 30 minutes before it takes 4 GPU hours from one of its own
size. Most jobs get room before that, or cheaper victims turn up. It does not wait if fewer than `RECENT_ENDS` GPU jobs
have ended in the last 30 minutes on nodes that it could use, since waiting would then be in vain.

The shard's `maxPatience` bounds the wait. Reclaiming within the quota does not wait, and preempting by priority waits
for over half an hour only for a victim that is larger than the job. This is a preference of the search, like that for
the least loss, so the ledger does not check it.
"""

from apportion.views import Rule
from apportion_engine.model.columns import GPU
from apportion_engine.model.ends import LEAST_PATIENT_LOSS_MS, MOST_PATIENCE_TO_PREEMPT_MS, Patience
from apportion_engine.model.entities import Job
from apportion_engine.policy.subtrees import stays_in_quota
from apportion_engine.session import Session


def patience_of(session: Session, job: Job, rule: Rule) -> Patience | None:
    """None if it does not wait."""
    state, waited_ms = session.state, session.now_ms - job.waiting_since_ms
    affords_ms = max(waited_ms, _quiet_ms(session, job), LEAST_PATIENT_LOSS_MS)
    if job.is_broken or affords_ms >= state.settings.max_patience_ms:
        return None
    estimate = session.layout.estimate(job)
    if rule == "consolidate" and state.settings.max_move_loss_ms is None:
        return None
    if rule == "reclaim" and stays_in_quota(job.queue.in_class(session.gpu_class), estimate):
        return None
    gpus, is_urgent = dict(estimate).get(GPU, 1), rule == "preempt" and affords_ms >= MOST_PATIENCE_TO_PREEMPT_MS
    return Patience(affords_ms, gpus, gpus if is_urgent else 0)


def _quiet_ms(session: Session, job: Job) -> int:
    nodes, fit = session.state.nodes, session.layout.fit(job.shape)
    suits = (lambda name: name in nodes and bool(fit.options_on(nodes[name]))) if job.shape.request.require else None
    return session.state.ends.quiet_ms(session.now_ms, suits)
