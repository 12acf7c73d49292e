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

_TIMEOUT_S = 1
_LISTS: dict[str, Callable[[Client], Awaitable[Sequence[LiveJobView | QueueView | NodeView | ReservationView]]]] = {
    "job": Client.jobs,
    "queue": Client.queues,
    "node": Client.nodes,
    "reservation": Client.reservations,
}


class _Name(StringParamType):
    """The name of something in the cluster. The type called "name" follows the command's `kind` argument."""

    def __init__(self, name: str) -> None:
        self.name = name

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        kind = self.name if self.name in _LISTS else ctx.params.get("kind")
        names = asyncio.run(_names(kind)) if kind in _LISTS else []
        return [CompletionItem(name) for name in names if name.startswith(incomplete)]


async def _names(kind: str) -> list[str]:
    """Empty if the cluster is absent or slow, since an error would appear in the middle of the line being typed."""
    with suppress(ApportionError, TimeoutError):
        async with asyncio.timeout(_TIMEOUT_S), Client.connect(retry_s=0) as client:
            return sorted(view.name for view in await _LISTS[kind](client))
    return []


JOB, QUEUE, NODE, NAME = map(_Name, ("job", "queue", "node", "name"))
FILE = click.Path(readable=False)  # It checks nothing, since the file readers give better errors.
