"""Evictions, and attempts to reclaim, from the scheduler's counters."""

from collections import Counter

from apportion.words import counted
from apportion_audit.sources.kai.export import Export
from apportion_audit.sources.kai.series import EVICTED, SUCCEEDED, TRIED, Sample, deduplicated, owner
from apportion_audit.survey import Evictions, Survey

COUNTER_LABELS = ("instance", "action", "podgroup", "namespace", "exported_namespace", "uid", "nodepool")


def add_evictions(survey: Survey, export: Export, period: str) -> None:
    names = {it.name for it in survey.queues}
    pods = Counter[tuple[str, str | None]]()
    for labels, value, _ in _per_scheduler(export.samples[EVICTED]):
        group = export.groups.get(owner(labels, "podgroup"))
        queue = group.spec.queue if group else None
        if group and group.metadata.uid and labels.get("uid", group.metadata.uid) != group.metadata.uid:
            queue = None  # The counter is for an earlier pod group of the same name.
        pods[labels.get("action", "unknown"), queue if queue in names else None] += round(value)
    survey.evictions = [Evictions(rule, count, queue) for (rule, queue), count in (+pods).most_common()]
    if export.samples[EVICTED]:
        survey.evictions_period = period
    else:
        survey.unknown.append(
            f"Evictions are unknown. Add the scheduler's kai_{EVICTED}, which appears after the first one."
        )
    if survey.evictions:
        survey.unknown.append(
            "The work lost to evictions is unknown, because KAI does not export it. "
            "Before v0.16, KAI also overcounts the evictions of gangs."
        )
    if without_queue := sum(each.replicas for each in survey.evictions if each.queue is None):
        survey.unknown.append(
            f"The queue of {counted(without_queue, 'evicted pod')} is unknown. Add the PodGroups, if they still exist."
        )
    tried, succeeded = (
        sum(each.value for each in _per_scheduler(export.samples[metric]) if each.labels.get("action") == "reclaim")
        for metric in (TRIED, SUCCEEDED)
    )
    if tried:
        outcome = f", and succeeded {counted(succeeded, 'time')}" if export.samples[SUCCEEDED] else ""
        survey.unknown.append(
            f"KAI tried reclaim {counted(tried, 'time')} {period}{outcome}. It does not say for which queues."
        )


def _per_scheduler(samples: list[Sample]) -> list[Sample]:
    """One sample for each scheduler process. Those can be added up, but two scrapes of one process cannot."""
    unique = deduplicated(
        (each for each in samples if each.value >= 0),
        lambda labels: (owner(labels, "podgroup"), *map(labels.get, ("instance", "action", "uid", "nodepool"))),
    )
    return list(unique.values())
