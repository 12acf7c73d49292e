"""Looking after the home's credentials: answering admins on other machines, and taking expired ones from NATS.

It runs in the process of `up`, or as `apportion credential serve`. It connects as the owner, whose home it has.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from apportion import home
from apportion.callers import Caller
from apportion.errors import ApportionError
from apportion_ops import issuing
from apportion_ops.auth import credentials
from apportion_protocol.credential_messages import ISSUE, LIST, REVOKE
from apportion_runtime import service
from apportion_runtime.bus import Bus

_log = logging.getLogger(__name__)
_CHECK_EVERY_S = 1


async def serve(bus: Bus) -> NoReturn:
    # In threads, because each waits for the lock and then for NATS to reload.
    await bus.serve_as(ISSUE, lambda *request: asyncio.to_thread(issuing.issue, *request))
    await bus.serve_as(REVOKE, lambda *request: asyncio.to_thread(issuing.revoke, *request))
    await bus.serve_as(LIST, lambda *request: asyncio.to_thread(issuing.list_issued, *request))
    await bus.announce_ready("credentials")
    await _keep_dropping_expired()


@asynccontextmanager
async def beside_up() -> AsyncIterator[None]:
    """Serve meanwhile, if `up` has its own NATS. With an outside one, the credentials may be in another home."""
    if not issuing.has_private_nats():
        yield
        return
    is_stopping = asyncio.Event()
    task = asyncio.create_task(service.keep_running("credentials", serve, is_stopping))
    try:
        yield
    finally:
        is_stopping.set()
        task.cancel()
        await asyncio.wait([task])


async def _keep_dropping_expired() -> NoReturn:
    """The services refuse an expired credential by themselves, but only NATS can end its subscriptions."""
    dropped: set[Caller] = set()
    last_failure = None
    while True:
        try:
            issued = await asyncio.to_thread(credentials.load, home.home())
            expired = {it.caller for it in issued if it.caller.has_expired(time.time())}
            if new := sorted(it.name for it in expired - dropped):
                notes = await asyncio.to_thread(issuing.drop_expired)
                _log.warning("; ".join([f"expired credentials: {', '.join(new)}", *notes]))
            dropped, last_failure = expired, None
        except (ApportionError, OSError) as error:
            if str(error) != last_failure:
                _log.warning("cannot take expired credentials from NATS: %s", last_failure := str(error))
        await asyncio.sleep(_CHECK_EVERY_S)
