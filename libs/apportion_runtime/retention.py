"""Deleting old rows in small batches, beside a service that is at work. `settings` says how long they are kept."""

import asyncio
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from apportion_runtime.clock import Clock
from apportion_runtime.database import Connection

_REMOVE_EVERY_S = 60
_ROWS_PER_BATCH = 500
_PAUSE_PER_BATCH_SECOND = 4  # So deleting takes at most a fifth of the connection's time.


class ExpiringRows(NamedTuple):
    """The rows of a table that may be deleted once they are old. `time` is an indexed column of milliseconds.

    `summary` is a statement that keeps something of them. It reads them as the table `gone`, and commits with the
    deletion.
    """

    table: str
    time: str
    condition: str = "true"
    summary: str = "SELECT"


async def keep_removing(
    connection: Connection,
    lock: asyncio.Lock,
    tables: Sequence[ExpiringRows],
    kept_s: float | None,
    clock: Clock,
) -> None:
    """Every minute, delete what is older than `kept_s`. Returns at once without a limit. `lock` guards `connection`."""
    while kept_s is not None and kept_s < inf:
        before_ms = clock.now_ms() - round(kept_s * 1000)
        for rows in tables:
            await remove(connection, lock, rows, before_ms)
        await asyncio.sleep(_REMOVE_EVERY_S)


async def remove(connection: Connection, lock: asyncio.Lock, rows: ExpiringRows, before_ms: int) -> None:
    """A batch is one statement that skips what others have locked, so it cannot deadlock with a commit."""
    batch = f"""
        WITH gone AS (
            DELETE FROM {rows.table} WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM {rows.table} WHERE {rows.time} >= $1 AND {rows.time} < $2 AND {rows.condition}
                ORDER BY {rows.time} LIMIT {_ROWS_PER_BATCH} FOR UPDATE SKIP LOCKED
            )) RETURNING *
        ), summary AS ({rows.summary}) SELECT max({rows.time}) FROM gone
    """
    loop = asyncio.get_running_loop()
    reached_ms: int | None = 0  # Each batch starts here, so that it does not scan the rows that stay again.
    while reached_ms is not None:
        async with lock:
            started_s = loop.time()
            reached_ms = await connection.fetchval(batch, reached_ms, before_ms)
        await asyncio.sleep(_PAUSE_PER_BATCH_SECOND * (loop.time() - started_s))
