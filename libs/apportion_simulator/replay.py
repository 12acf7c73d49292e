"""One shard on a virtual clock, with the ledger's `Applier` and the two services' rounds.

The clock jumps from one moment at which something can change to the next. At each, arrivals and exits come first. Then
placement and preemption take turns, in no time, until neither has a proposal that the ledger takes.
"""

import heapq
import signal
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

from apportion import tree
from apportion.cluster import Cluster
from apportion.cluster import Job as JobSpec
from apportion.durations import milliseconds
from apportion.errors import ApportionError, BadInputError
from apportion_engine import (
    LONG_AGO_MS,
    NEVER,
    Allocation,
    Applier,
    Job,
    Mode,
    Observer,
    Scheduler,
    State,
    changes,
    load,
    require_few_replicas,
    translate,
)

StopDelay = Callable[[Allocation], int] | None
"""How many milliseconds a replica takes to exit once it is told to. None is its whole grace period."""

_STOPPED = 128 + signal.SIGTERM
_MOST_TURNS_IN_A_MOMENT = 10_000


class _Entry(NamedTuple):
    time_ms: int
    serial: int
    matters: Callable[[], bool]
    action: Callable[[], None]


def replays(cluster: Cluster, stop_delay: StopDelay = None) -> dict[str, "Replay"]:
    """One for each shard that has queues. Raises BadInputError if the file's parts do not fit together."""
    require_few_replicas(cluster)
    jobs = sorted(cluster.jobs, key=lambda job: job.arrival)
    start = cluster.model_copy(update={"jobs": [job for job in jobs if not job.arrival]})
    ids = count(1)
    by_shard = {
        shard: Replay(state, jobs, ids, stop_delay) for shard, state in load(start, ids).items() if state.tree.top_down
    }
    by_queue = {queue: replay for replay in by_shard.values() for queue in replay.state.tree.by_name}
    parents = tree.a_child_of_each_parent(cluster.queues)
    for job_id, job in enumerate(jobs[len(start.jobs) :], len(start.jobs)):
        tree.require_leaf(job.name, job.queue, by_queue, parents)
        if job.running:
            raise BadInputError(f"job {job.name!r}: is running before its arrival; remove 'running' or 'arrival'")
        by_queue[job.queue].at(milliseconds(job.arrival), partial(by_queue[job.queue].submit, job_id))
    return by_shard


class Replay(Applier):
    """An applier that also plays the agents, the clock and the two proposers."""

    def __init__(self, state: State, specs: list[JobSpec], ids: Iterator[int], stop_delay: StopDelay) -> None:
        super().__init__(state, ids, Observer())
        self._specs, self._stop_delay = specs, stop_delay or (lambda allocation: state.grace_ms(allocation.job))
        self._scheduler = Scheduler(state, Mode.SIMULATED)
        self._agenda: list[_Entry] = []
        self._serials = count()
        for allocation in state.allocations.values():
            self._run(allocation)
        for job in state.jobs.values():
            self._wait(job)

    def at(
        self, time_ms: int, action: Callable[[], None] = lambda: None, matters: Callable[[], bool] = lambda: True
    ) -> None:
        """Stop the clock there, if it still matters, and act after whatever was put there earlier."""
        heapq.heappush(self._agenda, _Entry(max(time_ms, self.now_ms), next(self._serials), matters, action))

    def moments(self, observer: Observer, until_ms: int) -> Iterator[int]:
        """Run, and give the time whenever everything at one moment has been done."""
        self._observer = observer
        for job in list(self.state.jobs.values()):
            self.finish_if_done(job)
        while True:
            if all(self._take_turn() for _ in range(_MOST_TURNS_IN_A_MOMENT)):
                raise ApportionError(f"the scheduler keeps making decisions at {self.now_ms} ms; this is a bug")
            yield self.now_ms
            if (next_ms := self.next_moment_ms()) > min(until_ms, NEVER - 1):
                return
            self.now_ms = next_ms

    def next_moment_ms(self) -> int:
        """NEVER if nothing more can happen."""
        while self._agenda and not self._agenda[0].matters():
            heapq.heappop(self._agenda)
        return min(self.next_due_ms, self._agenda[0].time_ms if self._agenda else NEVER)

    def submit(self, job_id: int) -> None:
        self.apply(translate.job_added(self._specs[job_id], job_id, self.now_ms))
        self._wait(self.state.jobs[job_id])
        self.finish_if_done(self.state.jobs[job_id])

    def apply(self, change: changes.Change) -> None:
        allocations = self.state.allocations
        released = allocations[change.allocation] if isinstance(change, changes.Released) else None
        super().apply(change)
        match change:
            case changes.Placed(id=launched, nominated=False) | changes.Launched(allocation=launched):
                self._run(allocations[launched])
            case changes.Stopping(allocation=victim):
                self._exit_at(self.now_ms + self._stop_delay(allocations[victim]), allocations[victim], _STOPPED)
        if released:
            self._wait(released.job)

    def _run(self, allocation: Allocation) -> None:
        spec, since_ms = self._specs[allocation.job.id], allocation.since_ms
        duration_ms, exit_code = translate.simulated_end(spec.duration, spec.exit_code, spec.time_limit)
        if duration_ms is not None:
            self._exit_at((0 if since_ms == LONG_AGO_MS else since_ms) + duration_ms, allocation, exit_code)
        if (evictable_ms := allocation.protected_until_ms) > self.now_ms:
            self.at(evictable_ms, matters=lambda: allocation.id in self.state.allocations)

    def _exit_at(self, time_ms: int, allocation: Allocation, exit_code: int) -> None:
        self.at(time_ms, partial(self.exited, allocation, exit_code), lambda: allocation.id in self.state.allocations)

    def _wait(self, job: Job) -> None:
        """The preemption service would notice at one of its ticks that the job is due a hold."""
        if (due_ms := job.waiting_since_ms + self.state.settings.hold_after_ms) > self.now_ms:
            self.at(due_ms, matters=lambda: job.remaining > 0 and not job.active)

    def _take_turn(self) -> bool:
        """Whether another is called for."""
        while self._agenda and self._agenda[0].time_ms <= self.now_ms:
            if (entry := heapq.heappop(self._agenda)).matters():
                entry.action()
        self.advance()
        while self._has_work() and self.commit_plan(self._scheduler.placement_round(self.now_ms)):
            self.advance()
        if self._has_work() and self.commit_plan(self._scheduler.preemption_round(self.now_ms)):
            return True
        return self.next_moment_ms() <= self.now_ms

    def _has_work(self) -> bool:
        backlog = self.state.backlog
        return bool(backlog.by_shape or backlog.broken or self.state.holds or self.state.nominated)
