"""Each role tries what it must not do, against a real server. The tables here do not come from the code."""

import asyncio
import json
from contextlib import asynccontextmanager

import msgspec
import pytest

from apportion import subjects
from apportion.callers import ROLES, Caller, as_user
from apportion.client import Client
from apportion.cluster import Cluster, Job, Node, Queue
from apportion.errors import BadInputError, ForbiddenError
from apportion.wire import transport
from apportion.wire.connection import NatsConnection
from apportion_engine import Decision, Victim
from apportion_protocol import credential_messages, internal, log_messages, roles
from apportion_protocol.audit_messages import Reading, Readings
from apportion_protocol.bodies import encode
from apportion_protocol.log_messages import LeaseRequest, Plan
from apportion_protocol.node_messages import Heartbeat, Offer, Report, Sync
from tests.e2e.access.conftest import NODE, SECRET
from tests.support.waiting import eventually

PEOPLE, PROPOSERS = {"admin", "submitter", "viewer"}, {"placement", "preemption"}
MAY_ASK = {
    **dict.fromkeys((subjects.JOBS, subjects.QUEUES, subjects.NODES, subjects.HISTORY, subjects.SNAPSHOT), PEOPLE),
    **dict.fromkeys(
        (subjects.EVENTS, subjects.ACTIONS, internal.EVICTIONS, internal.WINDOW, internal.UTILISATION), PEOPLE
    ),
    **dict.fromkeys((subjects.RESERVATIONS, subjects.USAGE, subjects.SCRIPT_JOB, internal.ATTEMPTS), PEOPLE),
    **dict.fromkeys((subjects.SUBMIT, subjects.APPLY, subjects.CANCEL, subjects.DELETE), PEOPLE - {"viewer"}),
    **dict.fromkeys((subjects.CORDON, subjects.DRAIN, subjects.UNCORDON, subjects.DELETE_NODES), frozenset(["admin"])),
    **dict.fromkeys((internal.OFFER, internal.HEARTBEAT, internal.READINGS, internal.SYNC), ("agent", "simulator")),
    **dict.fromkeys((internal.LEDGER_CHECKUP, internal.REGISTRY_CHECKUP), PEOPLE | {"agent", "simulator"}),
    **dict.fromkeys((log_messages.ASK_HEADS, log_messages.FETCH), PEOPLE | PROPOSERS),
    **dict.fromkeys((log_messages.LEASE, log_messages.PROPOSE), PROPOSERS),
    **dict.fromkeys((credential_messages.ISSUE, credential_messages.REVOKE, credential_messages.LIST), ("admin",)),
    subjects.OUTPUT_FILES: PEOPLE - {"viewer"},
    subjects.ENTER: PEOPLE - {"viewer"},
    subjects.logs(NODE): {"admin", "submitter", "ledger"},
    **dict.fromkeys((internal.NODE_FACTS, internal.SHARD_TIMERS), ("registry",)),
}
MAY_PUBLISH = {
    subjects.INBOX: (),
    f"$JS.API.STREAM.DELETE.{subjects.EVENTS_STREAM}": (),
    f"$JS.API.STREAM.PURGE.{subjects.EVENTS_STREAM}": (),
    f"$JS.API.CONSUMER.CREATE.{subjects.EVENTS_STREAM}.spy": ("ledger",),
    f"$JS.ACK.{subjects.INBOX_STREAM}.none.1.2.3.4.5": ("ledger",),
    f"$JS.ACK._.Hash1234.{subjects.INBOX_STREAM}.none.1.2.3.4.5": ("ledger",),
    f"$JS.ACK.hub.Hash1234.{subjects.INBOX_STREAM}.none.1.2.3.4.5.more": ("ledger",),
    "$JS.ACK.hub.Hash1234.ANOTHER.none.1.2.3.4.5": (),
    subjects.events("speech", "theirs"): ("ledger",),
    log_messages.log("default"): ("ledger",),
    log_messages.HEADS: ("ledger",),
    internal.nudge(NODE): ("ledger",),
    internal.admit(NODE): ("ledger",),
    **dict.fromkeys(subjects.stream(NODE, "admin~another", "1"), ()),
    internal.blocked("default"): ("placement",),
    subjects.takeover("ledger"): ("ledger",),
    "_INBOX.another.reply": ("ledger", "registry"),
    as_user("admin~another", subjects.CANCEL): (),
    **{it: ("ledger",) * (it == subjects.logs(NODE)) for it in MAY_ASK},
}
MAY_SUBSCRIBE = {
    ">": (),
    "_INBOX.>": (),
    "_INBOX.admin~another.>": (),
    "apportion.as.>": (),
    subjects.SUBMIT: ("ledger",),
    as_user("*", subjects.SUBMIT): ("ledger",),
    as_user("*", credential_messages.ISSUE): (),
    as_user("*", internal.SYNC): ("ledger",),
    as_user("*", internal.OFFER): ("registry",),
    subjects.logs(NODE): ("ledger",),
    internal.nudge(NODE): (),
    internal.admit(NODE): (),
    **dict.fromkeys(subjects.stream(NODE, "admin~another", "1"), ()),
    log_messages.log("default"): PROPOSERS,
    subjects.ALL_EVENTS: PEOPLE,
}


@asynccontextmanager
async def connected_with_errors(url):
    connection, errors = NatsConnection(), []

    async def note(error):
        errors.append(str(error))

    await connection.open(url, note)
    try:
        yield connection, errors
    finally:
        await connection.close()


async def settle(connection):
    await connection.flush()
    await connection.flush()


async def refusal(url, subject, message):
    async with transport.connected(url) as connection:
        with pytest.raises(ForbiddenError, match="not allowed") as refused:
            await transport.request(connection, subject, encode(message))
    return str(refused.value)


@pytest.fixture
async def owner(guarded, issue):
    """Whatever a test has tried, the other queue's job still runs as it did."""
    async with Client.connect() as client:
        await eventually(lambda: running(client))
        before = await attempts(client)
        yield client
        assert await attempts(client) == before


async def attempts(client):
    """Without what they have used, which grows."""
    measures = {"cpu_seconds", "peak_memory", "gpu_utilisation"}
    return [it.model_dump(exclude=measures) for it in await client.history(job="theirs")]


async def running(client):
    return (await client.job("theirs")).state == "running"


@pytest.mark.parametrize("role", ROLES)
async def test_requests_beyond_the_role_are_refused_by_name(issue, owner, role):
    async with transport.connected(issue(role)) as connection:
        for subject, allowed in MAY_ASK.items():
            with pytest.raises(BadInputError) as refused:  # The body is nonsense, so nothing is done either way.
                await transport.request(connection, subject, b"\xc1")
            denied = f"not allowed: a-{role} has the role {role}, and may not send to {subject}"
            assert (str(refused.value) == denied) == (role not in allowed), subject


@pytest.mark.parametrize("role", ROLES)
async def test_the_server_refuses_other_subjects(issue, owner, role):
    async with connected_with_errors(issue(role)) as (connection, errors):
        publish, subscribe = (
            [it for it, who in table.items() if role not in who] for table in (MAY_PUBLISH, MAY_SUBSCRIBE)
        )
        for subject in publish:
            await connection.publish(subject, b'{"jobs": ["theirs"]}')
        for subject in subscribe:
            await connection.subscribe(subject)
        await settle(connection)
    assert errors == [
        *(f'nats: permissions violation for publish to "{it.lower()}"' for it in publish),
        *(f'nats: permissions violation for subscription to "{it.lower()}"' for it in subscribe),
    ]


@pytest.mark.parametrize("role", sorted(set(ROLES) - {"ledger"}))  # It has no subject of its own to ask on.
async def test_a_forged_reply_subject_gets_nothing_and_the_caller_is_told(guarded, issue, owner, role):
    subject = next(it for it, allowed in MAY_ASK.items() if role in allowed)
    purge = f"$JS.API.STREAM.PURGE.{subjects.EVENTS_STREAM}"
    async with (
        connected_with_errors(issue(role)) as (connection, _),
        connected_with_errors(guarded.nats_url) as (watcher, _),
    ):
        own = connection.caller.inbox
        forged = [subjects.CANCEL, as_user("admin~another", subjects.CANCEL), purge, "_INBOX.another.1", f"{own}x.1"]
        seen, replies = [await watcher.subscribe(it) for it in forged], await connection.subscribe(f"{own}.refused")
        await settle(watcher)
        for reply in forged:
            await connection.publish(connection.caller.subject(subject), b"", reply)
            error = json.loads((await replies.next_msg(30)).data)["error"]
            assert error["code"] == "forbidden"
            assert f"may not have replies sent to {reply!r}" in error["message"]
        await settle(watcher)
        assert not any(it.pending_msgs for it in seen)


@pytest.mark.parametrize(
    ("ending", "headers"),
    [(b"\xff", b""), (b"a\x0cb\x0cc", b""), (b"a", b"NATS/1.0"), (b"a", b"NATS/1.0 \xff\xff\xff\r\n\r\n")],
)
async def test_a_message_that_nats_py_cannot_read_leaves_the_ledger_connected(issue, owner, ending, headers):
    async with transport.connected(issue("viewer")) as connection:
        start = f"{connection.caller.subject(subjects.QUEUES)} {connection.caller.inbox}.".encode() + ending
        sizes = b"%d %d" % (len(headers), len(headers))
        await connection._send_command(b"HPUB %b %b\r\n%b\r\n" % (start, sizes, headers))
        assert b"speech" in await transport.request(connection, subjects.QUEUES, b"", timeout_s=5)


async def test_the_owner_s_programs_may_have_any_inbox_prefix(guarded, owner):
    async with transport.connected(guarded.nats_url) as connection:
        replies = await connection.subscribe("my-program.replies")
        for subject, body in (subjects.QUEUES, b""), (subjects.UNCORDON, json.dumps({"nodes": [NODE]}).encode()):
            await connection.publish(subject, body, replies.subject)
            assert not (await replies.next_msg(30)).headers


@pytest.mark.parametrize("role", ["ledger", "registry"])
async def test_the_leaders_that_up_starts_cannot_give_commands(guarded, owner, role):
    commands = [subjects.CANCEL, subjects.INBOX, as_user("admin~another", subjects.CANCEL), internal.NODE_FACTS]
    async with connected_with_errors(guarded.child(role).environ()["APPORTION_NATS_URL"]) as (connection, errors):
        for subject in commands:
            await connection.publish(subject, b'{"jobs": ["theirs"]}')
        await settle(connection)
    assert errors == [f'nats: permissions violation for publish to "{it.lower()}"' for it in commands]


async def test_a_command_with_a_forged_reply_subject_is_not_carried_out(issue, owner):
    async with connected_with_errors(issue("admin")) as (connection, _):
        replies = await connection.subscribe(f"{connection.caller.inbox}.refused")
        await connection.publish(
            connection.caller.subject(subjects.CANCEL), b'{"jobs": ["theirs"]}', "_INBOX.another.1"
        )
        assert b"forbidden" in (await replies.next_msg(30)).data


@pytest.mark.parametrize("role", ROLES)
def test_no_role_can_grant_itself_a_reply_permission(role):
    def overlap(one, other):
        pairs = list(zip(one.split("."), other.split("."), strict=False))
        same_length = one.count(".") == other.count(".") or ">" in pairs[-1]
        return same_length and all(a == b or {a, b} & {"*", ">"} for a, b in pairs)

    allowed = roles.permissions(Caller(role, "x"))
    assert not allowed.answers or not any(overlap(a, b) for a in allowed.publish for b in allowed.subscribe)


async def test_the_services_refuse_too_where_the_server_would_not(guarded, owner):
    async with transport.connected(guarded.nats_url) as connection:
        replies = await connection.subscribe("_INBOX.viewer~v.1")
        await connection.publish(as_user("viewer~v", subjects.CANCEL), b'{"jobs": ["theirs"]}', "_INBOX.viewer~v.1")
        assert b"v has the role viewer, and may not send to apportion.v1.cancel" in (await replies.next_msg(30)).data


async def test_a_submitter_cannot_touch_or_read_another_queue(issue, owner):
    [attempt] = await owner.history(job="theirs")
    mine, other = Job(name="mine", queue="detect"), Job(name="other", queue="speech")
    async with Client.connect(issue("submitter")) as client:
        for action, attempted in {
            "submit to queue 'speech'; it is for vision": client.submit([mine, other]),
            "submit to queue 'speech'": client.apply(Cluster(jobs=[other])),
            "cancel the jobs of queue 'speech'": client.cancel(["theirs"]),
            "delete the jobs of queue 'speech'": client.delete(jobs=["theirs"]),
            "read the logs of queue 'speech'": client.logs(attempt),
            "change shards or queues": client.apply(Cluster(queues=[Queue(name="speech", parent="vision")])),
            "delete queues": client.delete(queues=["detect"]),
        }.items():
            with pytest.raises(ForbiddenError, match=f"a-submitter has the role submitter, and may not {action}"):
                await attempted
        with pytest.raises(BadInputError, match="its queue differs"):
            await client.submit([Job(name="theirs", queue="detect", env={"TOKEN": "a guess"})])
        assert not await client.jobs(["mine", "other"])
        seen = await client.snapshot(), await client.jobs(), await client.history(), await client.actions()
        assert "theirs" in repr(seen)
        assert SECRET not in repr(seen)
        assert "sleep 600" not in repr(seen)
    assert SECRET in repr(await owner.snapshot())


async def test_a_key_belongs_to_its_caller(guarded, issue, owner):
    for name in ("first", "second"):
        body = json.dumps({"key": "k", "jobs": [{"name": name, "queue": "detect", "resources": {"gpu": 9}}]})
        async with transport.connected(issue("submitter", name)) as connection:
            for _ in range(2):
                assert b"created" in await transport.request(connection, subjects.SUBMIT, body.encode())


@pytest.mark.parametrize("role", ["agent", "simulator"])
async def test_an_agent_speaks_only_for_its_own_nodes(guarded, issue, owner, role):
    url, victim = issue(role), (guarded.home / "agent" / NODE / "id").read_text()
    [attempt], simulated = await owner.history(job="theirs"), role == "simulator"
    own = Node(name=f"a-{role}")
    for subject, message in [
        (internal.OFFER, Offer(agent="new", nodes=[Node(name=NODE)], simulated=simulated)),
        (internal.OFFER, Offer(agent="new", nodes=[own, Node(name=NODE)], simulated=simulated)),
        (internal.OFFER, Offer(agent=victim, nodes=[own], simulated=simulated)),
        (internal.OFFER, Offer(agent=victim, nodes=[], simulated=simulated)),
        (internal.HEARTBEAT, Heartbeat(agent=victim, leaving=True)),
        (internal.READINGS, Readings(victim, [Reading("speech", "theirs", 1000, 0)])),
        (internal.SYNC, Sync(victim)),
        (internal.SYNC, Sync(victim, None, [Report(attempt.id, "exited", 0)])),
    ]:
        assert f"may not speak for the real node {NODE!r}" in await refusal(url, subject, message)
    assert "may not speak for" in await refusal(
        url, internal.OFFER, Offer(agent="new", nodes=[own], simulated=not simulated)
    )
    async with transport.connected(url) as connection:
        reply = await transport.request(
            connection, internal.SYNC, encode(Sync("new", None, [Report(attempt.id, "lost")]))
        )
    assert msgspec.msgpack.decode(reply)["nodes"] == {}
    assert {node.name: node.state for node in await owner.nodes()}[NODE] == "ready"


async def test_a_proposer_cannot_act_as_the_other_service(issue, owner):
    url, eviction = issue("placement"), Decision("reclaim", 1, (), (Victim(2, ((0, NODE),)),))
    placing, preempting = LeaseRequest("default", "placement", "x"), LeaseRequest("default", "preemption", "x")
    assert "propose to stop jobs" in await refusal(url, log_messages.PROPOSE, Plan(placing, [eviction]))
    assert "act as preemption" in await refusal(url, log_messages.PROPOSE, Plan(preempting, []))
    assert "act as placement" in await refusal(issue("preemption"), log_messages.LEASE, placing)


async def test_the_history_says_who_did_what(issue, owner):
    async with Client.connect(issue("submitter", "team")) as team, Client.connect(issue("admin", "ops")) as ops:
        await team.submit([Job(name="told", queue="detect", command=["sleep", "600"], grace_period=0)])
        await eventually(lambda: team.history(job="told"))
        await asyncio.gather(ops.cordon([NODE]), ops.cancel(["told"]))
        await ops.uncordon([NODE])
        assert (await ops.wait("told")).submitted_by == (await ops.history(job="told"))[0].submitted_by == "team"
        await owner.delete(jobs=["told"])
        done = [(it.by, it.effect) for it in await team.actions(name="told")]
        assert done == [("team", "created"), ("ops", "cancelled"), ("owner", "deleted")]
        assert [it.effect for it in await team.actions(by="ops", name=NODE)] == ["cordoned", "uncordoned"]
