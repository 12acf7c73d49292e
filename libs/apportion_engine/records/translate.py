"""From the cluster file's models to the engine's changes."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from apportion import cluster
from apportion.amounts import GPU, MILLI
from apportion.durations import milliseconds, optional_milliseconds
from apportion.resources import Bounds
from apportion.views import NodeState, moment
from apportion_engine.records.changes import Configured, JobAdded, NodeSet
from apportion_engine.records.job_record import JobRecord, as_selector
from apportion_engine.records.values import WEIGHT_ONE, Hardware, QueueBounds, QueueSpec, ReservationSpec, UserCaps

_TIMED_OUT = 124  # The exit status of timeout(1).


def configured(shard: cluster.Shard, queues: Iterable[cluster.Queue]) -> Configured:
    return Configured(
        in_quota_reclaim=shard.in_quota_reclaim,
        placement=shard.placement,
        min_runtime_ms=milliseconds(shard.min_runtime),
        hold_after_ms=milliseconds(shard.hold_after),
        queues=[_queue_spec(queue) for queue in queues],
        max_grace_ms=milliseconds(shard.max_grace_period),
        order=shard.order,
        max_move_loss_ms=None if isinstance(shard.max_move_loss, str) else milliseconds(shard.max_move_loss),
        usage_half_life_ms=optional_milliseconds(shard.usage_half_life),
        max_patience_ms=milliseconds(shard.max_patience),
    )


def _queue_spec(queue: cluster.Queue) -> QueueSpec:
    caps = queue.per_user
    return QueueSpec(
        name=queue.name,
        parent=queue.parent,
        priority=queue.priority,
        min_runtime_ms=optional_milliseconds(queue.min_runtime),
        bounds=_bounds(queue.resources),
        order=queue.order,
        shrinks_for_waiting=queue.shrink_for_waiting,
        per_user=UserCaps({name: it[:] for name, it in caps.resources.items()}, caps.running) if caps else None,
        gpu_classes=_bounds(queue.gpu_classes),
        max_priority=queue.max_priority,
        max_time_limit_ms=optional_milliseconds(queue.max_time_limit),
    )


def _bounds(given: Mapping[str, Bounds]) -> dict[str, QueueBounds]:
    return {name: QueueBounds(it.quota[:], it.limit[:], it.floor[:], _weight(it.weight)) for name, it in given.items()}


def reservation(given: cluster.Reservation, unix_ms_at_zero: int = 0) -> ReservationSpec:
    """A length counts from the engine's time 0. Live that is the Unix epoch, so make the times absolute first."""

    def at_ms(time: datetime | timedelta) -> int:
        return milliseconds(time if isinstance(time, timedelta) else time - moment(unix_ms_at_zero))

    interval = at_ms(given.start), at_ms(given.until)
    return ReservationSpec(given.name, tuple(given.nodes), as_selector(given.require), *interval, tuple(given.queues))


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
    must_restart = job.restart_all and len(job.running) + job.succeeded < job.replicas
    succeeded = () if must_restart else tuple(range(job.replicas - job.succeeded, job.replicas))
    return JobAdded(job_id, job.name, job.queue, JobRecord.of(job), now_ms, succeeded)


def simulated_end(duration: timedelta | None, exit_code: int, time_limit: timedelta | None) -> tuple[int | None, int]:
    """After how many milliseconds a simulated replica ends, if ever, and with what exit status."""
    if time_limit is not None and (duration is None or duration > time_limit):
        return milliseconds(time_limit), _TIMED_OUT
    return None if duration is None else milliseconds(duration), exit_code
