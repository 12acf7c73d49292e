"""What the `credential` commands do: in this home if it has the credentials, and otherwise through the `issuer`.

The first way needs no NATS, so it also works while the cluster is stopped.
"""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from apportion import home
from apportion.callers import OWNER, Caller
from apportion.errors import UnavailableError
from apportion.messages import Query
from apportion.subjects import Subject
from apportion.wire import transport
from apportion.wire.connection import caller_of
from apportion_ops import issuing
from apportion_protocol.bodies import decode, encode
from apportion_protocol.credential_messages import ISSUE, LIST, REVOKE, Changed, Issue, Issued, Revoke
from apportion_reports.terminal import note, progress

T = TypeVar("T")
R = TypeVar("R")
_TIMEOUT_S = 45  # Longer than the issuer waits for NATS to reload.


def issue(wanted: Issue) -> str:
    """Returns the new address. It has the servers and the certificate of the one in use."""
    url = home.nats_url()
    scheme, _, rest = home.each_server(url)[0].rpartition("://")
    _, mark, query = rest.rpartition("@")[2].partition("?")
    servers = ",".join(it.rpartition("://")[2].rstrip("/") for it in home.without_credentials(url).split(","))
    password = _noted(_carry_out(ISSUE, issuing.issue, wanted)).password
    return f"{scheme or 'nats'}://{wanted.caller.user}:{password}@{servers}{mark}{query}"


def revoke(names: tuple[str, ...]) -> None:
    _noted(_carry_out(REVOKE, issuing.revoke, Revoke(names=names)))


def list_issued() -> list[Issued]:
    return _carry_out(LIST, issuing.list_issued, Query()).items


def is_at_home() -> bool:
    """Whether this home has the credentials of the cluster that commands reach.

    Anyone who can read the home of a private NATS counts as its owner, whatever credential they have set.
    """
    if home.is_from_login():
        return False
    try:
        url = home.nats_url()
        if caller_of(url) is OWNER:
            return True
    except UnavailableError:
        return True
    return issuing.has_private_nats() and home.without_credentials(url) == home.without_credentials(home.own_nats_url())


def _noted(changed: Changed) -> Changed:
    for it in changed.notes:
        note(it)
    return changed


def _carry_out(subject: Subject[T, R], at_home: Callable[[Caller, T], R], message: T) -> R:
    if is_at_home():
        return at_home(OWNER, message)
    if (caller := caller_of(home.nats_url())).role != "admin":
        raise caller.refusal("issue or revoke credentials, or list them")
    with progress("waiting for the cluster"):
        return decode(subject.reply, asyncio.run(_ask(subject, encode(message))))


async def _ask(subject: str, body: bytes) -> bytes:
    async with transport.connected(home.nats_url()) as connection:
        try:
            return await transport.request(connection, subject, body, timeout_s=_TIMEOUT_S, retry_s=3)
        except transport.NobodyListensError:
            raise UnavailableError(
                "no connection: nothing serves this cluster's credentials. Its owner can run this command in their "
                "home, or start `apportion credential serve` there."
            ) from None
