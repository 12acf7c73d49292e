"""From the database to a file in one snapshot, and back in one transaction."""

import os
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import IO

import asyncpg

from apportion import home
from apportion.errors import ApportionError, BadInputError, UnavailableError
from apportion_ops import launcher
from apportion_ops.backup import archive
from apportion_ops.backup.archive import PIECE_BYTES, Manifest
from apportion_ops.backup.clients import Clients
from apportion_ops.local.access import write_private
from apportion_ops.local.children import end_leftovers
from apportion_ops.local.postgres import Postgres
from apportion_ops.local.supervisor import locked
from apportion_reports.terminal import note
from apportion_runtime import database
from apportion_runtime.database import Connection

# A leader's lock, but only until the transaction ends.
_NOBODY_LEADS = "pg_try_advisory_xact_lock(hashtextextended('apportion.{}', 0))"
_CLEAR = f"""
    DO $$ BEGIN IF NOT {_NOBODY_LEADS.format("{0}")} THEN RAISE 'the {{0}} has just started'; END IF; END $$;
    DROP SCHEMA IF EXISTS {{0}} CASCADE;
"""
# The others have rows as soon as a service has started.
_TABLES_OF_DATA = """
    SELECT format('%I.%I', schemaname, tablename) FROM pg_tables
    WHERE schemaname = ANY($1) AND tablename NOT IN ('migrations', 'leader', 'push')
"""


async def back_up(file: Path) -> Manifest:
    with _server(restoring=False) as where:
        async with _connected(where) as connection:
            await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            [(snapshot, taken_at)] = await connection.fetch("SELECT pg_export_snapshot(), now()")
            schemas = {
                schema: await connection.fetchval(f"SELECT max(number) FROM {schema}.migrations")
                for schema in launcher.schema_versions()
                if await connection.fetchval("SELECT to_regclass($1)", f"{schema}.migrations")
            }
            if not schemas:
                raise BadInputError(f"{where} holds no cluster, so there is nothing to back up")
            manifest = Manifest(release=version("apportion"), taken_at=taken_at, schemas=schemas)
            clients = _clients(connection)
            options = "--format=custom", f"--snapshot={snapshot}", *(f"--schema={it}" for it in schemas)
            with archive.writing(file, manifest) as dump:
                async with clients.running("pg_dump", *clients.connecting, *options, stdout=PIPE) as process:
                    assert process.stdout
                    while piece := await process.stdout.read(PIECE_BYTES):
                        dump.write(piece)
    return manifest


async def restore(file: Path, *, replace: bool) -> Manifest:
    known = launcher.schema_versions()
    with archive.reading(file, known) as (manifest, dump), _server(restoring=True) as where:
        async with _connected(where) as connection:
            for schema in known:
                if not await connection.fetchval(f"SELECT {_NOBODY_LEADS.format(schema)}"):
                    raise BadInputError(f"a {schema} is running on {where}; stop it and its standbys first")
            if not replace and await _has_data(connection, list(known)):
                raise BadInputError(f"{where} holds a cluster; add --replace to drop that one for good")
            clients = _clients(connection)
        note(f"restoring into {where}")
        await _load(clients, dump, known)
    return manifest


async def _load(clients: Clients, dump: IO[bytes], schemas: Iterable[str]) -> None:
    """pg_restore alone would leave the tables that the backup is too old to know. Whatever fails, no COMMIT follows."""
    options = "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", "--set=VERBOSITY=terse"
    async with clients.running("psql", *clients.connecting, *options, stdin=PIPE) as psql:
        assert psql.stdin
        opening = "BEGIN; SET lock_timeout = '20s'; SET client_min_messages = error;", *map(_CLEAR.format, schemas)
        psql.stdin.write("".join(opening).encode())
        with suppress(ConnectionError):  # psql has stopped at an error, which it reports.
            as_script = "--no-owner", "--no-privileges", "--no-tablespaces", "--file=-"
            async with clients.running("pg_restore", *as_script, stdin=dump, stdout=PIPE) as script:
                assert script.stdout
                while piece := await script.stdout.read(PIECE_BYTES):
                    psql.stdin.write(piece)
                    await psql.stdin.drain()
            psql.stdin.write(b"\nCOMMIT;\n")


async def _has_data(connection: Connection, schemas: list[str]) -> bool:
    tables = await connection.fetch(_TABLES_OF_DATA, schemas)
    return any([await connection.fetchval(f"SELECT EXISTS (SELECT FROM {table})") for (table,) in tables])


def _clients(connection: Connection) -> Clients:
    return Clients(home.database_url(), connection.get_server_version().major)


@asynccontextmanager
async def _connected(where: str) -> AsyncIterator[Connection]:
    async with database.connect("pg_catalog") as connection:
        try:
            yield connection
        except asyncpg.PostgresError as error:
            raise ApportionError(f"{where}: {error}") from None


@contextmanager
def _server(*, restoring: bool) -> Iterator[str]:
    """Have `home.database_url()` lead to a running server, and name that. A stopped home's is started meanwhile."""
    folder = home.home()
    with ExitStack() as cleanup:
        if not _is_private(folder):
            yield f"the database at {home.without_credentials(home.database_url())}"
            return
        if not restoring and not (folder / Postgres.name).exists():
            raise UnavailableError(
                f"no connection: {folder} has no database. Set APPORTION_HOME, or {home.DATABASE_URL_VARIABLE}."
            )
        try:
            cleanup.enter_context(locked(folder))
        except BadInputError:
            if restoring:
                raise
        else:
            end_leftovers(folder)
            server = Postgres(folder)
            cleanup.callback(server.stop)
            server.start()
            write_private(folder / home.DATABASE_URL_FILE, server.url)
        yield f"the database in {folder}"


def _is_private(folder: Path) -> bool:
    if os.environ.get(home.DATABASE_URL_VARIABLE, "").strip():
        return False
    if not (folder / home.DATABASE_URL_FILE).exists():
        return True
    return (folder / f"{Postgres.name}.json").exists() and Postgres(folder).access.password in home.database_url()
