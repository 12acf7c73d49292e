"""Opening the streams that the ledger has allowed.

They have a connection to NATS of their own, which is made for the first of them. So no flood of bytes can delay the
heartbeats that keep the node's jobs alive. That connection also has a user of its own; `roles.stream_permissions` says
why. Nothing starts until the client's first frame, so a request whose reply was lost is safe to repeat.
"""

import asyncio
import logging
import resource
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import NamedTuple, Self

from apportion import home, subjects
from apportion.errors import ApportionError, BadInputError, ForbiddenError, UnavailableError, did_you_mean
from apportion.messages import Enter, Entrance
from apportion.wire.channel import Channel
from apportion.wire.connection import caller_of
from apportion.wire.transport import cancellable
from apportion.wire.tunnel import first_of
from apportion_agent.drivers.attempt import Attempt
from apportion_agent.shim.spec import Spec
from apportion_agent.streams import commands, ports
from apportion_protocol import roles
from apportion_protocol.stream_messages import Admission
from apportion_runtime.connection import ServiceConnection

MAX_COMMANDS_PER_CALLER, MAX_CONNECTIONS_PER_CALLER = 32, 256
_FILES_PER_COMMAND = 4
_TICK_S = 0.5
_log = logging.getLogger(__name__)


class _Stream(NamedTuple):
    admission: Admission
    end: "asyncio.Future[ApportionError]"  # Giving it a cause ends the stream.


class StreamServer:
    """`attempt_of` gives the attempt of an allocation, whether or not there is one."""

    def __init__(self, node: str, attempt_of: Callable[[int], Attempt]) -> None:
        self._node, self._attempt_of = node, attempt_of
        self._connection: ServiceConnection | None = None
        self._connecting = asyncio.Lock()
        self._streams: dict[asyncio.Task[None], _Stream] = {}

    @classmethod
    @asynccontextmanager
    async def running(cls, node: str, attempt_of: Callable[[int], Attempt]) -> AsyncIterator[Self]:
        server = cls(node, attempt_of)
        try:
            yield server
        finally:
            for stream in server._streams.values():
                _end(stream, UnavailableError(f"no connection: the agent of {node} was stopped"))
            with suppress(Exception):
                async with asyncio.timeout(2):
                    await asyncio.gather(*server._streams)
                    if server._connection:
                        await server._connection.close()

    async def admit(self, admission: Admission) -> Entrance:
        connection = await self._connect()
        attempt, request = self._attempt_of(admission.allocation), admission.request
        if not attempt.spec or not attempt.is_running():
            raise BadInputError(f"job {request.job!r} has ended")
        _require_possible(request, attempt.spec)
        self._require_room(admission)
        if _is_attaching(request) and any(it.admission.user != admission.user for it in self._attached(admission)):
            raise BadInputError(f"someone else is attached to job {request.job!r}; use exec for a shell of your own")
        to_job, from_job = subjects.stream(self._node, admission.user, secrets.token_hex(12))
        loop = asyncio.get_running_loop()
        stream, listening = _Stream(admission, loop.create_future()), asyncio.Event()
        task = asyncio.create_task(self._carry(stream, attempt, connection, (from_job, to_job), listening))
        self._streams[task] = stream
        task.add_done_callback(self._streams.pop)
        await listening.wait()
        return Entrance(allocation=admission.allocation, node=self._node, send_to=to_job, receive_from=from_job)

    async def _connect(self) -> ServiceConnection:
        async with self._connecting:
            if not self._connection or self._connection.is_closed:
                connection, url = ServiceConnection(), home.nats_url()
                user = caller_of(url).user
                try:
                    await connection.open(url.replace(f"{user}:", f"{roles.stream_user(user)}:"))
                except UnavailableError as error:
                    _log.warning("no streams: %s", error)
                    raise UnavailableError(
                        f"the agent of {self._node} cannot connect to NATS for streams. "
                        "If the users of NATS are from an earlier release, issuing a credential writes them anew."
                    ) from None
                self._connection = connection
            return self._connection

    def _require_room(self, new: Admission) -> None:
        """Half of the files that the agent may open are kept for its jobs."""
        is_port, admitted = bool(new.request.port), [it.admission for it in self._streams.values()]
        limit, what = (MAX_CONNECTIONS_PER_CALLER, "connections") if is_port else (MAX_COMMANDS_PER_CALLER, "commands")
        if sum(it.user == new.user and bool(it.request.port) == is_port for it in admitted) >= limit:
            raise UnavailableError(f"this credential already has {limit} {what} open on node {self._node}")
        files = sum(1 if it.request.port else _FILES_PER_COMMAND for it in admitted)
        if files >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            raise UnavailableError(f"node {self._node} has too many open streams; its agent needs a higher `ulimit -n`")

    def _attached(self, new: Admission) -> list[_Stream]:
        same = (it for it in self._streams.values() if it.admission.allocation == new.allocation)
        return [it for it in same if _is_attaching(it.admission.request) and it.admission is not new]

    async def _carry(
        self,
        stream: _Stream,
        attempt: Attempt,
        connection: ServiceConnection,
        addresses: tuple[str, str],
        listening: asyncio.Event,
    ) -> None:
        try:
            async with AsyncExitStack() as stack:
                stack.callback(listening.set)
                channel = await stack.enter_async_context(Channel.open(connection, *addresses, "the client"))
                for _ in range(2):  # As in `Bus.flush`.
                    with cancellable():
                        await connection.flush()
                listening.set()
                await first_of(self._serve(stream.admission, attempt, channel), _watch(stream))
        except ApportionError as error:
            _log.debug("a stream of %s has ended: %s", stream.admission.user, error)
        except Exception:
            _log.exception("a stream of %s has failed", stream.admission.user)

    async def _serve(self, admission: Admission, attempt: Attempt, channel: Channel) -> None:
        await channel.until_greeted()
        request = admission.request
        if request.port and attempt.spec:
            return await ports.serve(channel, attempt, request.port, attempt.spec.ports[request.port])
        for earlier in self._attached(admission) if _is_attaching(request) else ():
            _end(earlier, BadInputError("another client has attached to the job with the same credential"))
        return await commands.serve(channel, attempt, request)


async def _watch(stream: _Stream) -> None:
    """Raises the cause once the stream must end. A NATS server of the admin's own knows nothing of expiry."""
    admission = stream.admission
    while not (await asyncio.wait([stream.end], timeout=_TICK_S))[0]:
        if admission.expires_s and admission.expires_s <= time.time():
            raise ForbiddenError("not allowed: the credential has expired; ask for a new one")
    raise stream.end.result()


def _end(stream: _Stream, cause: ApportionError) -> None:
    if not stream.end.done():
        stream.end.set_result(cause)


def _is_attaching(request: Enter) -> bool:
    return not request.command and not request.port


def _require_possible(request: Enter, spec: Spec) -> None:
    job = f"job {request.job!r}"
    if request.port:
        if not spec.ports:
            raise BadInputError(f"{job} has no ports; submit it with `--port {request.port}`, or with `ports`")
        if request.port not in spec.ports:
            hint = did_you_mean(request.port, spec.ports) or f"; it has {', '.join(spec.ports)}"
            raise BadInputError(f"{job} has no port {request.port!r}{hint}")
    elif not spec.enter_command:
        raise BadInputError(f"{job} was started by an earlier release, so it can be entered only after a `requeue`")
    elif not request.command and not spec.tty and not spec.stdin:
        raise BadInputError(f"{job} has neither `stdin` nor `tty` to attach to; give a command to run in it")
