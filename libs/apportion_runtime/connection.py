"""A service's connection, which no client's message can break.

NATS passes on subjects and headers that nats-py cannot read. That would then stop reading, or reconnect.
"""

import logging
import re
from collections.abc import Awaitable, Callable

from nats.protocol import parser

from apportion.wire.connection import Link

_log = logging.getLogger(__name__)

# The server ends a subject only at a space or a tab, and nats-py also at a form feed.
_ADDRESS = rb"[ \t]+([^ \t\r\n]+)[ \t]+(\d+)[ \t]+(([^ \t\r\n]+)[ \t]+)?"
parser.MSG_RE = re.compile(rb"\AMSG%b(\d+)\r\n" % _ADDRESS)
parser.HMSG_RE = re.compile(rb"\AHMSG%b(\d+)[ \t]+(\d+)\r\n" % _ADDRESS)


class WaryLink(Link):
    on_reconnect: Callable[[], Awaitable[None]] | None = None

    async def _reconnected(self) -> None:
        await super()._reconnected()
        if self.on_reconnect:
            await self.on_reconnect()

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        try:
            await super()._process_msg(sid, subject, reply, data, headers)
        except (ValueError, IndexError):
            _log.warning("dropped a message on %r, whose subjects or headers cannot be read", bytes(subject[:200]))
