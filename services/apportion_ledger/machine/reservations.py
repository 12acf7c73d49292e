"""The reservations that have not ended, and the checks on editing them. Every shard is told of all of them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain

from msgspec import Raw

from apportion.cluster import Node, Reservation
from apportion.durations import write_time
from apportion.errors import BadInputError, NotFoundError, did_you_mean
from apportion.messages import Result
from apportion.reservations import Coverage, checked
from apportion.views import NodeView, ReservationState, ReservationView, moment
from apportion_engine import translate
from apportion_ledger.machine.batch import BatchBuilder
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.edits import result_of
from apportion_ledger.machine.rows import ReservationRow


class Reservations:
    def __init__(self, builder: BatchBuilder, catalog: Catalog, nodes: Callable[[], Iterable[Node]]) -> None:
        self._builder, self._catalog, self._nodes = builder, catalog, nodes
        self.by_name: dict[str, Reservation] = {}  # In the order of their starts.
        self.next_due_ms: int | None = None

    def restore(self, rows: Iterable[ReservationRow]) -> None:
        """The shards are told in the first batch, which can commit what that stops."""
        self.by_name = {row.name: Reservation.model_validate_json(bytes(row.spec)) for row in rows}
        self.next_due_ms = 0 if self.by_name else None

    def advance(self) -> None:
        """Delete those that have ended."""
        if self.next_due_ms is not None and self.next_due_ms <= self._builder.now_ms:
            now = self._now()
            self._drop([name for name, it in self.by_name.items() if it.interval(now)[1] <= now])

    def coverage(self, planned: Iterable[Node] = ()) -> Coverage:
        return Coverage(chain(planned, self._nodes()))

    def with_edits(
        self, given: Sequence[Reservation], planned: Iterable[Node], queues: Collection[str]
    ) -> dict[str, Reservation]:
        """Those that are not over, as they would be stored. Raises BadInputError, and changes nothing."""
        if not given:
            return {}
        names, now = {it.name for it in given}, self._now()
        others = [it for name, it in self.by_name.items() if name not in names]
        current = {it.name: it for it in checked(given, self.coverage(planned), queues, now, others)}
        for it in given:
            if it.name not in current and it.name in self.by_name:
                raise BadInputError(
                    f"reservation {it.name!r}: is over, but would replace one that lasts until "
                    f"{write_time(self.by_name[it.name].until)}; to end that, `apportion delete reservation {it.name}`"
                )
        return current

    def results_of(self, given: Sequence[Reservation], current: dict[str, Reservation]) -> list[Result]:
        """What `edit` would return."""
        return [
            result_of("reservation", current[it.name], self.by_name)
            if it.name in current
            else Result(kind="reservation", name=it.name, effect="unchanged")
            for it in given
        ]

    def edit(self, given: Sequence[Reservation], current: dict[str, Reservation]) -> list[Result]:
        results = self.results_of(given, current)
        if edited := {it.name: current[it.name] for it in results if it.effect != "unchanged"}:
            self.by_name |= edited
            for name, reservation in edited.items():
                self._builder.batch.reservations[name] = ReservationRow(name, Raw(reservation.to_json()))
            self._announce()
        return results

    def require_deletable(self, names: Collection[str], queues: Collection[str]) -> None:
        """Raises BadInputError unless these reservations can be deleted, along with those queues."""
        for name in names:
            if name not in self.by_name:
                raise NotFoundError(f"unknown reservation {name!r}{did_you_mean(name, self.by_name)}")
        for reservation in self.by_name.values() if queues else ():
            if reservation.name not in names and (named := [it for it in reservation.queues if it in queues]):
                raise BadInputError(
                    f"queue {named[0]!r} is named by reservation {reservation.name!r}; change or delete that first"
                )

    def delete(self, names: Collection[str]) -> None:
        if names:
            self._drop(names)

    def views(self) -> Iterator[ReservationView]:
        coverage, now = self.coverage(), self._now()
        for it in self.by_name.values():
            start, until = it.interval(now)
            state: ReservationState = "active" if start <= now else "upcoming"
            nodes = sorted(set(it.nodes) or coverage.of(it))
            fields = {"name": it.name, "state": state, "from": start, "until": until, "nodes": nodes}
            yield ReservationView.model_validate(fields | {"require": it.require, "queues": it.queues})

    def named_in(self, nodes: Iterable[NodeView]) -> Iterator[NodeView]:
        """The same views, with the names of their nodes' reservations."""
        fields: dict[str, dict[str, str]] = {}
        for view in self.views() if self.by_name else ():
            field = "reservation" if view.state == "active" else "next_reservation"
            for node in view.nodes:
                fields.setdefault(node, {}).setdefault(field, view.name)
        return (it.model_copy(update=fields[it.name]) if it.name in fields else it for it in nodes)

    def _drop(self, names: Iterable[str]) -> None:
        for name in names:
            del self.by_name[name]
            self._builder.batch.reservations[name] = None
        self._announce()

    def _announce(self) -> None:
        specs = sorted(map(translate.reservation, self.by_name.values()), key=lambda it: (it.from_ms, it.name))
        self.by_name = {it.name: self.by_name[it.name] for it in specs}
        self.next_due_ms = min((it.until_ms for it in specs), default=None)
        self._catalog.reserve(specs)

    def _now(self) -> datetime:
        return moment(self._builder.now_ms)
