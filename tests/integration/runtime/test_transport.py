"""The client's side of a request against a service's side, over a real nats-server."""

import asyncio
import json
import random
import tracemalloc
from contextlib import suppress

import pytest

from apportion import subjects
from apportion.callers import Caller
from apportion.client import Client
from apportion.cluster import Job
from apportion.errors import ApportionError, BadInputError, NotFoundError, UnavailableError
from apportion.messages import Receipt, Result
from apportion.wire import transport
from apportion.wire.connection import NatsConnection
from apportion_protocol.bodies import OFF_THE_LOOP_BYTES
from apportion_runtime.bus import Bus


@pytest.fixture
async def bus(nats_url):
    async with Bus.connect() as bus:
        yield bus


@pytest.fixture
async def client(nats_url):
    async with Client.connect(retry_s=0) as client:
        yield client


async def serve(bus, subject, handle):
    await bus.serve(subject, handle)
    await bus.flush()


async def test_a_request_and_a_reply_larger_than_a_message_arrive_whole(bus, client):
    async def accept(command):
        return Receipt(results=[Result(kind="job", name=job.name, effect="created") for job in command.jobs])

    await serve(bus, subjects.SUBMIT, accept)
    names = [f"{n:0250}" for n in range(6000)]
    receipt = await client.submit(Job(name=name, queue="q") for name in names)
    assert len(receipt.model_dump_json()) > 3 * transport.PART_BYTES
    assert [result.name for result in receipt.results] == names


@pytest.mark.parametrize("kind", [BadInputError, NotFoundError, UnavailableError, ApportionError])
async def test_an_error_keeps_its_kind_and_its_words(bus, client, kind):
    async def refuse(_):
        raise kind("because")

    await serve(bus, subjects.CANCEL, refuse)
    with pytest.raises(kind, match=r"^because$") as raised:
        await client.cancel(["j"])
    assert raised.type is kind


async def test_a_repeated_command_keeps_its_key(bus):
    keys = []

    async def fail_once(command):
        keys.append(command.key)
        if len(keys) == 1:
            raise UnavailableError("not yet")
        return Receipt(results=[])

    await serve(bus, subjects.CANCEL, fail_once)
    async with Client.connect(retry_s=30) as client:
        await client.cancel(["j"])
        await client.cancel(["j"])
    assert keys[0] == keys[1] != keys[2]


async def test_a_flush_ends_with_a_ping_that_follows_the_subscriptions(bus, monkeypatch):
    wire, written = bus.connection._transport, []
    write, writelines = wire.write, wire.writelines
    monkeypatch.setattr(wire, "write", lambda data: (written.append(data), write(data)))
    monkeypatch.setattr(wire, "writelines", lambda lines: (written.extend(lines), writelines(lines)))
    await bus.connection.subscribe("somewhere")
    await bus.flush()
    assert b"PING" in b"".join(written).partition(b"SUB somewhere")[2]


async def test_without_a_service_there_is_no_connection(client):
    with pytest.raises(UnavailableError, match="no service listens"):
        await client.queues()


async def test_a_wrong_password_is_reported_and_not_shown(nats_server):
    url = nats_server.url.replace(nats_server.access.password, "not-the-password")
    with pytest.raises(UnavailableError, match="Authorization Violation") as raised:
        await NatsConnection().open(url)
    assert "not-the-password" not in str(raised.value)


async def test_a_name_cannot_widen_a_subject(client):
    assert subjects.events("a.b", "c.d") == "apportion.v1.events.a%2Eb.c%2Ed"
    with pytest.raises(BadInputError, match="a name is made of"):
        await asyncio.wait_for(anext(client.events(job=">")), 30)


@pytest.mark.parametrize("subject", [subjects.QUEUES.undecoded(), subjects.NODES])
async def test_a_cancellation_is_never_dropped_whenever_it_comes(bus, subject):
    async def answer(_):
        return b"here"

    async def ask_for_ever():
        while True:
            with suppress(UnavailableError):
                await bus.ask(subject, None)
            await bus.publish("nobody.hears")

    await serve(bus, subjects.QUEUES, answer)
    for turns in range(200):
        task = asyncio.create_task(ask_for_ever())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        assert (await asyncio.wait([task], timeout=20))[0], f"dropped after {turns} turns of the loop"


@pytest.mark.parametrize("size", [transport.PART_BYTES + extra for extra in (0, 1, transport.PART_BYTES)])
async def test_a_reply_at_the_edge_of_a_part_arrives_whole(bus, size):
    async def answer(_):
        return body

    body = random.Random(size).randbytes(size)
    await serve(bus, subjects.QUEUES, answer)
    assert await bus.ask(subjects.QUEUES.undecoded(), b"") == body


async def test_a_reply_repeats_no_header_of_its_request(bus):
    """With this one, it would exceed the server's limit on a message, and the server would disconnect the service."""

    async def answer(_):
        return bytes(transport.PART_BYTES)

    await serve(bus, subjects.QUEUES, answer)
    reply = await transport.round_trip(bus.connection, subjects.QUEUES, b"", {"correlation_id": "x" * 600_000}, 30)
    assert (len(reply.data), reply.headers) == (transport.PART_BYTES, None)


async def test_requests_that_overlap_each_keep_their_own_caller(bus):
    async def answer(caller, command):
        return f"{caller.name} {command.jobs[0]}".encode()

    await bus.serve_as(subjects.CANCEL, answer)
    inboxes = {name: await bus.connection.subscribe(f"{Caller('admin', name).inbox}.1") for name in "abc"}
    for name, inbox in inboxes.items():
        body = json.dumps({"jobs": [name]}).ljust(2 * OFF_THE_LOOP_BYTES)  # It is decoded in a thread.
        await bus.connection.publish(Caller("admin", name).subject(subjects.CANCEL), body.encode(), inbox.subject)
    assert [(await it.next_msg(30)).data for it in inboxes.values()] == [b"a a", b"b b", b"c c"]


async def test_a_large_request_is_freed_though_a_timer_of_its_handler_lives_on(bus):
    async def answer(_):
        asyncio.get_running_loop().call_later(3600, print)

    await serve(bus, subjects.SUBMIT.undecoded(), answer)
    body = bytes(40 * transport.PART_BYTES)
    tracemalloc.start()
    try:
        await bus.ask(subjects.SUBMIT.undecoded(), body)
        assert tracemalloc.get_traced_memory()[0] < len(body) / 4
    finally:
        tracemalloc.stop()
