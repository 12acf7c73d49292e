"""Many requests in one write, as the ledger sends its events."""

import asyncio

import nats
import pytest

from apportion_runtime.bus import Bus


@pytest.fixture
async def connection(nats_url):
    async with Bus.connect() as bus:
        yield bus.connection


async def test_they_arrive_whole_and_in_order_and_each_gets_its_reply(connection):
    async def echo(message):
        await connection.publish(message.reply, f"{message.subject} {message.headers} ".encode() + message.data)

    await connection.subscribe("echo.*", cb=echo)
    messages = [(f"echo.{it}", b"Number: %d\r\nKind: x\r\n" % it, "é\r\n".encode() * it) for it in range(300)]
    expected = [f"echo.{it} {{'Number': '{it}', 'Kind': 'x'}} ".encode() + messages[it][2] for it in range(300)]
    assert await connection.request_all(messages, 30) == expected


async def test_the_reply_is_empty_if_nobody_listens(connection):
    assert await connection.request_all([("nobody", b"", b"x")] * 2, 30) == [b"", b""]


async def test_a_missing_reply_is_a_timeout(connection):
    await connection.subscribe("silent", cb=_ignore)
    with pytest.raises(TimeoutError):
        await connection.request_all([("nobody", b"", b""), ("silent", b"", b"")], 0.05)


async def test_what_would_break_the_connection_is_not_sent(connection):
    with pytest.raises(nats.errors.BadSubjectError):
        await connection.request_all([("two words", b"", b"")], 30)
    with pytest.raises(nats.errors.MaxPayloadError):
        await connection.request_all([("large", b"", bytes(connection.max_payload))], 30)
    assert await connection.request_all([("nobody", b"", b"")], 30) == [b""]


async def test_a_closed_connection_refuses_them(connection):
    await connection.close()
    with pytest.raises(nats.errors.ConnectionClosedError):
        await connection.request_all([("nobody", b"", b"")], 30)


async def _ignore(_message):
    await asyncio.sleep(0)
