"""Requests over NATS: retrying, errors, and bodies that are too large for one message.

A large body travels in parts on the request's own subject, one round trip each. Every part of a request carries
`Apportion-Upload: ID INDEX COUNT`, and the last gets the real reply. A large reply comes as its first part, with
`Apportion-Download: ID 0 COUNT`, and the caller asks for the others by sending that header back with the index it
wants.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import NamedTuple, Self

import nats
from nats.aio.client import Client
from nats.aio.msg import Msg

from apportion.errors import BadInputError, UnavailableError, from_code
from apportion.messages import ErrorReply
from apportion.wire.connection import InterruptedRequestError, NatsConnection

PART_BYTES = 512 << 10
MAX_REQUEST_BYTES = 256 << 20
UPLOAD_HEADER = "Apportion-Upload"
DOWNLOAD_HEADER = "Apportion-Download"
ERROR_HEADER = "Apportion-Error"
_SECONDS_PER_PART = 3
# An interrupted request gets its whole time for retries again, but only this often: it may be what crashes each leader.
_MAX_DEADLINE_RESETS = 3


class NobodyListensError(UnavailableError):
    """NATS is there, but no service has the subject."""


class Part(NamedTuple):
    transfer: str
    number: int
    total: int

    @classmethod
    def parse(cls, header: str) -> Self:
        try:
            transfer, number, total = header.split()
            return cls(transfer, int(number), int(total))
        except ValueError:
            raise BadInputError(f"cannot read the header {header!r:.60}; expected 'ID INDEX COUNT'") from None

    def __str__(self) -> str:
        return f"{self.transfer} {self.number} {self.total}"


def split(body: bytes) -> list[bytes]:
    return [body[start : start + PART_BYTES] for start in range(0, len(body), PART_BYTES)]


@contextmanager
def cancellable() -> Iterator[None]:
    """Wrap calls of nats-py in this. It swallows a cancellation that comes during a flush or together with a reply."""
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError


@asynccontextmanager
async def connected(url: str) -> AsyncIterator[NatsConnection]:
    connection = NatsConnection()
    await connection.open(url)
    try:
        yield connection
    finally:
        with suppress(OSError, RuntimeError):  # Closing flushes, which fails if the server has gone.
            await connection.close()


async def request(connection: Client, subject: str, body: bytes, *, timeout_s: float = 10, retry_s: float = 0) -> bytes:
    """The reply's body. Raises the error that it carries, after trying again for `retry_s` while nobody answers."""
    if len(body) > MAX_REQUEST_BYTES:
        raise BadInputError(f"the request is larger than {MAX_REQUEST_BYTES >> 20} MiB; split it")
    give_up, interruptions = time.monotonic() + retry_s, 0
    while True:
        try:
            return await _exchange(connection, subject, body, timeout_s)
        except InterruptedRequestError:
            if (interruptions := interruptions + 1) <= _MAX_DEADLINE_RESETS:
                give_up = time.monotonic() + retry_s
            elif time.monotonic() >= give_up:
                raise
        except UnavailableError:
            if time.monotonic() >= give_up:
                raise
        await asyncio.sleep(0.1)


async def _exchange(connection: Client, subject: str, body: bytes, timeout_s: float) -> bytes:
    if len(body) <= PART_BYTES:
        reply = await round_trip(connection, subject, body, None, timeout_s)
    else:
        parts, transfer = split(body), secrets.token_hex(8)
        timeout_s += _SECONDS_PER_PART * len(parts)
        for number, part in enumerate(parts):
            header = {UPLOAD_HEADER: str(Part(transfer, number, len(parts)))}
            reply = await round_trip(connection, subject, part, header, timeout_s)
    received = [reply.data]
    if reply.headers and DOWNLOAD_HEADER in reply.headers:
        first = Part.parse(reply.headers[DOWNLOAD_HEADER])
        for number in range(1, first.total):
            header = {DOWNLOAD_HEADER: str(first._replace(number=number))}
            received.append((await round_trip(connection, subject, b"", header, timeout_s)).data)
    return b"".join(received)


async def round_trip(
    connection: Client, subject: str, body: bytes, headers: dict[str, str] | None, timeout_s: float
) -> Msg:
    """One message each way. Raises the error that the reply carries, or UnavailableError if there is no reply."""
    try:
        with cancellable():
            reply = await connection.request(subject, body, timeout=timeout_s, headers=headers)
    except nats.errors.NoRespondersError:
        cause = f"no connection: no service listens on {subject}. Is `apportion up` running?"
        raise NobodyListensError(cause) from None
    except nats.errors.TimeoutError:
        raise UnavailableError(f"no connection: no answer on {subject} within {timeout_s:g} s") from None
    except nats.errors.Error as error:
        raise UnavailableError(f"no connection: {error}") from None
    if reply.headers and ERROR_HEADER in reply.headers:
        problem = ErrorReply.model_validate_json(reply.data).error
        raise from_code(problem.code, problem.message)
    return reply
