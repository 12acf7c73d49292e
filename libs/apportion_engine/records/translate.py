"""From the cluster file's models to the engine's changes."""

from collections.abc import Iterable
from datetime import timedelta

from apportion import cluster
from apportion.amounts import GPU, MILLI
from apportion.durations import milliseconds
from apportion.views import NodeState
from apportion_engine.records.changes import Configured, JobAdded, NodeSet
from apportion_engine.records.job_record import JobRecord
from apportion_engine.records.values import WEIGHT_ONE, Hardware, QueueBounds, QueueSpec

_TIMED_OUT = 124  # The exit status of timeout(1).


def configured(shard: cluster.Shard, queues: Iterable[cluster.Queue]) -> Configured:
    return Configured(
        in_quota_reclaim=shard.in_quota_reclaim,
        placement=shard.placement,
        min_runtime_ms=milliseconds(shard.min_runtime),
        hold_after_ms=milliseconds(shard.hold_after),
        queues=[_queue_spec(queue) for queue in queues],
        max_grace_ms=milliseconds(shard.max_grace_period),
    )


def _queue_spec(queue: cluster.Queue) -> QueueSpec:
    bounds = {
        name: QueueBounds(given.quota[:], given.limit[:], given.floor[:], _weight(given.weight))
        for name, given in queue.resources.items()
    }
    min_runtime_ms = None if queue.min_runtime is None else milliseconds(queue.min_runtime)
    return QueueSpec(queue.name, queue.parent, queue.priority, min_runtime_ms, bounds)


def _weight(weight: float) -> int:
    """A weight above 0 is never rounded down to 0."""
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


def job_added(job: cluster.Job, job_id: int, now_ms: int = 0) -> JobAdded:
    """If a file says that some of the job's replicas have `succeeded`, those are its last ones."""
    succeeded = tuple(range(job.replicas - job.succeeded, job.replicas))
    return JobAdded(job_id, job.name, job.queue, JobRecord.of(job), now_ms, succeeded)


def simulated_end(duration: timedelta | None, exit_code: int, time_limit: timedelta | None) -> tuple[int | None, int]:
    """After how many milliseconds a simulated replica ends, if ever, and with what exit status."""
    if time_limit is not None and (duration is None or duration > time_limit):
        return milliseconds(time_limit), _TIMED_OUT
    return None if duration is None else milliseconds(duration), exit_code
