"""Damping, which stops jobs from evicting each other for ever.

With quotas on several resources the rules can, rarely, go round in a circle: A evicts B, B evicts C, C evicts A. In any
such circle some job is a victim and then a preemptor, so that is what is limited:

- a job may not evict a job that it was itself evicted for;
- a job that was evicted and then evicted others, three times, may not evict again after its next eviction.

Both are forgotten an hour after the job last took part in an eviction. That hour doubles with every three times that it
has struck back, so a circle that starts again does so ever more rarely. Other jobs' comings and goings change nothing.
"""

from msgspec.structs import replace

from apportion_engine.records.changes import Damped, DampingRestored, Stopping

_MAX_COUNTER_EVICTIONS = 3
_MEMORY_MS, _MAX_DOUBLINGS = 3_600_000, 16


class Damping:
    """Jobs are named by their ids."""

    def __init__(self) -> None:
        self.by_job: dict[int, Damped] = {}

    def of(self, job: int, now_ms: int) -> Damped:
        """What is still remembered."""
        known = self.by_job.get(job)
        if known and now_ms < known.until_ms:
            return known
        return Damped(job, counter_evictions_ever=known.counter_evictions_ever if known else 0)

    def denies_victims(self, job: int, now_ms: int) -> bool:
        """Whether the job may have no victims at all."""
        known = job in self.by_job and self.of(job, now_ms)
        return bool(known and known.is_evicted and known.counter_evictions >= _MAX_COUNTER_EVICTIONS)

    def record(self, victim: int, stop: Stopping, cycle_ms: int) -> None:
        """`cycle_ms` is the least time between two evictions of the victim, which the memory must outlast."""
        if stop.for_job is None:
            return
        if (preemptor := self.of(stop.for_job, stop.at_ms)).is_evicted:
            counts = preemptor.counter_evictions + 1, preemptor.counter_evictions_ever + 1
            self._remember(Damped(preemptor.job, 0, False, preemptor.evicted_for, *counts), stop.at_ms + cycle_ms)
        if stop.cause == "evicted":
            known = self.of(victim, stop.at_ms)
            evicted_for = tuple(sorted({*known.evicted_for, stop.for_job}))
            self._remember(replace(known, is_evicted=True, evicted_for=evicted_for), stop.at_ms + cycle_ms)

    def _remember(self, known: Damped, from_ms: int) -> None:
        doublings = min(known.counter_evictions_ever // _MAX_COUNTER_EVICTIONS, _MAX_DOUBLINGS)
        self.by_job[known.job] = replace(known, until_ms=from_ms + (_MEMORY_MS << doublings))

    def forget(self, job: int) -> None:
        self.by_job.pop(job, None)

    def clear(self) -> None:
        self.by_job.clear()

    def as_change(self) -> DampingRestored:
        return DampingRestored(tuple(self.by_job[job] for job in sorted(self.by_job)))

    def restore(self, change: DampingRestored) -> None:
        self.by_job = {known.job: known for known in change.jobs}
