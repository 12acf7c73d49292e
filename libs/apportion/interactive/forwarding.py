"""A port on this machine's loopback, each of whose connections gets a stream to a job's port."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from apportion.errors import ApportionError, BadInputError
from apportion.wire import tunnel
from apportion.wire.channel import Channel, ClosedError

LOOPBACK = "127.0.0.1"
MAX_CONNECTIONS = 200  # Further ones wait. A node gives one credential only so many streams.
_BACKLOG = 1024
_ACCEPT_AGAIN_S = 0.1


@asynccontextmanager
async def listening(
    port: int, open_stream: Callable[[], AbstractAsyncContextManager[tuple[Channel, int]]], warn: Callable[[str], None]
) -> AsyncIterator[int]:
    """Yields the port, which is a free one if 0 was given. `warn` is told why a connection was dropped."""
    if not isinstance(port, int) or not 0 <= port < 1 << 16:
        raise BadInputError(f"a local port is a number from 1 to 65535, or 0 for a free one (got {port!r:.60})")
    try:
        listener = socket.create_server((LOOPBACK, port), backlog=_BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise BadInputError(f"cannot listen on {LOOPBACK}:{port} ({cause}); choose another local port") from None
    slots = asyncio.Semaphore(MAX_CONNECTIONS)

    async def carry(connection: socket.socket) -> None:
        try:
            async with open_stream() as (channel, _):
                await channel.greet()
                await tunnel.join(channel, connection)
        except ClosedError:
            pass  # The job's server has dropped the connection.
        except ApportionError as error:
            warn(str(error))
        finally:
            connection.close()
            slots.release()

    async def keep_accepting() -> None:
        async with asyncio.TaskGroup() as connections:
            while await slots.acquire():
                try:
                    connections.create_task(carry((await asyncio.get_running_loop().sock_accept(listener))[0]))
                except OSError as error:
                    warn(f"cannot accept a connection: {error.strerror}")
                    slots.release()
                    await asyncio.sleep(_ACCEPT_AGAIN_S)

    with listener:
        listener.setblocking(False)
        accepting = asyncio.create_task(keep_accepting())
        try:
            yield listener.getsockname()[1]
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
