"""`apportion usage`: what the allocations add up to, by user, queue and class.

The sums are made from the allocations themselves, so they cannot drift from the history. The statement in which
retention deletes allocations adds them to `usage_days`, and one statement reads both tables. So none is missed or
counted twice.
"""

import asyncio
from datetime import datetime

import asyncpg

from apportion.durations import milliseconds, write_time
from apportion.messages import Usage, UsageQuery
from apportion.views import GPU_HOUR, UsageView, moment
from apportion_ledger.reads.slices import Slicer
from apportion_ledger.reads.tables import TableReader
from apportion_ledger.storage.usage_sums import DAY_MS, SUMS, parts_in
from apportion_runtime.clock import Clock

_FOR_EVER_MS = 1 << 62
_COLUMNS = {"user": "user_name", "queue": "queue", "class": "gpu_class"}
_IS_WANTED = "($4::text[] = '{}' OR user_name = ANY($4)) AND ($5::text[] = '{}' OR queue = ANY($5))"
_BOTH_TABLES = f"""
    ({parts_in("allocations", "$1::bigint", "$2::bigint", "$3::bigint")}
     UNION ALL SELECT * FROM usage_days WHERE day_ms >= $1 AND day_ms < $2) parts WHERE {_IS_WANTED}
"""
_IS_SUMMED = "SELECT FROM usage_days WHERE day_ms = $1 LIMIT 1"


class Accounts:
    def __init__(self, tables: TableReader, slicer: Slicer, clock: Clock) -> None:
        self._tables, self._slicer, self._clock = tables, slicer, clock
        self._turn = asyncio.Lock()  # One at a time, so that reports leave connections for the other queries.

    async def usage(self, query: UsageQuery) -> bytes:
        keys = ", ".join(_COLUMNS[it] for it in query.by)
        statement = f"SELECT {keys}, {SUMS} FROM {_BOTH_TABLES} GROUP BY {keys} ORDER BY {keys}"
        since_ms, until_ms = _unix_ms(query.since, -_FOR_EVER_MS), _unix_ms(query.until, _FOR_EVER_MS)
        async with self._turn:
            now_ms = self._clock.now_ms()
            rows = await self._tables.fetch(statement, since_ms, until_ms, now_ms, query.users, query.queues)
        warnings = [
            f"{write_time(it)} is within a day whose allocations have expired, and left only their sums; those count "
            f"as used at the start of {it:%Y-%m-%d} in UTC"
            for it in (query.since, query.until)
            if it and await self._is_inside_a_summed_day(_unix_ms(it, 0))
        ]
        items = await self._slicer.map(lambda row: _item(query, row), rows)
        # Encoding the whole reply at once could not be cut into slices.
        empty = Usage(items=[], at=moment(now_ms), warnings=warnings).model_dump_json().encode()
        return empty.replace(b"[]", b"[%b]" % b",".join(filter(None, items)), 1)

    async def _is_inside_a_summed_day(self, at_ms: int) -> bool:
        return bool(at_ms % DAY_MS and await self._tables.fetch(_IS_SUMMED, at_ms - at_ms % DAY_MS))


def _unix_ms(time: datetime | None, otherwise: int) -> int:
    return otherwise if time is None else milliseconds(time - moment(0))


def _item(query: UsageQuery, row: asyncpg.Record) -> bytes:
    """Empty if nothing was used."""
    sums = tuple(row)[len(query.by) :]
    gpu, cpu, lost, measured, idle = (round(it / GPU_HOUR, 7) for it in sums)
    keys = {key: value or None for key, value in zip(query.by, row, strict=False)}
    view = UsageView(
        **keys, gpu_hours=gpu, cpu_hours=cpu, lost_gpu_hours=lost, idle_gpu_hours=idle, measured_gpu_hours=measured
    )
    return view.model_dump_json(exclude_unset=True).encode() if any(sums) else b""
