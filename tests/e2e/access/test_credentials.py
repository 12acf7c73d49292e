"""Issued credentials at work, as their holders would use them."""

import json
import os
import stat
from contextlib import aclosing, suppress

import psutil
import pytest

from apportion.callers import Caller
from apportion.client import Client
from apportion.cluster import Job
from apportion.errors import ApportionError, UnavailableError
from apportion.wire import transport
from apportion_ops.auth import nats_users
from apportion_ops.servers.nats_server import NatsServer
from tests.e2e.access.conftest import SECRET
from tests.support.waiting import eventually, wait_until


def test_a_submitter_runs_a_job_and_a_viewer_looks_on(issue, call, monkeypatch, tmp_path):
    submitter, viewer = issue("submitter"), issue("viewer")
    monkeypatch.setenv("APPORTION_HOME", str(tmp_path))
    monkeypatch.setenv("APPORTION_NATS_URL", submitter)
    assert call("run", "-q", "detect", "--name", "hi", "--", "sh", "-c", "echo hi; exit 5", status=5).out == "hi\n"
    assert "may not submit to queue 'speech'" in call("run", "-q", "speech", "true", status=2).err
    for url in submitter, viewer:
        monkeypatch.setenv("APPORTION_NATS_URL", url)
        for words in "issue x --role admin", "revoke a-viewer", "list":
            assert "may not issue or revoke" in call("credential", *words.split(), status=2).err
    wait_until(lambda: "failed" in call("events", "--job", "hi").out)
    for command in ("get jobs hi", "history --job hi", "actions hi"):
        assert "a-submitter" in call(*command.split()).out
    assert "speech" in call("audit", "--window", "1h").out + call("explain", "queue", "speech").out
    for command in ("logs hi", "cancel hi", "cordon own.node"):
        assert "a-viewer has the role viewer, and may not" in call(*command.split(), status=2).err


async def test_a_viewer_follows_events(issue):
    async with Client.connect(issue("viewer")) as viewer, Client.connect() as owner:
        await owner.submit([Job(name="followed", queue="detect", resources={"gpu": 9})])
        async with aclosing(viewer.events(job="followed", follow=True)) as events:
            assert (await anext(events)).kind == "submitted"
            await owner.cancel(["followed"])
            assert (await anext(events)).kind == "cancelled"


def test_agents_work_with_issued_credentials(guarded, issue, call, monkeypatch):
    def start(url, *arguments):
        monkeypatch.setitem(guarded.environment, "APPORTION_NATS_URL", url)
        return guarded.spawn(*arguments)

    nodes = guarded.file({"nodes": [{"name": "made-up", "shard": "far", "resources": {"gpu": 1}}]})
    agent = "agent", "--config", guarded.agent_file(shard="far", labels={"kind": "real"}), "--name"
    started = [
        start(issue("simulator"), "agent", "--simulate", nodes),
        start(issue("agent", "far.node"), *agent, "far.node"),
        start(issue("agent", "far.node"), *agent, "not-mine"),
    ]
    real = {"name": "real", "command": ["echo", "far"], "require": {"kind": "real"}}
    jobs = [real, {"name": "fake", "resources": {"gpu": 1}, "duration": 0.01}]
    file = {"shards": [{"name": "far"}], "queues": [{"name": "far", "shard": "far"}]}
    call("apply", guarded.file(file | {"jobs": [it | {"queue": "far"} for it in jobs]}))
    call("wait", "real", "fake")
    assert call("logs", "real").out == "far\n"
    assert started[2].wait(60) == 2
    assert "may not speak for the real node 'not-mine'" in started[2].stderr.read()
    for process in started[:2]:
        process.terminate()
        assert "violation" not in process.communicate()[1]


@pytest.mark.skipif(os.geteuid() != 0, reason="only a root agent can run jobs as different users")
def test_a_submitter_s_job_cannot_reach_one_of_another_queue_on_its_node(guarded, issue, call, monkeypatch):
    pid = wait_until(lambda: call("logs", "theirs").out).split()[1]
    monkeypatch.setenv("APPORTION_NATS_URL", issue("submitter"))
    tries = f"cat /proc/{pid}/environ || ls /proc/{pid}/cwd/ || kill -0 {pid} || cat {guarded.home}/nats.url || exit 7"
    assert SECRET not in call("run", "-q", "detect", "--", "sh", "-c", tries, status=7).out


async def test_revoking_ends_the_connection_and_no_other(guarded, issue, call, caplog):
    url = issue("viewer", "leaver")
    async with transport.connected(url) as link, transport.connected(issue("viewer")) as other:
        assert "leaver" in call("credential", "list").out
        assert call("credential", "revoke", "leaver").out == "credential leaver revoked\n"
        await eventually(lambda: not link.is_connected)
        with pytest.raises(UnavailableError, match="has been revoked"):
            await Client(link, retry_s=0).queues()
        assert await Client(other).queues()
        assert other.stats["reconnects"] == 0
    assert "eof_received" not in caplog.text
    with pytest.raises(UnavailableError, match="has been revoked"):
        async with Client.connect(url):
            pass


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("issue a-viewer --role admin", "already has a credential"),
        ("issue Owner --role admin", "choose another name"),
        ("issue x --role submitter", "needs --queue"),
        ("issue x --role submitter -q ,", "needs --queue"),
        ("issue x --role viewer -q a", "no other role"),
        ("issue a~b --role viewer", "a name is made of"),
        ("issue x --role submitter -q >", "a name is made of"),
        (f"issue x --role submitter -q {','.join(f'{n:0200}' for n in range(5))}", "1,000 characters"),
        ("issue x --role submitter -q a --user Root", "no job runs as root"),
        ("issue x --role submitter -q a --user owner", "the cluster's owner"),
        ("issue x --role submitter -q a --user 0", "the name of a Unix account"),
        ("issue x --role submitter -q a --user=-rf", "the name of a Unix account"),
        ("issue x --role submitter -q a --user=", "a name is made of"),
        ("issue x --role submitter -q a --user ann~+lead", "a name is made of"),
        ("issue x --role submitter -q a,+user=ann", "a name is made of"),
        ("issue x --role viewer --user ann", "no other role runs jobs"),
        ("issue x --role submitter -q a --lead", "with --user"),
        ("issue x --role viewer --expires 90", "has no unit"),
        ("issue x --role viewer --expires 0s", "must be in the future"),
        ("issue x --role viewer --expires 2020-01-01T00:00Z", "must be in the future"),
        ("issue x --role viewer --expires 9999-12-31T23:59Z", "within 36500d"),
        ("issue x --role viewer --expires soon", "cannot read 'soon'"),
        ("issue x --role ledger --expires 1d", "cannot expire"),
        ("revoke a-viewer a-veiwer", "did you mean 'a-viewer'"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_changes_no_credential(guarded, issue, call, line, message):
    issue("viewer")
    before = (guarded.home / "credentials.json").read_text()
    assert message in call("credential", *line.split(), status=2).err
    assert (guarded.home / "credentials.json").read_text() == before


def test_a_revocation_that_nats_has_not_confirmed_can_be_repeated(guarded, issue, call, monkeypatch):
    def fail(*_):
        raise ApportionError("no word from NATS")

    issue("viewer", "lingers")
    with monkeypatch.context() as patch:
        patch.setattr(NatsServer, "_reload", fail)
        call("credential", "revoke", "lingers", status=1)
    assert "lingers" in call("credential", "list").out
    call("credential", "revoke", "lingers")


async def test_an_outside_server_takes_the_file_of_users(nats_server, home, call, monkeypatch):
    monkeypatch.setenv("APPORTION_NATS_URL", nats_server.url)
    issued = call("credential", "issue", "v", "--role", "viewer")
    assert str(home / nats_users.FILE) in issued.err
    users = (home / nats_users.FILE).read_text()
    nats_server.stop()
    monkeypatch.setattr(nats_server, "write_users", lambda: (nats_server.home / nats_users.FILE).write_text(users))
    nats_server.start()
    async with transport.connected(issued.out.strip()) as link:
        assert link.caller == Caller("viewer", "v")
    async with transport.connected(nats_server.url) as link:
        assert link.is_connected
    call("credential", "revoke", "v")
    assert json.loads((home / nats_users.FILE).read_text().removeprefix("authorization"))["users"]


def test_no_secret_is_in_logs_events_snapshots_or_process_lists(guarded, issue, call):
    passwords = [url.split(":")[2].split("@")[0] for url in (issue("viewer"), guarded.nats_url, guarded.database_url)]
    passwords.append(guarded.child("ledger").environ()["APPORTION_NATS_URL"].split(":")[2].split("@")[0])
    shown = [file.read_text() for file in (guarded.home / "logs").iterdir()] + [guarded.output]
    shown += [call(*it.split()).out for it in ("events -o json", "snapshot", "history -o json", "credential list")]
    for process in guarded.tree():
        with suppress(psutil.Error):
            shown += process.cmdline()
    assert not [secret for secret in (SECRET, *passwords) if secret in "".join(shown)]
    assert passwords[0] not in (guarded.home / "credentials.json").read_text()
    private = [guarded.home / it for it in ("credentials.json", nats_users.FILE)] + list(guarded.home.glob("tls/*"))
    assert {stat.S_IMODE(file.stat().st_mode) for file in private} == {0o600}
    assert "violation" not in "".join(file.read_text() for file in (guarded.home / "logs").glob("[!n]*"))


def test_a_snapshot_that_hides_secrets_changes_nothing_and_starts_no_job_without_them(issue, call, tmp_path):
    [theirs] = [it for it in json.loads(call("snapshot", "-o", "json").out)["jobs"] if it["name"] == "theirs"]
    (file := tmp_path / "jobs.json").write_text(json.dumps({"jobs": [theirs]}))
    assert call("apply", file).out == "job theirs unchanged\n"
    file.write_text(json.dumps({"jobs": [theirs | {"name": "copy"}]}))
    assert "--show-env" in call("apply", file, status=2).err
    assert SECRET in call("snapshot", "--show-env").out
