"""Gaps in the schedulers' settings, the queues and the nodes."""

import re
from collections.abc import Iterator, Mapping

from apportion_audit.sources.kai.dra import gpu_devices, holds_uncounted_gpus
from apportion_audit.sources.kai.export import Export
from apportion_audit.sources.kai.gauges import QueueGauges
from apportion_audit.sources.kai.quantities import DRA_GPUS, gpus_in, is_device_class
from apportion_audit.sources.kai.queues import has_zero_limit_for_request
from apportion_audit.sources.kai.series import PAST_SHARE
from apportion_audit.sources.kai.settings import Settings
from apportion_audit.survey import Effect, Gap, Survey

# Those that are modelled, that only choose among jobs or nodes, or whose fields are looked for on the pods.
_USUAL_PLUGINS = re.compile(
    "predicates|proportion|priority|nodeavailability|resourcetype|podaffinity|elastic|kubeflow|ray|nominatednode|"
    r"dynamicresources|minruntime|topology|snapshot|gpupack|gpuspread|nodeplacement|\w+order|"
    "gpusharingnodevalidation|.*nodelocalgreedy|.*multinodegang|backgroundpods"
)
_POOL_LABEL = re.compile(r"node-?pool|shard|partition", re.IGNORECASE)
_TIME_BASED = "KAI divides the surplus by past usage too (time-based fair share)."
_MAPPED = f"The dry run takes that from kai_{PAST_SHARE}, but weighs it by Apportion's rule, without KAI's kValue."
_NOT_MAPPED = f"Shares that are worked out here ignore it. That needs KAI's snapshot, and kai_{PAST_SHARE} above 0."
_WHEN_OFF: dict[str, tuple[Effect, str]] = {
    "allocate": ("start", "The scheduler's allocate action is off, so it starts no pod on free GPUs."),
    "reclaim": ("evict", "The scheduler's reclaim action is off, so KAI takes no borrowed GPUs back."),
    "preempt": ("job", "The scheduler's preempt action is off, so no job evicts another of its own queue."),
    "consolidation": ("start", "The scheduler's consolidation action is off, so KAI moves no pods to join free GPUs."),
    "proportion": ("start", "The scheduler's proportion plugin is off, so KAI does not enforce quotas."),
}


def cluster_gaps(
    survey: Survey, export: Export, settings: Mapping[str, Settings], gauges: QueueGauges, shard_label: str
) -> Iterator[Gap]:
    for shard in dict.fromkeys(it.shard for it in survey.queues):
        infos = [it for it in survey.queues if it.shard == shard]
        own = settings[shard]
        uses_the_past = own.usage_database or any(gauges.values[PAST_SHARE].get(it.name) for it in infos)
        is_divided_here = shard in survey.states or (survey.has_tree and any(it.fair_share is None for it in infos))
        if uses_the_past and is_divided_here and own.k_value > 0:
            is_mapped = shard in survey.states and survey.states[shard].settings.usage_half_life_ms is not None
            yield Gap("share", f"{_TIME_BASED} {_MAPPED if is_mapped else _NOT_MAPPED}", shard)
        yield from (Gap(effect, sentence, shard, subject) for effect, sentence, subject in _of_settings(own))
    for it in survey.queues:
        if it.name in export.queues:
            for path in export.queues[it.name].unread:
                sentence = "These fields are not read, and may be misspelt, misplaced or newer than the audit: {}."
                yield Gap("amounts", sentence, it.shard, f"{path} of {it.name}", it.name)
            if it.shard not in survey.states and has_zero_limit_for_request(export.queues[it.name]):
                yield Gap("start", "The CPU or memory limit of {} is 0 or absent.", it.shard, it.name, it.name)
    for name in export.queues.keys() - {it.name for it in survey.queues}:
        shard = export.queues[name].shard(shard_label)
        if shard not in survey.states and gpus_in(export.queues[name].status.allocated):
            yield Gap("capacity", "GPUs that count as free are used by queues that are left out: {}.", shard, name)
    yield from _of_devices(export, shard_label)


def pool_label_gaps(survey: Survey, export: Export, shard_label: str) -> Iterator[Gap]:
    """For when nothing states the label for shards, so that another one may be meant."""
    sentence = "Queues have the label {}. If it names node pools, which share no GPUs, give it as --shard-label."
    for it in survey.queues if export.queues else ():
        for key in export.queues[it.name].metadata.labels:
            if key != shard_label and _POOL_LABEL.search(key):
                yield Gap("start", sentence, it.shard, key, it.name)
                yield Gap("evict", sentence, it.shard, key, it.name)


def _of_settings(it: Settings) -> Iterator[tuple[Effect, str, str]]:
    yield from ((*gap, "") for name, gap in _WHEN_OFF.items() if name in it.off)
    for name in it.plugins:
        if not _USUAL_PLUGINS.fullmatch(name):
            yield "start", "The scheduler has plugins that may keep pods pending: {}.", name
    if it.limits_depth:
        yield "start", "The scheduler tries only the first few jobs of each queue (queueDepthPerAction).", ""
    if it.restricts_nodes:
        yield "capacity", "The scheduler uses only nodes that are labelled as workers (restrictSchedulingNodes).", ""
    if it.is_flat:
        yield "amounts", "The scheduler ignores parent queues, because fullHierarchyFairness is off.", ""
    if not it.moves_to_reclaim:
        yield "evict", "KAI counts a pod that reclaim only moves as evicted (allowConsolidatingReclaim is off).", ""
    if it.number("relcaimerSaturationMultiplier", 1) > 1:  # KAI spells it so.
        yield "evict", "The scheduler reclaims less readily than by default (relcaimerSaturationMultiplier).", ""
    for name in it.of_proportion - {"kValue", "relcaimerSaturationMultiplier", "queuePriorityInQuotaReclaim"}:
        sentence = "The proportion plugin has arguments that may change fair shares or reclaim: {}."
        yield from (("evict", sentence, name), ("share", sentence, name))
    if it.is_set("queuePriorityInQuotaReclaim"):
        sentence = "KAI reclaims within quotas (queuePriorityInQuotaReclaim). Apportion's withinQuota stands in for it."
        yield from (("start", sentence, ""), ("share", sentence, ""))


def _of_devices(export: Export, shard_label: str) -> Iterator[Gap]:
    for node in export.nodes.values():
        offered = node.status.allocatable
        if DRA_GPUS in offered and gpus_in(offered) > gpus_in({DRA_GPUS: offered[DRA_GPUS]}):
            sentence = "The GPUs of {} may count twice, as in KAI: both a device plugin and ResourceSlices offer them."
            yield Gap("capacity", sentence, node.shard(shard_label), node.name)
    shards = {node.shard(shard_label) for node in export.nodes.values()}
    for queue in () if export.slices else export.queues.values():
        if (shard := queue.shard(shard_label)) in shards and any(map(is_device_class, queue.status.allocated)):
            yield Gap(
                "capacity", "Queues have GPUs through DRA, which the Nodes do not show. Add the ResourceSlices.", shard
            )
    for pod in export.pods.values():
        if pod.spec.node_name in export.nodes and pod.is_running and holds_uncounted_gpus(export, pod):
            sentence = "Claims of {} hold more GPUs than they count for, so fewer may be free than shown."
            yield Gap("capacity", sentence, export.nodes[pod.spec.node_name].shard(shard_label), "/".join(pod.key))
    for name, device in gpu_devices(export):
        if not name:
            sentence = "ResourceSlices offer GPUs that belong to no one node. Those are not counted."
            yield from (Gap("capacity", sentence, shard) for shard in shards)
        elif name in export.nodes and (device.consumes_counters or device.allow_multiple_allocations or device.taints):
            sentence = "DRA devices of {} overlap, can be shared or have taints. Each counts as one usable GPU."
            yield Gap("capacity", sentence, export.nodes[name].shard(shard_label), name)
