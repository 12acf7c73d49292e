"""The AsyncAPI document, against what the services really serve and send."""

import json
from typing import get_args

import pytest
from jsonschema import Draft7Validator

from apportion import subjects
from apportion.callers import OWNER, Caller
from apportion.client import Client
from apportion.events import EventKind
from apportion.wire import transport
from apportion_ledger import service as ledger
from apportion_registry import service as registry
from tests.support.registry_rig import running
from tests.support.schemas import Api
from tests.support.waiting import eventually

ADMIN, VIEWER = Caller("admin", "docs.example"), Caller("viewer", "docs")


@pytest.fixture(scope="module")
def api():
    return Api()


def test_the_command_prints_a_whole_document(api, call):
    def references(part):
        if isinstance(part, dict) and "$ref" in part:
            yield part
        for each in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
            yield from references(each)

    document = json.loads(call("schema", "asyncapi").out)
    assert document == api.document
    assert all(map(api.resolved, references(document)))
    Draft7Validator.check_schema({"definitions": document["components"]["schemas"]})
    assert {f"Job{kind.title()}" for kind in get_args(EventKind)} == document["channels"]["events"]["messages"].keys()
    assert [tag["name"] for tag in document["operations"]["asUserLogs"]["tags"]] == ["admin", "submitter"]


async def test_every_subject_that_a_service_serves_is_there(api, nats_url, database_url):
    async with transport.connected(nats_url) as link:
        takeovers = await link.subscribe(subjects.TAKEOVERS)
        await link.flush()
        async with running(ledger.serve, "ledger"), running(registry.serve, "registry"):
            served = [it for _ in range(2) for it in (await takeovers.next_msg(30)).data.decode().split()]
    public = {it for it in served if it.startswith(subjects.PREFIX)}
    answered = {name for name, operation in api.document["operations"].items() if "reply" in operation}
    assert {api.channel(caller.subject(it)) for it in public for caller in (OWNER, ADMIN)} == answered
    for subject in set(served) - public:
        assert api.document["channels"][api.channel(subject)]["tags"] == [{"name": "internal"}]


async def talk(api, link, way):
    """Feed a command as a client that has only the document would. Returns its output and its exit, by message."""
    incoming, frames = await link.subscribe(way["receiveFrom"]), {}
    for header, body in ("ack 0 0", ""), ("data 0 0", "a"), ("eof 1 0", ""):
        api.sent(way["sendTo"], body, {"Apportion-Frame": header})
        await link.publish(way["sendTo"], body.encode(), headers={"Apportion-Frame": header})
    while "ExitFrame" not in frames:
        frame = await incoming.next_msg(30)
        body = json.loads(frame.data) if frame.headers["Apportion-Frame"].startswith("exit") else frame.data.decode()
        if (name := api.sent(frame.subject, body, frame.headers)) != "AckFrame":
            frames[name] = body
    await link.publish(way["sendTo"], headers={"Apportion-Frame": "close 2 3"})
    return frames


async def test_real_requests_replies_and_events_fit(api, cluster):
    asked, events = set(), []

    async def ask(subject, body=None, caller=OWNER, *, is_valid=True):
        subject, body = caller.subject(subject), body or {}
        if is_valid:
            api.sent(subject, body)
        replies = await link.subscribe(f"{caller.inbox}.{len(asked)}.{link.new_inbox()}")
        await link.publish(subject, json.dumps(body).encode(), reply=replies.subject)
        reply = await replies.next_msg(30)
        answer = json.loads(reply.data)
        if api.reply(subject, answer, reply.headers) != "ErrorReply":
            asked.add(api.channel(subject))
        return answer

    async def hear(message):
        events.append((message.subject, json.loads(message.data)))

    async def happened(kind, job):
        async def look():
            return any((it["type"], it["subject"]) == (f"apportion.job.{kind}", job) for _, it in events)

        await eventually(look, 60)

    def job(name, **more):
        return {"name": name, "queue": "api.docs", "resources": {"gpu": 1, "memory": "1Gi"}, "gracePeriod": 0} | more

    async with transport.connected(cluster.nats_url) as link:
        await link.subscribe(subjects.ALL_EVENTS, cb=hear)
        queue = {"name": "api.docs", "shard": "sim", "resources": {"gpu": {"quota": 1, "limit": 1}}}
        real = {"name": "api-real", "queue": "q", "command": ["echo", "hello"], "env": {"A": "b"}}
        await ask(subjects.APPLY, {"queues": [queue], "jobs": [job("api-low", require={"none": "x"}), real]})
        await ask(subjects.APPLY, {"reservations": [{"name": "api", "nodes": ["n1"], "from": "9d", "until": "10d"}]})
        await ask(subjects.SUBMIT, {"jobs": [job("api-victim")], "key": "api"})
        await happened("started", "api-victim")
        for body in ({"jobs": [job("api-high", priority=90, duration=0, exitCode=3)]}, {"jobs": [job("api-low")]}):
            api.sent(subjects.INBOX, body)
            await link.jetstream().publish(subjects.INBOX, json.dumps(body).encode())
        for kind, name in (("failed", "api-high"), ("rejected", "api-low"), ("succeeded", "api-real")):
            await happened(kind, name)

        await ask(subjects.APPLY, {"queues": [{"name": "api.rest", "parent": "api.docs"}], "moveJobsTo": ["api.rest"]})
        await happened("reassigned", "api-low")

        (attempt,) = (await ask(subjects.HISTORY, {"job": "api-real"}))["items"]
        for caller in (OWNER, ADMIN):
            assert (await ask(subjects.logs(attempt["node"]), {"allocation": attempt["id"]}, caller))["data"]
            assert (await ask(subjects.OUTPUT_FILES, {"allocations": [attempt["id"]]}, caller))["items"] == []
            for subject in (subjects.JOBS, subjects.HISTORY, subjects.EVENTS):
                assert (await ask(subject, {"queue": "api.docs", "limit": 10}, caller))["items"]
            for subject in (subjects.QUEUES, subjects.NODES, subjects.RESERVATIONS):
                assert (await ask(subject, {}, caller))["items"]
            assert (await ask(subjects.ACTIONS, {"name": "api.docs"}, caller))["items"]
            script = {"text": "#!/bin/sh\n#SBATCH -N 2 -p q --mail-type=END\nsrun true", "workdir": "/"}
            assert (await ask(subjects.SCRIPT_JOB, script, caller))["warnings"]
            assert (await ask(subjects.USAGE, {"by": ["queue", "class"]}, caller))["items"]
            for subject in (subjects.CORDON, subjects.DRAIN, subjects.UNCORDON, subjects.DELETE_NODES):
                await ask(subject, {"nodes": []}, caller)
        await ask(subjects.SUBMIT, {"jobs": [real | {"name": "api-host", "command": ["sleep", "600"]}]})
        await happened("started", "api-host")
        for caller in (OWNER, ADMIN):
            request = {"job": "api-host", "command": ["sh", "-c", "cat; echo b >&2; exit 3"], "stdin": True}
            frames = await talk(api, link, await ask(subjects.ENTER, request, caller))
            assert frames == {"DataFrame": "a", "StderrFrame": "b\n", "ExitFrame": {"exitCode": 3, "reason": None}}
        for priority, caller in enumerate((OWNER, ADMIN)):
            await ask(subjects.UPDATE, {"jobs": ["api-host"], "priority": priority, "timeLimit": "1h"}, caller)
            for subject in (subjects.PAUSE, subjects.REQUEUE, subjects.RESUME):
                await ask(subject, {"jobs": ["api-ho*"], "queues": ["q"]}, caller)
        await ask(subjects.CANCEL, {"jobs": ["api-host"]})
        await ask(subjects.SUBMIT, {"jobs": [real | {"name": "api-sweep", "array": "0-1%1", "after": ["api-real"]}]})
        await happened("succeeded", "api-sweep")
        for caller in (OWNER, ADMIN):
            assert (await ask(subjects.JOBS, {"names": ["api-s*"], "fold": True}, caller))["items"][0]["array"]
            await ask(subjects.RERUN, {"jobs": ["api-sweep"], "all": True}, caller)
            await Client(link).wait("api-sweep")
        for caller in (OWNER, ADMIN, VIEWER):
            assert (await ask(subjects.SNAPSHOT, {}, caller))["jobs"]
        for subject in (subjects.SUBMIT, subjects.APPLY, subjects.CANCEL, subjects.DELETE):
            await ask(subject, {"jobs": []}, ADMIN)

        refusals = [
            await ask(subjects.SUBMIT, {"jobs": [job("api-odd", replica=2)]}, is_valid=False),
            await ask(subjects.CANCEL, {"jobs": ["api-absent"]}),
            await ask(subjects.CANCEL, {"jobs": ["api-low"]}, VIEWER),
        ]
        assert [it["error"]["code"] for it in refusals] == ["badInput", "notFound", "forbidden"]
        with pytest.raises(AssertionError, match="'replica' was unexpected"):
            api.sent(subjects.SUBMIT, {"jobs": [job("api-odd", replica=2)]})

        await ask(subjects.CANCEL, {"jobs": ["api-low", "api-victim"]})
        await happened("cancelled", "api-victim")
        await ask(
            subjects.DELETE,
            {"jobs": ["api-low", "api-victim", "api-high", "api-real"], "queues": ["api.docs", "api.rest"]},
        )
        await ask(subjects.DELETE, {"reservations": ["api"]})
        await happened("deleted", "api-real")

    assert asked == {name for name, operation in api.document["operations"].items() if "reply" in operation}
    seen = {api.sent(subject, event) for subject, event in events}
    assert seen | {"JobHeld", "JobLent"} == api.document["channels"]["events"]["messages"].keys()
