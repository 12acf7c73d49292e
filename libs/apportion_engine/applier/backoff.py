"""How long a job pauses after a replica fails or its process is lost: 1 s, 2 s, 4 s and so on, up to 10 minutes."""

from apportion_engine.model.entities import Allocation
from apportion_engine.policy.eligibility import HEALTHY_RUN_MS
from apportion_engine.records.changes import Backoff

FIRST_BACKOFF_MS = 1000
LONGEST_BACKOFF_MS = 600_000


def next_backoff(before: Backoff | None, ended: Allocation, now_ms: int, uses_a_retry: bool) -> Backoff:
    before = before or Backoff(ended.job.id, 0, 0, None)
    streak, until_ms = before.streak, before.until_ms
    if until_ms is None or until_ms <= now_ms:  # Replicas that go down during one pause count once.
        streak = 1 if now_ms - ended.since_ms >= HEALTHY_RUN_MS else streak + 1
        until_ms = now_ms + min(FIRST_BACKOFF_MS << min(streak - 1, 32), LONGEST_BACKOFF_MS)
    return Backoff(ended.job.id, before.failures + uses_a_retry, streak, until_ms)
