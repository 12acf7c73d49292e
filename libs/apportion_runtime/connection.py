"""A service's connection, which no client's message can break.

The NATS server passes on subjects and headers that nats-py cannot parse: a subject with a form feed or with bytes that
are not UTF-8, or a header block that is cut short. nats-py then stops reading or reconnects, so any client could
disconnect the ledger.

nats-py has no option or hook for this. So this module replaces two patterns of its parser and uses a few private
methods, and pyproject.toml caps its version. Before raising the cap, run tests/e2e/access/test_roles.py and
tests/integration/runtime.
"""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Sequence

from nats import errors
from nats.protocol import parser

from apportion.wire.connection import NatsConnection

_log = logging.getLogger(__name__)

# The server ends a subject only at a space or a tab, but nats-py's patterns also end it at a form feed.
_ADDRESS = rb"[ \t]+([^ \t\r\n]+)[ \t]+(\d+)[ \t]+(([^ \t\r\n]+)[ \t]+)?"
parser.MSG_RE = re.compile(rb"\AMSG%b(\d+)\r\n" % _ADDRESS)
parser.HMSG_RE = re.compile(rb"\AHMSG%b(\d+)[ \t]+(\d+)\r\n" % _ADDRESS)

_is_subject = re.compile(r"\S+").fullmatch
_PUBLISH = b"HPUB %b %b %d %d\r\nNATS/1.0\r\n%b\r\n%b\r\n"
_AROUND_HEADERS = len(b"NATS/1.0\r\n\r\n")


class ServiceConnection(NatsConnection):
    on_reconnect: Callable[[], Awaitable[None]] | None = None

    def __init__(self) -> None:
        super().__init__()
        self._collectors: dict[bytes, Callable[[bytes], None]] = {}  # By the subject of the replies.

    async def request_all(self, messages: Sequence[tuple[str, bytes, bytes]], timeout_s: float) -> list[bytes]:
        """Send these subjects, header lines and bodies in order, and return the replies. Raises as `request` does.

        They go in one write, and their replies skip nats-py's queue. A reply is empty if nobody listens.
        """
        replies, all_came, inbox = list[bytes](), asyncio.Event(), self.new_inbox().encode()

        def collect(reply: bytes) -> None:
            replies.append(reply)
            if len(replies) == len(messages):
                all_came.set()

        frames = b"".join([self._frame(inbox, *message) for message in messages])
        if not self.is_connected:
            raise errors.ConnectionClosedError if self.is_closed else errors.ConnectionReconnectingError
        subscription = await self.subscribe(inbox.decode())
        self._collectors[inbox] = collect
        try:
            await self._send_command(frames)
            await self._flush_pending()
            async with asyncio.timeout(timeout_s):
                await all_came.wait()
        finally:
            del self._collectors[inbox]
            if not self.is_closed:
                await subscription.unsubscribe()
        return replies

    def _frame(self, inbox: bytes, subject: str, headers: bytes, body: bytes) -> bytes:
        before_body = _AROUND_HEADERS + len(headers)
        if not _is_subject(subject):
            raise errors.BadSubjectError
        if before_body + len(body) > self._max_payload:
            raise errors.MaxPayloadError
        return _PUBLISH % (subject.encode(), inbox, before_body, before_body + len(body), headers, body)

    async def _reconnected(self) -> None:
        await super()._reconnected()
        if self.on_reconnect:
            await self.on_reconnect()

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if self._collectors and (collect := self._collectors.get(bytes(subject))):
            return collect(data)
        try:
            await super()._process_msg(sid, subject, reply, data, headers)
        except (ValueError, IndexError):
            _log.warning("dropped a message on %r, whose subjects or headers cannot be read", bytes(subject[:200]))
