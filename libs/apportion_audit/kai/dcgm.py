"""GPU utilisation from dcgm-exporter's readings, joined to queues."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from apportion.amounts import MILLI
from apportion.words import counted
from apportion_audit.kai.export import Export
from apportion_audit.kai.notes import note
from apportion_audit.kai.objects import Key
from apportion_audit.kai.series import FULL_SCALE, GPU_UTIL, Sample, owner
from apportion_audit.sources.engine_states import JobUsage, add_usage, set_mean_usage
from apportion_audit.survey import Survey

RESERVATION_NAMESPACE = "kai-resource-reservation"
DEVICE_LABELS = ("UUID", "Hostname", "gpu", "GPU_I_ID")
HOLDER_LABELS = ("namespace", "pod", "exported_namespace", "exported_pod", "kai_scheduler_queue", "GPU_I_PROFILE")
_HOW_TO_JOIN = "Add the Pods and PodGroups, or run dcgm-exporter with --kubernetes-enable-pod-labels"


class Stint(NamedTuple):
    """The time that a pod's devices were measured within the window, and the part of it in which they worked."""

    labels: Mapping[str, str]
    hours: float
    busy_hours: float


def devices(export: Export) -> list[list[Sample]]:
    """The newest readings of each device, from 0 to 1. It has several if pods share it, or if it was scraped twice."""
    found: dict[object, list[Sample]] = {}
    for metric, scale in FULL_SCALE.items():
        by_device = defaultdict[object, list[Sample]](list)
        for sample in export.samples[metric]:
            if 0 <= sample.value <= scale:
                by_device[_device(sample.labels)].append(sample._replace(value=sample.value / scale))
        found = by_device | found
    newest = ((group, max(each.time for each in group)) for group in found.values())
    return [[each for each in group if each.time == time] for group, time in newest]


def gpus_seen(readings: list[list[Sample]]) -> int:
    return sum(_size(group[0].labels) for group in readings)


def add_utilisation(
    survey: Survey, export: Export, readings: list[list[Sample]], stints: Iterable[Stint], jobs: Mapping[Key, str]
) -> None:
    leaves = {it.name for it in survey.accounts} - {it.parent for it in survey.accounts}
    usages = list(_usages(export, readings, jobs, survey.unknown))
    note(
        survey.unknown,
        (queue for queue, *_ in usages if queue not in leaves),
        f"Readings of GPUs in {{}} are left out, because the input has no such leaf queue. {_HOW_TO_JOIN}.",
    )
    add_usage(survey, (usage for usage in usages if usage[0] in leaves))
    hours, busy = defaultdict[str | None, float](float), defaultdict[str | None, float](float)
    for stint in stints:
        queue, size = _queue(export, stint.labels), _size(stint.labels) / MILLI
        hours[queue] += stint.hours * size
        busy[queue] += stint.busy_hours * size
    for it in survey.accounts:
        if it.name in leaves and it.name in hours:
            set_mean_usage(it, hours[it.name], busy[it.name])
    if not any(it.utilisation for it in survey.accounts):
        no_join = f"no DCGM reading could be matched to a queue. {_HOW_TO_JOIN}"
        cause = no_join if readings or hours else f"the input has no readings. Add dcgm-exporter's {GPU_UTIL}"
        survey.unknown.append(f"Utilisation is unknown, so no GPU is reported as idle: {cause}.")
    elif not hours:
        survey.usage_over = "in a single reading"
        survey.unknown.append(
            "Utilisation is from one moment, so a job that only paused can look idle. Add --prometheus for a mean."
        )
    elif busy.get(None, 0) >= 1:
        survey.unknown.append(
            f"{counted(busy[None], 'GPU hour')} of work could not be matched to a queue: it ran on shared GPUs, or in "
            "pods that the input lacks. For pods that ended, run dcgm-exporter with --kubernetes-enable-pod-labels."
        )


def _usages(
    export: Export, readings: list[list[Sample]], jobs: Mapping[Key, str], unknown: list[str]
) -> Iterator[JobUsage]:
    shared = Counter[bool]()
    for group in readings:
        labels, value, _ = max(group, key=lambda each: (_queue(export, each.labels) is not None, each.value))
        queues, pod = {_queue(export, each.labels) for each in group} - {None}, owner(labels, "pod")
        is_shared = len(queues) > 1 or pod[0] == RESERVATION_NAMESPACE
        shared[is_shared] += 1
        if not is_shared and (queue := _queue(export, labels)):
            yield queue, jobs.get(pod) or "/".join(filter(None, pod)) or queue, _size(labels), value
    if shared[True]:
        unknown.append(
            f"Shared GPUs are not measured ({shared[True]:,} in all). "
            "A reading covers the whole device, so it cannot show which of its users is idle."
        )


def _queue(export: Export, labels: Mapping[str, str]) -> str | None:
    """The pod group's queue is the true one. The pod's label may be absent, or overruled by its owner's."""
    key = owner(labels, "pod")
    if key[0] == RESERVATION_NAMESPACE:
        return None
    pod = export.pods.get(key)
    known = pod and (export.queue_of(pod) or pod.metadata.labels.get("kai.scheduler/queue"))
    return known or labels.get("kai_scheduler_queue")


def _device(labels: Mapping[str, str]) -> object:
    if "uuid" in labels:
        return labels["uuid"], labels.get("gpu_i_id")
    return (
        labels.get("hostname") or labels.get("instance") or owner(labels, "pod"),
        labels.get("gpu"),
        labels.get("gpu_i_id"),
    )


def _size(labels: Mapping[str, str]) -> int:
    """As the quota counts it: a 3g slice is 3 GPUs."""
    profile = re.match(r"([1-9])g\.", labels.get("gpu_i_profile", ""))
    return MILLI * (int(profile[1]) if profile else 1)
