"""Options and plumbing that commands share."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import click

from apportion.client import Client
from apportion_reports.terminal import progress, say, say_json

T = TypeVar("T")

output_option = click.option(
    "--output",
    "-o",
    "as_json",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    callback=lambda _context, _option, choice: choice == "json",
    help="The output format.",
)
scoring_option = click.option(
    "--scoring",
    type=click.Choice(["auto", "cpu", "gpu"], case_sensitive=False),
    default="auto",
    help="Where to score nodes. It does not change any decision.",
)


class _Kind(click.Choice[str]):
    def normalize_choice(self, choice: object, ctx: click.Context | None) -> str:
        return str(choice).lower().removesuffix("s")


# The kind of thing that a command works on, written in the singular or the plural. The command gets the singular.
KIND = _Kind(["job", "queue", "node", "reservation"])


def key_values(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    """The callback of an option that is repeated as KEY=VALUE."""
    pairs: dict[str, str] = {}
    for text in given:
        key, equals, value = text.partition("=")
        if not equals:
            raise click.BadParameter(f"expected KEY=VALUE, not {text!r}")
        if key in pairs:
            raise click.BadParameter(f"{key!r} is given twice")
        pairs[key] = value
    return pairs


def resources_of(options: dict[str, Any], *names: str) -> dict[str, str]:
    """Take these options and --resource out, and return them as one mapping."""
    others: dict[str, str] = options.pop("resource")
    named = {name: amount for name in names if (amount := options.pop(name)) is not None}
    if twice := named.keys() & others.keys():
        raise click.UsageError(f"{twice.pop()} is given twice, once with --resource; keep one")
    return named | others


def with_client(work: Callable[[Client], Awaitable[T]]) -> T:
    async def connected() -> T:
        async with Client.connect() as client:
            return await work(client)

    return asyncio.run(connected())


def ask(request: Callable[[Client], Awaitable[T]], activity: str = "waiting for the cluster") -> T:
    """Like `with_client`, with a progress note if it is slow. It is for requests that print nothing themselves."""
    with progress(activity):
        return with_client(request)


def report(value: T, as_json: bool, lines: Callable[[T], list[str]]) -> None:
    if as_json:
        say_json(value)
    else:
        say(*lines(value))
