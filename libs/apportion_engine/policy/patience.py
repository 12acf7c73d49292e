"""How much work a job throws away at once, on a shard where room keeps coming free by itself.

Stopping others costs their work, and waiting costs the job's own time. So a job stops others only once it has waited as
long as they lose, GPU for GPU: for 8 GPUs and a loss of 4 GPU hours, that is 30 minutes. Most jobs get room before
that, or cheaper victims turn up. It does not wait if fewer than `RECENT_ENDS` GPU jobs have ended on nodes that it
could use in the last 30 minutes, since waiting would then be in vain.

The shard's `maxPatience` bounds the wait. Preempting by priority waits half an hour at most, and reclaiming within the
quota not at all. This is a preference of the search, like that for the least loss, so the ledger does not check it.
"""

from apportion.views import Rule
from apportion_engine.model.columns import GPU, UNBOUNDED
from apportion_engine.model.ends import LEAST_PATIENT_LOSS_MS, MOST_PATIENCE_TO_PREEMPT_MS
from apportion_engine.model.entities import NEVER, Job
from apportion_engine.policy.subtrees import stays_in_quota
from apportion_engine.session import Session


def most_patience_ms(session: Session, job: Job, rule: Rule) -> int:
    """How long it waits at most."""
    settings = session.state.settings
    if job.is_broken or (rule == "consolidate" and settings.max_move_loss_ms is None):
        return 0
    if rule == "reclaim" and stays_in_quota(job.queue, session.layout.estimate(job)):
        return 0
    return min(settings.max_patience_ms, MOST_PATIENCE_TO_PREEMPT_MS if rule == "preempt" else NEVER)


def _quiet_ms(session: Session, job: Job) -> int:
    nodes, fit = session.state.nodes, session.layout.fit(job.shape)
    suits = (lambda name: name in nodes and bool(fit.options_on(nodes[name]))) if job.shape.request.require else None
    return session.state.ends.quiet_ms(session.now_ms, suits)


def most_loss(session: Session, job: Job, rule: Rule) -> int:
    """In the unit of `loss.py`."""
    waited_ms = session.now_ms - job.waiting_since_ms
    affords_ms = max(waited_ms, _quiet_ms(session, job), LEAST_PATIENT_LOSS_MS)
    if affords_ms >= session.state.settings.max_patience_ms or affords_ms >= most_patience_ms(session, job, rule):
        return UNBOUNDED
    return dict(session.layout.estimate(job)).get(GPU, 1) * affords_ms
