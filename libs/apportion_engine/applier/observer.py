"""How the applier reports what it does. The ledger makes rows and events of this, and `simulate` its figures."""

from typing import NamedTuple

from apportion.views import AllocationOutcome, Eviction, JobOutcome
from apportion_engine.model.entities import Allocation, Job
from apportion_engine.records.changes import Change


class Ending(NamedTuple):
    """How a job ends."""

    outcome: JobOutcome
    exit_code: int | None = None
    reason: str | None = None


class Observer:
    """Each method is called just after the state has changed. This base class ignores them all."""

    def changed(self, change: Change) -> None: ...

    def placed(self, allocation: Allocation) -> None: ...

    def launched(self, allocation: Allocation) -> None:
        """Its node may start it. For an allocation that was never nominated, this follows `placed` at once."""

    def stopping(self, allocation: Allocation, why: Eviction | str) -> None: ...

    def ended(
        self, allocation: Allocation, outcome: AllocationOutcome, exit_code: int | None, reason: str | None
    ) -> None: ...

    def held(self, job: Job) -> None:
        """The job has been given a hold."""

    def lent(self, allocation: Allocation, holder: Job) -> None:
        """It has just been placed in room that is held for that job, and is stopped when that can start."""

    def requeued(self, job: Job, cause: AllocationOutcome) -> None:
        """Its last allocation has ended, and it waits again."""

    def closed(self, job: Job, ending: Ending) -> None:
        """It was cancelled or has failed. Some of its replicas may still have to stop."""

    def finished(self, job: Job, ending: Ending) -> None:
        """Nothing of it runs any more, and it has left the state."""
