"""The engine's states for the shards that a snapshot covers, which give the audit its dry run."""

from datetime import MAXYEAR, MINYEAR, datetime
from itertools import pairwise
from typing import Any

from apportion.amounts import CPU, GPU, MEMORY, MILLI
from apportion.assembly import as_cluster, joined
from apportion.cluster import Cluster
from apportion.errors import BadInputError
from apportion_audit.kai.dcgm import RESERVATION_NAMESPACE
from apportion_audit.kai.export import Export
from apportion_audit.kai.hosts import Host
from apportion_audit.kai.notes import note
from apportion_audit.kai.objects import UNLIMITED, Key, Queue
from apportion_audit.kai.quantities import is_device_class
from apportion_audit.kai.workloads import Workload, age, amounts_of, workloads
from apportion_audit.sources.engine_states import survey_cluster
from apportion_audit.survey import Account, Survey


def add_states(survey: Survey, export: Export, shard_label: str) -> dict[Key, str]:
    """Returns each pod's job. If the engine cannot hold the snapshot, the survey stays as the statuses made it."""
    shards = {node.shard(shard_label): snapshot.min_runtime for snapshot, nodes in export.snapshots for node in nodes}
    accounts = [it for it in survey.accounts if it.shard in shards]
    found = workloads(export, {it.name for it in accounts} - {it.parent for it in accounts})
    notes: list[str] = []
    _note_odd_groups(export, found, notes)
    survey.at = _newest_time(export)
    try:
        _require_model(export, accounts, found)
        modelled = survey_cluster(
            joined([_cluster(export, shard_label, shards, accounts, found, survey.at, notes)]), survey.source
        )
    except BadInputError as error:
        cause = str(error).partition("\n")[0]
        survey.unknown.append(f"There was no dry run, and only the snapshot's queues were read: {cause}.")
        return {}
    survey.states, survey.gpus = modelled.states, survey.gpus | modelled.gpus
    counted = {it.name: it for it in modelled.accounts}
    note(
        notes,
        (it.name for it in accounts if it.allocated not in (None, counted[it.name].allocated)),
        "The status of {} disagrees with the snapshot's pods about the GPUs in use, so the pods are counted.",
    )
    for it in accounts:
        it.allocated, it.requested = counted[it.name].allocated, counted[it.name].requested
        it.fair_share = counted[it.name].fair_share
    survey.unknown += [
        "KAI may decide differently: the dry run and the fair shares apply Apportion's rules to KAI's objects, "
        "and ignore taints, affinity, topology, storage and past usage.",
        *notes,
    ]
    return {pod.key: each.job["name"] for each in found for pod in each.pods}


def _require_model(export: Export, accounts: list[Account], found: list[Workload]) -> None:
    if not export.queues:
        raise BadInputError("it lists no queue")
    if not accounts:
        raise BadInputError("it lists no node in the shard of any queue")
    if not found and any(it.allocated for it in accounts):
        raise BadInputError("it lists none of the pods that use the queues' GPUs")
    statuses = (export.queues[it.name].status for it in accounts)
    if any(is_device_class(resource) for status in statuses for resource in status.allocated | status.requested):
        raise BadInputError("its GPUs are claimed through DRA")


def _cluster(
    export: Export,
    shard_label: str,
    shards: dict[str, str],
    accounts: list[Account],
    found: list[Workload],
    now: datetime | None,
    notes: list[str],
) -> Cluster:
    shard_of = {it.name: it.shard for it in accounts}
    nodes = ((node.shard(shard_label), node) for node in export.nodes.values())
    hosts = {(shard, node.name): Host(node.name, shard, node) for shard, node in nodes if shard in shards}
    _take_off_other_pods(export, found, hosts, notes)
    jobs = []
    for each in found:
        shard, running = shard_of[each.job["queue"]], []
        for pod in (pod for pod in each.pods if pod.holds):
            key = shard, pod.spec.node_name
            host = hosts[key] = hosts.get(key) or Host(f"{key[1]}_{shard}", shard, None)
            running += [
                {"node": host.name, "gpus": gpus, "age": age(each, pod, now)} for gpus in host.place(pod, each.shape)
            ]
        jobs.append(each.job | {"running": running})
    note(
        notes,
        (name for (_, name), host in hosts.items() if not host.node),
        "Pods run on {}, which the snapshot lacks in their shard, so the dry run places nothing there.",
    )
    note(
        notes,
        (host.name for host in hosts.values() if host.node and host.is_overbooked),
        "The pods on {} use more than is allocatable there, so the dry run treats the node as full.",
    )
    resources = {name for each in found for name, _ in each.shape.amounts}
    labels = {key for each in found for key, _ in each.shape.selector}
    return as_cluster(
        {
            "shards": [{"name": name, "placement": "binpack", "minRuntime": least} for name, least in shards.items()],
            "queues": [_queue(export.queues[it.name], it) for it in accounts],
            "nodes": [host.as_node(resources, labels) for host in hosts.values()],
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
    live = (pod.group for pod in export.pods.values() if pod.holds or pod.waits)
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


def _take_off_other_pods(export: Export, found: list[Workload], hosts: dict[Key, Host], notes: list[str]) -> None:
    """What a pod outside the queues holds is not theirs to share. A placeholder's GPU is, as its users are counted."""
    queued = {pod.key for each in found for pod in each.pods}
    by_name, with_gpus = {name: host for (_, name), host in hosts.items()}, []
    for pod in export.pods.values():
        if pod.holds and pod.key not in queued and (host := by_name.get(pod.spec.node_name)):
            amounts = amounts_of(pod.spec.requests)
            if pod.metadata.namespace == RESERVATION_NAMESPACE:
                amounts.pop(GPU, 0)
            host.offered.subtract(amounts)
            with_gpus += ["/".join(pod.key)] if GPU in amounts else []
    note(notes, with_gpus, "The GPUs of {} belong to no leaf queue, so they are left out of the cluster's total.")


def _queue(queue: Queue, account: Account) -> dict[str, Any]:
    """Every term is written, since a cluster file has other defaults than KAI."""
    given, resources = queue.spec.resources, {}
    for name, terms, factor, unit in (
        (GPU, given.gpu, MILLI, "m"),
        (CPU, given.cpu, 1, "m"),
        (MEMORY, given.memory, 10**6, ""),
    ):
        quota, limit = (
            each if each == UNLIMITED else f"{round(each * factor)}{unit}" for each in (terms.quota, terms.limit)
        )
        resources[name] = {"quota": quota, "limit": limit, "weight": terms.over_quota_weight}
    place = {"name": account.name, "parent": account.parent, "shard": account.shard}
    return place | {"priority": account.priority, "minRuntime": queue.spec.reclaim_min_runtime, "resources": resources}


def _newest_time(export: Export) -> datetime | None:
    """A snapshot does not say when it was taken. A time at either end of the calendar cannot be shown in every zone."""
    times = [each.last_heartbeat_time for node in export.nodes.values() for each in node.status.conditions]
    times += [time for pod in export.pods.values() for time in (pod.status.start_time, pod.metadata.creation_timestamp)]
    return max((time for time in times if time and MINYEAR < time.year < MAXYEAR), default=None)
