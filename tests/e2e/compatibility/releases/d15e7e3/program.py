"""A user's program, written against release d15e7e3 with only its public API. Never edit it to make a test pass.

It needs APPORTION_NATS_URL, a real node named `real`, and a simulated one named `sim` with 4 GPUs in the shard `sim`.
"""

import asyncio
import json
import os
import tempfile
from contextlib import aclosing
from pathlib import Path

import nats

from apportion import clusterfile
from apportion.client import Client
from apportion.cluster import Cluster, Job, Queue, Shard
from apportion.errors import BadInputError, NotFoundError
from apportion.events import JobEvent
from apportion.messages import Receipt
from apportion.views import LiveJobView

QUEUES = """
shards: [{name: sim}]
queues:
  - {name: owner, shard: sim, resources: {gpu: {quota: 4}}}
  - {name: guest, shard: sim, resources: {gpu: {quota: 0}}}
"""


async def until(read, is_done):
    while not is_done(value := await read()):
        await asyncio.sleep(0.05)
    return value


async def error_of(request):
    try:
        await request
    except BadInputError as error:
        return error


async def run_a_command(client):
    await client.apply(Cluster(shards=[Shard(name="default")], queues=[Queue(name="scripts")]))
    job = Job(
        name="hello", queue="scripts", command=["sh", "-c", "echo $APPORTION_JOB $WHO; exit 3"], env={"WHO": "me"}
    )
    receipt = await client.submit([job])
    assert isinstance(receipt, Receipt)
    assert [(it.kind, it.name, it.effect) for it in receipt.results] == [("job", "hello", "created")]
    ended = await client.wait("hello")
    assert isinstance(ended, LiveJobView)
    assert (ended.state, ended.exit_code, ended.submitted_by) == ("failed", 3, "owner")
    [attempt] = await client.history(job="hello")
    assert (attempt.node, attempt.state, attempt.outcome) == ("real", "ended", "failed")
    assert (await client.logs(attempt, "stdout")).data == b"hello me\n"
    assert (await client.submit([job])).results[0].effect == "unchanged"
    assert (await client.delete(jobs=["hello"])).results[0].effect == "deleted"
    assert isinstance(error := await error_of(client.job("hello")), NotFoundError)
    assert (error.code, error.exit_status) == ("notFound", 2)


async def borrow_and_reclaim(client):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "queues.yaml")).write_text(QUEUES)
        await client.apply(clusterfile.load(file))
    await client.submit([Job(name="borrower", queue="guest", resources={"gpu": 4})])
    await until(lambda: client.job("borrower"), lambda job: job.state == "running")
    await client.submit([Job(name="gang", queue="owner", replicas=2, resources={"gpu": 2})])
    gang = await until(lambda: client.job("gang"), lambda job: job.state == "running")
    assert sorted(gpu for replica in gang.running for gpu in replica.gpus) == [0, 1, 2, 3]
    [waiting] = await client.jobs(queue="guest", state="pending")
    assert (waiting.name, waiting.evicted, bool(waiting.reason)) == ("borrower", 1, True)
    async with aclosing(client.events(job="borrower", follow=True)) as events:
        evicted = await anext(event async for event in events if event.kind == "evicted")
    assert isinstance(evicted, JobEvent)
    assert (evicted.type, evicted.data.queue, evicted.data.rule) == ("apportion.job.evicted", "guest", "reclaim")
    [owner] = [queue for queue in await client.queues() if queue.name == "owner"]
    assert (owner.quota["gpu"], owner.fair_share["gpu"], owner.allocated["gpu"]) == (4, 4, 4)
    assert "name: gang" in clusterfile.dump(await client.snapshot())


async def service_a_node(client):
    async def node():
        return next(it for it in await client.nodes() if it.name == "sim")

    assert (await client.cordon(["sim"], "a fan")).results[0].effect == "cordoned"
    assert (await until(node, lambda it: it.state == "cordoned")).replicas == 2
    await client.drain(["sim"], reason="a fan")
    await until(node, lambda it: not it.replicas)
    assert await error_of(client.delete_nodes(["sim"]))
    await client.cancel(["gang", "borrower"])
    await client.uncordon(["sim"])
    await until(node, lambda it: it.state == "ready")
    assert [it.effect for it in await client.actions(by="owner", name="gang")] == ["created", "cancelled"]


async def use_plain_nats(connection):
    async def ask(subject, body):
        reply = await connection.request(f"apportion.v1.{subject}", json.dumps(body).encode(), timeout=30)
        return json.loads(reply.data) | {"failed": "Apportion-Error" in (reply.headers or {})}

    job = {"name": "plain", "queue": "owner", "resources": {"gpu": 0.5}, "duration": "100ms", "gracePeriod": "1s"}
    for _ in range(2):  # The same key gets the same answer.
        reply = await ask("submit", {"jobs": [job], "key": "once"})
        assert reply["results"][0].items() >= {"kind": "job", "name": "plain", "effect": "created"}.items()
    refusal = await ask("cancel", {"jobs": ["absent"]})
    assert (refusal["failed"], refusal["error"]["code"]) == (True, "notFound")

    jetstream = connection.jetstream()
    await jetstream.publish("apportion.v1.inbox", json.dumps({"jobs": [job | {"name": "posted"}]}).encode())
    for name in ("plain", "posted"):
        kinds = []
        events = await jetstream.subscribe(f"apportion.v1.events.owner.{name}", ordered_consumer=True)
        while "succeeded" not in kinds:
            event = json.loads((await events.next_msg(60)).data)
            assert (event["specversion"], event["subject"], event["data"]["job"]) == ("1.0", name, name)
            kinds.append(event["type"].removeprefix("apportion.job."))
        known = ["submitted", "placed", "started", "succeeded"]
        assert [kind for kind in kinds if kind in known] == known
    [listed] = (await ask("get.jobs", {"names": ["plain"]}))["items"]
    assert (listed["state"], listed["exitCode"], listed["resources"]) == ("succeeded", 0, {"gpu": 0.5})
    [attempt] = (await ask("get.history", {"job": "plain"}))["items"]
    assert (attempt["node"], attempt["outcome"], len(attempt["gpus"])) == ("sim", "succeeded", 1)


async def main():
    async with asyncio.timeout(120), Client.connect() as client:
        await run_a_command(client)
        await borrow_and_reclaim(client)
        await service_a_node(client)
        connection = await nats.connect(os.environ["APPORTION_NATS_URL"])
        await use_plain_nats(connection)
        await connection.close()
    print("done")


if __name__ == "__main__":
    asyncio.run(main())
