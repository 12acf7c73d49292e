"""The rules that tie reservations to nodes, queues and each other. `plan` and the ledger both check them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime

from apportion.cluster import Cluster, Node, Reservation
from apportion.durations import write_time
from apportion.errors import BadInputError, did_you_mean
from apportion.views import moment
from apportion.words import some

MAX_RESERVATIONS = 1000
MAX_NAMES = 100_000
"""Of nodes, queues and values of labels, in all reservations together. Every shard's log carries them all."""


class Coverage:
    """Finds the nodes of a reservation."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = {node.name: node for node in nodes}
        self._by_label: dict[str, dict[str, list[str]]] = {}
        self._by_selector: dict[str, frozenset[str]] = {}

    def of(self, reservation: Reservation) -> frozenset[str]:
        """Only those that exist."""
        if reservation.nodes:
            return frozenset(name for name in reservation.nodes if name in self.nodes)
        if (selector := repr(reservation.require)) not in self._by_selector:
            first, *others = (self._labelled(key, values) for key, values in reservation.require.items())
            self._by_selector[selector] = first.intersection(*others)
        return self._by_selector[selector]

    def _labelled(self, key: str, values: Iterable[str]) -> frozenset[str]:
        if key not in self._by_label:
            by_value = self._by_label[key] = defaultdict(list)
            for node in self.nodes.values():
                if (value := node.all_labels.get(key)) is not None:
                    by_value[value].append(node.name)
        return frozenset(name for value in values for name in self._by_label[key].get(value, ()))


def of_cluster(cluster: Cluster, unix_ms: int) -> list[Reservation]:
    """A file's reservations that are not over, with times in place of lengths. Raises BadInputError."""
    if not cluster.reservations:
        return []
    return checked(cluster.reservations, Coverage(cluster.nodes), {it.name for it in cluster.queues}, moment(unix_ms))


def checked(
    given: Sequence[Reservation],
    coverage: Coverage,
    queues: Collection[str],
    now: datetime,
    others: Sequence[Reservation] = (),
) -> list[Reservation]:
    """Those of `given` that are not over, with times in place of lengths. Raises BadInputError.

    One that is over is left out and not checked further, so that an old file or snapshot still works after its nodes
    and queues have gone. `others` have been accepted before, and are only checked against the given ones.
    """
    current = []
    for reservation in given:
        start, until = reservation.interval(now)
        if until <= start:
            raise BadInputError(
                f"reservation {reservation.name!r}: until ({write_time(until)}) is not after from "
                f"({write_time(start)}); a length counts from now"
            )
        if until > now:
            _require_known(reservation, coverage.nodes, queues)
            current.append(reservation.model_copy(update={"start": start, "until": until}))
    _require_few([*others, *current])
    new = {it.name for it in current}
    for first, second, nodes in overlaps([*others, *current], coverage, now):
        if first.name in new or second.name in new:
            blamed, other = (second, first) if second.name in new else (first, second)
            start, until = second.interval(now)[0], min(first.interval(now)[1], second.interval(now)[1])
            raise BadInputError(
                f"reservation {blamed.name!r}: overlaps {other.name!r} on {some(sorted(nodes))}, from "
                f"{write_time(start)} until {write_time(until)}; a node has one reservation at a time"
            )
    return current


def overlaps(
    reservations: Iterable[Reservation], coverage: Coverage, now: datetime
) -> Iterator[tuple[Reservation, Reservation, frozenset[str]]]:
    """Each two that have nodes at the same time, in the order of their starts, with those nodes."""
    begun: list[tuple[datetime, Reservation, frozenset[str]]] = []
    for reservation in sorted(reservations, key=lambda it: it.interval(now)[0]):
        (start, until), nodes = reservation.interval(now), coverage.of(reservation)
        begun = [it for it in begun if it[0] > start]
        yield from ((other, reservation, nodes & its) for _, other, its in begun if not nodes.isdisjoint(its))
        begun.append((until, reservation, nodes))


def _require_known(reservation: Reservation, nodes: Collection[str], queues: Collection[str]) -> None:
    for kind, names, known in (("node", reservation.nodes, nodes), ("queue", reservation.queues, queues)):
        for name in names:
            if name not in known:
                raise BadInputError(
                    f"reservation {reservation.name!r}: unknown {kind} {name!r}{did_you_mean(name, known)}"
                )


def _require_few(reservations: Sequence[Reservation]) -> None:
    if len(reservations) > MAX_RESERVATIONS:
        raise BadInputError(f"that makes {len(reservations):,} reservations; the maximum is {MAX_RESERVATIONS:,}")
    names = sum(len(each) for it in reservations for each in (it.nodes, it.queues, *it.require.values()))
    if names > MAX_NAMES:
        raise BadInputError(
            f"the reservations list {names:,} nodes, queues and labels in all; the maximum is {MAX_NAMES:,}, "
            "so choose nodes with 'require'"
        )
