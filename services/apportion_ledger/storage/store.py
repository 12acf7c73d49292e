"""The ledger's tables: loading them, and committing a batch. Rows travel as one JSON list for each table."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import count, islice
from typing import Any, TypeVar

import asyncpg
import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from apportion.errors import UnavailableError
from apportion_engine import JOB_RECORD_VERSION, Ending, JobBatch, JobRecord, Request, changes
from apportion_ledger.machine.journal import Batch
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.machine.rows import AllocationRow, KeyRow, KnownJob, NodeRow, QueueRow, Row, ShardRow
from apportion_runtime.database import Connection

R = TypeVar("R", bound=Row)
KEY_LIFE_MS = 24 * 3_600_000
_JOBS_PER_PAGE = 50_000
_ROWS_PER_PART = 1000

# Epochs and ids start from the clock, so that none comes twice even after the database is restored from a backup.
_TAKE_OVER = """
    UPDATE leader SET epoch = greatest(epoch + 1, $1), last_id = greatest(last_id, $1::bigint * 1000)
    RETURNING epoch, serial, last_id
"""
_FENCE = """
    UPDATE leader SET serial = serial + 1, last_id = ($1 ->> 2)::bigint
    WHERE epoch = ($1 ->> 0)::bigint AND serial = ($1 ->> 1)::bigint;
    IF NOT FOUND THEN RAISE serialization_failure; END IF
"""
# A page of them as one text for each column. Jobs with equal terms, which are most, have equal texts.
_LIVE_JOBS = """
    SELECT max(id), string_agg(id::text, ' '), string_agg(submitted_ms::text, ' '), string_agg(name, ' '),
           string_agg(queue, ' '),
           string_agg(concat_ws(',', priority, preemptible::text, replicas, minimum, request, grace_ms, retries),
                      E'\\n')
    FROM (SELECT * FROM jobs WHERE ended_ms IS NULL AND id > $1 ORDER BY id LIMIT $2) page HAVING count(*) > 0
"""
_LOOK_UP = """
    SELECT true, name COLLATE "default", id, queue COLLATE "default", spec FROM jobs WHERE name = ANY($1)
    UNION ALL SELECT false, key, at_ms, fingerprint, receipt FROM command_keys WHERE key = ANY($2)
"""
_CLOSED_JOBS = "SELECT id, queue, outcome, exit_code, reason FROM jobs WHERE ended_ms IS NULL AND outcome IS NOT NULL"
# For each live job with ended attempts: the replicas that succeeded, the failures, and since when it has waited.
_PROGRESS = """
    SELECT job_id, array_agg(replica ORDER BY replica) FILTER (WHERE a.outcome = 'succeeded'),
           count(*) FILTER (WHERE a.outcome = 'failed'), max(a.ended_ms)
    FROM jobs JOIN allocations a ON a.job = jobs.name AND a.job_id = jobs.id
    WHERE jobs.ended_ms IS NULL AND a.ended_ms IS NOT NULL AND a.launched_ms IS NOT NULL GROUP BY job_id
"""
# Postgres must not look inside them, since an event may quote a NUL character.
_STORE_EVENTS = "INSERT INTO outbox OVERRIDING SYSTEM VALUE VALUES (first_event, convert_to($1::text, 'UTF8'))"
_END_JOBS = """
    UPDATE jobs SET (outcome, exit_code, reason, ended_ms) = (new.outcome, new.exit_code, new.reason, new.ended_ms)
    FROM json_populate_recordset(NULL::jobs, $1) new WHERE jobs.id = new.id
"""


def _insert(table: str) -> str:
    return f"INSERT INTO {table} SELECT * FROM json_populate_recordset(NULL::{table}, $1)"


def _upsert(table: str, row: type[Row]) -> str:
    """The first field is the key."""
    key, *columns = row.__struct_fields__
    return f"{_insert(table)} ON CONFLICT ({key}) DO UPDATE SET " + ", ".join(f"{it} = excluded.{it}" for it in columns)


def _named(table: str, key: str, kind: str) -> str:
    return f"DELETE FROM {table} WHERE {key} = ANY(ARRAY(SELECT json_array_elements_text($1)::{kind}))"


_STEPS = {
    "fence": _FENCE,
    "shards": _upsert("shards", ShardRow),
    "queues": _upsert("queues", QueueRow),
    "deleted queues": _named("queues", "name", "text"),
    "nodes": _upsert("nodes", NodeRow),
    "deleted jobs": _named("jobs", "id", "bigint"),
    "new jobs": _insert("jobs"),
    "job ends": _END_JOBS,
    "allocations": _upsert("allocations", AllocationRow),
    "keys": _insert("command_keys"),
    "actions": _insert("actions"),
    "events": _STORE_EVENTS,
}
# With one statement for every step, a whole transaction goes out in one round trip.
_DEFINE_WRITE = f"""
    CREATE OR REPLACE FUNCTION write(json, step text, first_event bigint) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN CASE step
    {" ".join(f"WHEN '{step}' THEN {statement};" for step, statement in _STEPS.items())}
    END CASE; END $$
"""
_decode_terms = msgspec.json.Decoder(tuple[int, bool, int, int, Request, int, int]).decode


async def select(connection: Connection, kind: type[R], query: str, *arguments: object) -> list[R]:
    decoder = msgspec.json.Decoder(kind)
    return [decoder.decode(row) for (row,) in await connection.fetch(f"SELECT to_json(r) FROM ({query}) r", *arguments)]


class Store:
    """`connection` holds the leader's lock."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._serial = 0

    async def load(self, now_ms: int) -> Ledger:
        connection = self.connection
        [(epoch, self._serial, last_id)] = await connection.fetch(_TAKE_OVER, now_ms)
        await connection.execute(_DEFINE_WRITE)
        ledger = Ledger(epoch, last_id)
        ledger.catalog.restore(
            await select(connection, ShardRow, "SELECT * FROM shards ORDER BY name"),
            await select(connection, QueueRow, "SELECT * FROM queues ORDER BY position"),
        )
        ledger.fleet.restore(await select(connection, NodeRow, "SELECT * FROM nodes ORDER BY position"))
        await self._load_jobs(ledger)
        live = "SELECT * FROM allocations WHERE ended_ms IS NULL ORDER BY id"
        ledger.restore_allocations(await select(connection, AllocationRow, live))
        return ledger

    async def _load_jobs(self, ledger: Ledger) -> None:
        connection, lives = self.connection, ledger.catalog.lives
        queues = [queue for life in lives.values() for queue in life.state.tree.by_name.values()]
        number_of = {queue.name: number for number, queue in enumerate(queues)}
        texts: defaultdict[str, int] = defaultdict(count().__next__)
        names, pages, last = list[str](), [np.zeros((4, 0), np.int64)], 0
        while page := await connection.fetchrow(_LIVE_JOBS, last, _JOBS_PER_PAGE):
            last, ids, times_ms, its_names, its_queues, terms = page
            names += its_names.split()
            kind_of, queue_of = [texts[it] for it in terms.split("\n")], [number_of[it] for it in its_queues.split()]
            pages.append(np.array([_numbers(ids), kind_of, queue_of, _numbers(times_ms)]))
        kinds = [changes.JobTemplate(JobRecord(JOB_RECORD_VERSION, *_decode_terms(f"[{text}]"))) for text in texts]
        bulk, failed = JobBatch.of(kinds, names, np.hstack(pages)), []
        for job, succeeded, failures, since_ms in await connection.fetch(_PROGRESS):
            row = bulk.rows[:, bulk.rows[JobBatch.ID].searchsorted(job)]
            row[JobBatch.SINCE_MS] = since_ms
            if succeeded:
                kinds.append(replace(kinds[row[JobBatch.TEMPLATE]], succeeded=tuple(succeeded)))
                row[JobBatch.TEMPLATE] = len(kinds) - 1
            failed += [(job, queues[row[JobBatch.QUEUE]].name, failures)] * bool(failures)
        by_shard, first = {}, 0
        for shard, life in lives.items():
            size = len(life.state.tree.by_name)
            rows = bulk.rows[:, (bulk.rows[JobBatch.QUEUE] >= first) & (bulk.rows[JobBatch.QUEUE] < first + size)]
            rows[JobBatch.QUEUE] -= first
            by_shard[shard], first = bulk.with_rows(rows).pack(), first + size
        closed = [(job, queue, Ending(*ending)) for job, queue, *ending in await connection.fetch(_CLOSED_JOBS)]
        ledger.restore_jobs(by_shard, failed, closed)

    async def look_up(
        self, names: Collection[str], keys: Collection[str]
    ) -> tuple[dict[str, KnownJob], dict[str, KeyRow]]:
        """The jobs with these names, and the answers to the commands with these keys."""
        rows = await self.connection.fetch(_LOOK_UP, list(names), list(keys)) if names or keys else []
        jobs = {name: KnownJob(job, queue, spec.encode()) for is_job, name, job, queue, spec in rows if is_job}
        answered = (row[1:] for row in rows if not row[0])
        return jobs, {
            key: KeyRow(key, command, msgspec.Raw(receipt), at_ms) for key, at_ms, command, receipt in answered
        }

    async def forget_old_keys(self, now_ms: int) -> None:
        await self.connection.execute("DELETE FROM command_keys WHERE at_ms < $1", now_ms - KEY_LIFE_MS)

    async def confirm(self, ledger: Ledger) -> None:
        """Raises unless it still leads, as a commit would."""
        if await self.connection.fetchval("SELECT epoch FROM leader") != ledger.epoch:
            raise UnavailableError("another ledger has taken over")

    async def commit(self, ledger: Ledger, batch: Batch) -> None:
        steps: dict[str, Iterable[object]] = {
            "fence": (ledger.epoch, self._serial, ledger.journal.last_id),
            "shards": batch.shards.values(),
            "queues": filter(None, batch.queues.values()),
            "deleted queues": (name for name, row in batch.queues.items() if row is None),
            "nodes": batch.nodes.values(),
            "deleted jobs": batch.deleted_jobs,
            "new jobs": batch.new_jobs.values(),
            "job ends": batch.job_ends.values(),
            # Oldest first, so that a replica's attempt has ended before the index hears of its next.
            "allocations": (batch.allocations[each] for each in sorted(batch.allocations)),
            "keys": batch.keys,
            "actions": batch.actions,
            "events": batch.events,
        }
        try:
            await self.connection.executemany("SELECT write($1, $2, $3)", _in_parts(steps))
        except asyncpg.SerializationError:
            raise UnavailableError("another ledger has taken over") from None
        self._serial += 1


def _numbers(text: str) -> NDArray[np.int64]:
    return np.fromstring(text, np.int64, sep=" ")


def _in_parts(steps: Mapping[str, Iterable[Any]]) -> Iterator[tuple[str, str, int | None]]:
    """Lazily, so that Postgres writes one part while the next is encoded."""
    for step, rows in steps.items():
        rest = iter(rows)
        while part := list(islice(rest, _ROWS_PER_PART)):
            yield msgspec.json.encode(part).decode(), step, int(part[0][1]) if step == "events" else None
