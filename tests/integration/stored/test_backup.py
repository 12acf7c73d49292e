"""`backup` and `restore` on a database that is named by its URL."""

import asyncio
import json
import os
import stat
import zipfile
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from urllib.parse import quote, urlsplit

import pytest

from apportion.errors import BadInputError
from apportion.home import DATABASE_URL_VARIABLE
from apportion_ops import launcher
from apportion_ops.backup import archive, operations
from apportion_ops.backup.pg_tools import PgTools
from apportion_ops.servers import programs
from apportion_runtime import database
from tests.support.ledger_rig import Rig

REGISTRY = files("apportion_registry") / "migrations"


def sql(statement):
    async def fetch():
        async with database.connect("ledger") as connection:
            return [value for (value,) in await connection.fetch(statement)]

    return asyncio.run(fetch())


def queues():
    return sql("SELECT name FROM queues ORDER BY name")


def rewrite(file, member, change):
    """Its checksums are correct."""
    with zipfile.ZipFile(file) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(file, "w") as new:
        for name, data in members.items():
            new.writestr(name, change(data) if name == member else data)


@pytest.fixture
def file(database_url, call, tmp_path):
    """A backup with the queue `early`, of a database that has since got `late` too."""

    async def add(name):
        async with Rig.open() as rig, database.lead("registry", REGISTRY):
            await rig.batch(rig.apply(queues=[{"name": name}], jobs=[{"name": name, "queue": name}]))

    asyncio.run(add("early"))
    call("backup", file := tmp_path / "a b.backup")
    asyncio.run(add("late"))
    return file


def test_a_restore_drops_a_cluster_only_when_told_to_and_leaves_the_rest_of_the_database(file, call):
    assert (stat.S_IMODE(file.stat().st_mode), list(file.parent.iterdir())) == (0o600, [file])
    sql("CREATE TABLE public.theirs AS SELECT 1")
    sql("CREATE TABLE ledger.from_a_later_release AS SELECT 1")
    assert "--replace" in call("restore", file, status=2).err
    assert queues() == ["early", "late"]
    assert json.loads(call("restore", file, "--replace", "-o", "json").out)["schemas"] == launcher.schema_versions()
    assert (queues(), sql("TABLE public.theirs")) == (["early"], [1])
    assert sql("SELECT to_regclass('from_a_later_release')") == [None]


@pytest.mark.parametrize("schema", ["ledger", "registry"])
async def test_a_restore_is_refused_under_a_leader(file, schema):
    async with database.lead(schema, files(f"apportion_{schema}") / "migrations"):
        with pytest.raises(BadInputError, match=f"a {schema} is running"):
            await operations.restore(file, replace=True)


@pytest.mark.parametrize("culprit", ["pg_restore", "psql"])
def test_a_restore_that_fails_late_changes_nothing(file, call, culprit):
    changes = {
        "pg_restore": lambda dump: dump[:-30],
        "psql": lambda dump: dump.replace(b"ON ledger.jobs USING btree (queue,", b"ON ledger.jobs USING btree (queux,"),
    }
    rewrite(file, "database.dump", changes[culprit])
    assert f"{culprit} failed" in call("restore", file, "--replace", status=1).err
    assert queues() == ["early", "late"]


def test_a_file_that_is_damaged_foreign_or_newer_is_refused_before_a_home_is_made(file, call, home, monkeypatch):
    monkeypatch.delenv(DATABASE_URL_VARIABLE)
    whole, other = file.read_bytes(), file.with_name("other")
    with zipfile.ZipFile(file) as ours:
        bare = ours.read("database.dump")
    for data in (b"", b"queues: []\n", bare, whole[:-1], whole[: len(whole) // 2], whole.replace(b"\n", b"\r\n")):
        other.write_bytes(data)
        assert "is damaged, or was not made by" in call("restore", other, status=2).err
    for at in range(0, len(whole), 97):  # A flip is refused, or is in a field of the ZIP that means nothing.
        other.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with suppress(BadInputError), archive.reading(other, launcher.schema_versions()) as (_, dump, _):
            assert dump.read() == bare
    assert "No such file" in call("restore", file.with_name("missing"), status=2).err
    for newer in ({"schemas": {"ledger": 999}}, {"schemas": {"billing": 1}}, {"format": 2}):
        other.write_bytes(whole)
        rewrite(other, "apportion.json", lambda text, newer=newer: json.dumps(json.loads(text) | newer))
        assert "from a newer release" in call("restore", other, status=2).err
    assert not list(home.iterdir())


def test_a_backup_that_fails_leaves_the_earlier_one(file, call, monkeypatch, tmp_path_factory):
    failing = tmp_path_factory.mktemp("bin") / "pg_dump"
    failing.write_text("#!/bin/sh\necho half; echo server closed the connection >&2; exit 1\n")
    failing.chmod(0o700)
    monkeypatch.setattr(programs, "postgres_client", lambda *_: failing)
    earlier = file.read_bytes()
    assert "server closed" in call("backup", file, status=1).err
    assert (file.read_bytes(), list(file.parent.iterdir())) == (earlier, [file])
    assert "cannot write" in call("backup", file.parent / "missing" / "x", status=2).err


def test_a_backup_needs_a_cluster_and_a_plain_file(database_url, call, tmp_path, home, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    for place in (tmp_path, tmp_path / "pipe", "-"):
        assert "plain file" in call("backup", place, status=2).err
    assert "has no cluster" in call("backup", tmp_path / "x", status=2).err
    monkeypatch.delenv(DATABASE_URL_VARIABLE)
    assert "has no database" in call("backup", tmp_path / "x", status=3).err
    assert not list(home.iterdir())


def test_what_is_committed_during_a_backup_is_in_neither_schema_of_it(file, call, monkeypatch):
    running = PgTools.running

    @asynccontextmanager
    async def overtaken(*arguments, **options):
        async with database.connect("ledger") as connection:
            await connection.execute("UPDATE leader SET serial = -1; UPDATE registry.push SET version = -1")
        async with running(*arguments, **options) as process:
            yield process

    with monkeypatch.context() as patch:
        patch.setattr(PgTools, "running", overtaken)
        call("backup", file)
    call("restore", file, "--replace")
    assert sql("SELECT serial > 0 AND version = 0 FROM leader, registry.push") == [True]


@pytest.mark.parametrize("form", ["postgres://{0}:{1}@{2}{3}", "postgresql://{2}{3}?user={0}&password={1}"])
def test_no_password_is_on_a_command_line(file, database_url, call, monkeypatch, form):
    url, commands, start = urlsplit(database_url), [], asyncio.create_subprocess_exec
    user, password = f"user_{url.path[1:]}", "s3cret @:/?&=%+é"
    sql(f"CREATE USER {user} PASSWORD '{password}' IN ROLE {url.username}")
    address = url.netloc.partition("@")[2]
    monkeypatch.setenv(DATABASE_URL_VARIABLE, form.format(user, quote(password, safe=""), address, url.path))
    monkeypatch.setattr(
        asyncio, "create_subprocess_exec", lambda *it, **more: commands.append(it) or start(*it, **more)
    )
    said = call("backup", file), call("restore", file, "--replace")
    assert (len(commands), "s3cret" in f"{commands}{said}") == (3, False)
