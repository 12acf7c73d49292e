"""A service's connection, which no client's message can break.

The NATS server passes on subjects and headers that nats-py cannot parse: a subject with a form feed or with bytes that
are not UTF-8, or a header block that is cut short. nats-py then stops reading or reconnects, so any client could
disconnect the ledger.

nats-py has no option or hook for this. So this module replaces two patterns of its parser and wraps one private
method, and pyproject.toml caps its version. Before raising the cap, run tests/e2e/access/test_roles.py.
"""

import logging
import re
from collections.abc import Awaitable, Callable

from nats.protocol import parser

from apportion.wire.connection import NatsConnection

_log = logging.getLogger(__name__)

# The server ends a subject only at a space or a tab, but nats-py's patterns also end it at a form feed.
_ADDRESS = rb"[ \t]+([^ \t\r\n]+)[ \t]+(\d+)[ \t]+(([^ \t\r\n]+)[ \t]+)?"
parser.MSG_RE = re.compile(rb"\AMSG%b(\d+)\r\n" % _ADDRESS)
parser.HMSG_RE = re.compile(rb"\AHMSG%b(\d+)[ \t]+(\d+)\r\n" % _ADDRESS)


class ServiceConnection(NatsConnection):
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
