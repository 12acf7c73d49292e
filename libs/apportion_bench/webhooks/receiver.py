"""An HTTP server on loopback that does as little as it can, so that the time is the sender's."""

import asyncio
import re
from contextlib import closing, suppress
from time import perf_counter


class Receiver:
    """It holds back its answers until `awake` is set. `accepted` has the time of each event, by its id."""

    def __init__(self) -> None:
        self.awake, self.accepted = asyncio.Event(), dict[bytes, float]()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                headers = dict(re.findall(rb"\n([^:]+): ([^\r]*)", (await reader.readuntil(b"\r\n\r\n")).lower()))
                await reader.readexactly(int(headers[b"content-length"]))
                await self.awake.wait()
                writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
                self.accepted.setdefault(headers[b"webhook-id"], perf_counter())
