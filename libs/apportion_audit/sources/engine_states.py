"""A survey of the engine's states, which come from a cluster file, KAI's snapshot or the live cluster."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count

from apportion.cluster import Cluster
from apportion.pipelines.arrays import Expanded, array_views, as_written, expanded
from apportion.queues.terms import user_of
from apportion.words import counted
from apportion_audit.demand import Demand
from apportion_audit.survey import ClassInfo, EndedJob, JobUtilisation, QueueInfo, Survey, Utilisation
from apportion_engine import (
    GPU_COLUMN,
    LONG_AGO_MS,
    WEIGHT_ONE,
    Ending,
    Job,
    State,
    close_gates,
    load_without_gates,
    views,
)

JobReading = tuple[str, str, int, float]
"""A queue, a job, how many of the job's GPUs were measured, and their utilisation."""


def survey_cluster(cluster: Cluster, source: str) -> Survey:
    """The cluster as written, with nothing scheduled first. Raises BadInputError if it is inconsistent."""
    cluster = expanded(cluster)
    states = load_without_gates(cluster, count(1), time.time_ns() // 1_000_000)
    cancelled = close_gates(cluster, states.values())
    survey = survey_states(states, source, now_ms=0)
    survey.ended = dict(_ended(cluster, cancelled))
    stated = ((job, cluster.jobs[job.id].gpu_usage) for state in states.values() for job in state.jobs.values())
    survey.jobs = [
        _as_stated(job, utilisation) for job, utilisation in stated if utilisation is not None and job.active
    ]
    add_readings(survey, ((it.queue, it.job, it.gpus, it.mean) for it in survey.jobs))
    return survey


def _ended(cluster: Expanded, cancelled: Iterable[tuple[Job, Ending]]) -> Iterator[tuple[str, EndedJob]]:
    """Every array is listed. What it says of one holds only if none of its jobs is in a state."""
    for array, name, outcome in cluster.ended():
        yield name, EndedJob(array.queue, user_of(array), f"It has {outcome}.")
    views = array_views(cluster, ())
    for array in cluster.arrays:
        failed, size = views[array.name].failed, views[array.name].size
        status = (
            f"It has failed, since {failed:,} of its {counted(size, 'job')} did." if failed else "It has succeeded."
        )
        yield array.name, EndedJob(array.queue, user_of(array), status)
    for job, ending in cancelled:
        ended = EndedJob(job.queue.name, job.record.user, f"It is cancelled: {ending.reason}.")
        yield from ((name, ended) for name in (job.name, as_written(cluster.jobs[job.id]).name))


def _as_stated(job: Job, utilisation: float) -> JobUtilisation:
    gpus, since_ms = sum(each.footprint.gpu for each in job.active.values()), job.oldest_first()[0].since_ms
    age_ms = None if since_ms == LONG_AGO_MS else -since_ms
    return JobUtilisation(job.name, job.queue.name, job.record.user, gpus, utilisation, age_ms)


def survey_states(states: dict[str, State], source: str, now_ms: int) -> Survey:
    states = {shard: state for shard, state in states.items() if state.tree.top_down or state.nodes}
    survey = Survey(source, [], states=states, now_ms=now_ms)
    for shard, state in states.items():
        survey.gpus[shard] = state.layout.capacity[GPU_COLUMN]
        demand = Demand(state) if state.classes or any(it.user_caps for it in state.tree.top_down) else None
        for name in (None, *state.classes.trees):
            part = survey.classes.setdefault(name, ClassInfo()) if name else survey
            part.queues += _queue_infos(shard, state, name, demand)
            part.on_unusable_nodes[shard] = _on_unusable_nodes(state, name)
            if name:
                part.gpus[shard] = state.classes.capacity[name][GPU_COLUMN]
    return survey


def _on_unusable_nodes(state: State, gpu_class: str | None) -> int:
    nodes = (it for it in state.layout.unusable if gpu_class in (None, it.gpu_class))
    return sum(each.footprint.gpu for node in nodes for each in node.allocations if not each.stop)


def _queue_infos(shard: str, state: State, gpu_class: str | None, demand: Demand | None) -> Iterator[QueueInfo]:
    in_class = demand.within_limits_below(gpu_class) if demand and gpu_class else None
    for queue, quota, limit, allocated, requested, fair_share in views.queue_gpus(state, gpu_class):
        name, weight = queue.name, queue.weight[GPU_COLUMN] / WEIGHT_ONE
        info = QueueInfo(name, quota, allocated, requested, fair_share, limit, queue.spec.parent, shard, weight=weight)
        info.priority = queue.spec.priority
        if in_class is not None:
            info.requested = allocated + in_class[name]
        elif demand:
            within_caps, info.capped = (
                allocated + demand.left(name, None) + demand.never_fitting[name],
                demand.capped[name],
            )
            info.requested = within_caps if info.capped else max(requested, within_caps)  # That rounds shares better.
            info.requested -= demand.beyond_class_limits[name]
        if not (gpu_class or queue.children):
            info.users = [views.user_view(state, queue, user) for user in sorted(queue.users)]
        yield info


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
