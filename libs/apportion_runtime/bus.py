"""A service's side of NATS, on FastStream: answering requests, and listening."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

from faststream.nats import NatsBroker
from nats.aio.msg import Msg

from apportion import callers, home, subjects
from apportion.callers import OWNER, Caller
from apportion.errors import ApportionError, BadInputError, UnavailableError
from apportion.messages import ErrorReply, Problem
from apportion.subjects import Subject
from apportion.wire import transport
from apportion.wire.connection import Link
from apportion.wire.transport import ERROR_HEADER
from apportion_protocol import internal, roles
from apportion_protocol.bodies import OFF_THE_LOOP_BYTES, decode, encode, require_parsable
from apportion_runtime import database
from apportion_runtime.connection import WaryLink
from apportion_runtime.large_bodies import Transfers, pool_of
from apportion_runtime.telemetry import metrics
from apportion_runtime.telemetry.metrics import Point

T = TypeVar("T")
R = TypeVar("R")
Handler = Callable[[bytes], Awaitable[bytes]]
_log = logging.getLogger(__name__)
_LEADERS = "ledger", "registry"
MOST_IN_FLIGHT, MOST_IN_FLIGHT_OF_THE_OWNER = 1000, 10_000  # For each caller, so that none crowds out the agents.


class _Broker(NatsBroker):
    """It works on a connection that is already open."""

    def __init__(self, link: Link) -> None:
        super().__init__(logger=None, graceful_timeout=1)
        self._link = link

    async def _connect(self) -> Link:
        self.config.connect(self._link)
        return self._link


class Bus:
    def __init__(self, connection: WaryLink) -> None:
        self.connection = connection
        self._broker = _Broker(connection)
        self._served: list[str] = []
        self._answering: set[asyncio.Task[None]] = set()
        self._in_flight: Counter[Caller] = Counter()
        self._transfers: dict[str, Transfers] = defaultdict(Transfers)
        self._outcomes: Counter[tuple[str, str]] = Counter()

    @classmethod
    @asynccontextmanager
    async def connect(cls, service: str = "") -> AsyncIterator[Self]:
        """Raises UnavailableError if NATS is not there. Once connected, reconnects for ever."""
        bus = cls(WaryLink())
        await bus.connection.open(home.nats_url(), _warn)
        try:
            with transport.cancellable():
                await bus._broker.start()
            with metrics.reporting(partial(bus._counts, service)):
                yield bus
        finally:
            for task in bus._answering:
                task.cancel()
            # Closed first, since the broker would drain it, which hangs if the server has gone.
            for end in bus.connection.close, bus._broker.stop:
                with suppress(Exception):
                    await asyncio.wait_for(end(), 2)

    def is_connected(self) -> bool:
        return self.connection.is_connected

    async def fail_once_closed(self) -> NoReturn:
        """nats-py gives up for good on some errors, such as a message that is too large."""
        await self.connection.ended.wait()
        raise UnavailableError(f"NATS has closed the connection ({self.connection.last_error})")

    async def serve(
        self, subject: Subject[T, R], handle: Callable[[T], Awaitable[R | bytes | None]], *, issued: bool = True
    ) -> None:
        """As `serve_as`, where the answer is the same for every role that may ask."""
        await self.serve_as(subject, lambda _, message: handle(message), issued=issued)

    async def serve_as(
        self,
        subject: Subject[T, R],
        handle: Callable[[Caller, T], Awaitable[R | bytes | None]],
        *,
        plain: bool = True,
        issued: bool = True,
    ) -> None:
        """Answer requests, many at a time: on the `plain` subject, and on those of `issued` credentials.

        An `ApportionError` goes back to the caller, and no failure stops the service.
        """

        async def respond(caller: Caller, body: bytes) -> bytes:
            large = subject.body is not bytes and len(require_parsable(body)) > OFF_THE_LOOP_BYTES
            message = await asyncio.to_thread(decode, subject.body, body) if large else decode(subject.body, body)
            return encode(await handle(caller, message))

        async def receive(message: Msg) -> None:
            if not (caller := callers.sender_of(message.subject)):
                return
            try:
                self._admit(caller, subject, message.reply)
            except ApportionError as refusal:
                self._outcomes[subject, refusal.code] += 1
                await self._reply(caller, message, *_problem(refusal))
            else:
                self._in_background(caller, self._answer(subject, caller, message, partial(respond, caller)))

        self._served.append(subject)
        for each in [subject] * plain + [callers.as_user("*", subject)] * issued:
            await self._subscribe(each, receive)

    async def listen(self, subject: Subject[T, Any], handle: Callable[[T], None]) -> None:
        """Pass on published messages, in order. Malformed ones are logged and dropped."""

        async def receive(message: Msg) -> None:
            try:
                handle(decode(subject.body, message.data))
            except BadInputError as error:
                _log.warning("dropped a message on %s: %r", subject, str(error)[:200])

        with transport.cancellable():  # Not through the broker, whose work on each message would delay every placement.
            await self.connection.subscribe(subject, cb=receive)

    async def announce_ready(self, service: str, detail: str = "ready") -> None:
        """From now on, answer on the service's status subject."""

        async def respond(_: bytes) -> bytes:
            return detail.encode()

        await self._subscribe(internal.status(service), lambda message: self._answer("status", OWNER, message, respond))
        if service in _LEADERS:
            # After a break in its own connection too, since what was sent to it meanwhile is lost.
            self.connection.on_reconnect = partial(
                self.publish, subjects.takeover(service), " ".join(self._served).encode()
            )
            await self.connection.on_reconnect()
        await self.flush()
        _log.info("%s: %s", service, detail)

    async def ask(self, subject: Subject[T, R], message: T, *, timeout_s: float = 10) -> R:
        body = await transport.request(self.connection, subject, encode(message), timeout_s=timeout_s)
        return decode(subject.reply, body)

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

    def _admit(self, caller: Caller, subject: str, reply: str) -> None:
        if reply and caller is not OWNER and not _may_get_replies_at(caller, reply):
            raise caller.refusal(f"have replies sent to {reply!r:.100}; use the inbox prefix {caller.inbox}")
        roles.require(caller, subject)
        most = MOST_IN_FLIGHT_OF_THE_OWNER if caller is OWNER else MOST_IN_FLIGHT
        if self._in_flight[caller] >= most:
            raise UnavailableError(f"{caller.name} already has {most:,} requests in flight; try again")

    def _in_background(self, caller: Caller, work: Coroutine[None, None, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._answering.discard(task)
            self._in_flight[caller] -= 1
            if not self._in_flight[caller]:
                del self._in_flight[caller]

        task = asyncio.create_task(work)
        self._answering.add(task)
        self._in_flight[caller] += 1
        task.add_done_callback(done)

    async def _answer(self, subject: str, caller: Caller, message: Msg, respond: Handler) -> None:
        try:
            transfers = self._transfers[pool_of(caller)]
            answer = await transfers.exchange(caller, message.headers or {}, message.data, respond)
        except ApportionError as error:
            answer = _problem(error)
        except Exception as error:
            if database.is_lost(error):
                answer = _problem(UnavailableError("the service has lost its connection to Postgres; try again"))
            else:
                _log.exception("failed to answer on %s", message.subject)
                answer = _problem(ApportionError(f"the service failed ({type(error).__name__}); see its log"))
        self._outcomes[subject, (answer[1] or {}).get(ERROR_HEADER, "ok")] += 1
        await self._reply(caller, message, *answer)

    def _counts(self, service: str) -> Iterator[Point]:
        for (subject, outcome), count in self._outcomes.items():
            yield Point("apportion_requests", count, {"service": service, "subject": subject, "outcome": outcome})

    async def _reply(self, caller: Caller, message: Msg, body: bytes, headers: dict[str, str] | None) -> None:
        if not message.reply or not self.connection.is_connected:
            return
        if _may_get_replies_at(caller, message.reply):
            await self.connection.publish(message.reply, body, headers=headers)
        elif caller is not OWNER:
            await self.connection.publish(f"{caller.inbox}.{roles.REFUSALS}", body, headers=headers)


def _may_get_replies_at(caller: Caller, reply: str) -> bool:
    """A caller picks its reply subject, and must not be able to make a service publish a command, or to another."""
    is_its_own = not reply.startswith(("apportion.", "$")) if caller is OWNER else reply.startswith(f"{caller.inbox}.")
    return is_its_own and reply.isprintable()


def _problem(error: ApportionError) -> tuple[bytes, dict[str, str] | None]:
    return encode(ErrorReply(error=Problem(code=error.code, message=str(error)[:20_000]))), {ERROR_HEADER: error.code}


async def _warn(error: Exception) -> None:
    _log.warning("NATS: %s", str(error) or type(error).__name__)
