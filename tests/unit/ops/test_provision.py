import shutil

import pytest

from apportion_ops.auth import credentials

NATS = "--nats", "nats://nats:4222"


def secrets(folder):
    return {str(it.relative_to(folder)): it.read_text() for it in folder.glob("*/*") if it.suffix != ".conf"}


@pytest.fixture
def folder(call, tmp_path, monkeypatch):
    call("provision", tmp_path / "homes", *NATS)
    monkeypatch.setenv("APPORTION_HOME", str(tmp_path / "homes" / "admin"))
    return tmp_path / "homes"


def test_others_on_the_machine_cannot_read_it(folder):
    assert not folder.stat().st_mode & 0o077
    assert {it.parent.name for it in folder.glob("*/*") if it.stat().st_mode & 0o077 and it.stat().st_size} == {
        "postgres",
        "grafana",
    }


def test_a_second_run_keeps_every_secret_and_what_was_issued(call, folder):
    assert "once your NATS server includes" in call("credential", "issue", "alice", "--role", "viewer").err
    before = secrets(folder)
    call("provision", folder, *NATS)
    assert secrets(folder) == before
    assert "viewer~alice" in (folder / "nats" / "nats-users.conf").read_text()


def test_a_credential_that_is_revoked_or_lost_is_replaced(call, folder):
    before = secrets(folder)
    call("credential", "revoke", "placement")
    shutil.rmtree(folder / "agent")
    call("provision", folder, *NATS)
    changed = {name for name, text in secrets(folder).items() if text != before[name]}
    assert changed == {"placement/nats.url", "agent/nats.url", "admin/credentials.json"}
    assert len(credentials.load(folder / "admin")) == 7


def test_the_services_follow_the_admin_to_other_servers(call, folder):
    before, url = secrets(folder), "postgresql://me:pw@db.example/mine?sslmode=verify-full"
    (folder / "admin" / "database.url").write_text(f"\ufeff{url}\r\n")
    call("provision", folder, "--nats", " TLS://bus.example:4333 ")
    after = secrets(folder)
    assert after["ledger/database.url"] == after["registry/database.url"] == after["admin/database.url"] == f"{url}\n"
    moved = before["ledger/nats.url"].replace("nats://", "tls://").replace("nats:4222", "bus.example:4333")
    assert after["ledger/nats.url"] == moved


@pytest.mark.parametrize(
    "options",
    [
        ["--nats", "nats:4222"],
        ["--nats", "nats://me:s3cret@nats:4222"],
        [*NATS, "--admin-nats", ""],
        [*NATS, "--postgres", "postgresql://me:s3cret@db/mine"],
        [*NATS, "--node", "a b"],
        [*NATS, "--node", "ledger"],
        [*NATS, "--node", "Owner"],
    ],
)
def test_bad_input_changes_nothing(call, tmp_path, options):
    assert "s3cret" not in call("provision", tmp_path / "homes", *options, status=2).err
    assert not (tmp_path / "homes").exists()
