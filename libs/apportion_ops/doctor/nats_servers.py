"""Checking each server of NATS's address: what it says of itself, its certificate, and whether it takes the credential.

The greeting and the certificate are read on a connection of their own, which verifies nothing and sends no credential.
So a certificate that has expired is still named as the cause.
"""

import asyncio
import json
import os
import re
import socket
import ssl
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from cryptography import x509

from apportion import home
from apportion.amounts import MEMORY, show
from apportion.callers import OWNER, Caller
from apportion.errors import BadInputError, UnavailableError
from apportion.wire import transport
from apportion.wire.addresses import Endpoint
from apportion.wire.connection import caller_of, checked_servers
from apportion_runtime.checkup.findings import Check, Finding
from apportion_runtime.checkup.probes import cause_and_advice

NATS, TLS, CREDENTIAL = Check("nats"), Check("nats-tls"), Check("credential")
_MIN_VERSION, _MIN_CLUSTERED_VERSION = (2, 9), (2, 10)
_MIN_PAYLOAD = transport.PART_BYTES + (4 << 10)  # A part's headers count too.
_RENEW_FROM, _RENEW_CREDENTIAL_FROM = timedelta(days=30), timedelta(days=7)
_RENEW = (
    "give the server a new certificate. For a self-signed one of `up`, remove the home's folder tls, restart `up`, "
    "and give every issued address the new ?ca= of nats.url"
)
_UNREACHABLE = "start `apportion up` or nats-server there, and let this machine reach that port through any firewall"


class _Greeting(NamedTuple):
    info: dict[str, Any]
    certificate: x509.Certificate | None


class Reached(NamedTuple):
    """`usable` is the address of the servers that took the credential, or empty."""

    findings: list[Finding]
    usable: str


def is_on_this_machine(url: str) -> bool:
    return all(_endpoint(server).is_loopback for server in checked_servers(url))


async def examine(url: str, node: str | None, timeout_s: float) -> Reached:
    """`node` is the name of this machine's node. While one server works, another's absence is only a warning."""
    servers = checked_servers(url)
    if any(re.search(r"://.*[/?#\[\]].*@", server) for server in servers):  # A part of it would be taken for the host.
        cause = f"cannot use the address of NATS{home.origin_of(url)}: its user or password has one of / ? # [ ]"
        raise BadInputError(f"{cause}; copy the address whole, or choose a password without them")
    each = await asyncio.gather(*(_server(server, home.origin_of(url), timeout_s) for server in servers))
    usable = ",".join(it.usable for it in each if it.usable)
    findings = [
        finding._replace(status="warning") if usable and not it.usable and finding.status == "problem" else finding
        for it in each
        for finding in it.findings
    ]
    if usable:
        findings.append(_credential(caller_of(url), node))
    for check in (TLS, CREDENTIAL):
        if not any(finding.check == check.name for finding in findings):
            findings.append(check.skipped("there is no connection to NATS"))
    order = [NATS.name, TLS.name, CREDENTIAL.name]
    return Reached(sorted(findings, key=lambda it: order.index(it.check)), usable)


async def _server(server: str, origin: str, timeout_s: float) -> Reached:
    where, findings = str(_endpoint(server)), []
    try:
        async with asyncio.timeout(timeout_s):
            if urlsplit(server).scheme in ("ws", "wss"):
                findings += [NATS.ok(f"{where}{origin}"), TLS.skipped("a WebSocket's certificate is not read")]
            else:
                greeting = await _greet(server)
                findings += [*_settings(greeting.info, where, origin), _encryption(greeting, server)]
            async with transport.connected(server):
                return Reached(findings, server)
    except UnavailableError as error:
        cause, advice = cause_and_advice(error, _UNREACHABLE)
        if "authorization" in cause.lower():
            advice = "get a new address from an admin, who runs `apportion credential issue`"
            findings.append(CREDENTIAL.problem(f"{where} refuses it: it is wrong, or has been revoked", advice))
        elif not any(it.check == TLS.name and it.status == "problem" for it in findings):
            check = TLS if "SSL_CERT_FILE" in advice else NATS
            findings = [it for it in findings if it.check != check.name or it.status != "ok"]
            findings.append(check.problem(cause, advice))
    except (OSError, ValueError) as error:
        cause, advice = _why_failed(error, timeout_s)
        findings = [NATS.problem(f"no connection to {where}{origin}: {cause}", advice)]
    return Reached(findings, "")


async def _greet(server: str) -> _Greeting:
    """Raises OSError, or ValueError if something else than NATS answers."""
    endpoint = _endpoint(server)
    reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
    try:
        word, _, body = (await reader.readline()).partition(b" ")
        if word != b"INFO" or not isinstance(info := json.loads(body), dict):
            raise ValueError
        if not info.get("tls_required") and not (info.get("tls_available") and urlsplit(server).scheme == "tls"):
            return _Greeting(info, None)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        await writer.start_tls(context, server_hostname=endpoint.host)
        certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
        return _Greeting(info, x509.load_der_x509_certificate(certificate))
    finally:
        writer.transport.abort()


def _why_failed(error: Exception, timeout_s: float) -> tuple[str, str]:
    if isinstance(error, TimeoutError):
        advice = "check the port, any firewall that drops packets, and whether the server is frozen or overloaded"
        return f"no answer within {timeout_s:g} s", advice
    if isinstance(error, socket.gaierror):
        return str(error.strerror), "check the name of its host"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})", "see the server's log; Apportion has no client certificate to show"
    if isinstance(error, OSError):
        return os.strerror(error.errno) if error.errno else "the connection failed", _UNREACHABLE
    return "what answers there is not NATS", "check the port, which is 4222 by default and is in the head's nats.url"


def _settings(info: dict[str, Any], where: str, origin: str) -> Iterator[Finding]:
    version, payload = str(info.get("version"))[:40], info.get("max_payload")
    number = tuple(map(int, re.findall(r"[0-9]+", version)[:2]))
    payload = payload if isinstance(payload, int) else 0
    has = f"{'with' if info.get('jetstream') else 'without'} JetStream, and a max_payload of {show(MEMORY, payload)}"
    yield NATS.ok(f"{where}{origin}: version {version}, {has}")
    if number < _MIN_VERSION:
        yield NATS.problem(f"{where} is older than 2.9", "upgrade nats-server to 2.10 or later")
    elif info.get("cluster") and number < _MIN_CLUSTERED_VERSION:
        cause = f"{where} is in a cluster, where 2.9 may leave a stream's copies behind"
        yield NATS.warning(cause, "upgrade nats-server to 2.10 or later")
    if not info.get("jetstream"):
        say = NATS.warning if info.get("cluster") else NATS.problem  # Its peers may have it.
        yield say(f"{where} has no JetStream, which the ledger needs", "start nats-server with --jetstream")
    if payload < _MIN_PAYLOAD:
        cause = f"{where} refuses messages of {show(MEMORY, transport.PART_BYTES)} and their headers"
        yield NATS.problem(cause, "set max_payload to 1MB or more in its configuration")
    if not info.get("auth_required"):
        advice = "have it include the nats-users.conf that `apportion provision` writes"
        yield NATS.warning(f"{where} asks for no credential, so whoever reaches it can run jobs", advice)


def _encryption(greeting: _Greeting, server: str) -> Finding:
    where = _endpoint(server)
    if not greeting.certificate:
        advice = "start `apportion up` with --tls, or give nats-server a certificate, and use a tls:// address"
        if urlsplit(server).scheme == "tls":
            return TLS.problem(f"{where} has no TLS, which its address demands", advice)
        if where.is_loopback:
            return TLS.skipped(f"{where} has none, and needs none on loopback")
        return TLS.warning(f"{where} has none, so credentials and jobs cross the network in clear text", advice)
    start, end = greeting.certificate.not_valid_before_utc, greeting.certificate.not_valid_after_utc
    now, what = datetime.now(UTC), f"the certificate of {where}"
    if now < start:
        return TLS.problem(f"{what} is valid only from {start:%F %R} UTC", "correct this machine's clock, or wait")
    if now > end:
        return TLS.problem(f"{what} expired on {end:%F}", f"unless this machine's clock is wrong, {_RENEW}")
    if end - now < _RENEW_FROM:
        return TLS.warning(f"{what} expires on {end:%F}", _RENEW)
    return TLS.ok(f"{what} is valid until {end:%F}")


def _credential(caller: Caller, node: str | None) -> Finding:
    if caller is OWNER:
        return CREDENTIAL.ok("the owner's, which may do everything")
    if caller.role == "agent" and node and node != caller.name:
        advice = (
            f"give the agent --name {caller.name}, or get one with `apportion credential issue {node} --role agent`"
        )
        return CREDENTIAL.problem(f"it is for the node {caller.name}, but this node is named {node}", advice)
    queues = f", for {', '.join(caller.queues)}" if caller.role == "submitter" else ""
    account = f", and its jobs run as {caller.account}" if caller.account else ""
    found = f"{caller.name} has the role {caller.role}{queues}{account}"
    if caller.has_expired(time.time() + _RENEW_CREDENTIAL_FROM.total_seconds()):
        return CREDENTIAL.warning(f"{found}, but only until {caller.expiry}", "ask an admin for a new credential")
    return CREDENTIAL.ok(found)


def _endpoint(server: str) -> Endpoint:
    parts = urlsplit(server)
    return Endpoint(parts.hostname or "", parts.port or {"ws": 80, "wss": 443}.get(parts.scheme, 4222))
