"""Backing up the database from one snapshot, and restoring it in one transaction."""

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
from apportion_ops.backup import archive, credential_files
from apportion_ops.backup.archive import CHUNK_BYTES, Manifest
from apportion_ops.backup.pg_tools import PgTools
from apportion_ops.child_process import kill_leftovers
from apportion_ops.private_files import write_private
from apportion_ops.servers.ports import LOOPBACK
from apportion_ops.servers.postgres import Postgres
from apportion_ops.supervisor import home_locked
from apportion_reports.terminal import note
from apportion_runtime import database
from apportion_runtime.database import Connection

# Takes the lock that a leader would have, until the transaction ends. It fails while a service leads.
_NOBODY_LEADS = "pg_try_advisory_xact_lock(hashtextextended('apportion.{}', 0))"
_CLEAR = f"""
    DO $$ BEGIN IF NOT {_NOBODY_LEADS.format("{0}")} THEN RAISE 'the {{0}} has just started'; END IF; END $$;
    DROP SCHEMA IF EXISTS {{0}} CASCADE;
"""
# The next registry then reckons with leases that were extended after the backup. It drops the table.
_TELL_THE_REGISTRY = "CREATE TABLE IF NOT EXISTS registry.restored ();"
# The tables that are left out have rows as soon as a service has started, even in an empty cluster.
_TABLES_OF_DATA = """
    SELECT format('%I.%I', schemaname, tablename) FROM pg_tables
    WHERE schemaname = ANY($1) AND tablename NOT IN ('migrations', 'leader', 'push')
"""


async def back_up(file: Path, *, with_credentials: bool = False) -> Manifest:
    credentials = credential_files.read(home.home()) if with_credentials else {}
    with _server(restoring=False) as where:
        async with _connected(where, writes=False) as (connection, tools):
            await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            [(snapshot, taken_at)] = await connection.fetch("SELECT pg_export_snapshot(), now()")
            schemas = {
                schema: await connection.fetchval(f"SELECT max(number) FROM {schema}.migrations")
                for schema in launcher.schema_versions()
                if await connection.fetchval("SELECT to_regclass($1)", f"{schema}.migrations")
            }
            if not schemas:
                raise BadInputError(f"{where} has no cluster, so there is nothing to back up")
            manifest = Manifest(
                release=version("apportion"), taken_at=taken_at, schemas=schemas, credentials=tuple(credentials)
            )
            options = (
                *tools.role_options,
                "--format=custom",
                f"--snapshot={snapshot}",
                *(f"--schema={it}" for it in schemas),
            )
            with archive.writing(file, manifest, credentials) as dump:
                async with tools.running("pg_dump", *tools.connect_options, *options, stdout=PIPE) as process:
                    assert process.stdout
                    while chunk := await process.stdout.read(CHUNK_BYTES):
                        dump.write(chunk)
    return manifest


async def restore(file: Path, *, replace: bool, with_credentials: bool | None = None) -> Manifest:
    known = launcher.schema_versions()
    with archive.reading(file, known) as (manifest, dump, credentials):
        if with_credentials and not credentials:
            raise BadInputError(f"{file} has no credentials, since it was made without --credentials")
        with _server(restoring=True) as where, credential_files.restoring(home.home(), credentials, with_credentials):
            async with _connected(where, writes=True) as (connection, tools):
                for schema in known:
                    if not await connection.fetchval(f"SELECT {_NOBODY_LEADS.format(schema)}"):
                        raise BadInputError(f"a {schema} is running on {where}; stop it and its standbys first")
                if not replace and await _has_data(connection, list(known)):
                    raise BadInputError(f"{where} already has a cluster; add --replace to delete it permanently")
            note(f"restoring into {where}")
            await _load(tools, dump, known, _TELL_THE_REGISTRY if "registry" in manifest.schemas else "")
    return manifest


async def _load(tools: PgTools, dump: IO[bytes], schemas: Iterable[str], closing: str) -> None:
    """Drop the schemas and load the dump in one psql transaction, which commits only if every step succeeds.

    pg_restore alone would keep any table that is newer than the backup.
    """
    options = "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", "--set=VERBOSITY=terse"
    async with tools.running("psql", *tools.connect_options, *options, stdin=PIPE) as psql:
        assert psql.stdin
        opening = "BEGIN; SET lock_timeout = '20s'; SET client_min_messages = error;", *map(_CLEAR.format, schemas)
        psql.stdin.write("".join(opening).encode())
        with suppress(ConnectionError):  # psql has stopped at an error, which it reports.
            as_script = *tools.role_options, "--no-owner", "--no-privileges", "--no-tablespaces", "--file=-"
            async with tools.running("pg_restore", *as_script, stdin=dump, stdout=PIPE) as script:
                assert script.stdout
                while chunk := await script.stdout.read(CHUNK_BYTES):
                    psql.stdin.write(chunk)
                    await psql.stdin.drain()
            psql.stdin.write(f"\n{closing}\nCOMMIT;\n".encode())


async def _has_data(connection: Connection, schemas: list[str]) -> bool:
    tables = await connection.fetch(_TABLES_OF_DATA, schemas)
    return any([await connection.fetchval(f"SELECT EXISTS (SELECT FROM {table})") for (table,) in tables])


@asynccontextmanager
async def _connected(where: str, *, writes: bool) -> AsyncIterator[tuple[Connection, PgTools]]:
    url = database.url()
    for warning in url.warnings:
        note(f"warning: {warning}")
    async with database.connect_checked("pg_catalog", writes=writes) as (connection, host):
        try:
            yield connection, PgTools(url, host)
        except (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            raise (UnavailableError if database.is_lost(error) else ApportionError)(f"{where}: {error}") from None


@contextmanager
def _server(*, restoring: bool) -> Iterator[str]:
    """Start the home's Postgres for the block if it is stopped, and yield a description of the database in use."""
    folder = home.home()
    with ExitStack() as cleanup:
        if not _is_private(folder):
            yield f"the database at {database.url()}"
            return
        if not restoring and not (folder / Postgres.name).exists():
            raise UnavailableError(
                f"no connection: {folder} has no database. Set APPORTION_HOME, or {home.DATABASE_URL_VARIABLE}."
            )
        try:
            cleanup.enter_context(home_locked(folder))
        except BadInputError:
            if restoring:
                raise
        else:
            kill_leftovers(folder)
            server = Postgres(folder)
            cleanup.callback(server.stop)
            server.start()
            write_private(folder / home.DATABASE_URL_FILE, server.url)
        yield f"the database in {folder}"


def _is_private(folder: Path) -> bool:
    if os.environ.get(home.DATABASE_URL_VARIABLE, "").strip():
        return False
    try:
        url = database.url()
    except UnavailableError:  # The home has no address, so it names no other server.
        return True
    if not (folder / f"{Postgres.name}.json").exists():
        return False
    # One of the two may have been edited since the address was written.
    access = Postgres(folder).access
    is_at_its_port = url.hosts == ((LOOPBACK, access.port),) and (folder / Postgres.name).is_dir()
    return is_at_its_port or access.password == url.parameters.get("password")
