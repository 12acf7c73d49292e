"""Damping, which stops jobs from evicting each other for ever.

With quotas on several resources the rules can, rarely, go round in a circle: A evicts B, B evicts C, C evicts A. In any
such circle some job is a victim and then a preemptor, so that is what is limited:

- a job may not evict a job that it was itself evicted for;
- a job that was evicted and then evicted others, three times, may not evict again after its next eviction.

Both are forgotten when a job is added or removed, or a node or a setting changes.
"""

from apportion_engine.records.changes import DampingRestored, Stopping

_MAX_COUNTER_EVICTIONS = 3


class Damping:
    """Jobs are named by their ids."""

    def __init__(self) -> None:
        self.evicted: set[int] = set()  # The jobs that were evicted, and have had no victims of their own since.
        self.counter_evictions: dict[int, int] = {}  # How often each job has had victims after being evicted.
        self.evicted_for: set[tuple[int, int]] = set()  # (victim, preemptor) pairs.

    def denies_victims(self, job: int) -> bool:
        """Whether the job may have no victims at all."""
        return job in self.evicted and self.counter_evictions.get(job, 0) >= _MAX_COUNTER_EVICTIONS

    def record(self, victim: int, stop: Stopping) -> None:
        if stop.for_job in self.evicted:
            self.evicted.remove(stop.for_job)
            self.counter_evictions[stop.for_job] = self.counter_evictions.get(stop.for_job, 0) + 1
        if stop.cause == "evicted" and stop.for_job is not None:
            self.evicted.add(victim)
            self.evicted_for.add((victim, stop.for_job))

    def clear(self) -> None:
        self.evicted.clear()
        self.counter_evictions.clear()
        self.evicted_for.clear()

    def as_change(self) -> DampingRestored:
        counts = tuple(sorted(self.counter_evictions.items()))
        return DampingRestored(tuple(sorted(self.evicted)), counts, tuple(sorted(self.evicted_for)))

    def restore(self, change: DampingRestored) -> None:
        self.evicted, self.evicted_for = set(change.evicted), set(change.evicted_for)
        self.counter_evictions = dict(change.counter_evictions)
