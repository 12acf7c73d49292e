"""Time series for each queue, added up in a table by the minute and by the hour.

A *level* is a tuple of figures that were true for some time, such as a queue's allocated GPUs. Each figure is stored
multiplied by that time: 2 GPUs for 30 s add 2,000 * 30,000 to that minute's row and to that hour's.

The table's key is (step_ms, start_ms, queue). Minutes are kept for a few hours, and answer queries about short windows.
Hours are kept for as long as the admin says.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence

from apportion_runtime.clock import Clock
from apportion_runtime.database import Connection
from apportion_runtime.retention import ExpiringRows, keep_removing

MINUTE_MS, HOUR_MS = 60_000, 3_600_000
GPU_HOUR = 1000 * HOUR_MS  # In thousandths of a GPU, times milliseconds.
_MINUTES_KEPT_MS = 3 * HOUR_MS

Level = tuple[float, ...]


def span(length_ms: int, now_ms: int) -> tuple[int, int]:
    """The step of the rows that answer a window, and the start of the first."""
    step_ms = MINUTE_MS if length_ms <= _MINUTES_KEPT_MS else HOUR_MS
    return step_ms, (now_ms - length_ms) // step_ms * step_ms


class Buckets:
    """A level has a figure for each column of `sums`, and then one for each of `peaks`, which keep the maximum."""

    def __init__(self, connection: Connection, table: str, sums: Sequence[str], peaks: Sequence[str] = ()) -> None:
        self.connection, self._table, self._sums = connection, table, len(sums)
        self.lock = asyncio.Lock()
        self._pending: dict[tuple[int, str], list[float]] = {}
        columns = ", ".join((*sums, *peaks))
        arrays = ", ".join(f"${number}::float8[]" for number in range(3, 3 + len(sums) + len(peaks)))
        totals = [*(f"sum({it})" for it in sums), *(f"max({it})" for it in peaks)]
        merged = [f"{it} = old.{it} + excluded.{it}" for it in sums]
        merged += [f"{it} = greatest(old.{it}, excluded.{it})" for it in peaks]
        self._upsert = f"""
            INSERT INTO {table} AS old (step_ms, start_ms, queue, {columns})
            SELECT step_ms, minute_ms / step_ms * step_ms, queue, {", ".join(totals)}
            FROM unnest($1::bigint[], $2::text[], {arrays}) new (minute_ms, queue, {columns}),
                 unnest(ARRAY[{MINUTE_MS}, {HOUR_MS}]) step_ms
            GROUP BY 1, 2, 3
            ON CONFLICT (step_ms, start_ms, queue) DO UPDATE SET {", ".join(merged)}
        """

    def add(self, levels: Mapping[str, Level], from_ms: int, until_ms: int) -> None:
        for minute_ms, length_ms in _minutes(from_ms, until_ms):
            for queue, level in levels.items():
                row = self._pending.setdefault((minute_ms, queue), [0] * len(level))
                for index, figure in enumerate(level):
                    row[index] = row[index] + figure * length_ms if index < self._sums else max(row[index], figure)

    async def write(self, now_ms: int) -> None:
        """Call this with `lock` acquired. Any other use of the connection needs the lock too."""
        pending, self._pending = self._pending, {}
        if pending:
            await self.connection.execute(
                self._upsert, *zip(*(key + tuple(row) for key, row in pending.items()), strict=True)
            )
        old = f"DELETE FROM {self._table} WHERE step_ms = {MINUTE_MS} AND start_ms < $1"
        await self.connection.execute(old, now_ms - _MINUTES_KEPT_MS - MINUTE_MS)

    async def keep_only(self, kept_s: float | None, clock: Clock) -> None:
        """Keep deleting the hours that ended more than `kept_s` ago."""
        hours = ExpiringRows(self._table, "start_ms", f"step_ms = {HOUR_MS}")
        await keep_removing(self.connection, self.lock, [hours], kept_s and kept_s + HOUR_MS / 1000, clock)


def _minutes(from_ms: int, until_ms: int) -> Iterator[tuple[int, int]]:
    for minute_ms in range(from_ms // MINUTE_MS * MINUTE_MS, until_ms, MINUTE_MS):
        if (length_ms := min(until_ms, minute_ms + MINUTE_MS) - max(from_ms, minute_ms)) > 0:
            yield minute_ms, length_ms
