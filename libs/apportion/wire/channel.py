"""One end of a stream between a client and an agent: ordered frames in both directions, over core NATS.

Each message has the header `Apportion-Frame: KIND NUMBER TAKEN`. Both ends follow the same rules:

- Frames with content are numbered from 0. TAKEN counts those of the other end that have been read. An end sends no
  frame that is `WINDOW` or more past the other's TAKEN, so a slow reader slows the writer and nothing piles up.
- Each end sends an `ack` every second, whose NUMBER is that of its next frame. If the other has not got that far, NATS
  has dropped some, as it does during a reconnection. It then asks with `resend`, whose NUMBER is the first it lacks.
- `close` ends the stream at once. So does a silence of `SILENCE_S`.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Literal, NamedTuple, Self, get_args

import nats
from nats.aio.client import Client
from nats.aio.msg import Msg
from pydantic import ValidationError

from apportion.errors import ApportionError, BadInputError, UnavailableError, from_code
from apportion.messages import ErrorReply, Problem
from apportion.wire.connection import NatsConnection
from apportion.wire.transport import cancellable

FRAME_HEADER = "Apportion-Frame"
FRAME_BYTES = 32 << 10
WINDOW = 16
SILENCE_S = 30
_TICK_S = 1

Content = Literal["data", "stderr", "eof", "resize", "exit"]
Control = Literal["ack", "resend", "close"]
_CONTENT = frozenset(get_args(Content))


class ClosedError(UnavailableError):
    """The other end has closed the stream without giving a cause."""


class Frame(NamedTuple):
    kind: str
    body: bytes


class Channel:
    """Once the stream has ended, `send` and `receive` raise its cause. `receive` first gives the frames that came."""

    def __init__(self, connection: Client, send_to: str, peer: str) -> None:
        self._connection, self._send_to, self._peer = connection, send_to, peer
        self._unacknowledged: deque[Frame] = deque()
        self._unread: deque[Frame] = deque()
        self._sent = self._taken = self._reported = self._announced = self._silent_ticks = 0
        self._has_heard = False
        self._failure: ApportionError | None = None
        self._changed = asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def open(cls, connection: Client, send_to: str, receive_from: str, peer: str) -> AsyncIterator[Self]:
        """`peer` names the other end in messages. An `ApportionError` that leaves the block is passed on to it."""
        channel, problem = cls(connection, send_to, peer), b""
        try:
            with cancellable():
                subscription = await connection.subscribe(
                    receive_from, cb=channel._hear, pending_bytes_limit=4 * WINDOW * FRAME_BYTES
                )
        except nats.errors.Error as error:
            raise UnavailableError(f"no connection: {error}") from None
        ticking = asyncio.create_task(channel._keep_ticking())
        try:
            yield channel
        except ApportionError as error:
            problem = ErrorReply(error=Problem(code=error.code, message=str(error))).model_dump_json().encode()
            raise
        finally:
            ticking.cancel()
            channel._fail(BadInputError("the stream is closed"))
            await channel._publish("close", channel._sent, problem)
            with suppress(nats.errors.Error), cancellable():
                await subscription.unsubscribe()

    async def greet(self) -> None:
        """The client's first frame, which tells the agent that it listens."""
        await self._publish("ack", self._sent)

    async def until_greeted(self) -> None:
        while not self._has_heard:
            await self._until_changed()

    async def send(self, kind: Content, body: bytes = b"") -> None:
        """A long body is split. This waits while the other end does not read."""
        for start in range(0, len(body) or 1, FRAME_BYTES):
            while len(self._unacknowledged) >= WINDOW or self._failure:
                await self._until_changed()
            self._unacknowledged.append(frame := Frame(kind, body[start : start + FRAME_BYTES]))
            self._sent += 1
            await self._publish(kind, self._sent - 1, frame.body)

    async def receive(self) -> Frame:
        while not self._unread:
            await self._until_changed()
        frame = self._unread.popleft()
        self._taken += 1
        if self._taken - self._reported >= WINDOW // 2 or frame.kind in ("eof", "exit"):
            await self._publish("ack", self._sent)
        return frame

    async def until_read(self) -> None:
        """Wait until the other end has read all that was sent."""
        while self._unacknowledged:
            await self._until_changed()

    async def until_closed(self) -> ApportionError:
        while not self._failure:
            await self._changed.wait()
        return self._failure

    def require_open(self) -> None:
        if self._failure:
            raise self._failure.with_traceback(None)

    async def _until_changed(self) -> None:
        self.require_open()
        await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _fail(self, failure: ApportionError) -> None:
        self._failure = self._failure or failure
        self._notify()

    async def _hear(self, message: Msg) -> None:
        try:
            kind, *numbers = (message.headers or {}).get(FRAME_HEADER, "").split()
            number, taken = map(int, numbers)
        except ValueError:
            return self._fail(BadInputError(f"expected the header {FRAME_HEADER}: KIND NUMBER TAKEN"))
        if len(message.data) > FRAME_BYTES:
            return self._fail(BadInputError(f"a frame has at most {FRAME_BYTES:,} bytes"))
        while self._unacknowledged and self._sent - len(self._unacknowledged) < taken:
            self._unacknowledged.popleft()
        if kind == "close":
            return self._fail(self._cause_of_close(message.data))
        self._has_heard, self._silent_ticks = True, 0
        if kind in _CONTENT and number == self._received and len(self._unread) < WINDOW and not self._failure:
            self._unread.append(Frame(kind, message.data))
        elif kind == "ack":
            self._announced = number
        elif kind == "resend":
            for at, frame in enumerate(list(self._unacknowledged), self._sent - len(self._unacknowledged)):
                if at >= number:
                    await self._publish(frame.kind, at, frame.body)
        return self._notify()

    @property
    def _received(self) -> int:
        return self._taken + len(self._unread)

    def _cause_of_close(self, body: bytes) -> ApportionError:
        with suppress(ValidationError):
            problem = ErrorReply.model_validate_json(body).error
            return from_code(problem.code, problem.message)
        return ClosedError(f"{self._peer} has closed the stream")

    async def _keep_ticking(self) -> None:
        """Silence is counted in ticks, so an end that was suspended first reads what came meanwhile."""
        while not self._failure:
            await asyncio.sleep(_TICK_S)
            self._silent_ticks += 1
            if isinstance(self._connection, NatsConnection) and self._connection.refused_because:
                self._fail(UnavailableError(f"no connection: {self._connection.refused_because}"))
            elif self._silent_ticks * _TICK_S > SILENCE_S:
                self._fail(UnavailableError(f"no connection: {self._peer} has not answered for {SILENCE_S} s"))
            else:
                await self._publish("ack", self._sent)
                if self._announced > self._received:
                    await self._publish("resend", self._received)

    async def _publish(self, kind: str, number: int, body: bytes = b"") -> None:
        """What cannot be sent now is dropped. The other end asks for it again."""
        if self._connection.is_connected:
            self._reported = self._taken
            with suppress(nats.errors.Error, OSError), cancellable():
                headers = {FRAME_HEADER: f"{kind} {number} {self._taken}"}
                await self._connection.publish(self._send_to, body, headers=headers)
