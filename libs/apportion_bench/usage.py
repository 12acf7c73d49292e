"""How long `usage` takes on a long history, and how long a command takes meanwhile.

The tables of a private cluster are filled with a year: 1,000 users in 100 queues, on two classes of GPU and on nodes
without one. The attempts last up to two days. One in eleven was evicted, and most have measures.
"""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count
from statistics import median
from time import perf_counter

import asyncpg

from apportion import home
from apportion.client import Client
from apportion.cluster import Cluster, Job, Node, Queue
from apportion_bench.timings import Row
from apportion_ops.temporary_cluster import temporary_cluster

_FILL = """
    INSERT INTO ledger.allocations (
        id, job_id, job, queue, shard, replica, node, gpus, resources, placed_ms, launched_ms, started_ms, ended_ms,
        outcome, exit_code, lost_gpu_seconds, user_name, gpu_class, cpu_ms, peak_memory, gpu_utilisation
    )
    SELECT n, n, 'job-' || n, 'team-' || n % 100, 'default', 0, 'node-' || n % 997, '{0}',
           '{"gpu": 1000, "cpu": 8000, "memory": 34359738368, "disk": 1073741824}',
           start_ms, start_ms, start_ms, end_ms,
           CASE WHEN evicted THEN 'evicted' ELSE 'succeeded' END, 0, CASE WHEN evicted THEN ran_ms / 1000 END,
           'user-' || n % 1000, (ARRAY['h100', 'a100'])[n % 3], ran_ms, 1 << 30, CASE WHEN n % 7 > 0 THEN random() END
    FROM generate_series(1, $1::bigint) n,
         LATERAL (SELECT $2 - 31536000000 * ($1 - n) / $1, n * 7919 % 172800000) it (end_ms, ran_ms),
         LATERAL (SELECT end_ms - ran_ms, n % 11 = 0) more (start_ms, evicted)
"""
_COMMANDS_AT_REST = 200
_BETWEEN_COMMANDS_S = 0.01


async def measure(allocations: int, runs: int) -> list[Row]:
    now, numbers = datetime.now(UTC), count()
    async with temporary_cluster([Node(name="node")], scoring="cpu") as client:

        async def submit() -> float:
            await asyncio.sleep(_BETWEEN_COMMANDS_S)
            job = Job(name=f"probe-{next(numbers)}", queue="probes", require={"class": ["none"]})
            return await _timed(partial(client.submit, [job]))

        await client.apply(Cluster(queues=[Queue(name="probes")]))
        await _fill(allocations, now)
        rows = [
            _row(f"{allocations:,} allocations, {name}", [await _timed(ask) for _ in range(runs)])
            for name, ask in _reports(client, now).items()
        ]
        at_rest, meanwhile = [await submit() for _ in range(_COMMANDS_AT_REST)], []
        for _ in range(runs):
            report = asyncio.create_task(client.usage(["user", "queue", "class"]))
            while not report.done():
                meanwhile.append(await submit())
            await report
    for when, times_ms in (("at rest", at_rest), ("during a report", meanwhile)):
        rows.append(_row(f"a submission {when} (the slowest of {len(times_ms):,}: {max(times_ms):.1f} ms)", times_ms))
    return rows


def _reports(client: Client, now: datetime) -> dict[str, Callable[[], Awaitable[object]]]:
    return {
        "by user": partial(client.usage, "user"),
        "by queue": partial(client.usage, "queue"),
        "by class": partial(client.usage, "class"),
        "by all three": partial(client.usage, ["user", "queue", "class"]),
        "one month by user": partial(client.usage, "user", since=now - timedelta(60), until=now - timedelta(30)),
    }


async def _fill(allocations: int, now: datetime) -> None:
    connection = await asyncpg.connect(home.database_url())
    try:
        await connection.execute(_FILL, allocations, round(now.timestamp() * 1000))
        await connection.execute("VACUUM ANALYZE ledger.allocations")  # As Postgres would have done long ago.
        await connection.execute("CHECKPOINT")
    finally:
        await connection.close()


async def _timed(request: Callable[[], Awaitable[object]]) -> float:
    started_s = perf_counter()
    await request()
    return (perf_counter() - started_s) * 1000


def _row(name: str, times_ms: list[float]) -> Row:
    return Row(name=name, median=median(times_ms), best=min(times_ms), unit="ms")
