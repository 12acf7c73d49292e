"""`backup --credentials`, and what `restore` does with them."""

import json
import stat
import zipfile

import pytest

from apportion.callers import Caller
from apportion_ops.auth import credentials
from apportion_ops.auth.tls import Tls
from apportion_runtime import database
from tests.integration.stored.test_backup import REGISTRY, rewrite
from tests.support.up import Up


@pytest.fixture
async def registry_schema(database_url):
    async with database.lead("registry", REGISTRY):
        pass


@pytest.fixture
def file(registry_schema, call, home, tmp_path):
    credentials.issue(home, Caller("viewer", "early"))
    Tls.self_signed(home, "::1")
    file = tmp_path / "backup"
    assert "keep it as secret" in call("backup", "--credentials", file).err
    return file


def names(home):
    return [it.name for it in credentials.load(home)]


def test_an_address_that_was_issued_works_on_a_new_head(up, tmp_path_factory):
    options = "--no-agent", "--scoring", "cpu", "--tls"
    up.start(*options)
    up.apply({"queues": [{"name": "q"}]})
    address = up.cli("credential", "issue", "ann", "--role", "viewer").stdout.strip()
    up.cli("backup", "--credentials", file := up.folder / "backup")
    up.stop()
    with Up(tmp_path_factory.mktemp("new")) as new:
        assert "restored the credentials" in new.cli("restore", file).stderr
        new.start(*options)
        assert new.nats_url == up.nats_url
        new.environment["APPORTION_NATS_URL"] = address
        assert [it["name"] for it in new.json("get", "queues")] == ["q"]


def test_a_home_keeps_its_own_unless_told_otherwise(file, call, home):
    credentials.revoke(home, ("early",))
    assert "keeps its own credentials" in call("restore", file).err
    assert names(home) == []
    call("restore", file, "--credentials")
    assert names(home) == ["early"]


def test_a_new_home_gets_them_as_they_were_unless_told_otherwise(file, call, home, tmp_path, monkeypatch):
    monkeypatch.setenv("APPORTION_HOME", str(new := tmp_path / "new"))
    call("restore", file, "--no-credentials")
    assert names(new) == []
    listed = json.loads(call("restore", file, "-o", "json").out)["credentials"]
    assert listed == ["credentials.json", "tls/::1.key", "tls/::1.pem"]
    for name in listed:
        assert ((new / name).read_bytes(), stat.S_IMODE((new / name).stat().st_mode)) == (
            (home / name).read_bytes(),
            0o600,
        )


def test_a_restore_that_fails_leaves_the_credentials(file, call, home):
    credentials.revoke(home, ("early",))
    rewrite(file, "database.dump", lambda dump: dump[:-30])
    call("restore", file, "--credentials", status=1)
    assert names(home) == []


def test_no_other_file_of_an_archive_is_written(file, call, home):
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("home/tls/../nats.url", "other")
    rewrite(file, "apportion.json", lambda text: text.replace(b'"tls/::1.key"', b'"tls/../nats.url"'))
    call("restore", file, "--credentials")
    assert not (home / "nats.url").exists()


def test_a_plain_backup_has_none(file, call):
    call("backup", file)
    with zipfile.ZipFile(file) as archive:
        assert archive.namelist() == ["apportion.json", "database.dump"]
    assert "was made without --credentials" in call("restore", file, "--credentials", status=2).err


def test_the_flag_is_refused_where_it_would_not_do_what_it_says(file, call, home, tmp_path, monkeypatch):
    (home / "owner.password").touch()
    for command in ("backup", "restore"):
        assert "`provision` has spread the secrets" in call(command, file, "--credentials", status=2).err
    monkeypatch.setenv("APPORTION_HOME", str(tmp_path / "empty"))
    assert "has no credentials" in call("backup", file, "--credentials", status=2).err
