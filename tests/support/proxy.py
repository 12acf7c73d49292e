"""A TCP proxy on loopback that can be made to fail as a network does.

async with Proxy.to(server.url) as proxy:
    connection = await nats.connect(proxy.url)
    with proxy.black_hole():
        ...
"""

import asyncio
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"
_CHUNK_BYTES = 1 << 16


class _Gate(asyncio.Event):
    """Set while it is open. Faults may overlap, and it opens when the last one ends."""

    def __init__(self):
        super().__init__()
        self._faults = 0
        self.set()

    @contextmanager
    def shut(self):
        self._faults += 1
        self.clear()
        try:
            yield
        finally:
            self._faults -= 1
            if not self._faults:
                self.set()


class Proxy:
    """`url` is the server's, with the proxy's port."""

    def __init__(self, port):
        self.url = None
        self._port = port
        self._cuts, self._requests, self._replies = _Gate(), _Gate(), _Gate()
        self._connections = set()

    @classmethod
    @asynccontextmanager
    async def to(cls, url):
        parts = urlsplit(url)
        assert parts.hostname == LOOPBACK
        proxy = cls(parts.port)
        listener = await asyncio.start_server(proxy._accept, LOOPBACK, 0)
        port = listener.sockets[0].getsockname()[1]
        proxy.url = parts._replace(netloc=f"{parts.netloc.rpartition(':')[0]}:{port}").geturl()
        try:
            yield proxy
        finally:
            listener.close()
            proxy.reset()
            await asyncio.gather(*proxy._connections, return_exceptions=True)

    def reset(self):
        """Break every connection. What was on its way is lost."""
        for connection in self._connections:
            connection.cancel()

    @contextmanager
    def cut(self):
        """Break every connection, and each new one."""
        with self._cuts.shut():
            self.reset()
            yield

    @contextmanager
    def black_hole(self, *, only_replies=False):
        """Nothing passes, not even word that one end has closed. It all arrives afterwards, unless it is `reset`."""
        with self._replies.shut(), nullcontext() if only_replies else self._requests.shut():
            yield

    def _accept(self, reader, writer):
        connection = asyncio.create_task(self._relay(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.close())
        if not self._cuts.is_set():
            connection.cancel()

    async def _relay(self, from_client, to_client):
        await self._requests.wait()
        try:
            from_server, to_server = await asyncio.open_connection(LOOPBACK, self._port)
        except OSError:
            return
        try:
            await asyncio.gather(
                _pump(from_client, to_server, self._requests), _pump(from_server, to_client, self._replies)
            )
        finally:
            to_server.close()


async def _pump(reader, writer, gate):
    with suppress(OSError):
        while (data := await reader.read(_CHUNK_BYTES)) and await gate.wait() and not writer.is_closing():
            writer.write(data)
            await writer.drain()
    await gate.wait()
    writer.close()
