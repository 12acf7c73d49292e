"""Parameter types that the shell can complete. They accept any text."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import click
from click.shell_completion import CompletionItem
from click.types import StringParamType

from apportion.client import Client
from apportion.errors import ApportionError
from apportion.views import LiveJobView, NodeView, QueueView, ReservationView

_TIMEOUT_S = 2
_MAX_JOBS = 200


async def _jobs(client: Client, start: str) -> list[LiveJobView]:
    """A few, since there may be a million. An array's members come only once its name and the dot are typed."""
    active = await client.jobs(f"{start}*", fold=True, active=True, limit=_MAX_JOBS)
    return active + (await client.jobs(f"{start}*", fold=True, limit=_MAX_JOBS) if len(active) < _MAX_JOBS else [])


_LISTS: dict[
    str, Callable[[Client, str], Awaitable[Sequence[LiveJobView | QueueView | NodeView | ReservationView]]]
] = {
    "job": _jobs,
    "queue": lambda client, _: client.queues(),
    "node": lambda client, _: client.nodes(),
    "reservation": lambda client, _: client.reservations(),
}


class _Name(StringParamType):
    """The name of something in the cluster. The type called "name" follows the command's `kind` argument."""

    def __init__(self, name: str) -> None:
        self.name = name

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        kind = self.name if self.name in _LISTS else ctx.params.get("kind")
        names = asyncio.run(_names(kind, incomplete)) if kind in _LISTS else []
        return [CompletionItem(name) for name in names if name.startswith(incomplete)]


async def _names(kind: str, start: str) -> list[str]:
    """Empty if the cluster is absent or slow, since an error would appear in the middle of the line being typed."""
    with suppress(ApportionError, TimeoutError):
        async with asyncio.timeout(_TIMEOUT_S), Client.connect(retry_s=0) as client:
            return sorted({view.name for view in await _LISTS[kind](client, start)})
    return []


JOB, QUEUE, NODE, NAME = map(_Name, ("job", "queue", "node", "name"))
FILE = click.Path(readable=False)  # It checks nothing, since the file readers give better errors.
