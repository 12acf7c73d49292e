"""Each queue's quota, usage and demand, from KAI's Queue objects."""

from collections import Counter, defaultdict

from apportion.amounts import MILLI
from apportion.errors import BadInputError
from apportion.tree import MAX_DEPTH
from apportion_audit.sources.kai.export import GET_QUEUES, Export
from apportion_audit.sources.kai.notes import note
from apportion_audit.sources.kai.objects import UNLIMITED, Queue
from apportion_audit.sources.kai.quantities import GPU_MEMORY_KEY, gpus_in, thousandths
from apportion_audit.survey import QueueInfo


def bound(gpus: float) -> int | None:
    return None if gpus == UNLIMITED else thousandths(gpus)


def queue_infos(export: Export, shard_label: str, unknown: list[str]) -> list[QueueInfo]:
    """The queues that KAI schedules, parents first."""
    queues = _schedulable(export.queues, shard_label, unknown)
    has_status = any(queue.has_status for queue in export.queues.values())
    infos = [_queue_info(queue, shard_label, has_status) for queue in queues]
    zero_limit = [each for each in queues if not each.spec.resources.gpu.limit]
    note(
        unknown,
        (each.name for each in zero_limit if each.spec.resources.gpu.quota or gpus_in(each.status.requested)),
        "KAI gives no GPU to {}, whatever the quota, because the GPU limit is 0 or absent. Use -1 for no limit.",
    )
    note(
        unknown,
        (queue.name for queue in queues if _has_zero_limit_for_request(queue)),
        "Pods of {} may be pending because the queue's CPU or memory limit is 0 or absent, and not for lack of GPUs.",
    )
    return infos


def correct_status(infos: list[QueueInfo], export: Export, unknown: list[str]) -> None:
    """Correct what KAI's queue controller is known to miscount, and add a note for what cannot be corrected."""
    uncounted = Counter[str | None]()
    for pod in export.pods.values():
        if pod.is_running and (devices := int(pod.number("gpu-fraction-num-devices"))) > 1:
            uncounted[export.queue_of(pod)] += thousandths(pod.number("gpu-fraction")) * (devices - 1)
    allocated_below, requested_below, parents = (
        Counter[str | None](),
        Counter[str | None](),
        {each.parent for each in infos},
    )
    lagging, maybe_overcounted = [], []
    for it in reversed(infos):
        if it.allocated is None or it.requested is None:
            return
        it.allocated += min(uncounted[it.name], max(it.requested - it.allocated, 0))
        if it.name in parents and it.allocated != allocated_below[it.name]:
            lagging.append(it.name)
        it.allocated = max(it.allocated, allocated_below[it.name])
        it.requested = max(it.requested, requested_below[it.name], it.allocated)
        allocated_below[it.parent] += it.allocated
        requested_below[it.parent] += it.requested
        uncounted[it.parent] += uncounted[it.name]
        if it.name not in parents and not export.pods and it.allocated % MILLI and it.requested > it.allocated:
            maybe_overcounted.append(it.name)
    note(
        unknown,
        lagging,
        "The usage of {} differs from the sum of the children's, so the larger number is shown. "
        "Either KAI has not updated the parent yet, or a child is missing from the input.",
    )
    note(
        unknown,
        maybe_overcounted,
        "The demand of {} may be too high. If a pod has fractions of several GPUs, KAI counts all of them as "
        "requested, but only one as allocated. Add the Pods and PodGroups.",
    )
    note(
        unknown,
        (
            it.name
            for it in infos
            if it.name not in parents and export.queues[it.name].status.requested.get(GPU_MEMORY_KEY)
        ),
        "The demand of {} may be too low: pending jobs that ask for GPU memory count as no GPUs. Add KAI's snapshot.",
    )


def _queue_info(queue: Queue, shard_label: str, has_status: bool) -> QueueInfo:
    spec, gpu = queue.spec, queue.spec.resources.gpu
    return QueueInfo(
        queue.name,
        bound(gpu.quota),
        gpus_in(queue.status.allocated) if has_status else None,
        gpus_in(queue.status.requested) if has_status else None,
        limit=bound(gpu.limit),
        parent=spec.parent_queue or None,
        shard=queue.shard(shard_label),
        display_name=spec.display_name,
        priority=spec.priority,
        weight=gpu.over_quota_weight,
    )


def _has_zero_limit_for_request(queue: Queue) -> bool:
    resources, requested = queue.spec.resources, queue.status.requested
    return any(
        requested.get(name) and not bounds.limit
        for name, bounds in (("cpu", resources.cpu), ("memory", resources.memory))
    )


def _schedulable(queues: dict[str, Queue], shard_label: str, unknown: list[str]) -> list[Queue]:
    children = defaultdict[str | None, list[Queue]](list)
    orphans, in_other_shard = [], []
    for queue in queues.values():
        parent = queue.spec.parent_queue or None
        if parent is not None and parent not in queues:
            orphans.append(queue.name)
        elif parent is not None and queues[parent].shard(shard_label) != queue.shard(shard_label):
            in_other_shard.append(queue.name)
        else:
            children[parent].append(queue)

    def with_descendants(level: list[Queue]) -> list[Queue]:
        found: list[Queue] = []
        for _ in range(MAX_DEPTH):
            found += level
            if not (level := [child for each in level for child in children[each.name]]):
                return found
        raise BadInputError(f"queue {level[0].name!r}: the tree is more than {MAX_DEPTH} levels deep")

    kept = with_descendants(children[None])
    reached = {each.name for each in kept + with_descendants([queues[name] for name in orphans + in_other_shard])}
    dropped = "KAI schedules nothing in or below {}, and the audit leaves them out:"
    note(unknown, orphans, f"{dropped} the parentQueue is not in the input. If it exists, export all: {GET_QUEUES}")
    note(unknown, in_other_shard, f"{dropped} the label {shard_label} differs from the parent's.")
    note(unknown, queues.keys() - reached, f"{dropped} the parents form a cycle.")
    return kept
