"""Commands that keep a credential in the user's configuration folder, and remove it."""

import asyncio
import sys
import time

import click

from apportion import home
from apportion.callers import OWNER, Caller
from apportion.errors import BadInputError
from apportion.wire import transport
from apportion_ops.private_files import write_private
from apportion_reports.terminal import progress, say, warn


@click.command()
@click.argument("address", default="-")
def login(address: str) -> None:
    """Keep a credential's address, so that later commands use it.

    It checks the address, and stores it in ~/.config/apportion/nats.url, or under XDG_CONFIG_HOME. Without ADDRESS,
    it asks for one or reads standard input, which keeps the password out of your history and the list of processes.
    APPORTION_NATS_URL comes before a login, and so does a cluster that `up` has made in APPORTION_HOME.

    \b
    Examples:
      apportion login
      apportion login < address.txt
    """
    if not (url := home.url_in(_read_address() if address == "-" else address)):
        raise BadInputError("no address was given; ask your admin for one from `apportion credential issue`")
    with progress("waiting for the cluster"):
        caller = asyncio.run(_check(url))
    file = home.login_file()
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_private(file, url)
    say(f"logged in to {home.without_credentials(url)} as {_describe(caller)}; the address is in {file}")
    if not home.is_from_login():
        warn(f"commands do not use this login until you remove {home.nats_url_source()}, which comes first")


def _read_address() -> str:
    if sys.stdin.isatty():
        return str(click.prompt("Address (not shown)", hide_input=True, err=True))
    return home.decode_text(sys.stdin.buffer.read())


async def _check(url: str) -> Caller:
    async with transport.connected(url) as connection:
        connection.caller.require_unexpired(time.time())
        return connection.caller


def _describe(caller: Caller) -> str:
    if caller is OWNER:
        return "the owner"
    terms = (
        f"{'lead' if caller.is_lead else caller.role}{' in ' * bool(caller.queues)}{', '.join(caller.queues)}",
        caller.account and f"jobs run as {caller.account}",
        caller.expiry and f"until {caller.expiry}",
    )
    return f"{caller.name} ({'; '.join(filter(None, terms))})"


@click.command()
def logout() -> None:
    """Remove the address that `login` kept. The credential stays valid until it is revoked or expires.

    \b
    Examples:
      apportion logout
    """
    try:
        home.login_file().unlink()
    except FileNotFoundError:
        say("not logged in")
    else:
        say(f"logged out; removed {home.login_file()}")


COMMANDS = (login, logout)
