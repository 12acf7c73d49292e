"""A survey of the engine's own states, be they a cluster file's or the live cluster's."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count

from apportion.cluster import Cluster
from apportion_audit.survey import Account, Survey, Utilisation
from apportion_engine import GPU_COLUMN, WEIGHT_ONE, State, load, views

JobUsage = tuple[str, str, int, float]
"""A queue, a job, the GPUs of it that were measured, and their utilisation."""


def survey_cluster(cluster: Cluster, source: str) -> Survey:
    """The file as it stands: nothing is scheduled first. Raises BadInputError if its parts do not fit together."""
    states = load(cluster, count(1))
    survey = survey_states(states, source, now_ms=0)
    stated = ((job, cluster.jobs[job.id].gpu_usage) for state in states.values() for job in state.jobs.values())
    add_usage(
        survey,
        (
            (job.queue.name, job.name, sum(each.footprint.gpu for each in job.active.values()), usage)
            for job, usage in stated
            if usage is not None
        ),
    )
    return survey


def survey_states(states: dict[str, State], source: str, now_ms: int) -> Survey:
    states = {shard: state for shard, state in states.items() if state.tree.top_down or state.nodes}
    return Survey(
        source,
        [account for shard, state in states.items() for account in accounts_of(shard, state)],
        gpus={shard: state.layout.capacity[GPU_COLUMN] for shard, state in states.items()},
        states=states,
        now_ms=now_ms,
    )


def accounts_of(shard: str, state: State) -> Iterator[Account]:
    for queue, quota, limit, allocated, requested, fair_share in views.queue_gpus(state):
        amounts, weight = (quota, allocated, requested, fair_share, limit), queue.weight[GPU_COLUMN] / WEIGHT_ONE
        yield Account(queue.name, *amounts, queue.spec.parent, shard, priority=queue.spec.priority, weight=weight)


def add_usage(survey: Survey, readings: Iterable[JobUsage]) -> None:
    """A job may have several readings, one from each of its nodes."""
    by_queue = defaultdict[str, dict[str, tuple[int, float]]](dict)
    for queue, job, gpus, usage in readings:
        if gpus:
            earlier = by_queue[queue].get(job)
            by_queue[queue][job] = _pooled([earlier, (gpus, usage)]) if earlier else (gpus, usage)
    for account in survey.accounts:
        if by_job := by_queue.get(account.name):
            measured, mean = _pooled(list(by_job.values()))
            account.utilisation = Utilisation(min(measured, account.allocated or 0), mean, by_job=by_job)


def set_mean_usage(account: Account, hours: float, busy_hours: float) -> None:
    """A mean over time takes the place of that of the latest readings."""
    if hours:
        account.utilisation = account.utilisation or Utilisation(0, 0)
        account.utilisation.mean, account.utilisation.hours = min(busy_hours / hours, 1), hours


def _pooled(readings: list[tuple[int, float]]) -> tuple[int, float]:
    total = sum(gpus for gpus, _ in readings)
    return total, sum(gpus * usage for gpus, usage in readings) / total
