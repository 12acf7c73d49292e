"""Each queue's quota, usage, fair share and past share of the cluster, from KAI's gauges."""

from collections import defaultdict
from collections.abc import Mapping

from apportion.amounts import MILLI
from apportion_audit.sources.kai.export import GET_QUEUES, Export
from apportion_audit.sources.kai.notes import note
from apportion_audit.sources.kai.quantities import thousandths
from apportion_audit.sources.kai.queues import bound
from apportion_audit.sources.kai.series import ALLOCATED, FAIR_SHARE, OF_QUEUES, PAST_SHARE, QUOTA, deduplicated
from apportion_audit.survey import QueueInfo, Survey

QUEUE_LABELS = ("queue_metadata_name", "queue_name", "queue_display_name")


class QueueGauges:
    """Each series' value for each queue, by the name of the Queue object."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self._display_names = {
            sample.labels["queue_metadata_name"]: sample.labels.get("queue_display_name")
            for metric in OF_QUEUES
            for sample in export.samples[metric]
            if "queue_metadata_name" in sample.labels
        } | {name: queue.spec.display_name for name, queue in export.queues.items()}
        self._shown_as = defaultdict[str, list[str]](list)
        for name, display_name in self._display_names.items():
            self._shown_as[display_name or name].append(name)
        self._ambiguous: set[str] = set()
        self.values = {metric: self._by_queue(metric) for metric in OF_QUEUES}

    def queue_of(self, metric: str, labels: Mapping[str, str]) -> str | None:
        """Before v0.15 there is only `queue_name`, in which the scheduler puts the display name."""
        name = labels.get("queue_metadata_name")
        if name or metric in (QUOTA, ALLOCATED) or "queue_name" not in labels:
            return name or labels.get("queue_name")
        names = self._shown_as.get(labels["queue_name"], [labels["queue_name"]])
        if len(names) > 1:
            self._ambiguous.update(names)
        return names[0] if len(names) == 1 else None

    def _by_queue(self, metric: str) -> dict[str, float]:
        samples = (each for each in self._export.samples[metric] if each.value >= 0 or metric == QUOTA)
        newest = deduplicated(samples, lambda labels: self.queue_of(metric, labels))
        return {name: sample.value for name, sample in newest.items() if name}

    def infos(self) -> list[QueueInfo]:
        """The queues that have a quota gauge, for an input without Queue objects."""
        quotas = sorted(self.values[QUOTA].items())
        return [
            QueueInfo(name, bound(quota), None, display_name=self._display_names.get(name)) for name, quota in quotas
        ]

    def add_to(self, survey: Survey) -> None:
        """Usage from a queue's status is kept, because it counts MIG slices and DRA devices and the gauge does not."""
        allocated, shares = self.values[ALLOCATED], self.values[FAIR_SHARE]
        for it in survey.queues:
            if it.allocated is None and it.name in allocated:
                it.allocated = thousandths(allocated[it.name])
            if it.name in shares:
                it.fair_share = thousandths(shares[it.name])
        known = {it.name for it in survey.queues} | self._export.queues.keys()
        lacking = "the Queue objects lack them" if survey.has_tree else f"{QUOTA} gives no quota under that name"
        note(
            survey.unknown,
            (name for values in self.values.values() for name in values if name not in known),
            f"The series of {{}} are left out, because {lacking}. Export the queues again: {GET_QUEUES}",
        )
        note(
            survey.unknown,
            self._ambiguous,
            "The scheduler's series cannot tell {} apart, because they share a display name. KAI v0.15 fixes this.",
        )
        note(
            survey.unknown,
            (it.name for it in survey.queues if it.allocated is None),
            f"The usage of {{}} is unknown. Add Queue objects with their status, or kai_{ALLOCATED}.",
        )
        note(
            survey.unknown,
            (it.name for it in survey.queues if it.fair_share is None),
            "KAI's fair share of {} is unknown, so any fair share shown is Apportion's own calculation. "
            f"Add kai_{FAIR_SHARE} from each shard's scheduler.",
        )

    def add_mean_allocation(self, survey: Survey, gpus: int) -> None:
        """`queue_gpu_usage` is a share of the cluster's GPUs, of which `gpus` are known. It is not utilisation."""
        shares = self.values[PAST_SHARE]
        infos = [it for it in survey.queues if it.window is None and 0 <= shares.get(it.name, -1) <= 1]
        if not infos:
            return
        measuring = {it.shard for it in infos if shares[it.name]}  # The other shards have no usageDBConfig.
        allocated = [it.allocated or 0 for it in survey.queues if it.parent is None]
        if not measuring:
            sentence = f"kai_{PAST_SHARE} is 0 for every queue, as it is without usageDBConfig. Add --prometheus."
        elif gpus < max(sum(allocated) if survey.has_tree else max(allocated), 1):
            sentence = f"kai_{PAST_SHARE} is a share of all GPUs, and their number is unknown. Add the Node objects."
        else:
            for it in infos:
                it.mean_allocated = shares[it.name] * gpus if it.shard in measuring else None
            survey.unknown.append(
                f"Mean usage is estimated as kai_{PAST_SHARE} times the {gpus // MILLI:,} GPUs that the input shows. "
                "That is wrong if the cluster has more, or if KAI lost its usage database. Add --prometheus."
            )
            return
        survey.unknown.append(f"Mean usage is unknown: {sentence}")
