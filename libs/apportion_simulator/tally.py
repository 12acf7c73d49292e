"""The observer that notes what became of each job, and what each queue held, during one replay."""

from dataclasses import dataclass, field
from typing import NamedTuple

from apportion.amounts import MILLI
from apportion.views import AllocationOutcome, Eviction
from apportion_engine import GPU_COLUMN, LONG_AGO_MS, Allocation, Ending, Job, Observer, Queue, Shares, changes, views
from apportion_simulator.replay import Replay
from apportion_simulator.report import TimedEviction


@dataclass(slots=True)
class Story:
    """A job's. It waits while none of its replicas has a process. `used` is in thousandths of a GPU, times ms."""

    job: Job
    arrived_ms: int
    noted_ms: int
    started_ms: int | None = None
    ended_ms: int | None = None
    ending: Ending | None = None
    processes: int = 0
    gpu: int = 0
    waited_ms: int = 0
    used: int = 0

    def bring_to(self, now_ms: int) -> None:
        if self.ended_ms is None:
            self.waited_ms += 0 if self.processes else now_ms - self.noted_ms
            self.used += self.gpu * (now_ms - self.noted_ms)
            self.noted_ms = now_ms


class Level(NamedTuple):
    """A queue's GPUs, in thousandths, from one time on."""

    time_ms: int
    allocated: int
    wanted: int
    fair_share: int


@dataclass(slots=True)
class Stop:
    """The replicas of a job that were stopped at one time for one reason."""

    time_ms: int
    job: Job
    why: Eviction
    replicas: list[int] = field(default_factory=list)
    lost: int = 0

    def view(self) -> TimedEviction:
        known = {**dict(self.why), "replicas": self.replicas, "lost_gpu_seconds": self.lost / MILLI / 1000}
        return TimedEviction(**known, at=self.time_ms / 1000, queue=self.job.queue.name)


class Tally(Observer):
    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.stories = {job.id: Story(job, 0, 0) for job in replay.state.jobs.values()}
        self.levels: dict[str, list[Level]] = {name: [] for name in replay.state.tree.by_name}
        self.stops: list[Stop] = []
        self.last_change_ms = 0
        for allocation in replay.state.allocations.values():
            self.launched(allocation)

    def sample(self) -> None:
        """Call it after each moment."""
        now_ms, state = self.replay.now_ms, self.replay.state
        if self.last_change_ms == now_ms:
            shares = views.current_shares(state)
            for queue in state.tree.top_down:
                levels, level = self.levels[queue.name], _level(queue, shares, now_ms)
                if not levels or levels[-1][1:] != level[1:]:
                    levels.append(level)

    def changed(self, change: changes.Change) -> None:
        now_ms = self.last_change_ms = self.replay.now_ms
        if isinstance(change, changes.JobAdded):
            self.stories[change.id] = Story(self.replay.state.jobs[change.id], now_ms, now_ms)

    def launched(self, allocation: Allocation) -> None:
        story = self._count(allocation, 1)
        if story.started_ms is None:
            story.started_ms = self.replay.now_ms

    def stopping(self, allocation: Allocation, why: Eviction | str) -> None:
        job, now_ms = allocation.job, self.replay.now_ms
        if job in self.replay.endings:
            return
        if isinstance(why, str):
            why = Eviction(
                job=job.name, replicas=[], moved=False, rule="brokenGang", for_job=None, lost_gpu_seconds=0, message=why
            )
        last = self.stops[-1] if self.stops else None
        if not (last and (last.time_ms, last.job, last.why) == (now_ms, job, why)):
            self.stops.append(Stop(now_ms, job, why))
        self.stops[-1].replicas.append(allocation.replica)
        started_ms = 0 if allocation.since_ms == LONG_AGO_MS else allocation.since_ms
        self.stops[-1].lost += allocation.footprint.gpu * (now_ms - started_ms)

    def ended(
        self, allocation: Allocation, outcome: AllocationOutcome, exit_code: int | None, reason: str | None
    ) -> None:
        if not allocation.is_nominated:
            self._count(allocation, -1)

    def finished(self, job: Job, ending: Ending) -> None:
        story = self.stories[job.id]
        story.bring_to(self.replay.now_ms)
        story.ended_ms, story.ending = self.replay.now_ms, ending

    def _count(self, allocation: Allocation, sign: int) -> Story:
        story = self.stories[allocation.job.id]
        story.bring_to(self.replay.now_ms)
        story.processes += sign
        story.gpu += sign * allocation.footprint.gpu
        return story


def _level(queue: Queue, shares: Shares, now_ms: int) -> Level:
    return Level(
        now_ms, queue.allocated[GPU_COLUMN], shares[queue].demand[GPU_COLUMN], shares[queue].fair_share[GPU_COLUMN]
    )
