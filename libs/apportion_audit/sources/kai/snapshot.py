"""KAI's snapshot as a cluster file, loaded into the engine so that the audit can make a dry run."""

from datetime import MAXYEAR, MINYEAR, datetime
from itertools import pairwise
from typing import Any

from apportion.amounts import CPU, GPU, MEMORY, MILLI
from apportion.assembly import as_cluster, joined
from apportion.cluster import Cluster
from apportion.errors import BadInputError
from apportion_audit.sources.engine_states import survey_cluster
from apportion_audit.sources.kai.dcgm import RESERVATION_NAMESPACE
from apportion_audit.sources.kai.export import Export
from apportion_audit.sources.kai.nodes import SnapshotNode
from apportion_audit.sources.kai.notes import note
from apportion_audit.sources.kai.objects import UNLIMITED, Key, Queue
from apportion_audit.sources.kai.quantities import is_device_class
from apportion_audit.sources.kai.workloads import Workload, age, amounts_of, workloads
from apportion_audit.survey import QueueInfo, Survey


def add_states(survey: Survey, export: Export, shard_label: str) -> dict[Key, str]:
    """Returns each pod's job. If the engine cannot model the snapshot, the survey gets a note and no states."""
    shards = {node.shard(shard_label): snapshot.min_runtime for snapshot, nodes in export.snapshots for node in nodes}
    infos = [it for it in survey.queues if it.shard in shards]
    found = workloads(export, {it.name for it in infos} - {it.parent for it in infos})
    notes: list[str] = []
    _note_odd_groups(export, found, notes)
    survey.at = _newest_time(export)
    try:
        _require_dry_run_inputs(export, infos, found)
        modelled = survey_cluster(
            joined([_cluster(export, shard_label, shards, infos, found, survey.at, notes)]), survey.source
        )
    except BadInputError as error:
        cause = str(error).partition("\n")[0]
        survey.unknown.append(f"There was no dry run, and only the snapshot's queues were read: {cause}.")
        return {}
    survey.states, survey.gpus = modelled.states, survey.gpus | modelled.gpus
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
        "KAI may decide differently: the dry run and the fair shares apply Apportion's rules to KAI's objects, "
        "and ignore taints, affinity, topology, storage and past usage.",
        *notes,
    ]
    return {pod.key: each.job["name"] for each in found for pod in each.pods}


def _require_dry_run_inputs(export: Export, infos: list[QueueInfo], found: list[Workload]) -> None:
    if not export.queues:
        raise BadInputError("it lists no queue")
    if not infos:
        raise BadInputError("it lists no node in the shard of any queue")
    if not found and any(it.allocated for it in infos):
        raise BadInputError("it lists none of the pods that use the queues' GPUs")
    statuses = (export.queues[it.name].status for it in infos)
    if any(is_device_class(resource) for status in statuses for resource in status.allocated | status.requested):
        raise BadInputError("its GPUs are claimed through DRA")


def _cluster(
    export: Export,
    shard_label: str,
    shards: dict[str, str],
    infos: list[QueueInfo],
    found: list[Workload],
    now: datetime | None,
    notes: list[str],
) -> Cluster:
    shard_of = {it.name: it.shard for it in infos}
    by_shard = ((node.shard(shard_label), node) for node in export.nodes.values())
    nodes = {(shard, node.name): SnapshotNode(node.name, shard, node) for shard, node in by_shard if shard in shards}
    _subtract_other_pods(export, found, nodes, notes)
    jobs = []
    for each in found:
        shard, running = shard_of[each.job["queue"]], []
        for pod in (pod for pod in each.pods if pod.is_running):
            key = shard, pod.spec.node_name
            node = nodes[key] = nodes.get(key) or SnapshotNode(f"{key[1]}_{shard}", shard, None)
            running += [
                {"node": node.name, "gpus": gpus, "age": age(each, pod, now)} for gpus in node.place(pod, each.request)
            ]
        jobs.append(each.job | {"running": running})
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
    labels = {key for each in found for key, _ in each.request.selector}
    return as_cluster(
        {
            "shards": [{"name": name, "placement": "binpack", "minRuntime": time} for name, time in shards.items()],
            "queues": [_queue(export.queues[it.name], it) for it in infos],
            "nodes": [it.as_node(resources, labels) for it in nodes.values()],
            "jobs": jobs,
        }
    )


def _note_odd_groups(export: Export, found: list[Workload], notes: list[str]) -> None:
    leaves = export.queues.keys() - {queue.spec.parent_queue for queue in export.queues.values()}
    note(
        notes,
        ("/".join(group.key) for group in export.groups.values() if group.spec.queue not in leaves),
        "The pods of {} count for no queue, because the pod group names a parent, or a queue that the input lacks.",
    )
    live = (pod.group for pod in export.pods.values() if pod.is_running or pod.is_pending)
    note(
        notes,
        ("/".join(group) for group in live if group[1] and group not in export.groups),
        "The pods of {} count for no queue, because the snapshot lacks the pod group.",
    )
    groups = [each.pods[0].group for each in found]
    note(
        notes,
        ("/".join(group) for group, following in pairwise(groups) if group == following),
        "The pods of {} differ in what they ask for, so the dry run treats each kind as a separate gang.",
    )


def _subtract_other_pods(
    export: Export, found: list[Workload], nodes: dict[Key, SnapshotNode], notes: list[str]
) -> None:
    """Take what pods outside the queues use off their nodes.

    The GPU of a KAI reservation pod stays, because the pods that share that GPU are counted instead.
    """
    queued = {pod.key for each in found for pod in each.pods}
    by_name, with_gpus = {name: it for (_, name), it in nodes.items()}, []
    for pod in export.pods.values():
        if pod.is_running and pod.key not in queued and (node := by_name.get(pod.spec.node_name)):
            amounts = amounts_of(pod.spec.requests)
            if pod.metadata.namespace == RESERVATION_NAMESPACE:
                amounts.pop(GPU, 0)
            node.offered.subtract(amounts)
            with_gpus += ["/".join(pod.key)] if GPU in amounts else []
    note(notes, with_gpus, "The GPUs of {} belong to no leaf queue, so they are left out of the cluster's total.")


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
