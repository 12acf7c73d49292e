"""Nonsense on every subject of a private cluster changes nothing and stops no service."""

import json
import socket

import msgspec
import nats

from apportion import subjects
from apportion_engine import Decision, Placement, State, Victim, changes
from apportion_protocol import internal, log_messages
from apportion_protocol.log_messages import (
    Entry,
    Fetch,
    Fetched,
    Head,
    Heads,
    LeaseReply,
    LeaseRequest,
    Plan,
    PlanResult,
)
from apportion_protocol.node_messages import Report, Sync
from tests.support.waiting import eventually, wait_until

NONSENSE = [b"\xff\xfe\x00", b"{", b"[]", b"7", b'{"jobs": 1}', b'{"surprise": 1}', b"[" * 100_000, b"\x91" * 100_000]
PUBLIC = [
    *(subjects.APPLY, subjects.SUBMIT, subjects.CANCEL, subjects.DELETE, subjects.DELETE_NODES),
    *(subjects.CORDON, subjects.UNCORDON, subjects.DRAIN),
    *(subjects.JOBS, subjects.QUEUES, subjects.NODES, subjects.HISTORY, subjects.SNAPSHOT),
    *(subjects.EVENTS, subjects.ACTIONS),
    subjects.logs(socket.gethostname()),
]
INTERNAL = [
    internal.OFFER,
    internal.HEARTBEAT,
    internal.NODE_FACTS,
    internal.SYNC,
    log_messages.FETCH,
    log_messages.PROPOSE,
]
PUBLISHED = [subjects.INBOX, log_messages.HEADS, log_messages.log("default"), internal.blocked("default")]
UNSTORABLE = [
    {"command": ["a\0b"]},
    {"command": ["\ud800"]},
    {"require": {"class": "a\0"}},
    {"env": {"a\0": "1"}},
    {"require": {"a\0": "1"}},
    {"priority": 2**63},
    {"gracePeriod": 1e30},
    {"resources": {"memory": 2**80}},
    {"replicas": 1, "minReplicas": 2},
]
SERVICES = "ledger", "registry", "placement", "preemption", "agent"
pack = msgspec.msgpack.encode


async def test_malformed_messages(up):
    up.start("--gpu", "1", "--scoring", "cpu")
    up.apply({"queues": [{"name": "q"}], "jobs": [{"name": "waits", "queue": "q", "resources": {"gpu": 2}}]})
    before, processes = up.json("snapshot"), {name: up.child(name) for name in SERVICES}
    connection = await nats.connect(up.nats_url)

    async def ask(subject, body):
        return await connection.request(subject, body, timeout=30)

    refusals = [(subject, body) for subject in PUBLIC + INTERNAL for body in NONSENSE]
    refusals += [
        (subjects.SUBMIT, json.dumps({"jobs": [{"name": "j", "queue": "q", **it}]}).encode()) for it in UNSTORABLE
    ]
    refusals += [(subjects.CANCEL, b'{"key": "a\\u0000", "jobs": ["waits"]}')]
    for subject, body in refusals:
        assert json.loads((await ask(subject, body)).data)["error"]["code"] == "badInput", (subject, body[:60])
    for subject in PUBLISHED:
        for body in NONSENSE:
            await connection.publish(subject, body)
    for it in UNSTORABLE[2:]:
        await connection.publish(subjects.INBOX, json.dumps({"jobs": [{"name": "j", "queue": "q", **it}]}).encode())

    # Well formed, but untrue.
    fetched = msgspec.msgpack.decode((await ask(log_messages.FETCH, pack(Fetch("default", None)))).data, type=Fetched)
    state = State()
    for change in log_messages.decode_changes(fetched.entries[0]):
        state.apply(change)
    [job] = state.jobs
    placements = (Placement("nowhere", (0,), False),), (Placement(socket.gethostname(), (-1, 99), False),), ()
    decisions = [
        Decision(rule, whose, placement, victims, (404,))
        for rule in ("allocate", "reclaim", "brokenGang", "hold")
        for whose in (job, 404)
        for placement in placements
        for victims in ((), (Victim(job, ((0, "nowhere"),)),))
    ]
    request = LeaseRequest("default", "preemption", "stranger")

    async def has_the_lease():
        return msgspec.msgpack.decode((await ask(log_messages.LEASE, pack(request))).data, type=LeaseReply).is_granted

    processes["preemption"].suspend()
    await eventually(has_the_lease)
    assert (
        msgspec.msgpack.decode(
            (await ask(log_messages.PROPOSE, pack(Plan(request, decisions)))).data, type=PlanResult
        ).taken
        == 0
    )
    processes["preemption"].resume()
    await ask(internal.SYNC, pack(Sync("stranger", (1, 2), [Report(404, "exited", 0)])))
    following = Head(fetched.head.epoch, fetched.head.position + 1)
    await connection.publish(log_messages.log("default"), pack(Entry(following, pack([changes.JobRemoved(404)]))))
    await connection.publish(log_messages.HEADS, pack(Heads({"default": Head(1, 2**62), "no such *": Head(1, 1)})))
    await connection.close()

    assert up.json("snapshot") == before
    assert up.cli("run", "--queue", "q", "--gpu", "1", "--", "echo", "alive").stdout == "alive\n"
    wait_until(lambda: len(up.json("events", "--job", "unknown")) == len(NONSENSE))
    wait_until(lambda: len(up.json("events", "--job", "j")) == len(UNSTORABLE[2:]))
    for name, process in processes.items():
        log = (up.home / "logs" / f"{name}.log").read_text()
        assert up.child(name) == process
        assert "starting again" not in log
        assert "Traceback" not in log
