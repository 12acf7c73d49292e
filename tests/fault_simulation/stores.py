"""The ledger's `Store`, in memory. test_stores.py compares it, and the registry's, with the real ones.

The tables outlive every process. A store belongs to one leader, and reaches them through a connection that can fail.
"""

from copy import copy
from dataclasses import dataclass
from functools import partial, wraps

import numpy as np
from msgspec import Raw, json
from msgspec.structs import asdict

from apportion.errors import UnavailableError
from apportion_engine import Ending, JobRecord
from apportion_ledger.machine.jobs.gate_rows import StoredGates, StoredUnit
from apportion_ledger.machine.rows import StoredJob
from apportion_ledger.storage.store import JobColumns, PastAttempts, Rendezvous, Store, StoredSpec
from tests.fault_simulation.postgres import Statement
from tests.support.checker.plan_checker import require


@dataclass
class JobRow:
    id: int
    name: str
    queue: str
    spec: Raw
    record: JobRecord
    submitted_ms: int
    user_name: str
    submitted_by: str | None
    account: str | None
    first_id: int | None
    array_name: str | None
    array_size: int | None
    awaited: list | None
    is_blocked: bool
    paused_by: str | None
    ready_ms: int | None
    outcome: str | None = None
    exit_code: int | None = None
    reason: str | None = None
    ended_ms: int | None = None
    cancelled_by: str | None = None

    @property
    def ending(self):
        return None if self.ended_ms is None else Ending(self.outcome, self.exit_code, self.reason)

    def stored(self):
        rest = self.submitted_by, self.first_id, self.array_name, self.array_size, self.ending
        return StoredJob(self.id, self.queue, bytes(self.spec), self.record, self.account, *rest)


class LedgerTables:
    """Ids only grow, so `jobs` and `allocations` are in their order."""

    def __init__(self):
        self.epoch = self.serial = self.last_id = 0
        self.shards, self.queues, self.nodes, self.jobs, self.allocations, self.keys = {}, {}, {}, {}, {}, {}
        self.reservations, self.standing, self.void = {}, {}, set()

    def live_jobs(self):
        return [it for it in self.jobs.values() if it.ended_ms is None and it.array_size is None]

    def named(self, name):
        return next(it for it in self.jobs.values() if it.name == name)

    def live_allocations(self):
        return [it for it in self.allocations.values() if it.ended_ms is None]

    def launched(self, job):
        return [it for it in self.allocations.values() if it.job_id == job and it.launched_ms is not None]

    def write(self, batch):
        """What Postgres's constraints would refuse ends the run, so nothing is ever rolled back."""
        self.shards |= batch.shards
        self.queues = {name: row for name, row in (self.queues | batch.queues).items() if row}
        self.reservations = {name: row for name, row in (self.reservations | batch.reservations).items() if row}
        self.standing = {key: row for key, row in (self.standing | batch.standing).items() if row}
        self.nodes |= batch.nodes
        for job in batch.deleted_jobs:
            self.jobs.pop(job, None)
        for row in batch.new_jobs.values():
            is_new = all(it.name != row.name for it in self.jobs.values())
            require(is_new, "duplicate run", f"{row.name} is stored twice")
            self.jobs[row.id] = JobRow(**asdict(row))
        for end in batch.job_ends.values():
            if end.id in self.jobs:
                vars(self.jobs[end.id]).update(asdict(end))
        for job in batch.moved_jobs.keys() & self.jobs.keys():
            self.jobs[job].queue = batch.moved_jobs[job]
        for job in batch.records.keys() & self.jobs.keys():
            self.jobs[job].record = batch.records[job]
        for job in batch.gates.keys() & self.jobs.keys():
            row = batch.gates[job]
            vars(self.jobs[job]).update(asdict(row), ready_ms=row.ready_ms or self.jobs[job].ready_ms)
        for allocation, row in sorted(batch.allocations.items()):
            has_ended = allocation in self.allocations and self.allocations[allocation].ended_ms is not None
            require(not has_ended, "duplicate run", f"an ended attempt of {row.job} is changed")
            self.allocations[allocation] = copy(row)  # The ledger goes on editing its own.
        for job in batch.restarted_jobs:
            self.void.update(it.id for it in self.launched(job) if it.outcome == "succeeded")
        for row in batch.keys:
            require(row.key not in self.keys, "duplicate run", "a command ran twice")
            self.keys[row.key] = row


def _on_server(method):
    """Makes the method async. Its body runs when the call reaches the server, if it ever does."""

    @wraps(method)
    async def call(store, *arguments):
        return await store._connection.execute(Statement(method.__name__, arguments, partial(method, store)))

    return call


def _on_server_unless_empty(method):
    """Like the real store, it makes no round trip to look up nothing."""
    on_server = _on_server(method)

    @wraps(method)
    async def call(store, *wanted):
        return await on_server(store, *wanted) if any(wanted) else method(store, *wanted)

    return call


class MemoryLedgerStore(Store):
    def __init__(self, connection, tables):
        self._connection, self._tables = connection, tables
        self._epoch = self._serial = 0

    def is_closed(self):
        return self._connection.is_closed()

    async def take_over(self, now_ms):
        """The real one takes two round trips, so a ledger may stall between starting its epoch and loading."""
        answer = await self._connection.execute(Statement("take_over", (now_ms,), self._start_epoch))
        await self._connection.execute(Statement(None, (), lambda: None))
        return answer

    @_on_server
    def shards(self):
        return sorted(self._tables.shards.values(), key=lambda row: row.name)

    @_on_server
    def queues(self):
        return sorted(self._tables.queues.values(), key=lambda row: row.position)

    @_on_server
    def nodes(self):
        return sorted(self._tables.nodes.values(), key=lambda row: row.position)

    @_on_server
    def reservations(self):
        return sorted(self._tables.reservations.values(), key=lambda row: row.name)

    @_on_server
    def standing_entries(self):
        return sorted(self._tables.standing.values(), key=lambda row: row.key)

    @_on_server
    def live_allocations(self):
        return list(map(copy, self._tables.live_allocations()))

    @_on_server
    def live_jobs(self, after, limit):
        if not (jobs := [it for it in self._tables.live_jobs() if it.id > after][:limit]):
            return None
        ids, submitted_ms = np.array([(it.id, it.submitted_ms) for it in jobs], np.int64).T
        records = [json.encode(it.record).decode() for it in jobs]
        names, queues = " ".join(it.name for it in jobs), [it.queue for it in jobs]
        return JobColumns(records, [1] * len(jobs), ids, submitted_ms, names, queues)

    @_on_server
    def past_attempts(self):
        found = []
        for job in self._tables.live_jobs():
            if ended := [it for it in self._tables.launched(job.id) if it.ended_ms is not None]:
                succeeded = sorted(
                    it.replica for it in ended if it.outcome == "succeeded" and it.id not in self._tables.void
                )
                failures = sum(it.outcome == "failed" for it in ended)
                found.append(PastAttempts(job.id, succeeded or None, failures, max(it.ended_ms for it in ended)))
        return found

    @_on_server
    def closed_jobs(self):
        closed = (it for it in self._tables.live_jobs() if it.outcome)
        return [(it.id, it.queue, Ending(it.outcome, it.exit_code, it.reason), it.cancelled_by) for it in closed]

    @_on_server
    def gates(self):
        groups = {}
        for it in self._tables.live_jobs():
            if any(columns := (it.array_name, it.is_blocked, it.paused_by, it.ready_ms)):
                groups.setdefault((it.queue, *columns), []).append(it.id)
        return [StoredGates(jobs, *columns) for columns, jobs in groups.items()]

    @_on_server
    def units(self):
        found, jobs = [], self._tables.jobs
        for it in jobs.values():
            if it.ended_ms is None and (it.array_size or (it.is_blocked and not it.array_name)):
                awaited = [each for each in it.awaited or () if each.id in jobs and not jobs[each.id].ending]
                ended = (each for each in jobs.values() if each.array_name == it.name and each.ending)
                unsuccessful = {each.name: each.ending for each in ended if each.outcome != "succeeded"}
                parallel = json.decode(it.spec).get("array", {}).get("parallel")
                found.append(StoredUnit(it.id, it.name, it.array_size, parallel, awaited, unsuccessful))
        return found

    @_on_server
    def jobs_under(self, array):
        return {it.name: it.stored() for it in self._tables.jobs.values() if it.name.startswith(f"{array}.")}

    @_on_server
    def replace_records(self, records):
        for job in records.keys() & self._tables.jobs.keys():
            self._tables.jobs[job].record = records[job]

    @_on_server_unless_empty
    def specs(self, jobs):
        found = {}
        for it in (self._tables.jobs[job] for job in jobs if job in self._tables.jobs):
            array = it.array_name and self._tables.named(it.array_name)
            whose, array_id = (it.submitted_by is not None, it.account), array and (array.first_id or array.id)
            found[it.id] = StoredSpec(bytes((array or it).spec).decode(), *whose, array_id)
        return found

    @_on_server_unless_empty
    def rendezvous(self, jobs):
        latest = {job: it for job in jobs for it in self._tables.launched(job) if it.replica == 0}
        return {
            job: Rendezvous(it.rendezvous, it.started_ms is None and it.ended_ms is None) for job, it in latest.items()
        }

    @_on_server_unless_empty
    def repeats(self, allocations):
        def has_started_before(row):
            earlier = (it for it in self._tables.launched(row.job_id) if it.replica == row.replica and it.id < row.id)
            return (row.run or 1) > 1 or any(it.started_ms is not None for it in earlier)

        return {it for it in allocations if has_started_before(self._tables.allocations[it])}

    @_on_server_unless_empty
    def look_up(self, names, keys):
        tables = self._tables
        named = (it for it in tables.jobs.values() if it.name in names)
        jobs = {it.name: it.stored() for it in named}
        return jobs, {key: tables.keys[key] for key in keys if key in tables.keys}

    @_on_server
    def delete_keys(self, before_ms):
        self._tables.keys = {key: row for key, row in self._tables.keys.items() if row.at_ms >= before_ms}

    @_on_server
    def confirm(self):
        self._require_lead()

    @_on_server
    def commit(self, batch, last_id):
        self._require_lead(is_commit=True)
        self._serial += 1
        self._tables.serial, self._tables.last_id = self._serial, last_id
        self._tables.write(batch)

    def _start_epoch(self, now_ms):
        tables = self._tables
        tables.epoch, tables.last_id = max(tables.epoch + 1, now_ms), max(tables.last_id, now_ms * 1000)
        self._epoch, self._serial = tables.epoch, tables.serial
        return tables.epoch, tables.last_id

    def _require_lead(self, is_commit=False):
        if self._epoch != self._tables.epoch or (is_commit and self._serial != self._tables.serial):
            raise UnavailableError("another ledger has taken over")
