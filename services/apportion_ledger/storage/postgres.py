"""All the SQL that loading, committing and the agents' sync need. It runs on the connection with the leader's lock.

Rows travel as one JSON list for each table.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from itertools import islice
from typing import Any, TypeVar

import asyncpg
import msgspec
import numpy as np
from numpy.typing import NDArray

from apportion.errors import UnavailableError
from apportion_engine import Ending, JobRecord
from apportion_ledger.machine.batch import Batch
from apportion_ledger.machine.jobs.gate_rows import StoredGates, StoredUnit
from apportion_ledger.machine.rows import (
    ActionRow,
    AllocationRow,
    KeyRow,
    NewJobRow,
    NodeRow,
    ProgressRow,
    QueueRow,
    ReservationRow,
    Row,
    ShardRow,
    StandingRow,
    StoredJob,
)
from apportion_ledger.storage import array_sql
from apportion_ledger.storage.store import JobColumns, PastAttempts, Rendezvous, StoredSpec
from apportion_runtime.database import Connection

R = TypeVar("R", bound=Row)
_ROWS_PER_PART = 1000
_DEPOSED = "another ledger has taken over"

# Epochs and ids start from the clock, so that none is used twice even after the database is restored from a backup.
_TAKE_OVER = """
    UPDATE leader SET epoch = greatest(epoch + 1, $1), last_id = greatest(last_id, $1::bigint * 1000)
    RETURNING epoch, serial, last_id
"""
# LZ4 compresses events many times faster than the default. Postgres has it from version 14, if it is built with it.
_PREFER_LZ4 = """
    SELECT set_config(name, 'lz4', false) FROM pg_settings
    WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)
"""
# A commit must directly follow the last one of its own epoch, so a deposed leader can commit nothing.
_FENCE = """
    UPDATE leader SET serial = serial + 1, last_id = ($1 ->> 2)::bigint
    WHERE epoch = ($1 ->> 0)::bigint AND serial = ($1 ->> 1)::bigint;
    IF NOT FOUND THEN RAISE serialization_failure; END IF
"""
# The jobs that have one record come as one row, with each column in one piece. That is far faster than a row each.
_LIVE_JOBS = """
    SELECT record::text COLLATE "C", count(*), string_agg(int8send(id), ''), string_agg(int8send(submitted_ms), ''),
           string_agg(name, ' '), string_agg(queue, ' ')
    FROM (SELECT * FROM jobs WHERE ended_ms IS NULL AND array_size IS NULL AND id > $1 ORDER BY id LIMIT $2) page
    GROUP BY 1
"""
_LIVE_ALLOCATIONS = f"""
    SELECT {", ".join(AllocationRow.__struct_fields__)} FROM allocations WHERE ended_ms IS NULL ORDER BY id
"""
_REPLACE_RECORDS = """
    UPDATE jobs SET record = new.record::json FROM unnest($1::bigint[], $2::text[]) new (id, record)
    WHERE jobs.id = new.id
"""
_STORED_JOBS = """
    SELECT true, name COLLATE "default", id, queue COLLATE "default", spec, record, account, submitted_by, first_id,
           array_name COLLATE "default", array_size, CASE WHEN ended_ms IS NOT NULL THEN outcome END, exit_code, reason
    FROM jobs
"""
_LOOK_UP = f"""
    {_STORED_JOBS} WHERE name = ANY($1)
    UNION ALL SELECT false, key, at_ms, fingerprint, receipt{", NULL" * 9} FROM command_keys WHERE key = ANY($2)
"""
_CLOSED_JOBS = """
    SELECT id, queue, outcome, exit_code, reason, cancelled_by FROM jobs WHERE ended_ms IS NULL AND outcome IS NOT NULL
"""
_PAST_ATTEMPTS = """
    SELECT job_id, array_agg(replica ORDER BY replica) FILTER (WHERE a.outcome = 'succeeded' AND is_void IS NULL),
           count(*) FILTER (WHERE a.outcome = 'failed'), max(a.ended_ms)
    FROM jobs JOIN allocations a ON a.job = jobs.name AND a.job_id = jobs.id
    WHERE jobs.ended_ms IS NULL AND a.ended_ms IS NOT NULL AND a.launched_ms IS NOT NULL GROUP BY job_id
"""
_SPECS = f"""
    SELECT id, {array_sql.WHOLE_SPEC}, submitted_by IS NOT NULL, account,
           (SELECT coalesce(first_id, id) FROM jobs head WHERE name = jobs.array_name)
    FROM jobs WHERE id = ANY($1)
"""
_RENDEZVOUS = """
    SELECT jobs.id, rendezvous, is_awaited FROM jobs, LATERAL (
        SELECT rendezvous, started_ms IS NULL AND ended_ms IS NULL AS is_awaited FROM allocations
        WHERE job = jobs.name AND job_id = jobs.id AND replica = 0 AND launched_ms IS NOT NULL ORDER BY id DESC LIMIT 1
    ) first WHERE jobs.id = ANY($1)
"""
_REPEATS = """
    SELECT id FROM allocations it WHERE id = ANY($1) AND (run > 1 OR EXISTS (
        SELECT FROM allocations
        WHERE job = it.job AND job_id = it.job_id AND replica = it.replica AND id < it.id AND started_ms IS NOT NULL
    ))
"""
# They are stored as bytes, because an event may quote a NUL character, which Postgres cannot parse in JSON.
_STORE_EVENTS = "INSERT INTO outbox OVERRIDING SYSTEM VALUE VALUES (first_event, events)"
_END_JOBS = """
    UPDATE jobs SET (outcome, exit_code, reason, ended_ms, cancelled_by)
        = (new.outcome, new.exit_code, new.reason, new.ended_ms, new.cancelled_by)
    FROM json_populate_recordset(NULL::jobs, $1) new WHERE jobs.id = new.id
"""
# EXECUTE plans these each time. A plan that was kept from when the table was small would read the whole table.
_MOVE_JOBS = """
    EXECUTE 'UPDATE jobs SET queue = new.queue
             FROM json_to_recordset($1) new (id bigint, queue text) WHERE jobs.id = new.id' USING $1
"""
_PROGRESS = """
    EXECUTE 'UPDATE allocations SET (started_ms, cpu_ms, peak_memory, gpu_utilisation)
                 = (new.started_ms, new.cpu_ms, new.peak_memory, new.gpu_utilisation)
             FROM json_to_recordset($1)
                 new (id bigint, started_ms bigint, cpu_ms bigint, peak_memory bigint, gpu_utilisation float8)
             WHERE allocations.id = new.id' USING $1
"""
_decode_record = lru_cache(maxsize=4096)(msgspec.json.Decoder(JobRecord).decode)
_decode_unit = msgspec.json.Decoder(StoredUnit).decode


def _insert(table: str, row: type[Row]) -> str:
    columns = ", ".join(row.__struct_fields__)
    return f"INSERT INTO {table} ({columns}) SELECT {columns} FROM json_populate_recordset(NULL::{table}, $1)"


def _upsert(table: str, row: type[Row]) -> str:
    """The first field is the key."""
    key, *columns = row.__struct_fields__
    updates = ", ".join(f"{it} = excluded.{it}" for it in columns)
    return f"{_insert(table, row)} ON CONFLICT ({key}) DO UPDATE SET {updates}"


def _delete(table: str, key: str, kind: str) -> str:
    return f"DELETE FROM {table} WHERE {key} = ANY(ARRAY(SELECT json_array_elements_text($1)::{kind}))"


_STEPS = {
    "fence": _FENCE,
    "shards": _upsert("shards", ShardRow),
    "queues": _upsert("queues", QueueRow),
    "deleted queues": _delete("queues", "name", "text"),
    "reservations": _upsert("reservations", ReservationRow),
    "deleted reservations": _delete("reservations", "name", "text"),
    "standing entries": _upsert("standing_entries", StandingRow),
    "ended entries": _delete("standing_entries", "key", "text"),
    "nodes": _upsert("nodes", NodeRow),
    "deleted jobs": _delete("jobs", "id", "bigint"),
    "new jobs": _insert("jobs", NewJobRow),
    "new members": array_sql.INSERT_MEMBERS,
    "job ends": _END_JOBS,
    "gates": array_sql.SET_GATES,
    "records": array_sql.SET_RECORDS,
    "moved jobs": _MOVE_JOBS,
    "allocations": _upsert("allocations", AllocationRow),
    "progress": _PROGRESS,
    "new allocations": _insert("allocations", AllocationRow),
    "restarted jobs": array_sql.VOID_SUCCESSES,
    "keys": _insert("command_keys", KeyRow),
    "actions": _insert("actions", ActionRow),
    "events": _STORE_EVENTS,
}
# Every step of a commit is a call of this one function, so that `executemany` sends them all in one round trip.
_DEFINE_WRITE = f"""
    CREATE OR REPLACE FUNCTION write(json, step text, first_event bigint, events bytea)
    RETURNS void LANGUAGE plpgsql AS $$ BEGIN CASE step
    {" ".join(f"WHEN '{step}' THEN {statement};" for step, statement in _STEPS.items())}
    END CASE; END $$
"""


class PostgresStore:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._epoch = self._serial = self._last_id = 0

    def is_closed(self) -> bool:
        return self._connection.is_closed()

    async def take_over(self, now_ms: int) -> tuple[int, int]:
        [(self._epoch, self._serial, self._last_id)] = await self._connection.fetch(_TAKE_OVER, now_ms)
        await self._connection.execute(_DEFINE_WRITE)
        await self._connection.execute(_PREFER_LZ4)
        return self._epoch, self._last_id

    async def shards(self) -> list[ShardRow]:
        return await self._select(ShardRow, "SELECT * FROM shards ORDER BY name")

    async def queues(self) -> list[QueueRow]:
        return await self._select(QueueRow, "SELECT * FROM queues ORDER BY position")

    async def nodes(self) -> list[NodeRow]:
        return await self._select(NodeRow, "SELECT * FROM nodes ORDER BY position")

    async def reservations(self) -> list[ReservationRow]:
        return await self._select(ReservationRow, "SELECT * FROM reservations ORDER BY name")

    async def standing_entries(self) -> list[StandingRow]:
        return await self._select(StandingRow, "SELECT * FROM standing_entries ORDER BY key")

    async def live_allocations(self) -> list[AllocationRow]:
        rows, read_resources = [], cache(msgspec.json.decode)
        for columns in await self._connection.fetch(_LIVE_ALLOCATIONS):
            row = AllocationRow(*columns)
            row.gpus, row.resources = tuple(row.gpus), read_resources(columns["resources"])
            rows.append(row)
        return rows

    async def live_jobs(self, after: int, limit: int) -> JobColumns | None:
        groups = await self._connection.fetch(_LIVE_JOBS, after, limit)
        if not groups:
            return None
        records, counts, ids, submitted_ms, names, queues = zip(*groups, strict=True)
        words = " ".join(names), " ".join(queues).split()
        return JobColumns(records, counts, _numbers(ids), _numbers(submitted_ms), *words)

    async def past_attempts(self) -> list[PastAttempts]:
        return [PastAttempts(*row) for row in await self._connection.fetch(_PAST_ATTEMPTS)]

    async def closed_jobs(self) -> list[tuple[int, str, Ending, str | None]]:
        rows = await self._connection.fetch(_CLOSED_JOBS)
        return [(job, queue, Ending(*ending), by) for job, queue, *ending, by in rows]

    async def gates(self) -> list[StoredGates]:
        return [StoredGates(*row) for row in await self._connection.fetch(array_sql.GATES)]

    async def units(self) -> list[StoredUnit]:
        return [_decode_unit(row) for (row,) in await self._connection.fetch(array_sql.UNITS)]

    async def replace_records(self, records: Mapping[int, JobRecord]) -> None:
        texts = [msgspec.json.encode(record).decode() for record in records.values()]
        await self._connection.execute(_REPLACE_RECORDS, list(records), texts)

    async def specs(self, jobs: Collection[int]) -> dict[int, StoredSpec]:
        rows = await self._connection.fetch(_SPECS, list(jobs)) if jobs else []
        return {job: StoredSpec(*rest) for job, *rest in rows}

    async def rendezvous(self, jobs: Collection[int]) -> dict[int, Rendezvous]:
        rows = await self._connection.fetch(_RENDEZVOUS, list(jobs)) if jobs else []
        return {job: Rendezvous(address, is_awaited) for job, address, is_awaited in rows}

    async def repeats(self, allocations: Collection[int]) -> set[int]:
        return {id for (id,) in await self._connection.fetch(_REPEATS, list(allocations))}

    async def look_up(
        self, names: Collection[str], keys: Collection[str]
    ) -> tuple[dict[str, StoredJob], dict[str, KeyRow]]:
        rows = await self._connection.fetch(_LOOK_UP, list(names), list(keys)) if names or keys else []
        jobs = _stored_jobs(rows)
        answered = (row[1:5] for row in rows if not row[0])
        return jobs, {
            key: KeyRow(key, command, msgspec.Raw(receipt), at_ms) for key, at_ms, command, receipt in answered
        }

    async def jobs_under(self, array: str) -> dict[str, StoredJob]:
        query = f"{_STORED_JOBS} WHERE name > $1 AND name < $2"  # A slash is the character after the dot.
        return _stored_jobs(await self._connection.fetch(query, f"{array}.", f"{array}/"))

    async def delete_keys(self, before_ms: int) -> None:
        await self._connection.execute("DELETE FROM command_keys WHERE at_ms < $1", before_ms)

    async def confirm(self) -> None:
        await require_epoch(self._connection, self._epoch)

    async def commit(self, batch: Batch, last_id: int) -> None:
        allocations = sorted(batch.allocations.keys() - batch.only_progress)
        steps: dict[str, Iterable[object]] = {
            "fence": (self._epoch, self._serial, last_id),
            "shards": batch.shards.values(),
            "queues": filter(None, batch.queues.values()),
            "deleted queues": (name for name, row in batch.queues.items() if row is None),
            "reservations": filter(None, batch.reservations.values()),
            "deleted reservations": (name for name, row in batch.reservations.items() if row is None),
            "standing entries": filter(None, batch.standing.values()),
            "ended entries": (key for key, row in batch.standing.items() if row is None),
            "nodes": batch.nodes.values(),
            "deleted jobs": batch.deleted_jobs,
            "new jobs": (row for row in batch.new_jobs.values() if not row.array_name),
            "new members": array_sql.grouped_members(row for row in batch.new_jobs.values() if row.array_name),
            "job ends": batch.job_ends.values(),
            "gates": batch.gates.values(),
            "records": ({"id": job, "record": record} for job, record in batch.records.items()),
            "moved jobs": ({"id": job, "queue": queue} for job, queue in batch.moved_jobs.items()),
            # Oldest first, or the index `one_live_attempt` would see two live attempts of one replica.
            "allocations": (batch.allocations[each] for each in allocations if each <= self._last_id),
            "new allocations": (batch.allocations[each] for each in allocations if each > self._last_id),
            "progress": (ProgressRow.of(batch.allocations[each]) for each in sorted(batch.only_progress)),
            "restarted jobs": batch.restarted_jobs,
            "keys": batch.keys,
            "actions": batch.actions,
            "events": batch.events,
        }
        try:
            await self._connection.executemany("SELECT write($1, $2, $3, $4)", _in_parts(steps))
        except asyncpg.SerializationError:
            raise UnavailableError(_DEPOSED) from None
        self._serial, self._last_id = self._serial + 1, last_id

    async def _select(self, kind: type[R], query: str) -> list[R]:
        decode = msgspec.json.Decoder(kind).decode
        return [decode(row) for (row,) in await self._connection.fetch(as_json(query))]


def as_json(query: str) -> str:
    """The same query, with each row as one JSON text."""
    return f"SELECT to_json(r) FROM ({query}) r"


async def require_epoch(connection: Connection, epoch: int) -> None:
    if await connection.fetchval("SELECT epoch FROM leader") != epoch:
        raise UnavailableError(_DEPOSED)


def _stored_jobs(rows: Iterable[asyncpg.Record]) -> dict[str, StoredJob]:
    jobs = {}
    for is_job, name, id, queue, spec, record, *rest, outcome, exit_code, reason in rows:
        if is_job:
            ending = Ending(outcome, exit_code, reason) if outcome else None
            jobs[name] = StoredJob._make((id, queue, spec.encode(), _decode_record(record), *rest, ending))
    return jobs


def _numbers(pieces: Iterable[bytes]) -> NDArray[np.int64]:
    return np.frombuffer(b"".join(pieces), ">i8").astype(np.int64)


def _in_parts(steps: Mapping[str, Iterable[Any]]) -> Iterator[tuple[str | None, str, int | None, bytes | None]]:
    """A generator, so that Postgres writes one part while the next is encoded."""
    for step, rows in steps.items():
        rest = iter(rows)
        while part := list(islice(rest, 1 if step == "new members" else _ROWS_PER_PART)):
            encoded = msgspec.json.encode(part)
            yield (None, step, int(part[0].id), encoded) if step == "events" else (encoded.decode(), step, None, None)
