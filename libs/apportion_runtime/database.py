"""A service's own schema in Postgres: connecting to it, becoming its leader, and migrating it."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.resources.abc import Traversable
from typing import TYPE_CHECKING, TypeAlias

import asyncpg

from apportion import home
from apportion.errors import ApportionError, UnavailableError
from apportion_runtime import leader_election

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection

_log = logging.getLogger(__name__)
# The ends of the connections' names in Postgres. Processes of other releases look for these words.
_HELPER, _CANDIDATE, _HEARTBEAT = "aide", "contender", "pulse"
# With these, Postgres notices a broken network and releases the leader's lock, and firewalls see traffic.
_KEEP_ALIVE = {"tcp_keepalives_idle": "10", "tcp_keepalives_interval": "5", "tcp_user_timeout": "30000"}
_TERMINATE_BY_NAME = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user AND application_name = $1
"""
_IS_CLEAR_TEXT = """
    SELECT NOT ssl AND NOT inet_client_addr() <<= ANY('{127.0.0.0/8, ::1}')
    FROM pg_stat_ssl WHERE pid = pg_backend_pid()
"""


def is_lost(error: BaseException) -> bool:
    """Whether the error means that the connection has gone, and not that a statement was wrong.

    asyncpg raises an internal error if Postgres has sent its final error but has not closed the socket yet.
    """
    gone = asyncpg.PostgresConnectionError, asyncpg.OperatorInterventionError, ConnectionError
    return isinstance(error, gone) or type(error) in (asyncpg.InterfaceError, asyncpg.InternalClientError)


@asynccontextmanager
async def connect(schema: str, purpose: str = _HELPER) -> AsyncIterator[Connection]:
    """With the default `purpose`, the next leader of the schema terminates the connection, so it cannot write late."""
    connection = await _open(schema, purpose)
    try:
        yield connection
    finally:
        connection.terminate()


@asynccontextmanager
async def lead(
    schema: str, migrations: Traversable, is_healthy: Callable[[], bool] = lambda: True
) -> AsyncIterator[Connection]:
    """Wait to become the schema's leader, and migrate it. A standby deposes a leader that stays unhealthy.

    The leader's lock belongs to the connection that this gives, so nothing can be written through it after a takeover.
    """
    async with connect(schema, _CANDIDATE) as connection:
        key = f"apportion.{schema}"
        await _warn_of_clear_text(connection)
        await leader_election.wait_for_lock(connection, key, is_healthy)
        pid = await connection.fetchval("SELECT pg_backend_pid()")
        with leader_election.sending_heartbeats(connection, pid, key, partial(_open, schema, _HEARTBEAT), is_healthy):
            await connection.execute(_TERMINATE_BY_NAME, _application_name(schema, _HELPER))
            await _migrate(connection, schema, migrations)
            _log.info("leading %s", key)
            yield connection


async def _open(schema: str, purpose: str) -> Connection:
    url, settings = home.database_url(), {"search_path": schema, "application_name": _application_name(schema, purpose)}
    try:
        return await asyncpg.connect(url, timeout=10, server_settings=settings | _KEEP_ALIVE)
    except (OSError, asyncpg.PostgresError) as error:
        cause = str(error) or type(error).__name__
    except ValueError:  # Its message may quote the password.
        cause = "its URL cannot be read"
    raise UnavailableError(f"no connection to Postgres at {home.without_credentials(url)} ({cause})")


def _application_name(schema: str, purpose: str) -> str:
    return f"apportion {schema} {purpose}"


async def _warn_of_clear_text(connection: Connection) -> None:
    if await connection.fetchval(_IS_CLEAR_TEXT):
        _log.warning("Postgres is reached over the network without TLS; add sslmode=verify-full to its URL")


async def _migrate(connection: Connection, schema: str, folder: Traversable) -> None:
    """Run the files `0001_name.sql`, `0002_name.sql`... that have not run yet, in one transaction."""
    files = {int(file.name.partition("_")[0]): file for file in folder.iterdir() if file.name.endswith(".sql")}
    async with connection.transaction():
        await connection.execute(f'CREATE SCHEMA IF NOT EXISTS "{schema}"')
        await connection.execute("CREATE TABLE IF NOT EXISTS migrations (number integer PRIMARY KEY)")
        stored = await connection.fetchval("SELECT coalesce(max(number), 0) FROM migrations")
        if stored > max(files):
            raise ApportionError(
                f"the database is from a newer release ({schema} is at version {stored}, and this release knows "
                f"{max(files)}); upgrade Apportion"
            )
        for number in sorted(files)[stored:]:
            await connection.execute(files[number].read_text())
            await connection.execute("INSERT INTO migrations VALUES ($1)", number)
