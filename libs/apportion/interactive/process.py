"""A process in a job, as a client sees it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

from apportion.errors import ApportionError
from apportion.messages import Exit, Stream, TerminalSize
from apportion.model import build
from apportion.wire.channel import Channel


class Completed(NamedTuple):
    """`reason` says why the command did not start, or why it was killed."""

    exit_code: int
    stdout: bytes
    stderr: bytes
    reason: str | None = None


class Process:
    """Iterate over it for its output, as pairs such as ("stdout", b"hi"). After that, it has an `exit_code`.

    Each method raises UnavailableError once the stream is lost. The process waits while its output is not read.
    """

    def __init__(self, channel: Channel, allocation: int) -> None:
        self.allocation = allocation
        self.exit_code: int | None = None
        self.reason: str | None = None
        self._channel = channel

    async def write(self, data: bytes) -> None:
        """Send to its standard input. This waits while the process does not read."""
        if data:
            await self._channel.send("data", data)

    async def close_stdin(self) -> None:
        """On a terminal, this types Ctrl-D."""
        await self._channel.send("eof")

    async def resize(self, rows: int, columns: int) -> None:
        await self._channel.send("resize", build(TerminalSize, rows=rows, columns=columns).to_json().encode())

    async def read(self) -> tuple[Stream, bytes] | None:
        """The next output, or None once the process has exited. A terminal has only `stdout`."""
        while self.exit_code is None:
            kind, body = await self._channel.receive()
            if kind == "exit":
                end = Exit.model_validate_json(body)
                self.exit_code, self.reason = end.exit_code, end.reason
            elif kind in ("data", "stderr"):
                return "stdout" if kind == "data" else "stderr", body
        return None

    async def __aiter__(self) -> AsyncIterator[tuple[Stream, bytes]]:
        while output := await self.read():
            yield output

    async def communicate(self, stdin: bytes | None = None) -> Completed:
        """Send `stdin`, if there is any, and close it. Returns once the process has exited, with all its output."""

        async def feed() -> None:
            with suppress(ApportionError):  # Reading reports it.
                if stdin is not None:
                    await self.write(stdin)
                    await self.close_stdin()

        feeding, collected = asyncio.create_task(feed()), {"stdout": bytearray(), "stderr": bytearray()}
        try:
            async for stream, data in self:
                collected[stream] += data
        finally:
            feeding.cancel()
        assert self.exit_code is not None
        return Completed(self.exit_code, bytes(collected["stdout"]), bytes(collected["stderr"]), self.reason)
