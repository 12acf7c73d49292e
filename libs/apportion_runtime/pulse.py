"""How a standby tells a leader that is busy from one that is frozen or cut off.

The leader's lock goes when its connection does, but a frozen process keeps its connections. So a thread of the leader
counts up in the name of a connection of its own, which needs no table and goes on while the event loop works. A standby
that sees the count stand still closes the connection that holds the lock. Without a standby, nobody is deposed.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from asyncpg import Connection, Record

DEPOSE_AFTER_S = 6
_log = logging.getLogger(__name__)
_BEAT_S = 1
_LOOK_S = 0.25
_ANSWER_WITHIN_S = 15
_LOOP_STUCK_AFTER_S = 300

_HOLDER = """
    SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 1
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND classid::bigint << 32 | objid::bigint = hashtextextended($1, 0)
"""
_LOOK = f"""
    SELECT holder.pid, (
        SELECT max(application_name) FROM pg_stat_activity WHERE application_name LIKE 'pulse ' || holder.pid || ' %'
    ) FROM ({_HOLDER}) holder JOIN pg_stat_activity USING (pid)
    WHERE application_name LIKE '% contender'  -- Not a restore, which holds the lock too.
"""
_BEAT = f"SELECT ({_HOLDER}), set_config('application_name', $2, false)"


async def wait_for_lock(connection: "Connection[Record]", key: str, is_fit: Callable[[], bool]) -> None:
    """Only looks that were made count, so a standby that was frozen or cut off itself deposes nobody in haste."""
    seen, looks, told = None, 0, False
    while not await connection.fetchval(
        "SELECT pg_try_advisory_lock(hashtextextended($1, 0))", key, timeout=_ANSWER_WITHIN_S
    ):
        if not told:
            _log.info("another process leads %s; standing by", key)
        leader = await connection.fetchrow(_LOOK, key, timeout=_ANSWER_WITHIN_S)
        seen, looks, told = leader, looks + 1 if leader == seen and is_fit() else 0, True
        if leader and looks * _LOOK_S >= DEPOSE_AFTER_S:
            _log.warning("the leader of %s has shown no sign of life for %d s; deposing it", key, DEPOSE_AFTER_S)
            await connection.execute("SELECT pg_terminate_backend($1)", leader[0], timeout=_ANSWER_WITHIN_S)
            looks = 0
        await asyncio.sleep(_LOOK_S)


@contextmanager
def beating(
    leader: "Connection[Record]",
    pid: int,
    key: str,
    connect: Callable[[], Awaitable["Connection[Record]"]],
    is_fit: Callable[[], bool],
) -> Iterator[None]:
    """Beats while `is_fit`. Closes the leader's connection once it is not sure that this holds the lock."""
    loop, done, fit_until_s = asyncio.get_running_loop(), threading.Event(), time.monotonic() + _LOOP_STUCK_AFTER_S

    def look() -> None:
        nonlocal fit_until_s
        fit_until_s = time.monotonic() + _LOOP_STUCK_AFTER_S if is_fit() else 0

    async def beat() -> None:
        connection, count = await connect(), 0
        try:
            while await connection.fetchval(_BEAT, key, f"pulse {pid} {count}", timeout=_ANSWER_WITHIN_S) == pid:
                loop.call_soon_threadsafe(look)
                if done.wait(_BEAT_S):
                    return
                count += time.monotonic() < fit_until_s
        finally:
            connection.terminate()

    def run() -> None:
        try:
            with suppress(Exception):  # Whatever it was, it can no longer tell that it leads.
                asyncio.run(beat())
        finally:
            with suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(leader.terminate)

    threading.Thread(target=run, name="pulse", daemon=True).start()
    try:
        yield
    finally:
        done.set()
