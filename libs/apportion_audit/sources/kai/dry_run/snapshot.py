"""KAI's snapshot as a cluster file, loaded into the engine so that the audit can make a dry run."""

from collections.abc import Collection, Mapping
from datetime import MAXYEAR, MINYEAR, datetime, timedelta
from typing import Any

from msgspec.structs import replace

from apportion.amounts import CPU, GPU, GPU_MEMORY, MEMORY, MILLI
from apportion.assembly import as_cluster, joined
from apportion.cluster import Cluster
from apportion.durations import milliseconds
from apportion.errors import BadInputError
from apportion_audit.min_runtimes import KaiMinRuntimes
from apportion_audit.sources.engine_states import survey_cluster
from apportion_audit.sources.kai.dcgm import RESERVATION_NAMESPACE
from apportion_audit.sources.kai.demand import Demand
from apportion_audit.sources.kai.dry_run.nodes import SnapshotNode
from apportion_audit.sources.kai.dry_run.past_usage import with_past_usage
from apportion_audit.sources.kai.dry_run.workloads import Workload, age, amounts_of, workloads
from apportion_audit.sources.kai.export import Export
from apportion_audit.sources.kai.notes import note
from apportion_audit.sources.kai.objects.base import Key
from apportion_audit.sources.kai.objects.queues import UNLIMITED, Queue
from apportion_audit.sources.kai.quantities import is_device_class, is_mig_slice
from apportion_audit.sources.kai.settings import Settings
from apportion_audit.survey import WHOLE_GPUS, QueueInfo, Survey
from apportion_engine import State

_STUCK_AFTER = timedelta(minutes=2)  # From then on, KAI does not count on the room of a pod that is being deleted.


def add_states(
    survey: Survey,
    export: Export,
    demand: Demand,
    settings: Mapping[str, Settings],
    shard_label: str,
    past_shares: Mapping[str, float],
) -> dict[Key, str]:
    """Returns each pod's job. If the engine cannot model the snapshot, the survey gets a note and no states."""
    shards = {name: settings[name] for _, nodes in export.snapshots for name in (it.shard(shard_label) for it in nodes)}
    infos = [it for it in survey.queues if it.shard in shards]
    found = workloads(export, demand, {it.name for it in infos} - {it.parent for it in infos})
    notes: list[str] = []
    _note_odd_groups(export, shards, shard_label, notes)
    survey.at = _newest_time(export)
    try:
        _require_dry_run_inputs(export, infos, bool(found or demand.set_aside))
        cluster = joined([_cluster(export, shard_label, shards, infos, found, survey.at, notes)])
        modelled = survey_cluster(with_past_usage(cluster, shards, past_shares), survey.source)
    except BadInputError as error:
        cause = str(error).partition("\n")[0]
        survey.unknown.append(f"There was no dry run, and only the snapshot's queues were read: {cause}.")
        return {}
    survey.states, survey.gpus, survey.on_unusable_nodes = modelled.states, modelled.gpus, modelled.on_unusable_nodes
    for shard, state in survey.states.items():
        state.protected_until_ms = _min_runtimes(export, [it for it in infos if it.shard == shard], shards[shard])
        _mark_unhealthy_nodes(export, state)
    counted = {it.name: it for it in modelled.queues}
    note(
        notes,
        (it.name for it in infos if it.allocated not in (None, counted[it.name].allocated)),
        "The status of {} disagrees with the snapshot's pods about the GPUs in use, so the pods are counted.",
    )
    for it in infos:
        it.allocated, it.requested = counted[it.name].allocated, counted[it.name].requested
        it.fair_share = counted[it.name].fair_share
    survey.unknown += [
        "The dry run applies Apportion's rules to KAI's objects, so KAI may choose other nodes and victims.",
        *notes,
    ]
    return {pod.key: each.job["name"] for each in found for pod in each.pods}


def _require_dry_run_inputs(export: Export, infos: list[QueueInfo], has_pods: bool) -> None:
    if not export.queues:
        raise BadInputError("it lists no queue")
    if not infos:
        raise BadInputError("it lists no node in the shard of any queue")
    if not has_pods and any(it.allocated for it in infos):
        raise BadInputError("it lists none of the pods that use the queues' GPUs")
    statuses = (export.queues[it.name].status for it in infos)
    claimed = any(n and is_device_class(name) for it in statuses for name, n in (it.allocated | it.requested).items())
    if claimed and not (export.claims and export.slices):
        raise BadInputError("its GPUs are claimed through DRA, but it lacks the ResourceClaims or the ResourceSlices")


def _mark_unhealthy_nodes(export: Export, state: State) -> None:
    """A cluster file can only call them cordoned, which would mislead in a pending reason."""
    for name in state.nodes.keys() & export.nodes.keys():
        if problems := set(export.nodes[name].problems) - {"cordoned"}:
            is_pressured = all(it.endswith("Pressure") for it in problems)
            state.apply(replace(state.nodes[name].spec, state="pressured" if is_pressured else "silent"))


def _min_runtimes(export: Export, infos: list[QueueInfo], settings: Settings) -> KaiMinRuntimes:
    """`infos` has the parents first."""
    lengths = {"": settings.default_min_runtime("defaultPreemptMinRuntime")}
    for it in infos:
        own = export.queues[it.name].spec.preempt_min_runtime
        lengths[it.name] = lengths[it.parent or ""] if own is None else own
    starts_at_leaf = settings.arguments.get("reclaimResolveMethod") == "queue"
    return KaiMinRuntimes(starts_at_leaf, {name: milliseconds(length) for name, length in lengths.items()})


def _shard(name: str, settings: Settings) -> dict[str, Any]:
    return {
        "name": name,
        "placement": "spread" if settings.arguments.get("gpu") == "spread" else "binpack",
        "minRuntime": settings.default_min_runtime("defaultReclaimMinRuntime"),
        "inQuotaReclaim": "withinQuota" if settings.is_set("queuePriorityInQuotaReclaim") else "disabled",
        "maxMoveLoss": "unlimited",  # KAI moves a pod however long it has run.
    }


def _cluster(
    export: Export,
    shard_label: str,
    shards: dict[str, Settings],
    infos: list[QueueInfo],
    found: list[Workload],
    now: datetime | None,
    notes: list[str],
) -> Cluster:
    shard_of = {it.name: it.shard for it in infos}
    by_shard = ((node.shard(shard_label), node) for node in export.nodes.values())
    nodes = {(shard, node.name): SnapshotNode(node.name, shard, node) for shard, node in by_shard if shard in shards}
    _subtract_other_pods(export, found, nodes, now, notes)
    jobs: list[dict[str, Any]] = []
    sliced = {it.shard for it in nodes.values() if it.is_only_sliced}
    for each in found:
        shard, running = shard_of[each.job["queue"]], []
        # The oldest come first, because those are the ones that the engine takes for the job's minimum.
        ages = [(pod, age(each, pod, now)) for pod in each.pods if pod.is_running]
        for pod, its_age in sorted(ages, key=lambda it: timedelta.max if it[1] is None else it[1], reverse=True):
            key = shard, pod.spec.node_name
            node = nodes[key] = nodes.get(key) or SnapshotNode(f"{key[1]}_{shard}", shard, None)
            running += [
                {"node": node.name, "gpus": gpus, "age": None if "minruntime" in shards[shard].off else its_age}
                for gpus in node.place(pod, each.request)
            ]
        names = dict(each.request.amounts).keys()
        needs_whole = shard in sliced and names & {GPU, GPU_MEMORY} and not any(map(is_mig_slice, names))
        require = each.job["require"] | ({WHOLE_GPUS: "true"} if needs_whole else {})
        jobs.append(each.job | {"running": running, "require": require})
    note(
        notes,
        (name for (_, name), it in nodes.items() if not it.node),
        "Pods run on {}, which the snapshot lacks in their shard, so the dry run places nothing there.",
    )
    note(
        notes,
        (it.name for it in nodes.values() if it.node and it.is_overbooked),
        "The pods on {} use more than is allocatable there, so the dry run treats the node as full.",
    )
    resources = {name for each in found for name, _ in each.request.amounts}
    labels = {key for job in jobs for key in job["require"]}
    return as_cluster(
        {
            "shards": [_shard(name, settings) for name, settings in shards.items()],
            "queues": [_queue(export.queues[it.name], it) for it in infos],
            "nodes": [it.as_node(resources, labels) for it in nodes.values()],
            "jobs": jobs,
        }
    )


def _note_odd_groups(export: Export, shards: Collection[str], shard_label: str, notes: list[str]) -> None:
    leaves = export.queues.keys() - {queue.spec.parent_queue for queue in export.queues.values()}
    note(
        notes,
        ("/".join(group.key) for group in export.groups.values() if group.spec.queue not in leaves),
        "The pods of {} count for no queue, because the pod group names a parent, or a queue that the input lacks.",
    )
    # A snapshot has the pods of every shard, but only its own shard's pod groups and nodes.
    live = [pod.group for pod in export.pods.values() if pod.is_running and pod.spec.node_name in export.nodes]
    live += [pod.group for pod in export.pods.values() if pod.is_pending and pod.shard(shard_label) in shards]
    note(
        notes,
        ("/".join(group) for group in live if group[1] and group not in export.groups),
        "The pods of {} count for no queue, because the snapshot lacks the pod group.",
    )


def _subtract_other_pods(
    export: Export, found: list[Workload], nodes: dict[Key, SnapshotNode], now: datetime | None, notes: list[str]
) -> None:
    """Take what pods outside the queues use off their nodes.

    The GPU of a KAI reservation pod stays, because the pods that share that GPU are counted instead. So does
    the room of a pod that is being deleted, unless that is overdue.
    """
    queued = {pod.key for each in found for pod in each.pods}
    by_name, with_gpus = {name: it for (_, name), it in nodes.items()}, []
    for pod in export.pods.values():
        if pod.is_running and pod.key not in queued and (node := by_name.get(pod.spec.node_name)):
            if (deleted := pod.metadata.deletion_timestamp) and not (now and now - deleted > _STUCK_AFTER):
                continue
            amounts = amounts_of(export.requests(pod))
            if pod.metadata.namespace == RESERVATION_NAMESPACE:
                amounts.pop(GPU, 0)
            node.offered.subtract(amounts)
            with_gpus += ["/".join(pod.key)] if GPU in amounts else []
    note(
        notes,
        with_gpus,
        "The GPUs of {} belong to no leaf queue, or to a pod that is stuck terminating, so they are "
        "left out of the cluster's total.",
    )


def _queue(queue: Queue, info: QueueInfo) -> dict[str, Any]:
    """Every bound is written out, because a cluster file's defaults differ from KAI's."""
    given, resources = queue.spec.resources, {}
    for name, bounds, factor, unit in (
        (GPU, given.gpu, MILLI, "m"),
        (CPU, given.cpu, 1, "m"),
        (MEMORY, given.memory, 10**6, ""),
    ):
        quota, limit = (
            each if each == UNLIMITED else f"{round(each * factor)}{unit}" for each in (bounds.quota, bounds.limit)
        )
        resources[name] = {"quota": quota, "limit": limit, "weight": bounds.over_quota_weight}
    place = {"name": info.name, "parent": info.parent, "shard": info.shard}
    return place | {"priority": info.priority, "minRuntime": queue.spec.reclaim_min_runtime, "resources": resources}


def _newest_time(export: Export) -> datetime | None:
    """Stands in for the time of the snapshot. Years 1 and 9999 are skipped, as they overflow in some time zones."""
    times = [each.last_heartbeat_time for node in export.nodes.values() for each in node.status.conditions]
    times += [time for pod in export.pods.values() for time in (pod.status.start_time, pod.metadata.creation_timestamp)]
    return max((time for time in times if time and MINYEAR < time.year < MAXYEAR), default=None)
