"""The observer that records what happens to each job, and what each queue uses, during one replay."""

from dataclasses import dataclass, field
from typing import NamedTuple

from apportion.amounts import MILLI
from apportion.views import AllocationOutcome, Eviction
from apportion_engine import GPU_COLUMN, NEVER, Allocation, Ending, Job, Observer, Queue, Shares, changes, views
from apportion_simulator.replay import Replay
from apportion_simulator.report import TimedEviction


@dataclass(slots=True)
class JobHistory:
    """A job waits while it has no process and no gate. `gpu` and `gpu_ms` count thousandths of a GPU."""

    job: Job
    arrived_ms: int
    counted_until_ms: int
    started_ms: int | None = None
    ended_ms: int | None = None
    ending: Ending | None = None
    processes: int = 0
    gpu: int = 0
    waited_ms: int = 0
    gpu_ms: int = 0
    refusal: str | None = None
    is_gated: bool = False

    @property
    def has_wait(self) -> bool:
        """False if it was refused, or was never free to start. A wait of 0 for it would only lower the mean."""
        is_kept_back = self.is_gated or (self.ending is not None and self.ending.outcome == "cancelled")
        return not is_kept_back or self.started_ms is not None or self.waited_ms > 0

    def count_until(self, now_ms: int) -> None:
        if self.ended_ms is None:
            self.waited_ms += 0 if self.processes or self.is_gated else now_ms - self.counted_until_ms
            self.gpu_ms += self.gpu * (now_ms - self.counted_until_ms)
            self.counted_until_ms = now_ms


class QueueSample(NamedTuple):
    """A queue's GPUs, in thousandths, from this time until the next sample."""

    time_ms: int
    allocated: int
    demand: int
    fair_share: int


@dataclass(slots=True)
class JobEviction:
    """The replicas of a job that were stopped at one time for one reason."""

    time_ms: int
    job: Job
    why: Eviction
    replicas: list[int] = field(default_factory=list)
    lost_gpu_ms: int = 0

    def view(self) -> TimedEviction:
        known = {**dict(self.why), "replicas": self.replicas, "lost_gpu_seconds": self.lost_gpu_ms / MILLI / 1000}
        return TimedEviction(**known, at=self.time_ms / 1000, queue=self.job.queue.name)


class Recorder(Observer):
    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.histories = {job.id: JobHistory(job, 0, 0) for job in replay.state.jobs.values()}
        self.samples: dict[str, list[QueueSample]] = {name: [] for name in replay.state.tree.by_name}
        self.evictions: list[JobEviction] = []
        self.last_change_ms = 0
        self._left_cordoned_ms: dict[Allocation, int] = {}  # When each replica on a cordoned node ended.
        for allocation in replay.state.allocations.values():
            self.launched(allocation)
            if allocation.node.spec.state != "ready":
                self._left_cordoned_ms[allocation] = NEVER

    def capacity_gpu_ms(self, end_ms: int) -> int:
        """A cordoned node is no capacity, except that its GPUs count for as long as its replicas use them."""
        cordoned = sum(it.footprint.gpu * min(left_ms, end_ms) for it, left_ms in self._left_cordoned_ms.items())
        return self.replay.state.layout.capacity[GPU_COLUMN] * end_ms + cordoned

    def sample(self) -> None:
        """Record each queue's GPUs, if they have changed. Call it after each moment."""
        now_ms, state = self.replay.now_ms, self.replay.state
        if self.last_change_ms == now_ms:
            shares = views.current_shares(state)
            for queue in state.tree.top_down:
                samples, sample = self.samples[queue.name], _sample(queue, shares, now_ms)
                if not samples or samples[-1][1:] != sample[1:]:
                    samples.append(sample)

    def changed(self, change: changes.Change) -> None:
        now_ms = self.last_change_ms = self.replay.now_ms
        if isinstance(change, changes.JobAdded):
            self.histories[change.id] = JobHistory(self.replay.state.jobs[change.id], now_ms, now_ms)
        elif isinstance(change, changes.Gated):
            for history in map(self.histories.__getitem__, change.jobs):
                history.count_until(now_ms)
                history.is_gated = change.reason is not None

    def launched(self, allocation: Allocation) -> None:
        history = self._count(allocation, 1)
        if history.started_ms is None:
            history.started_ms = self.replay.now_ms

    def stopping(self, allocation: Allocation, why: Eviction | str) -> None:
        job, now_ms = allocation.job, self.replay.now_ms
        if job in self.replay.endings:
            return
        if isinstance(why, str):
            why = Eviction(
                job=job.name, replicas=[], moved=False, rule="brokenGang", for_job=None, lost_gpu_seconds=0, message=why
            )
        last = self.evictions[-1] if self.evictions else None
        if not (last and (last.time_ms, last.job, last.why) == (now_ms, job, why)):
            self.evictions.append(JobEviction(now_ms, job, why))
        self.evictions[-1].replicas.append(allocation.replica)
        # What it used before the start is not among the hours used, so it is not among those lost either.
        self.evictions[-1].lost_gpu_ms += allocation.footprint.gpu * min(self.replay.unsaved_ms(allocation), now_ms)

    def ended(
        self, allocation: Allocation, outcome: AllocationOutcome, exit_code: int | None, reason: str | None
    ) -> None:
        if not allocation.is_nominated:
            self._count(allocation, -1)
        if allocation in self._left_cordoned_ms:
            self._left_cordoned_ms[allocation] = self.replay.now_ms

    def finished(self, job: Job, ending: Ending) -> None:
        history = self.histories[job.id]
        history.count_until(self.replay.now_ms)
        history.ended_ms, history.ending = self.replay.now_ms, ending
        history.refusal = self.replay.refusals.get(job.id)

    def _count(self, allocation: Allocation, sign: int) -> JobHistory:
        history = self.histories[allocation.job.id]
        history.count_until(self.replay.now_ms)
        history.processes += sign
        history.gpu += sign * allocation.footprint.gpu
        return history


def _sample(queue: Queue, shares: Shares, now_ms: int) -> QueueSample:
    return QueueSample(
        now_ms, queue.gpus_in_use, shares[queue].demand[GPU_COLUMN], shares[queue].fair_share[GPU_COLUMN]
    )
