"""A service's side of NATS, on FastStream: answering requests, listening, and serving large bodies in parts."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, TypeVar

import msgspec
from faststream.nats import NatsBroker
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg
from pydantic import BaseModel, ValidationError

from apportion import home, transport
from apportion.errors import ApportionError, BadInputError, UnavailableError
from apportion.messages import ErrorReply, Problem
from apportion.model import describe
from apportion.transport import DOWNLOAD_HEADER, ERROR_HEADER, MAX_REQUEST_BYTES, PART_BYTES, UPLOAD_HEADER, Part
from apportion_runtime import internal

T = TypeVar("T")
Handler = Callable[[bytes], Awaitable[bytes]]
_log = logging.getLogger(__name__)
_TRANSFER_LIFE_S = 120
_MOST_REQUESTS_IN_FLIGHT = 10_000
OFF_THE_LOOP_BYTES = 64 << 10


def decode(kind: type[T], body: bytes) -> T:
    """A pydantic model from JSON, or a msgspec struct from MessagePack; `bytes` takes any. Raises BadInputError."""
    try:
        if issubclass(kind, bytes):
            return kind(body)
        if issubclass(kind, BaseModel):
            return kind.model_validate_json(body or b"{}")
        return msgspec.msgpack.decode(body, type=kind)
    except ValidationError as error:
        raise BadInputError(describe(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInputError(f"malformed message: {error}") from None


def encode(message: object) -> bytes:
    """The inverse of `decode`. None is the empty body, and bytes are sent as they are."""
    if isinstance(message, BaseModel):
        return message.model_dump_json().encode()
    if message is None or isinstance(message, bytes):
        return message or b""
    return msgspec.msgpack.encode(message)


class Bus:
    def __init__(self, broker: NatsBroker, connection: Connection) -> None:
        self.connection = connection
        self._broker = broker
        self._answering: set[asyncio.Task[None]] = set()
        self._uploads: dict[str, tuple[float, list[bytes]]] = {}
        self._downloads: dict[str, tuple[float, list[bytes]]] = {}

    @classmethod
    @asynccontextmanager
    async def connect(cls) -> AsyncIterator[Self]:
        """Raises UnavailableError if NATS is not there. Once connected, reconnects for ever."""
        url = home.nats_url()
        await (await transport.connect(url)).close()  # The broker would wait for ever, and say nothing.
        broker = NatsBroker(
            url, max_reconnect_attempts=-1, reconnect_time_wait=1, error_cb=_warn, logger=None, graceful_timeout=1
        )
        with transport.cancellable():
            bus = cls(broker, await broker.connect())
            await broker.start()
        try:
            yield bus
        finally:
            for task in bus._answering:
                task.cancel()
            with suppress(Exception):  # Stopping drains the connection, which fails if the server has gone.
                await asyncio.wait_for(broker.stop(), 2)
            with suppress(Exception):
                await bus.connection.close()

    async def serve(self, subject: str, kind: type[T], handle: Callable[[T], Awaitable[object]]) -> None:
        """Answer requests, many at a time.

        An `ApportionError` goes back to the caller, and no failure stops the service.
        """

        async def respond(body: bytes) -> bytes:
            large = len(body) > OFF_THE_LOOP_BYTES
            return encode(await handle(await asyncio.to_thread(decode, kind, body) if large else decode(kind, body)))

        async def receive(message: Msg) -> None:
            busy = len(self._answering) >= _MOST_REQUESTS_IN_FLIGHT
            self._in_background(self._answer(message, _refuse_as_busy if busy else respond))

        await self._subscribe(subject, receive)

    async def listen(self, subject: str, kind: type[T], handle: Callable[[T], None]) -> None:
        """Pass on published messages, in order. Malformed ones are logged and dropped."""

        async def receive(message: Msg) -> None:
            try:
                handle(decode(kind, message.data))
            except BadInputError as error:
                _log.warning("dropped a message on %s: %r", subject, str(error)[:200])

        with transport.cancellable():  # Not through the broker, whose work on each message would delay every placement.
            await self.connection.subscribe(subject, cb=receive)

    async def announce_ready(self, service: str, detail: str = "ready") -> None:
        """From now on, answer on the service's status subject."""

        async def respond(_: bytes) -> bytes:
            return detail.encode()

        await self._subscribe(internal.status(service), lambda message: self._answer(message, respond))
        await self.flush()
        _log.info("%s: %s", service, detail)

    async def ask(self, subject: str, message: object, reply: type[T], *, timeout_s: float = 10) -> T:
        body = await transport.request(self.connection, subject, encode(message), timeout_s=timeout_s)
        return decode(reply, body)

    async def publish(self, subject: str, message: object = None) -> None:
        """At most once: a message that cannot be sent now is dropped, so receivers must have a way to catch up."""
        if self.connection.is_connected:
            with transport.cancellable():
                await self.connection.publish(subject, encode(message))

    async def flush(self) -> None:
        """Return once the server knows of every subscription so far."""
        for _ in range(2):  # nats-py's first ping overtakes what it has not written yet.
            with transport.cancellable():
                await self.connection.flush()

    async def _subscribe(self, subject: str, receive: Callable[[Msg], Awaitable[None]]) -> None:
        async def undecoded(message: Any) -> Any:
            return message.raw_message

        async def handler(message: Any) -> None:
            await receive(message)

        subscriber = self._broker.subscriber(subject, decoder=undecoded, no_reply=True)
        subscriber(handler)
        with transport.cancellable():
            await subscriber.start()

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    async def _answer(self, message: Msg, respond: Handler) -> None:
        try:
            body, headers = await self._in_parts(message, respond)
        except Exception as error:
            if not isinstance(error, ApportionError):
                _log.exception("failed to answer on %s", message.subject)
                error = ApportionError(f"the service failed ({type(error).__name__}); see its log")
            body = encode(ErrorReply(error=Problem(code=error.code, message=str(error)[:20_000])))
            headers = {ERROR_HEADER: error.code}
        # A caller picks its reply subject, and must not be able to make a service publish a command.
        if message.reply and not message.reply.startswith(("apportion.", "$")) and self.connection.is_connected:
            await self.connection.publish(message.reply, body, headers=headers)

    async def _in_parts(self, message: Msg, respond: Handler) -> tuple[bytes, dict[str, str] | None]:
        """The other half of `apportion.transport`."""
        headers, body = message.headers or {}, message.data
        if DOWNLOAD_HEADER in headers:
            return self._download(Part.parse(headers[DOWNLOAD_HEADER])), None
        if UPLOAD_HEADER in headers:
            whole = self._upload(Part.parse(headers[UPLOAD_HEADER]), body)
            if whole is None:
                return b"", None
            body = whole
        answer = await respond(body)
        if len(answer) <= PART_BYTES:
            return answer, None
        parts, transfer = transport.split(answer), secrets.token_hex(8)
        _keep(self._downloads, transfer, parts)
        return parts[0], {DOWNLOAD_HEADER: str(Part(transfer, 0, len(parts)))}

    def _upload(self, part: Part, body: bytes) -> bytes | None:
        parts = self._uploads.pop(part.transfer, (0, []))[1]
        if not 0 <= part.number < part.total:
            raise BadInputError(f"a request in {part.total} parts has no part {part.number}")
        if part.number != len(parts):
            raise UnavailableError("an earlier part of the request is missing; send it all again")
        parts.append(body)
        if sum(map(len, parts)) > MAX_REQUEST_BYTES:
            raise BadInputError(f"the request is larger than {MAX_REQUEST_BYTES >> 20} MiB; split it")
        if len(parts) == part.total:
            return b"".join(parts)
        _keep(self._uploads, part.transfer, parts)
        return None

    def _download(self, part: Part) -> bytes:
        parts = self._downloads.pop(part.transfer, (0, []))[1]
        if not 0 <= part.number < len(parts):
            raise UnavailableError("the rest of the reply is no longer kept; ask again")
        if part.number < len(parts) - 1:
            _keep(self._downloads, part.transfer, parts)
        return parts[part.number]


def _keep(transfers: dict[str, tuple[float, list[bytes]]], transfer: str, parts: list[bytes]) -> None:
    now = time.monotonic()
    for abandoned in [name for name, (touched, _) in transfers.items() if now - touched > _TRANSFER_LIFE_S]:
        del transfers[abandoned]
    transfers[transfer] = now, parts


async def _refuse_as_busy(_: bytes) -> bytes:
    raise UnavailableError("the service has too many requests in flight; try again")


async def _warn(error: Exception) -> None:
    _log.warning("NATS: %s", str(error) or type(error).__name__)
