"""Job events, from the table in which they were committed to JetStream: in order, and at least once."""

import asyncio
import logging
from typing import NoReturn

import msgspec
import nats
from nats.aio.client import Client as NatsConnection
from nats.aio.msg import Msg
from nats.js.api import Header

from apportion.errors import UnavailableError
from apportion.transport import cancellable
from apportion_ledger.streams import ensure_streams
from apportion_runtime import database

_log = logging.getLogger(__name__)
_decode = msgspec.json.Decoder(list[tuple[str, str, msgspec.Raw]]).decode
_ROWS_PER_TURN = 16
_EVENTS_IN_FLIGHT = 250
_ACKNOWLEDGED_WITHIN_S = 5
_RETRY_S = 1


async def send_events(connection: NatsConnection, stored: asyncio.Event) -> NoReturn:
    """`stored` is set whenever the table has grown."""
    async with database.connect("ledger") as tables:
        await tables.execute("SET synchronous_commit = off")  # A deletion that is lost only repeats events.
        while True:
            stored.clear()
            rows = await tables.fetch("SELECT id, events FROM outbox ORDER BY id LIMIT $1", _ROWS_PER_TURN)
            if not rows:
                await stored.wait()
                continue
            events = [event for _, encoded in rows for event in _decode(encoded)]
            for at in range(0, len(events), _EVENTS_IN_FLIGHT):
                await _send_until_stored(connection, events[at : at + _EVENTS_IN_FLIGHT])
            await tables.execute("DELETE FROM outbox WHERE id = ANY($1)", [row for row, _ in rows])


async def _send_until_stored(connection: NatsConnection, events: list[tuple[str, str, msgspec.Raw]]) -> None:
    failed_before = False
    while True:
        try:
            if failed_before:
                await ensure_streams(connection.jetstream())
            with cancellable():
                return await _send(connection, events)
        except (TimeoutError, UnavailableError, nats.errors.Error) as error:
            if not failed_before:
                _log.warning("job events wait for JetStream (%s)", str(error) or type(error).__name__)
        failed_before = True
        await asyncio.sleep(_RETRY_S)


async def _send(connection: NatsConnection, events: list[tuple[str, str, msgspec.Raw]]) -> None:
    """The acknowledgements share one subject, which costs far less than a request for each."""
    answered: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()
    missing = len(events)

    async def count(reply: Msg) -> None:
        nonlocal missing
        missing -= 1
        refused = not reply.data or b'"error"' in reply.data
        if (refused or not missing) and not answered.done():
            answered.set_result(reply.data if refused else None)

    inbox = connection.new_inbox()
    subscription = await connection.subscribe(inbox, cb=count)
    try:
        for subject, event_id, event in events:
            await connection.publish(subject, bytes(event), inbox, {Header.MSG_ID.value: event_id})
        async with asyncio.timeout(_ACKNOWLEDGED_WITHIN_S):
            if (refusal := await answered) is not None:
                raise UnavailableError(refusal.decode(errors="replace") or "no stream takes them")
    finally:
        if not connection.is_closed:
            await subscription.unsubscribe()
