"""Deleting ended jobs, their allocations and actions, once they are older than the admin wants to keep them."""

import asyncio
from math import inf

from apportion_ledger.storage.array_sql import member_of
from apportion_ledger.storage.usage_sums import KEEP_DAILY_SUMS
from apportion_runtime import database
from apportion_runtime.clock import Clock
from apportion_runtime.retention import ExpiringRows, keep_removing

# This needs no lock against commits. A batch only reads, deletes or replaces an ended job, so a batch that has just
# looked one up behaves as if it had come before the deletion.
HISTORY = (
    # An array's members are kept as long as it is, since they say how it ends. Its own row goes last.
    ExpiringRows(
        "jobs",
        "ended_ms",
        "array_name IS NOT NULL AND (SELECT ended_ms FROM jobs head WHERE name = jobs.array_name) < $2",
    ),
    ExpiringRows(
        "jobs",
        "ended_ms",
        "array_name IS NULL AND "
        f"(array_size IS NULL OR NOT EXISTS (SELECT FROM jobs it WHERE {member_of('jobs.name')}))",
    ),
    # A job's progress, its rendezvous and its count of evictions are all read from its allocations.
    ExpiringRows("allocations", "ended_ms", "NOT EXISTS (SELECT FROM jobs WHERE jobs.id = job_id)", KEEP_DAILY_SUMS),
    ExpiringRows("actions", "at_ms"),
)


async def keep_deleting_history(kept_s: float | None, clock: Clock) -> None:
    """It has a connection of its own. Without a limit, it returns at once."""
    if kept_s is not None and kept_s < inf:
        async with database.connect("ledger") as connection:
            await keep_removing(connection, asyncio.Lock(), HISTORY, kept_s, clock)
