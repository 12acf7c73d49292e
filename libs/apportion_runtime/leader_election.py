"""Leader election in Postgres: an advisory lock, and heartbeats that tell a busy leader from a frozen one.

The leader is the process whose connection has the lock, and it writes only through that connection. If it dies,
Postgres releases the lock and a standby gets it. But a frozen process keeps its connections, so:

1. A thread of the leader has a second connection. Twice a second it sets that connection's `application_name` to
   `pulse PID COUNT`, where PID is the backend that has the lock. The count rises only while the leader is healthy.
2. A standby reads that name from `pg_stat_activity`. If it stays the same for `DEPOSE_AFTER_S`, the standby terminates
   the backend that has the lock. Without a standby, nobody is deposed.
3. The thread needs the GIL, and the longest calls that keep the GIL, such as a garbage collection, take time in
   proportion to the process's memory. So a leader that has little adds the word `small` to the name, and is deposed
   after `DEPOSE_SMALL_AFTER_S`. Earlier releases neither say that word nor heed it.

The heartbeat is a name and not a row in a table, because it has to work before and during migrations, must not wait for
a slow disk or a synchronous replica, and has no place in a backup. During an upgrade, the leader and the standby are of
different releases, so the words `pulse`, `small` and `contender` in the connections' names must not change.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

import psutil
from asyncpg import Connection, Record

from apportion.errors import UnavailableError

DEPOSE_AFTER_S, DEPOSE_SMALL_AFTER_S = 6, 3.5
_SMALL, _MAX_SMALL_BYTES = " small", 256 << 20
_log = logging.getLogger(__name__)
_HEARTBEAT_S = 0.5
_POLL_S = 0.25
ANSWER_WITHIN_S = 15
_LOOP_STUCK_AFTER_S = 300

_LOCK_OWNER = """
    SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 1
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND classid::bigint << 32 | objid::bigint = hashtextextended($1, 0)
"""
_READ_HEARTBEAT = f"""
    SELECT leader.pid, (
        SELECT max(application_name) FROM pg_stat_activity WHERE application_name LIKE 'pulse ' || leader.pid || ' %'
    ) FROM ({_LOCK_OWNER}) leader JOIN pg_stat_activity USING (pid)
    WHERE application_name LIKE '% contender'  -- A restore takes the lock too, and is never deposed.
"""
_SEND_HEARTBEAT = f"SELECT ({_LOCK_OWNER}), set_config('application_name', $2, false)"


async def wait_for_lock(connection: "Connection[Record]", key: str, is_healthy: Callable[[], bool]) -> None:
    try:
        await _poll_for_lock(connection, key, is_healthy)
    except TimeoutError:
        raise UnavailableError(f"no connection: Postgres has not answered within {ANSWER_WITHIN_S} s") from None


async def _poll_for_lock(connection: "Connection[Record]", key: str, is_healthy: Callable[[], bool]) -> None:
    """It counts polls and not time, so that a standby which was itself frozen or cut off does not depose in haste."""
    last_heartbeat, unchanged_polls, has_logged = None, 0, False
    while not await connection.fetchval(
        "SELECT pg_try_advisory_lock(hashtextextended($1, 0))", key, timeout=ANSWER_WITHIN_S
    ):
        if not has_logged:
            _log.info("another process leads %s; standing by", key)
        heartbeat = await connection.fetchrow(_READ_HEARTBEAT, key, timeout=ANSWER_WITHIN_S)
        unchanged_polls = unchanged_polls + 1 if heartbeat == last_heartbeat and is_healthy() else 0
        last_heartbeat, has_logged = heartbeat, True
        if heartbeat and (silent_s := unchanged_polls * _POLL_S) >= _patience_s(heartbeat[1]):
            _log.warning("the leader of %s has sent no heartbeat for %g s; deposing it", key, silent_s)
            await connection.execute("SELECT pg_terminate_backend($1)", heartbeat[0], timeout=ANSWER_WITHIN_S)
            unchanged_polls = 0
        await asyncio.sleep(_POLL_S)


def _patience_s(name: str | None) -> float:
    return DEPOSE_SMALL_AFTER_S if name and name.endswith(_SMALL) else DEPOSE_AFTER_S


@contextmanager
def sending_heartbeats(
    leader: "Connection[Record]",
    pid: int,
    key: str,
    connect: Callable[[], Awaitable["Connection[Record]"]],
    is_healthy: Callable[[], bool],
) -> Iterator[None]:
    """Send heartbeats from a thread, so that they go on while the event loop is busy.

    They stop counting up when `is_healthy` is false, or when the loop has been stuck for minutes. As soon as the thread
    cannot confirm that the `leader` connection has the lock, it closes that connection.
    """
    loop, done, healthy_until_s = asyncio.get_running_loop(), threading.Event(), time.monotonic() + _LOOP_STUCK_AFTER_S
    process, is_small = psutil.Process(), False

    def check_health() -> None:
        nonlocal healthy_until_s, is_small
        is_small = process.memory_info().rss <= _MAX_SMALL_BYTES
        healthy_until_s = time.monotonic() + _LOOP_STUCK_AFTER_S if is_healthy() else 0

    async def send() -> None:
        connection, counts, name = await connect(), count(1), f"pulse {pid} 0"
        try:
            while await connection.fetchval(_SEND_HEARTBEAT, key, name, timeout=ANSWER_WITHIN_S) == pid:
                loop.call_soon_threadsafe(check_health)
                if done.wait(_HEARTBEAT_S):
                    return
                if time.monotonic() < healthy_until_s:
                    name = f"pulse {pid} {next(counts)}{_SMALL * is_small}"
        finally:
            connection.terminate()

    def run() -> None:
        try:
            asyncio.run(send())
        except Exception as error:  # After any failure, this process cannot know that it still leads.
            if not done.is_set():
                _log.warning("the heartbeats of %s have failed (%s)", key, str(error) or type(error).__name__)
        finally:
            with suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(leader.terminate)

    threading.Thread(target=run, name="heartbeat", daemon=True).start()
    try:
        yield
    finally:
        done.set()
