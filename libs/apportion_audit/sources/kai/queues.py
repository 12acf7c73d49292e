"""Each queue's quota, usage and demand, from KAI's Queue objects."""

from collections import Counter, defaultdict

from apportion.amounts import MILLI
from apportion.errors import BadInputError
from apportion.queues.tree import MAX_DEPTH
from apportion_audit.sources.kai.demand import Demand
from apportion_audit.sources.kai.export import GET_QUEUES, Export
from apportion_audit.sources.kai.notes import note
from apportion_audit.sources.kai.objects.pods import Pod
from apportion_audit.sources.kai.objects.queues import UNLIMITED, Queue
from apportion_audit.sources.kai.quantities import GPU_MEMORY_KEY, gpus_in, thousandths
from apportion_audit.survey import Gap, QueueInfo, Survey

_TOO_HIGH = (
    "The demand of {} may be too high. If a pod has fractions of several GPUs, KAI counts all of them as requested, "
    "but only one as allocated. Add the Pods and PodGroups."
)
_TOO_LOW = "The demand of {} may be too low: pending jobs that ask for GPU memory count as no GPUs. Add KAI's snapshot."


def bound(gpus: float) -> int | None:
    return None if gpus == UNLIMITED else thousandths(gpus)


def queue_infos(export: Export, shard_label: str, unknown: list[str]) -> list[QueueInfo]:
    """The queues that KAI schedules, parents first. Raises BadInputError if there is none."""
    notes: list[str] = []
    if not (queues := _schedulable(export.queues, shard_label, notes)):
        raise BadInputError(f"no queue is left to audit. {' '.join(notes)}")
    unknown += notes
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
        (queue.name for queue in queues if has_zero_limit_for_request(queue)),
        "Pods of {} may be pending because the queue's CPU or memory limit is 0 or absent, and not for lack of GPUs.",
    )
    return infos


def correct_status(survey: Survey, export: Export, demand: Demand) -> None:
    """Correct what KAI's queue controller is known to miscount, and add a note for what cannot be corrected."""
    infos, unknown = [it for it in survey.queues if it.shard not in survey.states and export.queues], survey.unknown
    _leave_out_pods(infos, export, demand)
    uncounted = Counter[str | None]()
    for pod in (pod for pods in demand.members.values() for pod in pods):
        if pod.is_running and (devices := int(pod.number("gpu-fraction-num-devices"))) > 1:
            uncounted[export.queue_of(pod)] += thousandths(pod.number("gpu-fraction")) * (devices - 1)
    allocated_below, requested_below, parents = (
        Counter[str | None](),
        Counter[str | None](),
        {each.parent for each in infos},
    )
    lagging, with_pods = [], {export.groups[key].spec.queue for key in demand.gangs}
    pending = (pod for pods in demand.members.values() for pod in pods if pod.is_pending)
    asking_for_memory = {export.queue_of(pod) for pod in pending if pod.gpu_memory}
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
            survey.gaps.append(Gap("amounts", _TOO_HIGH, it.shard, it.name, it.name))
        may_ask = it.name not in parents and (it.name in asking_for_memory or it.name not in with_pods)
        if may_ask and export.queues[it.name].status.requested.get(GPU_MEMORY_KEY):
            survey.gaps.append(Gap("amounts", _TOO_LOW, it.shard, it.name, it.name))
    note(
        unknown,
        lagging,
        "The usage of {} differs from the sum of the children's, so the larger number is shown. "
        "Either KAI has not updated the parent yet, or a child is missing from the input.",
    )
    if not demand.gangs and any((it.requested or 0) > (it.allocated or 0) for it in infos):
        unknown.append(
            "Demand is from the queues' status, which also counts pods that cannot start, such as those with "
            "scheduling gates. Add the Pods and PodGroups."
        )


def _leave_out_pods(infos: list[QueueInfo], export: Export, demand: Demand) -> None:
    """Take the pods that do not count out of the status, but never go below those that do."""

    def totals(pods: list[Pod]) -> tuple[Counter[str | None], Counter[str | None]]:
        allocated, requested = Counter[str | None](), Counter[str | None]()
        for pod in pods:
            share, queue = thousandths(pod.number("gpu-fraction")), export.queue_of(pod)
            whole = gpus_in(export.requests(pod))
            allocated[queue] += (whole + share) * pod.is_running
            requested[queue] += whole + share * max(int(pod.number("gpu-fraction-num-devices")), 1)
        for it in reversed(infos):
            allocated[it.parent] += allocated[it.name]
            requested[it.parent] += requested[it.name]
        return allocated, requested

    if not demand.set_aside:
        return
    left_out, kept = totals(demand.set_aside), totals([pod for pods in demand.members.values() for pod in pods])
    for it in infos:
        if it.allocated is not None and it.requested is not None:
            it.allocated, it.requested = (
                max(stated - less[it.name], min(stated, least[it.name]))
                for stated, less, least in zip((it.allocated, it.requested), left_out, kept, strict=True)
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


def has_zero_limit_for_request(queue: Queue) -> bool:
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
