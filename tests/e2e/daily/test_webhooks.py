"""Webhooks on a running cluster, with receivers on loopback."""

import json
from contextlib import ExitStack

import pytest

from apportion.client import Client
from apportion.cluster import Cluster, Job, Queue
from apportion.events import JobEvent
from apportion.wire import transport
from apportion_protocol import internal
from tests.support.receiver import TOKEN, Receiver
from tests.support.waiting import eventually

SECRET = "s3cret-for-signing"


@pytest.fixture
def receiver():
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Receiver())


def jobs(queue, *names):
    """They fit on no node, so that `submitted` stays their only event."""
    return [Job(name=str(name), queue=queue, resources={"gpu": 64}, command=["true"]) for name in names]


def submitted(*names):
    return [(str(name), "submitted") for name in names]


async def set_webhook(client, queue, webhook, *with_jobs):
    return await client.apply(Cluster(queues=[Queue(name=queue, webhook=webhook)], jobs=jobs(queue, *with_jobs)))


async def has(up, messages, consumers):
    async with transport.connected(up.nats_url) as connection:
        state = (await connection.jetstream().stream_info(internal.WEBHOOKS_STREAM)).state
    return (state.messages, state.consumer_count) == (messages, consumers)


def doctor(up):
    checks = json.loads(up.cli("doctor", "cluster", "-o", "json", check=False).stdout)["checks"]
    return [it for it in checks if it["check"] == "webhooks"]


async def test_it_gets_the_events_of_its_subtree_from_the_moment_that_it_is_set(client, receiver):
    above, own = receiver().listen(), receiver().listen()
    tree = [Queue(name="lab", shard="sim"), Queue(name="lab.a", parent="lab"), Queue(name="lab.b", parent="lab")]
    await client.apply(Cluster(queues=tree, jobs=jobs("lab.a", "before")))
    hooked = [
        Queue(name="lab", shard="sim", webhook=above.url),
        Queue(name="lab.b", parent="lab", webhook={"url": own.url, "events": "Failed, apportion.job.deleted"}),
    ]
    await client.apply(Cluster(queues=hooked, jobs=[Job(name="fails", queue="lab.b", duration=0.01, exit_code=3)]))
    await client.wait("fails")
    await client.submit(jobs("q", "elsewhere") + jobs("lab.a", "last"))
    await client.delete(jobs=["before", "last"], queues="lab.a")
    await eventually(lambda: ("last", "deleted") in above.accepted and own.accepted)

    stored = [it async for it in client.events() if it.data.queue.startswith("lab.")][1:]
    assert [JobEvent.model_validate(it.event) for it in above.requests] == stored
    assert own.accepted == [("fails", "failed")]
    assert own.requests[0].headers["content-type"] == "application/cloudevents+json; charset=utf-8"
    await client.delete(queues=["lab", "lab.b"])


async def test_one_that_hangs_or_refuses_delays_nothing_and_a_new_url_gets_what_waits(cluster, client, receiver):
    hanging, refusing, well, mended = (receiver().listen() for _ in range(4))
    hanging.awake.clear()
    refusing.status = 404
    queues = [
        Queue(name="top", shard="sim", webhook=hanging.url),
        Queue(name="middle", parent="top", webhook={"url": refusing.url, "secret": SECRET}),
        Queue(name="leaf", parent="middle", webhook=well.url),
    ]
    await client.apply(Cluster(queues=queues, jobs=[Job(name="runs", queue="leaf", duration=0.01)]))
    await eventually(lambda: ("runs", "succeeded") in well.accepted and len(refusing.requests) > 1)
    assert len(hanging.requests) == 1
    assert {it.event["type"] for it in refusing.requests} == {"apportion.job.submitted"}

    hanging.awake.set()
    await eventually(lambda: f"is {len(well.accepted)} events" in str(doctor(cluster)))
    fine, problem = doctor(cluster)
    assert (fine["status"], problem["status"]) == ("ok", "problem")
    assert problem["found"].startswith("that of queue middle ")
    assert problem["found"].endswith("behind: it answers 404 Not Found")

    await client.apply(Cluster(queues=[Queue(name="middle", parent="top", webhook=mended.url)]))
    await eventually(lambda: mended.accepted == hanging.accepted == well.accepted)
    log = (cluster.home / "logs" / "ledger.log").read_text()
    assert "webhook of queue middle: it answers 404" in log
    assert [it for it in (TOKEN, SECRET) if it in log + str(problem)] == []
    await client.delete(queues=["top", "middle", "leaf"])


async def test_removing_it_or_its_queue_drops_what_waits(cluster, client, receiver):
    down, later = receiver(), receiver().listen()
    await set_webhook(client, "removed", down.url, "dropped")
    await set_webhook(client, "deleted", down.url, "dropped-too")
    await set_webhook(client, "removed", None)
    await set_webhook(client, "removed", later.url, "sent")
    await client.delete(jobs="dropped-too", queues="deleted")
    await eventually(lambda: later.accepted)
    await set_webhook(client, "removed", None)
    await eventually(lambda: has(cluster, messages=0, consumers=0))
    assert later.accepted == submitted("sent")


async def test_only_an_admin_who_asks_sees_it_and_each_snapshot_applies_as_unchanged(cluster, client, receiver):
    webhook = {"url": receiver().url, "secret": SECRET, "events": ["failed"]}
    await set_webhook(client, "private", None)
    file = cluster.file({"queues": [{"name": "private", "webhook": webhook}]})
    shown = [cluster.cli("apply", "-f", file, *options).stdout for options in (["--dry-run"], [])]
    assert all("webhook.url" in it for it in shown)
    viewer = cluster.json("credential", "issue", "looks", "--role", "viewer")["url"]
    async with Client.connect(viewer) as other:
        hidden = [await other.snapshot(), await client.snapshot(hide_env=True)]
        shown += [it.model_dump_json() for it in (*hidden, *await other.queues(), *await other.actions())]
    assert [it for it in shown if TOKEN in it or SECRET in it] == []

    for snapshot in (*hidden, await client.snapshot()):
        assert {it.effect for it in (await client.apply(snapshot)).results} == {"unchanged"}
    written = {it.name: it.model_dump(exclude_defaults=True) for it in (await client.snapshot()).queues}
    assert (written["private"]["webhook"], written["q"]) == (webhook, {"name": "q"})
    await client.delete(queues="private")


async def test_nothing_is_lost_when_nats_is_killed_and_a_standby_with_its_own_credential_takes_over(up, receiver):
    hook = receiver().listen()
    hook.awake.clear()
    up.start("--no-agent", "--scoring", "cpu")
    async with Client.connect(up.nats_url, retry_s=60) as client:
        await set_webhook(client, "q", hook.url, *range(600))
        await eventually(lambda: hook.requests)
        up.child("nats").kill()
        hook.awake.set()
        await client.submit(jobs("q", 600))
        await eventually(lambda: len(hook.accepted) == 601, 60)

        hook.status = 503
        await client.submit(jobs("q", 601))
        up.environment["APPORTION_NATS_URL"] = up.json("credential", "issue", "standby", "--role", "ledger")["url"]
        standby = up.spawn("service", "ledger")
        assert "standing by" in standby.stderr.readline()
        up.child("ledger").kill()
        assert any("ledger: ready" in line for line in standby.stderr)
        await client.submit(jobs("q", 602))
        hook.status = 200
        await eventually(lambda: len(hook.accepted) == 603, 60)
        assert hook.accepted == submitted(*range(603))
        await eventually(lambda: has(up, messages=0, consumers=1))

        hook.status = 503
        await client.submit(jobs("q", 603))
        await eventually(lambda: has(up, messages=1, consumers=1))
        await set_webhook(client, "q", None)
        await eventually(lambda: has(up, messages=0, consumers=0))


def test_the_benchmark_runs(up):
    result = up.json("bench", "webhooks", "--events", 50)
    assert (result["events"], list(result["submissionMs"])) == (50, ["hangs", "receives", "is idle"])
