"""Commands that issue and revoke credentials."""

import time
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

import click

from apportion import home
from apportion.callers import OWNER, ROLES, Role
from apportion.client import Client
from apportion.durations import Unitless, parse_duration, parse_time
from apportion.errors import ApportionError, BadInputError, did_you_mean
from apportion.model import build
from apportion.wire.connection import caller_of
from apportion_cli.commands.completion import QUEUE
from apportion_cli.commands.options import ask, output_option, report
from apportion_reports.terminal import note, say, say_json, table, warn

if TYPE_CHECKING:
    from apportion_protocol.credential_messages import Issued


@click.group()
def credential() -> None:
    """Issue, list and revoke credentials.

    Run it as the user who runs `up`, with the same APPORTION_HOME, or on any machine with an admin's credential. A
    change takes effect at once, or when a stopped cluster next starts.

    \b
    Examples:
      apportion credential issue ann --role submitter --queue vision --user ann
      apportion credential revoke ann
    """


def _expiry(_context: click.Context, _option: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        given = parse_time(text)
        if isinstance(given, timedelta) and given and isinstance(parse_duration(text), Unitless):
            raise ValueError(f"{text!r} has no unit; write it like 90d or 12h")
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return (datetime.now(UTC) + given if isinstance(given, timedelta) else given).replace(microsecond=0)


@credential.command()
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES, case_sensitive=False), required=True, help="What its holder may do.")
@click.option(
    "--queue", "-q", "queues", type=QUEUE, multiple=True, help="A queue that a submitter may use, with those below it."
)
@click.option("--user", metavar="ACCOUNT", help="Make it personal: its jobs run as this Unix account.")
@click.option("--lead", is_flag=True, help="Let this person cancel and read all jobs of their queues.")
@click.option(
    "--expires", metavar="TIME", callback=_expiry, help="When it stops working, such as 90d or 2027-06-30T00:00Z."
)
@output_option
def issue(
    name: str,
    role: Role,
    queues: tuple[str, ...],
    user: str | None,
    lead: bool,
    expires: datetime | None,
    as_json: bool,
) -> None:
    """Create a credential, and print it as an address for `apportion login` or APPORTION_NATS_URL.

    The address is shown only once. NAME identifies its holder in the history. For an agent, it must be the node's name.

    \b
    Examples:
      apportion credential issue ann --role submitter --queue vision --user ann --expires 90d
      apportion credential issue vision-ci --role submitter --queue vision
      apportion credential issue gpu-01 --role agent
      apportion credential issue dashboard --role viewer
    """
    from apportion_ops import issuer_client
    from apportion_protocol.credential_messages import Issue

    listed = [it for each in queues for it in each.split(",") if it.strip()]
    wanted = build(Issue, name=name, role=role, queues=listed, user=user, lead=lead, expires_at=expires)
    url = issuer_client.issue(wanted)
    if as_json:
        say_json(wanted.model_dump() | {"url": url})
    else:
        say(url)
    if wanted.queues:
        _warn_of_unknown_queues(wanted.queues)


def _warn_of_unknown_queues(names: tuple[str, ...]) -> None:
    """It is no error, because the queue may be created later."""
    try:
        known = {queue.name for queue in ask(Client.queues)}
    except ApportionError:
        note("note: the cluster did not answer, so the names of the queues were not checked")
        return
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or "; the credential gives no right to submit there until it exists"
            warn(f"unknown queue {name!r}{hint}")


@credential.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def revoke(names: tuple[str, ...]) -> None:
    """Revoke credentials, and close their connections. Their jobs keep running.

    \b
    Examples:
      apportion credential revoke ann
    """
    from apportion_ops import issuer_client

    issuer_client.revoke(names)
    say(*(f"credential {name} revoked" for name in dict.fromkeys(names)))


@credential.command("list")
@output_option
def list_(as_json: bool) -> None:
    """List the credentials that have been issued.

    \b
    Examples:
      apportion credential list
    """
    from apportion_ops import issuer_client

    report(issuer_client.list_issued(), as_json, _lines)


def _lines(issued: "list[Issued]") -> list[str]:
    def row(it: "Issued") -> tuple[str | None, ...]:
        rights = it.role, ",".join(it.queues), it.user, "yes" * it.lead
        expiry = _local(it.expires_at) + " (expired)" * it.caller.has_expired(time.time()) if it.expires_at else None
        return it.name, *rights, _local(it.issued_at), it.issued_by, expiry

    return table(("NAME", "ROLE", "QUEUES", "USER", "LEAD", "ISSUED", "BY", "EXPIRES"), map(row, issued))


def _local(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


@credential.command()
def serve() -> None:
    """Answer admins on other machines, and close the connections of expired credentials, until interrupted.

    `up` does this for its own NATS. For any other, run it with the owner's address, in the home that has the
    credentials.

    \b
    Examples:
      APPORTION_HOME=/srv/apportion/admin apportion credential serve
    """
    from apportion_ops import issuer_client, issuing, launcher

    if caller_of(home.nats_url()) is not OWNER or not issuer_client.is_at_home():
        raise BadInputError("this needs the owner's address, and the home that has the credentials; set APPORTION_HOME")
    if issuing.has_private_nats():
        raise BadInputError(f"`apportion up` serves the credentials in {home.home()} itself")
    launcher.issuer()


COMMANDS = (credential,)
