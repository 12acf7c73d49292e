"""Posting an event: the structured mode of CloudEvents' HTTP binding, signed as Standard Webhooks describes.

Any part of a URL may be a credential, so no cause quotes the URL, a library's message or the receiver's answer.
"""

import asyncio
import base64
import hmac
import logging
import os
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2

from apportion.cluster import Webhook
from apportion_protocol.checkup_messages import RELEASE

TIMEOUT_S = 10
_MAX_ANSWER_BYTES = 64 << 10
_HEADERS = {"Content-Type": "application/cloudevents+json; charset=utf-8", "User-Agent": f"apportion/{RELEASE}"}
_PHRASES = {it.value: f" {it.phrase}" for it in HTTPStatus}
_WRONG_NAME = 62, 64  # OpenSSL's codes for a certificate of another host or address. Their texts quote the host.

logging.getLogger("httpx2").setLevel(logging.WARNING)  # It logs the URL of each request.


class Failure(NamedTuple):
    """With `is_refusal`, the same request will fail until somebody changes something."""

    cause: str
    is_refusal: bool = False
    retry_after_s: float = 0


class Poster:
    """It keeps its connection open between events."""

    def __init__(self, webhook: Webhook) -> None:
        self.webhook, self._key = webhook, webhook.signing_key()
        self._http: httpx2.AsyncClient | None = None

    async def aclose(self) -> None:
        if self._http:
            await self._http.aclose()

    async def post(self, event_id: str, body: bytes) -> Failure | None:
        try:
            self._http = self._http or await asyncio.to_thread(_client, self.webhook.url)
        except (ValueError, ImportError, OSError, httpx2.InvalidURL):
            return Failure("the ledger's http_proxy or https_proxy is not an HTTP proxy's URL", is_refusal=True)
        answer = None
        try:
            headers = self._headers(event_id, body)
            async with (
                asyncio.timeout(TIMEOUT_S),
                self._http.stream("POST", self.webhook.url, content=body, headers=headers) as answer,
            ):
                await _skip_body(answer)
        except Exception as error:  # Whatever a receiver does, it must not stop the ledger.
            if answer is None:
                return _without_answer(error)
        return _of_answer(answer)

    def _headers(self, event_id: str, body: bytes) -> dict[str, str]:
        now_s = int(time.time())
        headers = {"webhook-id": event_id, "webhook-timestamp": str(now_s)}
        if self._key:
            digest = hmac.digest(self._key, f"{event_id}.{now_s}.".encode() + body, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
        return headers


_trusted = cache(ssl.create_default_context)


def _client(url: str) -> httpx2.AsyncClient:
    """Left to itself, httpx2 sets up every proxy in the environment, and fails on one that it would never use."""
    parts = urlsplit(url)
    proxy = None if proxy_bypass(parts.netloc.rpartition("@")[2]) else getproxies().get(parts.scheme)
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    transport = httpx2.AsyncHTTPTransport(verify=_trusted(), proxy=proxy)
    return httpx2.AsyncClient(transport=transport, headers=_HEADERS, timeout=None, follow_redirects=False)


async def _skip_body(answer: httpx2.Response) -> None:
    """A connection can be used again only once the answer has been read. After a long one, it is closed instead."""
    async for _ in answer.aiter_raw():
        if answer.num_bytes_downloaded > _MAX_ANSWER_BYTES:
            return


def _of_answer(answer: httpx2.Response) -> Failure | None:
    if answer.is_success:
        return None
    status, retry_after_s = answer.status_code, 0
    cause = f"it answers {status}{_PHRASES.get(status, '')}"
    if 300 <= status < 400:
        return Failure(f"{cause}, and redirects are not followed", is_refusal=True)
    with suppress(ValueError):
        retry_after_s = int(answer.headers.get("Retry-After", ""))
    return Failure(cause, status < 500 and status not in (408, 425, 429), retry_after_s)


def _without_answer(error: Exception) -> Failure:
    if isinstance(error, TimeoutError):
        return Failure(f"it gives no answer within {TIMEOUT_S} s")
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            why = "it is for another host" if cause.verify_code in _WRONG_NAME else cause.verify_message
            return Failure(f"its certificate is not trusted ({why})", is_refusal=True)
        if isinstance(cause, ssl.SSLError):
            return Failure(f"TLS fails ({cause.reason})")
        if isinstance(cause, socket.gaierror):
            return Failure("the name of its host is not found")
        if isinstance(cause, OSError) and cause.errno:
            return Failure(f"there is no connection ({os.strerror(cause.errno)})")
    if isinstance(error, httpx2.RemoteProtocolError):
        return Failure("it gives no answer in HTTP")
    return Failure(f"the request fails ({type(error).__name__})")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
