"""The engine's gates as rows: written with each batch, and restored when the ledger loads."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from apportion_engine import Awaited, Ending, GateObserver, Gates, Job, Unit
from apportion_ledger.machine.batch import BatchBuilder, EventData, TracedEvent
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.rows import GateRow, JobEndRow


class StoredUnit(NamedTuple):
    """A live array, or a job that waits for others. `awaited` has only those that have not ended."""

    id: int
    name: str
    size: int | None
    parallel: int | None
    awaited: list[Awaited]
    unsuccessful: dict[str, Ending]


class StoredGates(NamedTuple):
    """The live jobs that have these columns in common. Those that have only a queue are not listed."""

    jobs: list[int]
    queue: str
    array_name: str | None
    is_blocked: bool
    paused_by: str | None
    ready_ms: int | None


class GateRecorder(GateObserver):
    def __init__(self, builder: BatchBuilder) -> None:
        self._builder = builder

    def gate_set(self, job: int, is_blocked: bool, paused_by: str | None, has_opened: bool) -> None:
        batch = self._builder.batch
        row = batch.new_jobs.get(job) or batch.gates.setdefault(job, GateRow(job))
        row.is_blocked, row.paused_by = is_blocked, paused_by
        if has_opened:
            row.ready_ms = self._builder.now_ms

    def array_ended(self, array: Unit, last: Job, ending: Ending) -> None:
        ends = self._builder.batch.job_ends
        by = ends[last.id].cancelled_by if ending.outcome == "cancelled" and not ending.reason else None
        ends[array.id] = JobEndRow(array.id, *ending, self._builder.now_ms, by)
        why = f" by {by}" if by else f": {ending.reason}" if ending.reason else ""
        data = EventData(array.name, last.queue.name, f"{ending.outcome.capitalize()}{why}.", last.record.user)
        data.exit_code, data.cancelled_by = ending.exit_code, by
        self._builder.emit_traced(TracedEvent(ending.outcome, data, array.id))


def restore_gates(gates: Gates, catalog: Catalog, units: Iterable[StoredUnit], stored: Sequence[StoredGates]) -> None:
    """After the jobs and their allocations. The rows that this notes are not written, since no batch has begun."""
    alone = dict[int, Unit]()
    for it in units:
        unit = Unit(it.id, it.name, it.size, it.parallel, it.unsuccessful)
        gates.add(unit, [(awaited, None) for awaited in it.awaited])
        if it.size is None:
            alone[it.id] = unit
    for group in stored:
        applier = catalog.appliers[catalog.definitions.shard_of[group.queue]]
        if group.array_name:
            gates.join(gates.arrays[group.array_name], applier, group.jobs, may_start=not group.is_blocked)
        elif group.is_blocked:
            for job in group.jobs:
                gates.join(alone[job], applier, (job,))
        if group.paused_by:
            for job in group.jobs:
                gates.pause(applier, applier.state.jobs[job], group.paused_by)
    gates.advance(0)
