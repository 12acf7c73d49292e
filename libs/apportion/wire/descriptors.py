"""Reading and writing a terminal, a pipe or a file from the event loop.

asyncio's own pipes refuse regular files, and make a descriptor non-blocking for every process that shares it, such as
the user's shell. These wait until a descriptor is ready instead, and leave its mode alone.
"""

import asyncio
import errno
import os
import select
from contextlib import suppress


def is_ready(descriptor: int, event: int = select.POLLIN) -> bool:
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(0))


async def until_ready(descriptor: int, event: int = select.POLLIN) -> None:
    if is_ready(descriptor, event):
        return
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    is_reading = event == select.POLLIN
    (loop.add_reader if is_reading else loop.add_writer)(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_reader if is_reading else loop.remove_writer)(descriptor)


async def read(descriptor: int, max_bytes: int) -> bytes:
    """Empty at the end, which a terminal reports as an error."""
    while True:
        await until_ready(descriptor)
        try:
            return os.read(descriptor, max_bytes)
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno == errno.EIO:
                return b""
            raise


async def write(descriptor: int, data: bytes) -> None:
    """It goes in pieces that a pipe which is ready takes without blocking."""
    rest = memoryview(data)
    while rest:
        await until_ready(descriptor, select.POLLOUT)
        with suppress(BlockingIOError):
            rest = rest[os.write(descriptor, rest[: select.PIPE_BUF]) :]
            continue
        await asyncio.sleep(0.01)  # A terminal whose other end is closed counts as ready even when it is full.
