"""The service's half of `apportion.transport`: bodies that travel in parts, and the memory that large ones may take."""

import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from apportion.callers import OWNER, Caller
from apportion.errors import BadInputError, UnavailableError
from apportion.wire import transport
from apportion.wire.transport import DOWNLOAD_HEADER, MAX_REQUEST_BYTES, PART_BYTES, UPLOAD_HEADER, Part

MOST_HELD_BYTES = 2 * MAX_REQUEST_BYTES  # In each pool, of requests, and as much again of replies.
_ALWAYS_TAKEN_BYTES = 16 << 10  # So that large submissions never crowd out heartbeats and queries.
_LIFE_S = 120
_POOLS = {"admin": "people", "submitter": "people", "viewer": "people", "agent": "nodes", "simulator": "nodes"}


def pool_of(caller: Caller) -> str:
    """Each has memory of its own, so that no person can keep out the nodes, or a node the services."""
    return "services" if caller is OWNER else _POOLS.get(caller.role, "services")


class _Kept(NamedTuple):
    parts: list[bytes]
    size: int
    touched_s: float


class _Shelf:
    """Transfers under way, by caller and id, the longest untouched first."""

    def __init__(self) -> None:
        self.size = 0
        self.sizes: Counter[Caller] = Counter()
        self._kept: dict[tuple[Caller, str], _Kept] = {}

    def take(self, key: tuple[Caller, str]) -> _Kept:
        kept = self._kept.pop(key, None) or _Kept([], 0, 0)
        self.size -= kept.size
        self.sizes[key[0]] -= kept.size
        return kept

    def put(self, key: tuple[Caller, str], parts: list[bytes], size: int) -> None:
        self._kept[key] = _Kept(parts, size, time.monotonic())
        self.size += size
        self.sizes[key[0]] += size

    def tidy(self, most_bytes: float = float("inf")) -> None:
        while self._kept:
            key, oldest = next(iter(self._kept.items()))
            if self.size <= most_bytes and time.monotonic() - oldest.touched_s <= _LIFE_S:
                return
            self.take(key)


class Transfers:
    def __init__(self) -> None:
        self._uploads, self._downloads = _Shelf(), _Shelf()
        self._answering_bytes = 0
        self._answering: Counter[Caller] = Counter()

    async def exchange(
        self, caller: Caller, headers: Mapping[str, str], body: bytes, respond: Callable[[bytes], Awaitable[bytes]]
    ) -> tuple[bytes, dict[str, str] | None]:
        """The body and the headers that answer one message."""
        self._uploads.tidy()
        self._downloads.tidy()
        if DOWNLOAD_HEADER in headers:
            return self._download(caller, Part.parse(headers[DOWNLOAD_HEADER])), None
        if UPLOAD_HEADER in headers:
            whole = self._upload(caller, Part.parse(headers[UPLOAD_HEADER]), body)
            if whole is None:
                return b"", None
            body = whole
        elif len(body) > _ALWAYS_TAKEN_BYTES:
            self._require_room(caller, len(body))
        self._answering_bytes += len(body)
        self._answering[caller] += len(body)
        try:
            answer = await respond(body)
        finally:
            self._answering_bytes -= len(body)
            self._answering[caller] -= len(body)
        if len(answer) <= PART_BYTES:
            return answer, None
        parts, transfer = transport.split(answer), secrets.token_hex(8)
        self._downloads.tidy(MOST_HELD_BYTES - len(answer))
        self._downloads.put((caller, transfer), parts, len(answer))
        return parts[0], {DOWNLOAD_HEADER: str(Part(transfer, 0, len(parts)))}

    def _require_room(self, caller: Caller, size: int) -> None:
        if caller is not OWNER and self._answering[caller] + self._uploads.sizes[caller] + size > MOST_HELD_BYTES // 2:
            raise UnavailableError(f"{caller.name} already has {MOST_HELD_BYTES >> 21} MiB of requests here; try again")
        if self._answering_bytes + self._uploads.size + size > MOST_HELD_BYTES:
            raise UnavailableError(f"the service already holds {MOST_HELD_BYTES >> 20} MiB of requests; try again")

    def _upload(self, caller: Caller, part: Part, body: bytes) -> bytes | None:
        parts, size, _ = self._uploads.take((caller, part.transfer))
        if not 0 <= part.number < part.total:
            raise BadInputError(f"a request in {part.total} parts has no part {part.number}")
        if part.number != len(parts):
            raise UnavailableError("an earlier part of the request is missing; send it all again")
        size += len(body)
        if size > MAX_REQUEST_BYTES:
            raise BadInputError(f"the request is larger than {MAX_REQUEST_BYTES >> 20} MiB; split it")
        size = size if parts else max(size, _ALWAYS_TAKEN_BYTES)  # Tiny first parts cost memory too.
        self._require_room(caller, size)
        parts.append(body)
        if len(parts) == part.total:
            return b"".join(parts)
        self._uploads.put((caller, part.transfer), parts, size)
        return None

    def _download(self, caller: Caller, part: Part) -> bytes:
        parts, size, _ = self._downloads.take((caller, part.transfer))
        if not 0 <= part.number < len(parts):
            raise UnavailableError("the rest of the reply is no longer kept; ask again")
        if part.number < len(parts) - 1:
            self._downloads.put((caller, part.transfer), parts, size)
        return parts[part.number]
