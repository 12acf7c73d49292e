"""The service's half of `apportion.wire.transport`: bodies that travel in parts, and the memory that they may take.

The parts of a request are buffered until the last one comes, and those of a reply until the caller has fetched them. A
transfer that is left unfinished expires. When the buffer is full, a new request is refused, but a new reply displaces
the oldest ones.
"""

import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from math import ceil
from typing import NamedTuple

from apportion.callers import OWNER, Caller
from apportion.errors import BadInputError, UnavailableError
from apportion.wire.transport import DOWNLOAD_HEADER, MAX_REQUEST_BYTES, PART_BYTES, UPLOAD_HEADER, Part

MAX_BUFFERED_BYTES = 2 * MAX_REQUEST_BYTES  # For the requests of one pool, and as much again for its replies.
_SMALL_REQUEST_BYTES = 16 << 10  # These are always accepted, so large submissions never crowd out heartbeats.
_EXPIRE_AFTER_S = 120
_POOLS = {"admin": "people", "submitter": "people", "viewer": "people", "agent": "nodes", "simulator": "nodes"}


def pool_of(caller: Caller) -> str:
    """Each pool has its own memory limit, so that users cannot crowd out agents, nor agents the services."""
    return "services" if caller is OWNER else _POOLS.get(caller.role, "services")


class Reply(NamedTuple):
    body: bytes
    headers: dict[str, str] | None = None


class _Transfer(NamedTuple):
    parts: list[bytes]  # A reply is kept in one piece, because splitting a huge one would stall the event loop.
    size: int
    touched_s: float


class _TransferBuffer:
    """Unfinished transfers by caller and id, least recently used first."""

    def __init__(self) -> None:
        self.size = 0
        self.sizes: Counter[Caller] = Counter()
        self._transfers: dict[tuple[Caller, str], _Transfer] = {}

    def pop(self, key: tuple[Caller, str]) -> _Transfer:
        transfer = self._transfers.pop(key, None) or _Transfer([], 0, 0)
        self.size -= transfer.size
        self.sizes[key[0]] -= transfer.size
        return transfer

    def put(self, key: tuple[Caller, str], parts: list[bytes], size: int) -> None:
        self._transfers[key] = _Transfer(parts, size, time.monotonic())
        self.size += size
        self.sizes[key[0]] += size

    def expire(self, max_bytes: float = float("inf")) -> None:
        while self._transfers:
            key, oldest = next(iter(self._transfers.items()))
            if self.size <= max_bytes and time.monotonic() - oldest.touched_s <= _EXPIRE_AFTER_S:
                return
            self.pop(key)


class Transfers:
    """The large bodies of one pool of callers."""

    def __init__(self) -> None:
        self._uploads, self._downloads = _TransferBuffer(), _TransferBuffer()
        self._answering_bytes = 0
        self._answering: Counter[Caller] = Counter()

    async def exchange(
        self, caller: Caller, headers: Mapping[str, str], body: bytes, respond: Callable[[bytes], Awaitable[bytes]]
    ) -> Reply:
        """The reply to one message, which may be a whole request, a part of one, or a request for a part of a reply."""
        self._uploads.expire()
        self._downloads.expire()
        if DOWNLOAD_HEADER in headers:
            return Reply(self._download(caller, Part.parse(headers[DOWNLOAD_HEADER])))
        if UPLOAD_HEADER in headers:
            whole = self._upload(caller, Part.parse(headers[UPLOAD_HEADER]), body)
            if whole is None:
                return Reply(b"")
            body = whole
        elif len(body) > _SMALL_REQUEST_BYTES:
            self._require_memory(caller, len(body))
        self._answering_bytes += len(body)
        self._answering[caller] += len(body)
        try:
            answer = await respond(body)
        finally:
            self._answering_bytes -= len(body)
            self._answering[caller] -= len(body)
        if len(answer) <= PART_BYTES:
            return Reply(answer)
        first = Part(secrets.token_hex(8), 0, ceil(len(answer) / PART_BYTES))
        self._downloads.expire(MAX_BUFFERED_BYTES - len(answer))
        self._downloads.put((caller, first.transfer), [answer], len(answer))
        return Reply(answer[:PART_BYTES], {DOWNLOAD_HEADER: str(first)})

    def _require_memory(self, caller: Caller, size: int) -> None:
        callers_bytes, per_caller = self._answering[caller] + self._uploads.sizes[caller], MAX_BUFFERED_BYTES // 2
        if caller is not OWNER and callers_bytes + size > per_caller:
            raise UnavailableError(f"{caller.name} already has {per_caller >> 20} MiB of requests here; try again")
        if self._answering_bytes + self._uploads.size + size > MAX_BUFFERED_BYTES:
            raise UnavailableError(f"the service already has {MAX_BUFFERED_BYTES >> 20} MiB of requests; try again")

    def _upload(self, caller: Caller, part: Part, body: bytes) -> bytes | None:
        parts, size, _ = self._uploads.pop((caller, part.transfer))
        if not 0 <= part.number < part.total:
            raise BadInputError(f"a request in {part.total} parts has no part {part.number}")
        if part.number != len(parts):
            raise UnavailableError("an earlier part of the request is missing; send it all again")
        size += len(body)
        if size > MAX_REQUEST_BYTES:
            raise BadInputError(f"the request is larger than {MAX_REQUEST_BYTES >> 20} MiB; split it")
        size = size if parts else max(size, _SMALL_REQUEST_BYTES)  # Tiny first parts cost memory too.
        self._require_memory(caller, size)
        parts.append(body)
        if len(parts) == part.total:
            return b"".join(parts)
        self._uploads.put((caller, part.transfer), parts, size)
        return None

    def _download(self, caller: Caller, part: Part) -> bytes:
        parts, size, _ = self._downloads.pop((caller, part.transfer))
        start, end = part.number * PART_BYTES, (part.number + 1) * PART_BYTES
        if not 0 <= start < size:
            raise UnavailableError("the rest of the reply is no longer kept; ask again")
        if end < size:
            self._downloads.put((caller, part.transfer), parts, size)
        return parts[0][start:end]
