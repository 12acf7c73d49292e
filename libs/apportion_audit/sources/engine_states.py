"""A survey of the engine's states, which come from a cluster file, KAI's snapshot or the live cluster."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import count

from apportion.cluster import Cluster
from apportion_audit.survey import QueueInfo, Survey, Utilisation
from apportion_engine import GPU_COLUMN, WEIGHT_ONE, State, load, views

JobReading = tuple[str, str, int, float]
"""A queue, a job, how many of the job's GPUs were measured, and their utilisation."""


def survey_cluster(cluster: Cluster, source: str) -> Survey:
    """The cluster as written, with nothing scheduled first. Raises BadInputError if it is inconsistent."""
    states = load(cluster, count(1), time.time_ns() // 1_000_000)
    survey = survey_states(states, source, now_ms=0)
    stated = ((job, cluster.jobs[job.id].gpu_usage) for state in states.values() for job in state.jobs.values())
    add_readings(
        survey,
        (
            (job.queue.name, job.name, sum(each.footprint.gpu for each in job.active.values()), utilisation)
            for job, utilisation in stated
            if utilisation is not None
        ),
    )
    return survey


def survey_states(states: dict[str, State], source: str, now_ms: int) -> Survey:
    states = {shard: state for shard, state in states.items() if state.tree.top_down or state.nodes}
    return Survey(
        source,
        [info for shard, state in states.items() for info in queue_infos(shard, state)],
        gpus={shard: state.layout.capacity[GPU_COLUMN] for shard, state in states.items()},
        on_unusable_nodes=Counter({shard: _on_unusable_nodes(state) for shard, state in states.items()}),
        states=states,
        now_ms=now_ms,
    )


def _on_unusable_nodes(state: State) -> int:
    return sum(each.footprint.gpu for node in state.layout.unusable for each in node.allocations if not each.stop)


def queue_infos(shard: str, state: State) -> Iterator[QueueInfo]:
    for queue, quota, limit, allocated, requested, fair_share in views.queue_gpus(state):
        amounts, weight = (quota, allocated, requested, fair_share, limit), queue.weight[GPU_COLUMN] / WEIGHT_ONE
        yield QueueInfo(queue.name, *amounts, queue.spec.parent, shard, priority=queue.spec.priority, weight=weight)


def add_readings(survey: Survey, readings: Iterable[JobReading]) -> None:
    """A job may have several readings, one from each of its nodes."""
    by_queue = defaultdict[str, dict[str, tuple[int, float]]](dict)
    for queue, job, gpus, utilisation in readings:
        if gpus:
            earlier = by_queue[queue].get(job)
            by_queue[queue][job] = _weighted_mean([earlier, (gpus, utilisation)]) if earlier else (gpus, utilisation)
    for info in survey.queues:
        if by_job := by_queue.get(info.name):
            measured, mean = _weighted_mean(list(by_job.values()))
            info.utilisation = Utilisation(min(measured, info.allocated or 0), mean, by_job=by_job)


def set_mean_utilisation(info: QueueInfo, hours: float, busy_hours: float) -> None:
    """Replace the mean of the latest readings with a mean over time, if any time was measured."""
    if hours:
        info.utilisation = info.utilisation or Utilisation(0, 0)
        info.utilisation.mean, info.utilisation.hours = min(busy_hours / hours, 1), hours


def _weighted_mean(readings: list[tuple[int, float]]) -> tuple[int, float]:
    total = sum(gpus for gpus, _ in readings)
    return total, sum(gpus * utilisation for gpus, utilisation in readings) / total
