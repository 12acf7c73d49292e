"""A service's own schema in Postgres: leading it, and migrating it."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources.abc import Traversable
from typing import TYPE_CHECKING, TypeAlias

import asyncpg

from apportion import home
from apportion.errors import ApportionError, UnavailableError

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection

_log = logging.getLogger(__name__)


@asynccontextmanager
async def connect(schema: str) -> AsyncIterator[Connection]:
    url = home.database_url()
    try:
        connection = await asyncpg.connect(url, timeout=10, server_settings={"search_path": schema})
    except (OSError, ValueError, asyncpg.PostgresError) as error:
        raise UnavailableError(f"no connection to Postgres at {home.without_credentials(url)} ({error})") from None
    try:
        yield connection
    finally:
        connection.terminate()


@asynccontextmanager
async def lead(schema: str, migrations: Traversable) -> AsyncIterator[Connection]:
    """Wait to be the schema's only writer, and bring it up to date.

    The lock lives and dies with the connection, so a leader that writes through it cannot write once it is deposed.
    """
    async with connect(schema) as connection:
        key = f"apportion.{schema}"
        if not await connection.fetchval("SELECT pg_try_advisory_lock(hashtextextended($1, 0))", key):
            _log.info("another process leads %s; standing by", schema)
            await connection.execute("SELECT pg_advisory_lock(hashtextextended($1, 0))", key)
        await _migrate(connection, schema, migrations)
        yield connection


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
