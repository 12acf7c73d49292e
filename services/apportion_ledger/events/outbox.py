"""Job events, from the table in which they were committed to JetStream: in order, and at least once."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from typing import NoReturn

import msgspec
import nats

from apportion.errors import ApportionError, UnavailableError
from apportion.wire.transport import cancellable
from apportion_ledger.events.streams import ensure_streams
from apportion_ledger.machine.batch import Event
from apportion_protocol import internal
from apportion_runtime import database
from apportion_runtime.connection import ServiceConnection
from apportion_runtime.waiting import wait_at_most

_log = logging.getLogger(__name__)
_Encoded = tuple[str, str, msgspec.Raw]
_decode = msgspec.json.Decoder(list[_Encoded]).decode
_ROWS_PER_READ = 16
_EVENTS_IN_FLIGHT = 250
_ACKNOWLEDGED_WITHIN_S = 5
_RETRY_S = _DELETE_EVERY_S = 1
# Without the content type, CloudEvents' NATS binding takes the body for the event's data alone.
_HEADERS = b"Nats-Msg-Id: %b\r\nContent-Type: application/cloudevents+json\r\n"
_UNSENT = "SELECT id, events FROM outbox WHERE id > $1 ORDER BY id LIMIT $2"


class Outbox:
    """A row holds one batch's events, under the id of the first. While sending keeps up, rows are not read back."""

    def __init__(self, connection: ServiceConnection) -> None:
        self._connection = connection
        self._in_memory: deque[Sequence[Event]] = deque()
        self._arrived = asyncio.Event()
        self._is_behind = True
        self._sent = 0  # The id of the last row that JetStream has acknowledged.
        self._has_webhooks = False  # Whether any event has been for one.

    def stored(self, events: Sequence[Event]) -> None:
        """Call it once they are committed."""
        if not events:
            return
        self._is_behind |= len(events) > _EVENTS_IN_FLIGHT or len(self._in_memory) >= _ROWS_PER_READ
        if not self._is_behind:
            self._in_memory.append(events)
        self._arrived.set()

    async def run(self) -> NoReturn:
        async with database.connect("ledger") as tables:
            await tables.execute("SET synchronous_commit = off")  # A deletion that is lost only repeats events.
            deleted, delete_at_s = 0, 0.0
            while True:
                self._arrived.clear()
                if self._in_memory:
                    events = self._in_memory.popleft()
                    await self._send(int(events[0].id), _decode(msgspec.json.encode(events)))
                elif self._is_behind:
                    rows = await tables.fetch(_UNSENT, self._sent, _ROWS_PER_READ)
                    self._is_behind = bool(rows) or self._arrived.is_set()
                    for row, encoded in rows:
                        await self._send(row, _decode(encoded))
                else:
                    await wait_at_most(self._arrived, _DELETE_EVERY_S)
                if self._sent > deleted and not self._in_memory and time.monotonic() >= delete_at_s:
                    deleted, delete_at_s = self._sent, time.monotonic() + _DELETE_EVERY_S
                    await tables.execute("DELETE FROM outbox WHERE id <= $1", deleted)

    async def _send(self, row: int, events: list[_Encoded]) -> None:
        if row > self._sent:
            for at in range(0, len(events), _EVENTS_IN_FLIGHT):
                await self._send_until_stored(events[at : at + _EVENTS_IN_FLIGHT])
            self._sent = row

    async def _send_until_stored(self, events: list[_Encoded]) -> None:
        for_webhooks = any(subject.startswith(internal.PREFIX) for subject, _, _ in events)
        failed_before = False
        while True:
            try:
                if failed_before or (for_webhooks and not self._has_webhooks):
                    await ensure_streams(self._connection.jetstream(), for_webhooks=for_webhooks)
                    self._has_webhooks |= for_webhooks
                with cancellable():
                    return await _send(self._connection, events)
            except (TimeoutError, ApportionError, nats.errors.Error) as error:
                if not failed_before:
                    _log.warning("job events wait for JetStream (%s)", str(error) or type(error).__name__)
            failed_before = True
            await asyncio.sleep(_RETRY_S)


async def _send(connection: ServiceConnection, events: list[_Encoded]) -> None:
    messages = [(subject, _HEADERS % event_id.encode(), bytes(event)) for subject, event_id, event in events]
    for reply in await connection.request_all(messages, _ACKNOWLEDGED_WITHIN_S):
        if not reply or b'"error"' in reply:
            raise UnavailableError(reply.decode(errors="replace") or "no stream takes them")
