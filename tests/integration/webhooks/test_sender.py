"""A sender on a real JetStream, when messages go missing on their way to it."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from apportion.cluster import Webhook
from apportion.wire import transport
from apportion.wire.streams import Puller
from apportion_ledger.events.streams import ensure_streams
from apportion_ledger.machine.webhook_routes import Route
from apportion_ledger.webhooks import sender as sending
from apportion_protocol import internal
from tests.support.receiver import Receiver
from tests.support.waiting import eventually


@asynccontextmanager
async def three_events(nats_url):
    with Receiver() as receiver:
        async with transport.connected(nats_url) as connection:
            receiver.stream = jetstream = connection.jetstream()
            sender = sending.Sender(connection, 1, Route("q", Webhook(url=receiver.listen().url)))
            await ensure_streams(jetstream, for_webhooks=True)
            for number in range(3):
                await jetstream.publish(sender.subject, str(number).encode())
            running = asyncio.create_task(sender.run())
            yield receiver
            running.cancel()
            await asyncio.wait([running])


@pytest.mark.parametrize("lost", [b"0", b"1", b"2"])
async def test_a_lost_message_is_read_again_and_keeps_its_place(nats_url, monkeypatch, lost):
    pull, to_lose = Puller.pull, [lost]

    async def lossy(self, _):
        return [it for it in await pull(self, 0.1) if not (it.data in to_lose and to_lose.pop())]

    monkeypatch.setattr(Puller, "pull", lossy)
    async with three_events(nats_url) as receiver:
        await eventually(lambda: len({it.body for it in receiver.requests}) == 3)
    assert list(dict.fromkeys(it.body for it in receiver.requests)) == [b"0", b"1", b"2"]


async def test_a_refused_event_blocks_the_others_only_until_the_stream_drops_it(nats_url, monkeypatch):
    monkeypatch.setattr(sending, "_READ_AGAIN_S", 0)
    async with three_events(nats_url) as receiver:
        receiver.status = 400
        await eventually(lambda: len(receiver.requests) > 1)
        assert {it.body for it in receiver.requests} == {b"0"}
        await receiver.stream.delete_msg(internal.WEBHOOKS_STREAM, 1)
        await eventually(lambda: receiver.requests[-1].body == b"1")
