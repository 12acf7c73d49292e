"""Who may enter a job, with personal credentials and real accounts, and what NATS keeps from everyone else."""

import asyncio
import json
import time

import pytest

from apportion import subjects
from apportion.callers import Caller
from apportion.client import Client
from apportion.cluster import Job
from apportion.errors import ApportionError, ForbiddenError, UnavailableError
from apportion.wire import transport
from apportion.wire.connection import NatsConnection
from apportion_protocol import roles
from tests.e2e.access.conftest import NODE
from tests.support.unix_accounts import unix_accounts
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def people():
    with unix_accounts() as add:
        yield add("ann", groups=["lab"]), add("bob")


@pytest.fixture
async def ann(issue, people):
    """Her client. Her job `hers` runs."""
    async with Client.connect(issue("submitter", "ann", options=["--user", people[0].name])) as client:
        job = Job(name="hers", queue="detect", command=["sleep", "600"], ports=["web"], workdir=str(people[0].home))
        await client.submit(job)

        async def is_running():
            return (await client.job(job)).state == "running"

        await eventually(is_running)
        yield client


async def test_a_command_runs_as_the_person_and_is_recorded(ann, issue, people):
    look = ["sh", "-c", 'echo $(id -un) $(id -Gn) $HOME $PWD $(stat -c %U "$(tty)")']
    account = people[0]
    expected = [account.name, account.name, *account.groups, str(account.home), str(account.home), account.name]
    lead = issue("submitter", "lead", options=["--user", people[1].name, "--lead"])
    for url in (issue("submitter", "ann"), lead, issue("admin")):
        async with Client.connect(url) as client, client.enter("hers", look, tty=True) as process:
            assert (await process.communicate()).stdout.decode().split() == expected
    entered = [it.by for it in await ann.actions(name="hers") if it.effect == "entered"]
    assert entered[-3:] == ["ann", "lead", "a-admin"]


async def test_nobody_else_enters_it_or_reaches_its_port(ann, issue, people):
    for url, cause in [
        (issue("submitter", "bob", options=["--user", people[1].name]), f"the job belongs to {people[0].name}"),
        (issue("submitter", "team"), "so the shared credential team may not"),
        (issue("submitter", "speech", "speech"), "it is for speech"),
        (issue("viewer"), "may not send to apportion.v1.enter"),
        (issue("agent"), "may not send to apportion.v1.enter"),
    ]:
        async with Client.connect(url) as client:
            for way in (client.enter("hers", ["true"]), client.enter("hers"), client.forward("hers", "web")):
                with pytest.raises(ForbiddenError, match=cause):
                    async with way:
                        pass


async def test_a_shared_credential_enters_its_queue_s_own_jobs(issue):
    async with Client.connect(issue("submitter", "team")) as team:
        await team.submit(Job(name="ours", queue="detect", command=["sleep", "600"], grace_period=0))

        async def is_running():
            return (await team.job("ours")).state == "running"

        await eventually(is_running)
        assert (await team.exec("ours", ["id", "-un"])).stdout == b"queue-detect\n"
        await team.cancel("ours")


async def test_only_an_admin_enters_a_job_that_shares_its_user_with_the_owner_s_others(issue):
    async with Client.connect(issue("submitter", "speech", "speech")) as team:
        with pytest.raises(ForbiddenError, match="only an admin may enter it"):
            await team.exec("theirs", ["true"])
    async with Client.connect(issue("admin")) as admin:
        assert (await admin.exec("theirs", ["id", "-un"])).stdout == b"nobody\n"


async def test_nats_keeps_a_stream_from_everyone_else(guarded, ann, issue, people):
    other_agent = issue("agent").replace("agent~", roles.stream_user("agent~"))
    own_agent, registry = (guarded.child(it).environ()["APPORTION_NATS_URL"] for it in ("agent", "registry"))
    others = [issue(role) for role in ("viewer", "submitter", "admin", "agent", "simulator")]
    async with transport.connected(issue("submitter", "ann")) as hers:
        way = json.loads(await transport.request(hers, subjects.ENTER, b'{"job": "hers", "command": ["cat"]}'))
    for url in (*others, other_agent, own_agent, registry):
        connection, errors = NatsConnection(), []

        async def note(error, errors=errors):
            errors.append(str(error))

        await connection.open(url, note)
        for subject in (way["sendTo"], way["receiveFrom"]):
            await connection.publish(subject, b"x")
            await connection.subscribe(subject)
        await connection.subscribe(f"{subjects.PREFIX}.streams.>")
        await connection.flush()
        await connection.flush()
        await connection.close()
        assert ["permissions violation" in it for it in errors] == [True] * 5, url.split(":")[1]


def test_what_hears_from_clients_cannot_answer_their_reply_subjects():
    agent = Caller("agent", NODE)
    assert not roles.stream_permissions(agent).answers
    assert not any(".streams." in it for it in roles.permissions(agent).subscribe)


async def test_a_revoked_or_expired_credential_loses_its_stream(guarded, ann, issue, people):
    async def is_cut_off(url, kind, cause, meanwhile=None):
        async with Client.connect(url) as client, client.enter("hers", ["cat"], stdin=True) as process:
            await process.write(b"hi")
            assert await process.read() == ("stdout", b"hi")
            if meanwhile:
                await asyncio.to_thread(guarded.cli, *meanwhile)
            with pytest.raises(kind, match=cause):
                await process.read()

    own = ["--user", people[0].name]
    revoked = issue("submitter", "laptop", options=own)
    expiring = issue(
        "submitter", "guest", options=[*own, "--expires", time.strftime("%FT%TZ", time.gmtime(time.time() + 6))]
    )
    await asyncio.gather(
        is_cut_off(revoked, UnavailableError, "revoked", ("credential", "revoke", "laptop")),
        is_cut_off(expiring, ApportionError, "expired"),
    )
