"""From a tally to the figures of a report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from apportion.amounts import MILLI
from apportion_engine import GPU_COLUMN, UNBOUNDED, PendingReasons, Queue
from apportion_simulator.report import JobResult, QueueResult, Series, ShardResult
from apportion_simulator.tally import Level, Stop, Story, Tally

_GPU_HOUR = MILLI * 3_600_000


def shard_result(name: str, tally: Tally, end_ms: int) -> ShardResult:
    state = tally.replay.state
    capacity, root = state.layout.capacity[GPU_COLUMN], state.tree.root
    stories, stops = defaultdict[Queue, list[Story]](list), defaultdict[Queue, list[Stop]](list)
    for story in tally.stories.values():
        story.bring_to(end_ms)
        for queue in (*story.job.queue.path, root):
            stories[queue].append(story)
    for stop in tally.stops:
        for queue in (*stop.job.queue.path, root):
            stops[queue].append(stop)
    short = {queue: _short_of_quota(queue, tally.levels[queue.name], end_ms) for queue in state.tree.top_down}
    short[root] = sum(short[queue] for queue in root.children)

    def figures(queue: Queue) -> dict[str, Any]:
        return _figures(stories[queue], stops[queue], short[queue], capacity * end_ms)

    queues = [
        QueueResult(
            name=queue.name,
            parent=queue.spec.parent,
            priority=queue.spec.priority,
            quota=None if queue.quota[GPU_COLUMN] == UNBOUNDED else queue.quota[GPU_COLUMN] / MILLI,
            series=_series(tally.levels[queue.name]),
            **figures(queue),
        )
        for queue in _depth_first(root)
    ]
    series = _series(_added_up(tally.levels[queue.name] for queue in root.children))
    return ShardResult(name=name, gpus=capacity / MILLI, series=series, queues=queues, **figures(root))


def job_results(tally: Tally, end_ms: int) -> Iterator[JobResult]:
    reasons = PendingReasons(tally.replay.state, end_ms)
    for story in tally.stories.values():
        story.bring_to(end_ms)
        job, ending = story.job, story.ending
        yield JobResult(
            name=job.name,
            queue=job.queue.name,
            state=ending.outcome if ending else "running" if story.processes else "pending",
            arrived_at=story.arrived_ms / 1000,
            started_at=None if story.started_ms is None else story.started_ms / 1000,
            ended_at=None if story.ended_ms is None else story.ended_ms / 1000,
            wait_seconds=story.waited_ms / 1000,
            reason=ending.reason if ending else None if story.processes else reasons.of(job),
        )


def _figures(stories: list[Story], stops: list[Stop], short: int, on_offer: int) -> dict[str, Any]:
    waits = sorted(story.waited_ms / 1000 for story in stories)
    outcomes = [story.ending.outcome for story in stories if story.ending]
    used, moves = sum(story.used for story in stories), sum(stop.why.moved for stop in stops)
    return {
        "jobs": len(stories),
        "succeeded": outcomes.count("succeeded"),
        "failed": outcomes.count("failed"),
        "waiting": sum(not (story.ending or story.processes) for story in stories),
        "mean_wait_seconds": round(sum(waits) / len(waits), 3) if waits else None,
        "p95_wait_seconds": waits[-(-len(waits) * 95 // 100) - 1] if waits else None,
        "max_wait_seconds": waits[-1] if waits else None,
        "gpu_hours": round(used / _GPU_HOUR, 6),
        "utilisation": round(used / on_offer, 6) if on_offer else None,
        "short_of_quota_gpu_hours": round(short / _GPU_HOUR, 6),
        "evictions": len(stops) - moves,
        "moves": moves,
        "lost_gpu_hours": round(sum(stop.lost for stop in stops) / _GPU_HOUR, 6),
    }


def _short_of_quota(queue: Queue, levels: list[Level], end_ms: int) -> int:
    if queue.quota[GPU_COLUMN] == UNBOUNDED:
        return 0
    return sum(
        max(min(level.wanted, queue.quota[GPU_COLUMN]) - level.allocated, 0) * (following.time_ms - level.time_ms)
        for level, following in pairwise([*levels, Level(end_ms, 0, 0, 0)])
    )


def _added_up(histories: Iterable[list[Level]]) -> list[Level]:
    steps = defaultdict[int, list[int]](lambda: [0, 0, 0])
    for levels in histories:
        for before, level in pairwise([Level(0, 0, 0, 0), *levels]):
            for index in range(3):
                steps[level.time_ms][index] += level[index + 1] - before[index + 1]
    sums = [Level(0, 0, 0, 0)]
    for time_ms in sorted(steps):
        sums.append(Level(time_ms, *(old + step for old, step in zip(sums[-1][1:], steps[time_ms], strict=True))))
    return sums[1:]


def _series(levels: list[Level]) -> Series:
    return Series(
        seconds=[level.time_ms / 1000 for level in levels],
        allocated=[level.allocated / MILLI for level in levels],
        wanted=[level.wanted / MILLI for level in levels],
        fair_share=[level.fair_share / MILLI for level in levels],
    )


def _depth_first(root: Queue) -> Iterator[Queue]:
    stack = root.children[::-1]
    while stack:
        yield (queue := stack.pop())
        stack += reversed(queue.children)
