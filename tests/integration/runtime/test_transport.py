"""The client's side of a request against a service's side, over a real nats-server."""

import asyncio
from contextlib import suppress

import pytest

from apportion import subjects
from apportion.client import Client
from apportion.cluster import Job
from apportion.errors import ApportionError, BadInputError, NotFoundError, UnavailableError
from apportion.messages import Receipt, Result
from apportion.wire import transport
from apportion.wire.connection import Link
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
        await Link().open(url)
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
