"""The FastStream middlewares that every request passes on its way to a handler.

    RequestMiddleware     who is asking, may they, and where may the reply go; errors become replies
    LargeBodyMiddleware   joins the parts of a large request, and splits a large reply

Two jobs that FastStream can do are done here instead:

- Running requests at the same time. A subscriber with `max_workers` takes one message in every few turns of the event
  loop, so a busy ledger would fall behind. Its limit is also per subject, so one caller could use all of it.
- Sending the reply. FastStream's reply repeats the caller's `correlation_id` header, which can be long enough to push
  the reply over the server's size limit. The server then closes the service's connection.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any

from faststream import BaseMiddleware, ContextRepo, StreamMessage
from nats.aio.client import Client
from nats.aio.msg import Msg

from apportion import callers
from apportion.callers import OWNER, Caller
from apportion.errors import ApportionError, UnavailableError
from apportion.messages import ErrorReply, Problem
from apportion.wire.transport import ERROR_HEADER
from apportion_protocol import roles
from apportion_protocol.bodies import encode
from apportion_runtime import database
from apportion_runtime.large_bodies import Reply, Transfers, pool_of

CALLER = "caller"  # The key under which FastStream's context has the sender of the request.
MAX_IN_FLIGHT, MAX_IN_FLIGHT_FOR_THE_OWNER = 1000, 10_000  # For each caller, so that none can crowd out the agents.
_Next = Callable[[StreamMessage[Any]], Awaitable[Any]]
_log = logging.getLogger(__name__)


class Requests:
    """A service's requests in flight, and how the finished ones ended."""

    def __init__(self, connection: Client) -> None:
        self.outcomes: Counter[tuple[str, str]] = Counter()  # By subject, and by error code or "ok".
        self._connection = connection
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_flight: Counter[Caller] = Counter()

    def admit(self, caller: Caller, subject: str, reply_to: str) -> None:
        """Raises the error with which the request is refused."""
        if reply_to and caller is not OWNER and not _may_get_replies_at(caller, reply_to):
            raise caller.refusal(f"have replies sent to {reply_to!r:.100}; use the inbox prefix {caller.inbox}")
        caller.require_unexpired(time.time())  # An outside NATS lets it in until its admin reloads the users.
        roles.require(caller, subject)
        limit = MAX_IN_FLIGHT_FOR_THE_OWNER if caller is OWNER else MAX_IN_FLIGHT
        if self._in_flight[caller] >= limit:
            raise UnavailableError(f"{caller.name} already has {limit:,} requests in flight; try again")

    def start(self, caller: Caller, work: Coroutine[None, None, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._in_flight[caller] -= 1
            if not self._in_flight[caller]:
                del self._in_flight[caller]

        task = asyncio.create_task(work)
        self._tasks.add(task)
        self._in_flight[caller] += 1
        task.add_done_callback(done)

    async def finish(self, caller: Caller, subject: str, reply_to: str, reply: Reply) -> None:
        """Count the outcome, and send the reply if the caller wants one."""
        self.outcomes[subject, (reply.headers or {}).get(ERROR_HEADER, "ok")] += 1
        if not reply_to or not self._connection.is_connected:
            return
        if _may_get_replies_at(caller, reply_to):
            await self._connection.publish(reply_to, reply.body, headers=reply.headers)
        elif caller is not OWNER:
            await self._connection.publish(f"{caller.inbox}.{roles.REFUSALS}", reply.body, headers=reply.headers)

    def cancel_all(self) -> None:
        for task in self._tasks:
            task.cancel()


class RequestMiddleware(BaseMiddleware[Any, Any]):
    """Refuses a request, or answers it in a task of its own, so that the subscriber can take the next one."""

    def __init__(self, msg: Msg, /, *, context: ContextRepo, requests: Requests, subject: str) -> None:
        super().__init__(msg, context=context)
        self._requests, self._subject = requests, subject

    async def consume_scope(self, call_next: _Next, msg: StreamMessage[Msg]) -> None:
        if not (caller := callers.sender_of(msg.raw_message.subject)):
            return
        try:
            self._requests.admit(caller, self._subject, msg.reply_to)
        except ApportionError as refusal:
            await self._requests.finish(caller, self._subject, msg.reply_to, _error_reply(refusal))
        else:
            self._requests.start(caller, self._answer(caller, call_next, msg))

    async def _answer(self, caller: Caller, call_next: _Next, msg: StreamMessage[Msg]) -> None:
        try:
            with self.context.scope(CALLER, caller):
                reply = await call_next(msg)
        except ApportionError as error:
            reply = _error_reply(error)
        except Exception as error:
            if database.is_lost(error):
                reply = _error_reply(UnavailableError("the service has lost its connection to Postgres; try again"))
            else:
                _log.exception("failed to answer on %s", msg.raw_message.subject)
                reply = _error_reply(ApportionError(f"the service failed ({type(error).__name__}); see its log"))
        await self._requests.finish(caller, self._subject, msg.reply_to, reply)


class LargeBodyMiddleware(BaseMiddleware[Any, Any]):
    """The decoder and the handler run once for each whole request, however many parts it has."""

    def __init__(self, msg: Msg, /, *, context: ContextRepo, pools: Mapping[str, Transfers]) -> None:
        super().__init__(msg, context=context)
        self._pools = pools

    async def consume_scope(self, call_next: _Next, msg: StreamMessage[Msg]) -> Reply:
        def respond(whole_body: bytes) -> Awaitable[bytes]:
            msg.body = whole_body
            return call_next(msg)

        caller = self.context.get_local(CALLER)
        try:
            return await self._pools[pool_of(caller)].exchange(caller, msg.headers, msg.body, respond)
        finally:
            # FastStream keeps the message in a context variable, which any timer or task of the handler inherits.
            msg.body = b""
            msg.clear_cache()


def _may_get_replies_at(caller: Caller, subject: str) -> bool:
    """A caller chooses its reply subject. It must not make a service publish a command, or into another's inbox."""
    if caller is OWNER:
        return not subject.startswith(("apportion.", "$")) and subject.isprintable()
    return subject.startswith(f"{caller.inbox}.") and subject.isprintable()


def _error_reply(error: ApportionError) -> Reply:
    problem = Problem(code=error.code, message=str(error)[:20_000])
    return Reply(encode(ErrorReply(error=problem)), {ERROR_HEADER: error.code})
