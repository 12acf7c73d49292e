"""The life cycles of allocations and jobs, as tables. The state and the applier refuse any step that is not here.

An allocation that has to wait for victims, runs, and is then evicted itself goes:

    nominated --launch--> live --stop--> stopping --exit--> outcome "evicted"

The API shows these in its own words, which `allocation_state` and `job_state` give.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple, Protocol

from apportion.views import AllocationOutcome, AllocationState, JobOutcome, JobState

Phase = Literal["nominated", "live", "stopping", "overdue"]
Transition = Literal["launch", "stop", "miss deadline"]
End = Literal["withdraw", "succeed", "fail", "lose", "exit"]

NEXT_PHASE: dict[tuple[Phase, Transition], Phase] = {
    ("nominated", "launch"): "live",  # The replicas that were in its way have stopped.
    ("live", "stop"): "stopping",  # It is evicted, moved or drained, or its job is closed.
    ("stopping", "miss deadline"): "overdue",  # It is still there a minute after its grace period.
}

OUTCOME: dict[tuple[Phase, End], AllocationOutcome | Literal["cause of stop"]] = {
    ("nominated", "withdraw"): "released",  # Its node or queue changed, a victim is overdue, or it can start elsewhere.
    ("live", "succeed"): "succeeded",  # It exited with 0.
    ("live", "fail"): "failed",  # With no retries left, its job fails too.
    ("live", "lose"): "lost",  # Its node or its process is gone.
    ("stopping", "succeed"): "succeeded",  # It finished its work before the signal reached it.
    ("stopping", "exit"): "cause of stop",  # That is "evicted", "moved" or "cancelled".
    ("stopping", "lose"): "cause of stop",
    ("overdue", "succeed"): "succeeded",
    ("overdue", "exit"): "cause of stop",
    ("overdue", "lose"): "cause of stop",
}


class AllocationTimes(Protocol):
    """When an allocation reached each point, or None if it has not. `started_ms` is reported by its agent."""

    launched_ms: int | None
    started_ms: int | None
    stopping_ms: int | None
    ended_ms: int | None


class JobProgress(NamedTuple):
    """Counts of a job's replicas. `outcome` is set once the job will start no more of them."""

    live: int = 0
    started: int = 0  # Of the live ones.
    min_remaining: int = 1
    stopping: int = 0
    outcome: JobOutcome | None = None


# In both of these tables, the first row that matches gives the state.
ALLOCATION_STATES: dict[AllocationState, Callable[[AllocationTimes], bool]] = {
    "ended": lambda times: times.ended_ms is not None,
    "stopping": lambda times: times.stopping_ms is not None,
    "running": lambda times: times.started_ms is not None,
    "starting": lambda times: times.launched_ms is not None,
    "reserved": lambda _: True,  # The API's word for nominated.
}

JOB_STATES: dict[JobState, Callable[[JobProgress], bool]] = {
    "running": lambda job: job.live > 0 and job.started >= min(job.live, job.min_remaining),
    "starting": lambda job: job.live > 0,
    "stopping": lambda job: job.stopping > 0,
    "pending": lambda job: job.outcome is None,
    "succeeded": lambda job: job.outcome == "succeeded",
    "failed": lambda job: job.outcome == "failed",
    "cancelled": lambda job: job.outcome == "cancelled",
}


def allocation_state(times: AllocationTimes) -> AllocationState:
    return next(state for state, matches in ALLOCATION_STATES.items() if matches(times))


@lru_cache
def job_state(progress: JobProgress) -> JobState:
    return next(state for state, matches in JOB_STATES.items() if matches(progress))
