"""How often a client that waits for a job asks about it."""

from apportion.views import LiveJobView

_POLL_S = 0.1
_MEMBERS_PER_SECOND = 50_000  # The ledger counts an array's members for each answer.


def poll_interval_s(job: LiveJobView) -> float:
    return _POLL_S + (job.array.size / _MEMBERS_PER_SECOND if job.array else 0)
