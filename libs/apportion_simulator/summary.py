"""The figures of a report, from what a `Recorder` saw."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from apportion.amounts import MILLI
from apportion.views import JobOutcome
from apportion_engine import GPU_COLUMN, UNBOUNDED, Job, PendingReasons, Queue, State
from apportion_simulator.recorder import JobEviction, JobHistory, QueueSample, Recorder
from apportion_simulator.report import JobResult, QueueResult, Series, ShardResult, UserResult
from apportion_simulator.traces.trace import TracedJob

_GPU_HOUR = MILLI * 3_600_000


class RealRuns(NamedTuple):
    """What a trace says of each job. If the replay was cut off, the real waits count only up to the same time."""

    by_name: Mapping[str, TracedJob]
    cut_off_ms: int

    def waits(self, histories: Iterable[JobHistory]) -> Iterator[float]:
        for history in histories if self.by_name else ():
            if (real := self.by_name.get(history.job.name)) and real.wait is not None:
                yield min(real.wait, (self.cut_off_ms - history.arrived_ms) / 1000)


def shard_result(name: str, recorder: Recorder, end_ms: int, real: RealRuns) -> ShardResult:
    state = recorder.replay.state
    capacity, root = state.layout.capacity[GPU_COLUMN], state.tree.root
    histories = defaultdict[Queue | str, list[JobHistory]](list)  # By queue, and by user.
    evictions = defaultdict[Queue | str, list[JobEviction]](list)
    for history in recorder.histories.values():
        history.count_until(end_ms)
        for whose in _counted_for(history.job, root):
            histories[whose].append(history)
    for eviction in recorder.evictions:
        for whose in _counted_for(eviction.job, root):
            evictions[whose].append(eviction)
    short = {queue: _short_of_quota(queue, recorder.samples[queue.name], end_ms) for queue in state.tree.top_down}
    short[root] = sum(short[queue] for queue in root.children)
    capacity_gpu_ms = recorder.capacity_gpu_ms(end_ms)

    def figures(queue: Queue) -> dict[str, Any]:
        return _figures(histories[queue], evictions[queue], short[queue], capacity_gpu_ms, real)

    queues = [
        QueueResult(
            name=queue.name,
            parent=queue.spec.parent,
            priority=queue.spec.priority,
            quota=None if queue.quota[GPU_COLUMN] == UNBOUNDED else queue.quota[GPU_COLUMN] / MILLI,
            series=_series(recorder.samples[queue.name]),
            **figures(queue),
        )
        for queue in _depth_first(root)
    ]
    users = [
        UserResult(name=user, **_figures(histories[user], evictions[user], 0, capacity_gpu_ms, real))
        for user in sorted(whose for whose in histories if isinstance(whose, str))
    ]
    series = _series(_added_up(recorder.samples[queue.name] for queue in root.children))
    return ShardResult(name=name, gpus=capacity / MILLI, series=series, queues=queues, users=users, **figures(root))


def _state(history: JobHistory) -> Literal["pending", "running", "refused", JobOutcome]:
    if history.refusal:
        return "refused"
    if history.ending:
        return history.ending.outcome
    return "running" if history.processes else "pending"


def _counted_for(job: Job, root: Queue) -> tuple[Queue | str, ...]:
    return *job.queue.path, root, job.record.user


def job_results(recorder: Recorder, end_ms: int, shards: Mapping[str, State], real: RealRuns) -> Iterator[JobResult]:
    reasons = PendingReasons(recorder.replay.state, end_ms, shards)
    for history in recorder.histories.values():
        history.count_until(end_ms)
        job, ending = history.job, history.ending
        outlook = None if ending or history.processes else reasons.outlook(job)
        traced = real.by_name.get(job.name)
        yield JobResult(
            name=job.name,
            queue=job.queue.name,
            user=job.record.user,
            state=_state(history),
            arrived_at=history.arrived_ms / 1000,
            started_at=None if history.started_ms is None else history.started_ms / 1000,
            ended_at=None if history.ended_ms is None else history.ended_ms / 1000,
            wait_seconds=history.waited_ms / 1000,
            has_wait=history.has_wait,
            reason=history.refusal or ending.reason if ending else None if history.processes else reasons.of(job),
            expected_start=None if outlook is None or outlook.start_ms is None else outlook.start_ms / 1000,
            jobs_ahead=None if outlook is None else outlook.jobs_ahead,
            real_wait_seconds=traced.wait if traced else None,
            real_name=traced.title if traced else None,
        )


def _figures(
    histories: list[JobHistory], evictions: list[JobEviction], short: int, capacity_gpu_ms: int, real: RealRuns
) -> dict[str, Any]:
    outcomes = [history.ending.outcome for history in histories if history.ending]
    gpu_ms, moves = sum(history.gpu_ms for history in histories), sum(eviction.why.moved for eviction in evictions)
    refused = sum(history.refusal is not None for history in histories)
    return {
        "jobs": len(histories),
        "succeeded": outcomes.count("succeeded"),
        "failed": outcomes.count("failed"),
        "cancelled": outcomes.count("cancelled") - refused,
        "waiting": sum(not (history.ending or history.processes) for history in histories),
        "refused": refused,
        **_waits("", sorted(history.waited_ms / 1000 for history in histories if history.has_wait)),
        **_waits("real_", sorted(real.waits(histories))),
        "gpu_hours": round(gpu_ms / _GPU_HOUR, 6),
        "utilisation": round(gpu_ms / capacity_gpu_ms, 6) if capacity_gpu_ms else None,
        "short_of_quota_gpu_hours": round(short / _GPU_HOUR, 6),
        "evictions": len(evictions) - moves,
        "moves": moves,
        "lost_gpu_hours": round(sum(eviction.lost_gpu_ms for eviction in evictions) / _GPU_HOUR, 6),
    }


def _waits(prefix: str, waits: list[float]) -> dict[str, float | None]:
    return {
        f"{prefix}mean_wait_seconds": round(sum(waits) / len(waits), 3) if waits else None,
        f"{prefix}p95_wait_seconds": waits[-(-len(waits) * 95 // 100) - 1] if waits else None,
        f"{prefix}max_wait_seconds": waits[-1] if waits else None,
    }


def _short_of_quota(queue: Queue, samples: list[QueueSample], end_ms: int) -> int:
    if queue.quota[GPU_COLUMN] == UNBOUNDED:
        return 0
    return sum(
        max(min(sample.demand, queue.quota[GPU_COLUMN]) - sample.allocated, 0) * (following.time_ms - sample.time_ms)
        for sample, following in pairwise([*samples, QueueSample(end_ms, 0, 0, 0)])
    )


def _added_up(timelines: Iterable[list[QueueSample]]) -> list[QueueSample]:
    """The sum of several queues' samples. It adds up their changes at each time, and then accumulates those."""
    steps = defaultdict[int, list[int]](lambda: [0, 0, 0])
    for samples in timelines:
        for before, sample in pairwise([QueueSample(0, 0, 0, 0), *samples]):
            for index in range(3):
                steps[sample.time_ms][index] += sample[index + 1] - before[index + 1]
    sums = [QueueSample(0, 0, 0, 0)]
    for time_ms in sorted(steps):
        sums.append(QueueSample(time_ms, *(old + step for old, step in zip(sums[-1][1:], steps[time_ms], strict=True))))
    return sums[1:]


def _series(samples: list[QueueSample]) -> Series:
    return Series(
        seconds=[sample.time_ms / 1000 for sample in samples],
        allocated=[sample.allocated / MILLI for sample in samples],
        wanted=[sample.demand / MILLI for sample in samples],
        fair_share=[sample.fair_share / MILLI for sample in samples],
    )


def _depth_first(root: Queue) -> Iterator[Queue]:
    stack = root.children[::-1]
    while stack:
        yield (queue := stack.pop())
        stack += reversed(queue.children)
