"""A traced job as equal replicas that fit a shard's nodes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from math import isqrt
from typing import NamedTuple

from apportion.amounts import CPU, GPU, MEMORY, MILLI, ZERO, Amount
from apportion.cluster import MAX_REPLICAS, Node
from apportion_simulator.traces.trace import Size, Skip

_RESOURCES = GPU, CPU, MEMORY


class Gang(NamedTuple):
    replicas: int
    resources: dict[str, Amount]
    node_class: str | None


class _Kind(NamedTuple):
    node_class: str | None
    offers: tuple[int, ...]


class Divider:
    """A resource that no node offers is left out of every job, so that a file with only GPUs is enough."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._kinds = Counter(
            _Kind(node.all_labels.get("class"), tuple(node.resources.get(it, ZERO).value for it in _RESOURCES))
            for node in nodes
        )
        self._classes = {kind.node_class.lower(): kind.node_class for kind in self._kinds if kind.node_class}
        self.offered = {
            resource: sum(kind.offers[index] * count for kind, count in self._kinds.items())
            for index, resource in enumerate(_RESOURCES)
        }
        self._known: dict[Size, Gang | Skip] = {}

    def gang(self, size: Size) -> Gang | Skip:
        if size not in self._known:
            self._known[size] = self._divide(size)
        return self._known[size]

    def _divide(self, size: Size) -> Gang | Skip:
        if size.nodes is None and not self.offered[GPU]:
            size = Size(gpus=0, cpus=size.gpus)  # SWF's processors are GPUs wherever there are any.
        elif size.gpus and not self.offered[GPU]:
            return "tooLarge"
        amounts = size.gpus * MILLI, size.cpus * MILLI, size.memory
        totals = [amount if self.offered[it] else 0 for it, amount in zip(_RESOURCES, amounts, strict=True)]
        if not any(totals):
            return "noResources"
        if any(total > self.offered[it] for it, total in zip(_RESOURCES, totals, strict=True)):
            return "tooLarge"
        node_class = self._classes.get(size.gpu_type or "")
        for replicas in _counts(size):
            each = [total // replicas for total in totals]
            if replicas <= MAX_REPLICAS and any(each) and self._room(each, node_class) >= replicas:
                resources = {it: Amount(amount) for it, amount in zip(_RESOURCES, each, strict=True) if amount}
                return Gang(replicas, resources, node_class)
        return "tooLarge"

    def _room(self, each: list[int], node_class: str | None) -> int:
        """How many such replicas the empty nodes hold."""
        return sum(
            count * min(offer // amount for offer, amount in zip(kind.offers, each, strict=True) if amount)
            for kind, count in self._kinds.items()
            if node_class in (None, kind.node_class)
        )


def _counts(size: Size) -> Iterator[int]:
    """Numbers of replicas to try, from one for each node that it had. Each gets the same number of whole GPUs."""
    units = size.gpus or size.cpus or 1
    least = min(size.nodes or units, units)
    if not size.gpus:
        yield least
    small = [count for count in range(1, isqrt(units) + 1) if units % count == 0]
    yield from sorted(count for count in {*small, *(units // it for it in small)} if count >= least)
