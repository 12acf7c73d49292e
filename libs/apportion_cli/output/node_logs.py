"""Reading attempts' output from the agents that keep it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from mmap import mmap
from typing import get_args

from apportion.amounts import DISK, show
from apportion.client import Client
from apportion.errors import BadInputError, ForbiddenError, NotFoundError, UnavailableError
from apportion.messages import LogsReply, Stream
from apportion.views import AllocationView
from apportion_reports.terminal import note

Sink = Callable[[AllocationView, Stream, bytes], None]
STREAMS: tuple[Stream, ...] = get_args(Stream)
CHUNKS_PER_TURN = 16
_PAST_THE_END = 1 << 62


class NotKeptError(Exception):
    """The attempt's node has dropped its output."""


class NodeLogs:
    """A method that needs an agent raises UnavailableError, at once if its node is already among the `silent`."""

    def __init__(self, client: Client, sink: Sink) -> None:
        self._client, self._sink = client, sink
        self.silent: set[str] = set()
        self.shown: set[int] = set()  # The attempts of which something has gone to the sink.
        self._offsets: Counter[tuple[int, Stream]] = Counter()
        self._tails: dict[tuple[int, Stream], int] = {}  # How many lines are wanted of a stream that is still unread.
        self._fetched: dict[tuple[int, Stream], LogsReply] = {}
        self._fetched_early: set[tuple[int, Stream]] = set()  # While the attempt still ran, so more may have come.

    async def probe(self, attempts: Iterable[AllocationView]) -> None:
        """Find out which of their nodes are silent."""
        one_each = {it.node: it for it in attempts}.values()
        await asyncio.gather(*(self._ask(it, "stdout", _PAST_THE_END) for it in one_each), return_exceptions=True)

    async def keep_last(self, lines: int, attempts: Sequence[AllocationView]) -> None:
        """Skip all but the last lines of each stream of one replica, whose attempts these are."""
        for stream in STREAMS:
            left = lines
            for attempt in reversed(attempts):
                self._tails[attempt.id, stream] = left
                if len(attempts) > 1:
                    await self._fetch(attempt, stream)
                    if chunk := self._fetched.get((attempt.id, stream)):
                        left -= _count_lines(chunk.data)

    async def fetch_ahead(self, attempts: Iterable[AllocationView]) -> None:
        """Ask for the next chunks of several attempts at once."""
        await asyncio.gather(*(self._fetch(attempt, stream) for attempt in attempts for stream in STREAMS))

    async def read(self, attempt: AllocationView, max_chunks: int = CHUNKS_PER_TURN) -> int:
        """Read a limited number of chunks of each stream, so that one replica cannot delay the others.

        Returns how many, for the longer stream. Raises NotKeptError.
        """
        return max([await self._read_stream(attempt, stream, max_chunks) for stream in STREAMS])

    def forget(self, attempt: AllocationView) -> None:
        for stream in STREAMS:
            for kept in (self._offsets, self._tails, self._fetched):
                kept.pop((attempt.id, stream), None)

    async def _read_stream(self, attempt: AllocationView, stream: Stream, max_chunks: int) -> int:
        for chunks in range(max_chunks):
            is_from_before_the_end = attempt.state == "ended" and (attempt.id, stream) in self._fetched_early
            self._fetched_early.discard((attempt.id, stream))
            chunk = self._fetched.pop((attempt.id, stream), None) or await self._next(attempt, stream)
            if chunk.skipped:
                note(f"{show(DISK, chunk.skipped)} bytes of replica {attempt.replica}'s {stream} are no longer kept")
            if not chunk.data and not chunk.complete and is_from_before_the_end:
                continue
            if not chunk.data:
                if not chunk.complete and attempt.outcome in ("succeeded", "failed") and stream == "stdout":
                    raise NotKeptError
                return chunks
            self.shown.add(attempt.id)
            self._sink(attempt, stream, chunk.data)
            if chunk.complete:
                return chunks + 1
        return max_chunks

    async def _fetch(self, attempt: AllocationView, stream: Stream) -> None:
        if (attempt.id, stream) not in self._fetched:
            with suppress(UnavailableError):
                self._fetched[attempt.id, stream] = await self._next(attempt, stream)
                if attempt.state != "ended":
                    self._fetched_early.add((attempt.id, stream))

    async def _next(self, attempt: AllocationView, stream: Stream) -> LogsReply:
        key = attempt.id, stream
        if key not in self._tails:
            chunk = await self._ask(attempt, stream, self._offsets[key])
            self._offsets[key] += chunk.skipped + len(chunk.data)
            return chunk
        self._offsets[key], chunk = await self._tail(attempt, stream, self._tails[key])
        del self._tails[key]
        return chunk

    async def _tail(self, attempt: AllocationView, stream: Stream, lines: int) -> tuple[int, LogsReply]:
        """The last lines as one chunk, and the offset after them."""
        try:
            chunk, is_cut = await self._ask(attempt, stream, 0, lines), True
        except (ForbiddenError, NotFoundError):
            raise
        except BadInputError:  # An agent of an earlier release sends only from the start.
            chunk, is_cut = await self._ask(attempt, stream, 0), False
        offset, data, newlines = chunk.skipped + len(chunk.data), bytearray(chunk.data), chunk.data.count(b"\n")
        while chunk.data and not chunk.complete and not (is_cut and newlines >= lines):
            chunk = await self._ask(attempt, stream, offset)
            offset, newlines = offset + chunk.skipped + len(chunk.data), newlines + chunk.data.count(b"\n")
            data += chunk.data
        return offset, LogsReply(data=bytes(data[start_of_last(lines, data) :]), complete=chunk.complete)

    async def _ask(self, attempt: AllocationView, stream: Stream, offset: int, tail: int | None = None) -> LogsReply:
        if attempt.node in self.silent:
            raise UnavailableError(f"no connection to the agent of {attempt.node}")
        try:
            return await self._client.logs(attempt, stream, offset, tail=tail)
        except UnavailableError:
            self.silent.add(attempt.node)
            raise


def start_of_last(lines: int, data: bytearray | mmap, first: int = 0) -> int:
    """Where the last so many lines begin, from `first` on."""
    start = len(data)
    for _ in range(lines):
        if start <= first:
            break
        start = max(data.rfind(b"\n", first, start - 1) + 1, first)
    return start


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data[-1:] not in b"\n")
