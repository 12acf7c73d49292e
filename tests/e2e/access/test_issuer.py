"""An admin's credential on another machine, logins, and credentials that expire."""

import asyncio
import io
import json
import os
import pwd
import stat
import sys
import time

import pytest

from apportion import subjects
from apportion.callers import Caller
from apportion.client import Client
from apportion.errors import BadInputError, ForbiddenError, UnavailableError
from apportion.home import login_file
from apportion.wire import transport
from apportion_ops import issuing
from apportion_ops.auth import credentials
from apportion_ops.servers.nats_server import NatsServer
from apportion_protocol.credential_messages import ISSUE, Issue
from tests.support.waiting import eventually


def listed(call):
    return {it["name"]: it for it in json.loads(call("credential", "list", "-o", "json").out)}


def test_an_admin_issues_lists_and_revokes_from_another_machine(guarded, issue, elsewhere, call, tmp_path):
    admin = issue("admin", "ops")
    with elsewhere(admin):
        words = "credential issue ann --role submitter -q vision --user no.such-account --lead --expires 90d"
        issued = call(*words.split())
        assert "has no account 'no.such-account'" in issued.err
        assert issued.out.strip().partition("@")[2] == admin.partition("@")[2]
        ann = listed(call)["ann"]
        assert ann.keys() == {"name", "role", "queues", "user", "lead", "expiresAt", "issuedAt", "issuedBy"}
        assert (ann["user"], ann["lead"], ann["issuedBy"]) == ("no.such-account", True, "ops")
        [row] = [it.split() for it in call("credential", "list").out.splitlines() if it.startswith("ann ")]
        assert row[:5] == ["ann", "submitter", "vision", "no.such-account", "yes"]
        with elsewhere(issued.out):
            assert "speech" in call("get", "queues").out
        assert "already has a credential" in call(*words.split(), status=2).err
        assert call("credential", "revoke", "ann").out == "credential ann revoked\n"
        with elsewhere(issued.out):
            assert "has been revoked" in call("get", "queues", status=3).err
    assert not (tmp_path / "no-home").exists()
    lines = [it.split()[1:4] for it in (guarded.home / credentials.LOG_FILE).read_text().splitlines()]
    assert lines[-3:] == [["owner", "issued", "ops"], ["ops", "issued", "ann"], ["ops", "revoked", "ann"]]


def test_the_home_of_another_cluster_does_not_take_an_admins_commands(issue, elsewhere, call, nats_server, monkeypatch):
    (nats_server.home / "nats.url").write_text(nats_server.url)
    with elsewhere(issue("admin")), monkeypatch.context() as patch:
        patch.setenv("APPORTION_HOME", str(nats_server.home))
        call("credential", "issue", "from-a-laptop", "--role", "viewer")
    assert "from-a-laptop" in listed(call)
    assert not credentials.load(nats_server.home)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((f"issue x --role {it}", "only the owner may") for it in ("ledger", "registry", "placement", "preemption")),
        ("issue owner --role viewer", "choose another name"),
        ("issue x --role admin", "outlasts its own; give --expires 20"),
        ("issue x --role admin --expires 31d", "outlasts its own"),
        ("revoke a-viewer a-placement", "'a-placement', a service's credential"),
        ("revoke a-viewer intern", "may not revoke itself"),
        ("revoke a-veiwer", "did you mean 'a-viewer'"),
    ],
)
def test_what_an_admin_may_not_do(guarded, issue, elsewhere, call, line, message):
    issue("viewer"), issue("placement")
    admin, before = issue("admin", "intern", options=["--expires", "30d"]), listed(call)
    with elsewhere(admin):
        assert message in call("credential", *line.split(), status=2).err
    assert listed(call) == before


def test_an_admin_gets_no_jobs_as_the_account_that_owns_the_home(home):
    (home / NatsServer.name).mkdir()
    if not os.geteuid():
        os.chown(home, pwd.getpwnam("nobody").pw_uid, -1)
    credentials.issue(home, admin := Caller("admin", "ops"))
    wanted = Issue(name="x", role="submitter", queues=["q"], user=home.owner())
    with pytest.raises(ForbiddenError, match="could read the owner's credential"):
        issuing.issue(admin, wanted)
    with pytest.raises(ForbiddenError, match="has been revoked"):  # As when an outside NATS has not reloaded yet.
        issuing.issue(Caller("admin", "gone"), Issue(name="x", role="viewer"))
    assert [it.name for it in credentials.load(home)] == ["ops"]


@pytest.mark.parametrize(
    "fields", [{"user": "root"}, {"name": "x~+user=root"}, {"queues": ["+lead"]}, {"issuedBy": "owner"}], ids=str
)
async def test_the_issuer_checks_a_request_that_no_command_made(issue, fields):
    body = json.dumps({"name": "x", "role": "submitter", "queues": ["vision"]} | fields).encode()
    async with transport.connected(issue("admin")) as connection:
        with pytest.raises(BadInputError, match=next(iter(fields))):
            await transport.request(connection, ISSUE, body)


def test_an_admin_is_told_if_nothing_serves_credentials(nats_server, call, monkeypatch):
    nats_server.set_components([admin := Caller("admin", "ops")])
    monkeypatch.setenv("APPORTION_NATS_URL", nats_server.url_of(admin))
    assert "start `apportion credential serve`" in call("credential", "list", status=3).err
    assert "needs the owner's address" in call("credential", "serve", status=2).err


async def test_an_expired_credential_loses_its_connection_and_its_name_is_free(guarded, issue, call):
    url = issue("viewer", "guest", options=["--expires", "4s"])
    async with transport.connected(url) as link:
        await eventually(lambda: not link.is_connected)
        assert link.caller.has_expired(time.time())
        with pytest.raises(UnavailableError, match="guest expired at"):
            await Client(link, retry_s=0).queues()
    with pytest.raises(UnavailableError, match="guest expired at"):
        async with Client.connect(url):
            pass
    assert "(expired)" in (await asyncio.to_thread(call, "credential", "list")).out
    del guarded.urls["guest"]
    async with Client.connect(issue("viewer", "guest")) as renewed:
        assert await renewed.queues()


async def test_the_services_refuse_an_expired_credential_that_nats_lets_in(guarded):
    late = Caller("admin", "late", expires_s=1_000_000_000)
    async with transport.connected(guarded.nats_url) as connection:
        replies = await connection.subscribe(f"{late.inbox}.1")
        for subject in subjects.QUEUES, subjects.CORDON, ISSUE:
            await connection.publish(late.subject(subject), b"", replies.subject)
            assert b"late expired at 2001-09-09T01:46:40Z" in (await replies.next_msg(30)).data


def test_a_login_is_checked_kept_found_and_removed(issue, elsewhere, call, monkeypatch):
    admin, person = issue("admin"), issue("submitter", "bob", options=["--user", "bob"])
    with elsewhere():
        assert "apportion login" in call("get", "queues", status=3).err
        assert "as a-admin (admin)" in call("login", admin).out
        assert "bob" in listed(call)
        for wrong, status in (admin.replace("@", "0@"), 3), ("http://a", 2), (" ", 2):
            call("login", wrong, status=status)
            assert login_file().read_text() == f"{admin}\n"
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f'"{person}"\r\n'.encode("utf-16"))))
        logged_in = call("login")
        assert ("as bob (submitter in vision; jobs run as bob)" in logged_in.out, logged_in.err) == (True, "")
        assert [stat.S_IMODE(it.stat().st_mode) for it in (login_file(), login_file().parent)] == [0o600, 0o700]
        assert "bob has the role submitter" in call("cordon", "own.node", status=2).err
        assert "speech" in call("explain", "queue", "speech").out
        assert "bob" in call("doctor", "cluster", "-o", "json").out
    assert "nats.url, which comes first" in call("login", person).err
    assert "logged out" in call("logout").out
    assert call("logout").out == "not logged in\n"
    with elsewhere():
        call("get", "queues", status=3)
