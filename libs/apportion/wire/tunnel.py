"""Joining a TCP connection to a stream. The client and the agent each do so at their end of a forwarded port."""

import asyncio
import socket
import struct
from collections.abc import Coroutine
from contextlib import suppress

from apportion.wire.channel import FRAME_BYTES, Channel

_RESET_ON_CLOSE = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)


async def first_of(*work: Coroutine[None, None, object]) -> None:
    """Run these until one returns or raises, and cancel the others."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()


async def join(channel: Channel, connection: socket.socket) -> None:
    """Copy both ways until both have ended, each on its own. Raises the stream's error.

    A connection that breaks is reset at the other end too, so that a download which was cut short never looks whole.
    """
    loop, has_sent_all, is_whole = asyncio.get_running_loop(), asyncio.Event(), False

    async def send() -> None:
        with suppress(OSError):
            while data := await loop.sock_recv(connection, FRAME_BYTES):
                await channel.send("data", data)
            await channel.send("eof")
            await channel.until_read()
            has_sent_all.set()
            await asyncio.Future()
        await channel.until_read()  # A server may answer, and then reset the connection on the rest of a request.

    async def receive() -> None:
        nonlocal is_whole
        while (frame := await channel.receive()).kind != "eof":
            try:
                await loop.sock_sendall(connection, frame.body)
            except OSError:
                await first_of(has_sent_all.wait(), asyncio.sleep(1))  # What it has said before it left is passed on.
                return
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        is_whole = True
        await first_of(has_sent_all.wait(), channel.until_closed())

    connection.setblocking(False)
    with suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    try:
        await first_of(send(), receive())
    finally:
        if not is_whole:
            with suppress(OSError):
                connection.setsockopt(*_RESET_ON_CLOSE)
