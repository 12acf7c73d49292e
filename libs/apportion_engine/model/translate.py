"""From the cluster file's models to the engine's changes."""

from collections.abc import Iterable, Mapping
from datetime import timedelta

from apportion import cluster
from apportion.amounts import GPU, MILLI
from apportion.durations import milliseconds
from apportion.resources import CONTAINER_ENGINE_LABEL, CONTAINER_ENGINES, DEFAULT_REQUESTS
from apportion.views import NodeState
from apportion_engine.model.changes import Configured, Hardware, JobAdded, NodeSet, QueueSpec, Request, Selector, Terms
from apportion_engine.model.queues import WEIGHT_ONE

_TIMED_OUT = 124


def configured(shard: cluster.Shard, queues: Iterable[cluster.Queue]) -> Configured:
    specs = [_queue_spec(queue) for queue in queues]
    times_ms = milliseconds(shard.min_runtime), milliseconds(shard.hold_after)
    return Configured(shard.in_quota_reclaim, shard.placement, *times_ms, specs, milliseconds(shard.max_grace_period))


def _queue_spec(queue: cluster.Queue) -> QueueSpec:
    terms = {
        name: Terms(bounds.quota[:], bounds.limit[:], bounds.floor[:], _weight(bounds.weight))
        for name, bounds in queue.resources.items()
    }
    min_runtime_ms = None if queue.min_runtime is None else milliseconds(queue.min_runtime)
    return QueueSpec(queue.name, queue.parent, queue.priority, min_runtime_ms, terms)


def _weight(weight: float) -> int:
    return max(round(weight * WEIGHT_ONE), int(weight > 0))


def node_set(node: cluster.Node, presence: NodeState, simulated: bool) -> NodeSet:
    pool, failed = node.shared_cpu, tuple(sorted(set(node.failed_gpus)))
    resources = {name: amount.value for name, amount in node.resources.items()}
    if failed:
        resources[GPU] -= len(failed) * MILLI
    hardware = Hardware(
        resources=tuple(sorted(resources.items())),
        gpu_memory=node.gpu_memory.value if node.gpu_memory else 0,
        pool_cores=pool.cores.value if pool else 0,
        overcommit=round(pool.overcommit * MILLI) if pool else MILLI,
        failed_gpus=failed,
    )
    state: NodeState = "cordoned" if node.cordoned and presence in ("ready", "pressured") else presence
    return NodeSet(node.name, hardware, node.all_labels, state, simulated)


def job_added(job: cluster.Job, job_id: int, now_ms: int = 0, done: Iterable[int] = ()) -> JobAdded:
    amounts = {name: amount[:] for name, amount in job.resources.items() if amount.value}
    has_command = bool(job.command or job.image)
    defaults = DEFAULT_REQUESTS.items() if has_command else ()
    request = Request(
        amounts=tuple(sorted(amounts.items())),
        shared_cpu=job.cpu_mode == "shared",
        require=_selector(
            {CONTAINER_ENGINE_LABEL: list(CONTAINER_ENGINES)} | job.require if job.image else job.require
        ),
        prefer=_selector(job.prefer),
        has_command=has_command,
        defaults=tuple((name, (value, False)) for name, value in defaults if name not in amounts),
    )
    fixed = job.priority, job.preemptible, job.replicas, job.minimum, request, milliseconds(job.grace_period)
    return JobAdded(job_id, job.name, job.queue, *fixed, job.retries, now_ms, tuple(done))


def simulated_end(duration: timedelta | None, exit_code: int, time_limit: timedelta | None) -> tuple[int | None, int]:
    """After how many milliseconds an attempt that runs no command ends, if ever, and with what status."""
    if time_limit is not None and (duration is None or duration > time_limit):
        return milliseconds(time_limit), _TIMED_OUT
    return None if duration is None else milliseconds(duration), exit_code


def _selector(selector: Mapping[str, list[str]]) -> Selector:
    return tuple(sorted((key, tuple(sorted(set(values)))) for key, values in selector.items())) if selector else ()
