"""The ledger's tables: loading them, and committing a batch. Rows travel as one JSON list for each table."""

from collections.abc import Collection, Iterable
from typing import TypeVar

import msgspec

from apportion.errors import UnavailableError
from apportion_engine.changes import JobAdded, Request
from apportion_engine.lifecycle import Ending
from apportion_ledger.machine.journal import Batch
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.machine.rows import AllocationRow, KeyRow, KnownJob, NodeRow, QueueRow, Row, ShardRow
from apportion_runtime.database import Connection

R = TypeVar("R", bound=Row)
KEY_LIFE_MS = 24 * 3_600_000
_ROWS_PER_STATEMENT = 20_000
_EVENTS_PER_ROW = 1000

# Epochs and ids start from the clock, so that none comes twice even after the database is restored from a backup.
_TAKE_OVER = """
    UPDATE leader SET epoch = greatest(epoch + 1, $1), last_id = greatest(last_id, $1::bigint * 1000)
    RETURNING epoch, serial, last_id
"""
_FENCE = "UPDATE leader SET serial = serial + 1, last_id = $3 WHERE epoch = $1 AND serial = $2 RETURNING serial"
_LIVE_JOBS = """
    SELECT id, name, queue, priority, preemptible, replicas, minimum, request, grace_ms, retries, submitted_ms,
           outcome, exit_code, reason
    FROM jobs WHERE ended_ms IS NULL AND id > $1 ORDER BY id LIMIT $2
"""
# For each live job with ended attempts: the replicas that succeeded, the failures, and since when it has waited.
_PROGRESS = """
    SELECT job_id, array_agg(replica ORDER BY replica) FILTER (WHERE a.outcome = 'succeeded'),
           count(*) FILTER (WHERE a.outcome = 'failed'), max(a.ended_ms)
    FROM jobs JOIN allocations a ON a.job = jobs.name AND a.job_id = jobs.id
    WHERE jobs.ended_ms IS NULL AND a.ended_ms IS NOT NULL AND a.launched_ms IS NOT NULL GROUP BY job_id
"""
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


_SAVE_SHARDS, _SAVE_QUEUES = _upsert("shards", ShardRow), _upsert("queues", QueueRow)
_SAVE_NODES, _SAVE_ALLOCATIONS = _upsert("nodes", NodeRow), _upsert("allocations", AllocationRow)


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
        progress = {job: rest for job, *rest in await self.connection.fetch(_PROGRESS)}
        requests: dict[str, Request] = {}
        last = 0
        while rows := await self.connection.fetch(_LIVE_JOBS, last, _ROWS_PER_STATEMENT):
            for row in rows:
                last, name, queue, priority, preemptible, replicas, minimum, text, grace_ms, retries = row[:10]
                submitted_ms, outcome, exit_code, reason = row[10:]
                request = requests.get(text) or requests.setdefault(text, msgspec.json.decode(text, type=Request))
                done, failures, since_ms = progress.get(last, (None, 0, submitted_ms))
                terms = priority, preemptible, replicas, minimum, request, grace_ms, retries
                added = JobAdded(last, name, queue, *terms, since_ms, tuple(done or ()))
                ledger.restore_job(added, failures, Ending(outcome, exit_code, reason) if outcome else None)

    async def jobs_named(self, names: Collection[str]) -> dict[str, KnownJob]:
        query = "SELECT name, id, queue, spec FROM jobs WHERE name = ANY($1)"
        rows = await self.connection.fetch(query, list(names)) if names else []
        return {name: KnownJob(job, queue, spec.encode()) for name, job, queue, spec in rows}

    async def keys_named(self, keys: Collection[str]) -> dict[str, KeyRow]:
        query = "SELECT * FROM command_keys WHERE key = ANY($1)"
        return {row.key: row for row in await select(self.connection, KeyRow, query, list(keys))} if keys else {}

    async def forget_old_keys(self, now_ms: int) -> None:
        await self.connection.execute("DELETE FROM command_keys WHERE at_ms < $1", now_ms - KEY_LIFE_MS)

    async def commit(self, ledger: Ledger, batch: Batch) -> None:
        connection = self.connection
        async with connection.transaction():
            if not await connection.fetchval(_FENCE, ledger.epoch, self._serial, ledger.journal.last_id):
                raise UnavailableError("another ledger has taken over")
            await self._write(_SAVE_SHARDS, batch.shards.values())
            await self._write(_SAVE_QUEUES, filter(None, batch.queues.values()))
            if deleted := [name for name, row in batch.queues.items() if row is None]:
                await connection.execute("DELETE FROM queues WHERE name = ANY($1)", deleted)
            await self._write(_SAVE_NODES, batch.nodes.values())
            if batch.deleted_jobs:
                await connection.execute("DELETE FROM jobs WHERE id = ANY($1)", batch.deleted_jobs)
            await self._write(_insert("jobs"), batch.new_jobs.values())
            await self._write(_END_JOBS, batch.job_ends.values())
            # Oldest first, so that a replica's attempt has ended before the index hears of its next.
            await self._write(_SAVE_ALLOCATIONS, (batch.allocations[each] for each in sorted(batch.allocations)))
            await self._write(_insert("command_keys"), batch.keys)
            if batch.events:
                starts = range(0, len(batch.events), _EVENTS_PER_ROW)
                rows = ((msgspec.json.encode(batch.events[at : at + _EVENTS_PER_ROW]),) for at in starts)
                await connection.executemany("INSERT INTO outbox (events) VALUES ($1)", rows)
        self._serial += 1

    async def _write(self, statement: str, rows: Iterable[Row]) -> None:
        every = list(rows)
        for at in range(0, len(every), _ROWS_PER_STATEMENT):
            await self.connection.execute(statement, msgspec.json.encode(every[at : at + _ROWS_PER_STATEMENT]).decode())
