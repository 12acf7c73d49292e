"""docs/api.md, used with nothing but nats-py and JSON."""

import asyncio
import base64
import json
import re
import subprocess
import sys

import nats
import pytest

from tests.support.paths import ROOT

PAGE = (ROOT / "docs" / "api.md").read_text()


@pytest.fixture
async def connection(cluster):
    connection = await nats.connect(cluster.nats_url)
    yield connection
    await connection.close()


async def ask(connection, subject, body):
    reply = await connection.request(f"apportion.v1.{subject}", json.dumps(body).encode(), timeout=30)
    return json.loads(reply.data)


async def events_until(connection, tokens, last):
    subscription = await connection.jetstream().subscribe(f"apportion.v1.events.{tokens}", ordered_consumer=True)
    events = []
    while not events or events[-1]["type"] != f"apportion.job.{last}":
        events.append(json.loads((await subscription.next_msg(timeout=30)).data))
    return events


def documented_fields(item):
    [row] = re.findall(rf"^\| {item} \| (.*) \|$", PAGE, re.MULTILINE)
    return set(re.findall(r"`(\w+)`", re.sub(r"\(.*\)", "", row)))


async def test_one_job_by_request_and_one_by_a_plain_publish_both_send_their_events(connection):
    job = {"queue": "q", "resources": {"gpu": 1}, "command": ["echo", "hi???"]}
    receipt = await ask(connection, "submit", {"jobs": [{"name": "asked", **job}]})
    assert receipt == {"results": [{"kind": "job", "name": "asked", "effect": "created"}]}
    await connection.publish("apportion.v1.inbox", json.dumps({"jobs": [{"name": "sent.off", **job}]}).encode())

    example = json.loads(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1])
    for name, token in (("asked", "asked"), ("sent.off", "sent%2Eoff")):
        events = await events_until(connection, f"q.{token}", "succeeded")
        kinds = [event["type"].removeprefix("apportion.job.") for event in events]
        assert kinds == ["submitted", "placed", "started", "exited", "succeeded"]
        assert len({event["id"] for event in events}) == len(events)
        assert {(event["subject"], event["data"]["job"]) for event in events} == {(name, name)}
        assert (events[1].keys(), events[1]["data"].keys()) == (example.keys(), example["data"].keys())
        assert events[-1]["data"]["exitCode"] == 0

    [attempt] = (await ask(connection, "get.history", {"job": "asked"}))["items"]
    output = await ask(connection, f"logs.{attempt['node'].replace('.', '%2E')}", {"allocation": attempt["id"]})
    assert base64.urlsafe_b64decode(output["data"]) == b"hi???\n"
    for item, subject in {"job": "jobs", "allocation": "history", "queue": "queues", "node": "nodes"}.items():
        assert (await ask(connection, f"get.{subject}", {}))["items"][0].keys() == documented_fields(item)


async def test_the_inbox_tells_of_a_refusal_and_goes_on(connection):
    for body in (b"\xff", json.dumps({"jobs": [{"name": "astray", "queue": "nowhere"}]}).encode()):
        await connection.publish("apportion.v1.inbox", body)
    [event] = await events_until(connection, "nowhere.astray", "rejected")
    assert "unknown queue 'nowhere'" in event["data"]["message"]
    assert await events_until(connection, "unknown.unknown", "rejected")


async def test_a_key_gets_its_first_answer_and_belongs_to_one_command(connection):
    command = {"key": "k1", "queues": [{"name": "keyed"}]}
    first, second = await asyncio.gather(*(ask(connection, "apply", command) for _ in range(2)))
    assert first == second == {"results": [{"kind": "queue", "name": "keyed", "effect": "created"}]}
    await ask(connection, "delete", {"queues": ["keyed"]})
    assert await ask(connection, "apply", command) == first
    assert "keyed" not in [queue["name"] for queue in (await ask(connection, "get.queues", {}))["items"]]
    assert (await ask(connection, "apply", {**command, "queues": []}))["error"]["code"] == "badInput"


async def test_pages_list_every_job_once(connection):
    names = [f"paged-{n}" for n in range(7)]
    jobs = [{"name": name, "queue": "paged", "resources": {"fpga": 1}} for name in names]
    await ask(connection, "apply", {"queues": [{"name": "paged"}], "jobs": jobs})
    listed, after = [], 0
    while after is not None:
        page = await ask(connection, "get.jobs", {"queue": "paged", "limit": 3, "after": after})
        listed, after = listed + [job["name"] for job in page["items"]], page["next"]
    assert listed == names
    assert "results" in await ask(connection, "delete", {"jobs": names, "queues": ["paged"]})


def test_the_examples_run(cluster):
    environment = cluster.environment | {"APPORTION_NATS_URL": cluster.nats_url}
    printed = [
        subprocess.check_output([sys.executable, "-c", example], env=environment, text=True, timeout=60).split()
        for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    ]
    assert printed == [["succeeded"], ["hello"], ["created", "submitted", "placed", "started", "exited", "succeeded"]]
