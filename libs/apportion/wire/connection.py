"""The connection to NATS of the client, the command line and the services."""

import asyncio
import base64
import itertools
import logging
import re
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, urlsplit

import nats
from nats.aio.client import Client
from nats.aio.msg import Msg

from apportion import subjects
from apportion.callers import OWNER, Caller
from apportion.errors import ApportionError, BadInputError, UnavailableError
from apportion.home import each_server, origin_of, without_credentials
from apportion.wire.addresses import Endpoint

OnError = Callable[[Exception], Awaitable[None]]
_SCHEMES = "", "nats://", "tls://", "ws://", "wss://"
_CONNECT_TIMEOUT_S = 5
_PING_EVERY_S, _MAX_PINGS_UNANSWERED = 3, 3
# NATS disconnects a receiver for which 64 MiB wait. So only this many requests of a kind that is large, or whose reply
# may be, are sent at a time. Each is at most half a MiB.
MAX_LARGE_IN_FLIGHT = 32
_LARGE_BYTES = 32 << 10
_HAVE_LARGE_REPLIES = f"{subjects.PREFIX}.get.", subjects.logs("")
_DENIED = re.compile(r'permissions violation for publish to "(.*)"')

# nats-py starts TLS in a way that makes asyncio warn of this whenever the server closes first.
logging.getLogger("asyncio").addFilter(lambda record: "returning true from eof_received" not in str(record.msg))


class InterruptedRequestError(UnavailableError):
    """The request or its answer may have been lost, and sending it again at once has a good chance."""


@dataclass(eq=False, slots=True)
class _Request:
    subject: str
    wait: asyncio.Timeout
    failure: ApportionError | None = None


class NatsConnection(Client):
    """A nats-py client for one caller.

    A request goes to the subject of the caller's credential. It fails at once, without waiting for its timeout, when
    the server denies it, when the connection breaks, or when another process takes over the service.
    """

    def __init__(self) -> None:
        super().__init__()
        self.caller = OWNER
        self.ended = asyncio.Event()
        self.refused_because: str | None = None  # Set while NATS will not have it back, as after a revocation.
        self._requests: set[_Request] = set()
        self._slots = {kind: asyncio.Semaphore(MAX_LARGE_IN_FLIGHT) for kind in ("large", *_HAVE_LARGE_REPLIES)}

    async def open(self, url: str, on_error: OnError | None = None) -> None:
        """Fails at once if none of its servers is there. Once connected, reconnects for ever."""
        all_failed: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        servers, failures = checked_servers(url), itertools.count(1)

        async def handle_error(error: Exception) -> None:
            if next(failures) == len(servers):
                all_failed.set_result(error)
            if denied := _DENIED.search(str(error)):
                self._fail_denied(denied[1])
            elif _is_unauthorized(error):  # nats-py keeps trying, in case the server's list of users is mended.
                self.refused_because = f"NATS refuses it {_cause(error, self.caller)}"
                self._fail_all(UnavailableError, self.refused_because)
            if on_error and connecting.done():
                await on_error(error)

        self.caller, tls = _parse_url(servers[0])
        connecting = asyncio.ensure_future(
            self.connect(
                servers,
                tls=tls,
                inbox_prefix=self.caller.inbox,
                error_cb=handle_error,
                reconnected_cb=self._reconnected,
                closed_cb=self._closed,
                connect_timeout=_CONNECT_TIMEOUT_S,
                max_reconnect_attempts=-1,
                reconnect_time_wait=1,
                ping_interval=_PING_EVERY_S,
                max_outstanding_pings=_MAX_PINGS_UNANSWERED,
            )
        )
        try:
            await asyncio.wait((connecting, all_failed), return_when=asyncio.FIRST_COMPLETED)
        finally:
            failed_first = connecting.cancel()
        if error := all_failed.result() if failed_first else connecting.exception():
            where = f"{without_credentials(url)}{origin_of(url)}"
            raise UnavailableError(f"no connection to NATS at {where} {_cause(error, self.caller)}")
        await self.subscribe(subjects.TAKEOVERS, cb=self._on_takeover)

    async def request(
        self,
        subject: str,
        payload: bytes = b"",
        timeout: float = 0.5,
        old_style: bool = False,
        headers: dict[str, Any] | None = None,
    ) -> Msg:
        if not subject.startswith("apportion.") or subject == subjects.INBOX:  # JetStream answers these.
            return await super().request(subject, payload, timeout, old_style, headers)
        request = _Request(subject, asyncio.timeout(None))
        slots = self._slots_for(subject, payload)
        try:
            async with request.wait:
                self._requests.add(request)
                if not slots:
                    return await super().request(self.caller.subject(subject), payload, timeout, old_style, headers)
                async with asyncio.timeout(timeout), slots:
                    return await super().request(self.caller.subject(subject), payload, timeout, old_style, headers)
        except TimeoutError:
            raise request.failure or nats.errors.TimeoutError from None
        finally:
            self._requests.discard(request)

    def _slots_for(self, subject: str, payload: bytes) -> asyncio.Semaphore | None:
        """Each kind has slots of its own, so that a node which sends no logs delays no query, and none a command."""
        if len(payload) > _LARGE_BYTES:
            return self._slots["large"]
        return next((self._slots[prefix] for prefix in _HAVE_LARGE_REPLIES if subject.startswith(prefix)), None)

    def _fail_denied(self, denied: str) -> None:
        """NATS reports a denied subject as an error of the whole connection, which nats-py puts in lower case."""
        for request in self._requests:
            if self.caller.subject(request.subject).lower() == denied:
                _fail(request, self.caller.refusal(f"send to {request.subject}"))

    async def _on_takeover(self, message: Msg) -> None:
        """A new leader lists its subjects. Requests that went to the previous leader will get no answer."""
        served = message.data.decode(errors="replace").split()
        for request in self._requests:
            if request.subject in served:
                _fail(request, InterruptedRequestError("no connection: another service has taken over"))

    async def _reconnected(self) -> None:
        self.refused_because = None
        self._fail_all(InterruptedRequestError, "it broke while the answer was awaited")

    async def _closed(self) -> None:
        self.ended.set()
        self.refused_because = f"NATS has closed it {_cause(self.last_error, self.caller)}"
        self._fail_all(UnavailableError, self.refused_because)

    def _fail_all(self, kind: type[UnavailableError], cause: str) -> None:
        for request in self._requests:
            _fail(request, kind(f"no connection: {cause}"))


def _fail(request: _Request, failure: ApportionError) -> None:
    if request.failure is None:
        request.failure = failure
        request.wait.reschedule(0)


def checked_servers(url: str) -> list[str]:
    """Raises BadInputError, where nats-py would only say that the URL is invalid."""
    servers = []
    for server in each_server(url):
        _, scheme, login, host, rest = re.split(r"^([\w+]+://|)(.*@|)([^/?]*)", server)
        try:
            if scheme.lower() not in _SCHEMES:
                raise BadInputError(f"it starts with {scheme}")
            if not (endpoint := Endpoint.parse(host or ":")).host:
                raise BadInputError("it names no host")
        except BadInputError as error:
            raise BadInputError(
                f"cannot use the address of NATS{origin_of(url)} ({error}). It should look like "
                "nats://USER:PASSWORD@HOST:PORT, or the same with tls://."
            ) from None
        servers.append(f"{scheme or 'nats://'}{login}{endpoint}{rest}")
    return servers


def caller_of(url: str) -> Caller:
    """Whose address it is. Raises BadInputError."""
    return _parse_url(checked_servers(url)[0])[0]


def _parse_url(url: str) -> tuple[Caller, ssl.SSLContext | None]:
    """`?ca=` has the one certificate to trust, as DER in URL-safe base64."""
    try:
        parts = urlsplit(url)
        pinned = parse_qs(parts.query).get("ca")
        tls = ssl.create_default_context(cadata=base64.urlsafe_b64decode(pinned[0])) if pinned else None
    except (ValueError, ssl.SSLError):
        raise BadInputError(f"the address of NATS at {without_credentials(url)} is damaged; copy it whole") from None
    return Caller.of(parts.username or ""), tls


def _is_unauthorized(error: BaseException | None) -> bool:
    return "authorization" in str(error).lower()


def _cause(error: BaseException | None, caller: Caller) -> str:
    text = str(error) or type(error).__name__
    if _is_unauthorized(error) and caller.has_expired(time.time()):
        return f"({text}). The credential {caller.name} expired at {caller.expiry}; ask for a new one."
    if _is_unauthorized(error):
        return f"({text}). Its credential is wrong, or has been revoked."
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"({error.verify_message}). Use the tls:// address that was issued, or name the CA in SSL_CERT_FILE."
    if isinstance(error, socket.gaierror):
        return f"({error.strerror}). Check the name of its host."
    return f"({text}). Is `apportion up` running?"
