"""Adding jobs and arrays that have passed their checks. One that takes the name of an ended job is its next run."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from apportion.callers import OWNER, Caller
from apportion.jobs.indices import member_names
from apportion.messages import Effect
from apportion.pipelines.dependencies import Dependencies
from apportion_engine import Applier, Awaited, Gates, JobRecord, Unit, changes
from apportion_ledger.machine.batch import BatchBuilder, EventData, TracedEvent
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.jobs.intake import Submission
from apportion_ledger.machine.jobs.known import KnownJobs
from apportion_ledger.machine.receipts import PlainResult
from apportion_ledger.machine.rows import NewJobRow, StoredJob

_NO_SPEC = b"{}"  # A member has its array's.


class NewUnit(NamedTuple):
    unit: Unit
    dependencies: Dependencies


class Creator:
    def __init__(self, builder: BatchBuilder, catalog: Catalog, known: KnownJobs, gates: Gates) -> None:
        self._builder, self._catalog, self._known, self._gates = builder, catalog, known, gates

    def submit(
        self, submissions: Sequence[Submission], records: Mapping[str, JobRecord], caller: Caller
    ) -> list[PlainResult]:
        """A job without a record exists already. All are added before any waits, so their order does not matter."""
        results, by = [], None if caller is OWNER else caller.name
        units, joining = list[NewUnit](), list[tuple[Submission, Sequence[int]]]()
        for each in submissions:
            name, queue = each.added.name, each.added.queue
            if (record := records.get(name)) is None:
                results.append(PlainResult("job", name, "unchanged"))
                continue
            effect: Effect = "replaced" if name in self._known.by_name else "created"
            results.append(PlainResult("job", name, effect))
            old_members = self._known.members(name) if effect == "replaced" else {}
            # A job that an admin gives to another user runs as neither of them.
            account, size = caller.account if caller.account == record.user else None, len(each.indices) or None
            new = self.add(name, StoredJob(0, queue, each.spec, record, account, by, array_size=size))
            for member in old_members:
                self._known.forget(member)
            if size or each.dependencies:
                units.append(NewUnit(Unit(new.id, name, size, each.parallel), each.dependencies))
            if size or each.dependencies or each.is_paused:
                joining.append((each, self._add_members(name, each.indices, old_members) if size else (new.id,)))
        self.add_units(units)
        unit_of = {it.unit.name: it.unit for it in units}
        for each, jobs in joining:
            applier = self.applier_of(each.added.queue)
            if unit := unit_of.get(each.added.name):
                self._gates.join(unit, applier, jobs)
            for job in jobs if each.is_paused else ():
                self._gates.pause(applier, applier.state.jobs[job], records[each.added.name].user)
        return results

    def add(self, name: str, job: StoredJob) -> StoredJob:
        """Give it an id and a row, in place of any ended job of that name. Unless it is an array, it is scheduled."""
        builder, id, record, first_id = self._builder, next(self._builder), job.record, None
        if name in self._known.by_name:
            old = self._known.forget(name)
            record, first_id = replace(record, run=old.record.run + 1), old.first_id or old.id
        rest = job.account, job.submitted_by, first_id, job.array_name, job.array_size
        self._known.by_name[name] = job = StoredJob(id, job.queue, job.spec, record, *rest)
        builder.batch.new_jobs[id] = _row(name, job, builder.now_ms)
        if job.array_size is None:
            self.applier_of(job.queue).apply(changes.JobAdded(id, name, job.queue, record, builder.now_ms))
        what = "" if job.array_size is None else f", as an array of {job.array_size:,}"
        message = f"Submitted{' again' * (record.run > 1)} to queue {job.queue}{what}."
        builder.emit_traced(TracedEvent("submitted", EventData(name, job.queue, message, record.user), id))
        return job

    def add_units(self, units: Iterable[NewUnit]) -> None:
        """Their rows, and those of all that they name, must have been added."""
        known = self._known
        for unit, dependencies in units:
            named = ((known.by_name[name], name, condition) for condition, name in dependencies)
            endings = ((Awaited(job.id, name, condition), known.ending(job)) for job, name, condition in named)
            self._gates.add(unit, [(awaited, ending.outcome if ending else None) for awaited, ending in endings])
            self._builder.batch.new_jobs[unit.id].awaited = list(unit.awaited) or None

    def applier_of(self, queue: str) -> Applier:
        return self._catalog.appliers[self._catalog.definitions.shard_of[queue]]

    def _add_members(self, array: str, indices: Collection[int], old: Mapping[str, StoredJob]) -> range:
        """They get one entry in the log and no events of their own, so that a large array is accepted quickly."""
        builder, head, ids = self._builder, self._known.by_name[array], self._builder.next_ids(len(indices))
        run = max([head.record.run, *(it.record.run + 1 for it in old.values())])
        record, queue, now_ms = replace(head.record, run=run), head.queue, builder.now_ms
        account, by, user, spec = head.account, head.submitted_by, record.user, Raw(_NO_SPEC)
        rows, by_name = builder.batch.new_jobs, self._known.by_name
        first_ids = {name: it.first_id or it.id for name, it in old.items()}
        for id, name in zip(ids, member_names(array, indices), strict=True):
            first_id = first_ids.get(name)
            by_name[name] = StoredJob(id, queue, _NO_SPEC, record, account, by, first_id, array)
            rows[id] = NewJobRow(id, name, queue, spec, record, now_ms, user, by, account, first_id, array)
        self.applier_of(queue).apply(changes.ArrayAdded(ids[0], array, tuple(indices), queue, record, now_ms))
        return ids


def _row(name: str, job: StoredJob, now_ms: int) -> NewJobRow:
    whose, ties = (job.record.user, job.submitted_by, job.account), (job.first_id, job.array_name, job.array_size)
    return NewJobRow(job.id, name, job.queue, Raw(job.spec), job.record, now_ms, *whose, *ties)
