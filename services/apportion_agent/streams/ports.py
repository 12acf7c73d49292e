"""A stream to one of a job's ports. Jobs share the node's network, also in a container, so it is on loopback."""

import asyncio
import socket
from contextlib import suppress

from apportion.errors import BadInputError, UnavailableError
from apportion.jobs.ports import port_variable
from apportion.wire import tunnel
from apportion.wire.channel import Channel
from apportion_agent.drivers.attempt import Attempt

WAIT_FOR_SERVER_S = 10
_TRY_EVERY_S = 0.1
_LOOPBACKS = (socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")


async def serve(channel: Channel, attempt: Attempt, name: str, port: int) -> None:
    """A server that is still starting gets a few seconds. Once the job has ended, the port may be another job's."""

    async def keep_trying() -> None:
        while attempt.is_running():
            for family, address in _LOOPBACKS:
                with suppress(OSError), socket.socket(family) as connection:
                    connection.setblocking(False)
                    await asyncio.get_running_loop().sock_connect(connection, (address, port))
                    patience.reschedule(None)
                    return await tunnel.join(channel, connection)
            await asyncio.sleep(_TRY_EVERY_S)
            channel.require_open()
        raise BadInputError("the job has ended")

    try:
        async with asyncio.timeout(WAIT_FOR_SERVER_S) as patience:
            await keep_trying()
    except TimeoutError:
        raise UnavailableError(
            f"nothing in the job listens on its port {name}. "
            f"Its server must use ${port_variable(name)}, which is {port}, on 127.0.0.1 or on all addresses"
        ) from None
