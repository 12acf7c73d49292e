"""The command that reports what users, queues and GPU classes have used."""

import re
from datetime import UTC, datetime

import click

from apportion.client import Client
from apportion.durations import parse_date, parse_duration
from apportion.errors import did_you_mean
from apportion.messages import Usage, UsageQuery
from apportion.model import build
from apportion_cli.commands.completion import QUEUE
from apportion_cli.commands.listings import with_those_below
from apportion_cli.commands.options import ask
from apportion_cli.repeated_options import filter_option
from apportion_reports import usage as reports
from apportion_reports.terminal import say, say_json, warn


def _date(text: str) -> datetime:
    """A length needs its unit here, or a year would be read as so many seconds ago."""
    if re.fullmatch(r"(\s*[\d.]+\s*[dhms])+\s*", text, re.IGNORECASE):
        return datetime.now(UTC) - parse_duration(text)
    return parse_date(text)


def _month(text: str) -> tuple[datetime, datetime]:
    if not (parts := re.fullmatch(r"\s*([1-8]\d{3})[-/](0?[1-9]|1[0-2])\s*", text, re.ASCII)):
        raise ValueError(f"cannot read {text!r:.60} as a month; write it like 2027-01")
    year, month = int(parts[1]), int(parts[2])
    return datetime(year, month, 1, tzinfo=UTC), datetime(year + month // 12, month % 12 + 1, 1, tzinfo=UTC)


@click.command()
@filter_option("--by", metavar="user|queue|class", help="What to add up by; several give a row for each combination.")
@click.option("--since", type=_date, metavar="DATE", help="From the start of this day, from a time, or from 30d ago.")
@click.option("--until", type=_date, metavar="DATE", help="Up to the start of this day, or up to a time.")
@click.option("--month", type=_month, metavar="YYYY-MM", help="One calendar month, in place of those two.")
@filter_option("--user", "-u", "users", metavar="USER", help="Only the usage of these users.")
@filter_option("--queue", "-q", "queues", type=QUEUE, help="Only the usage of these queues and those below them.")
@click.option(
    "--output",
    "-o",
    type=click.Choice(["text", "json", "csv"], case_sensitive=False),
    default="text",
    help="The output format.",
)
def usage(
    by: list[str],
    since: datetime | None,
    until: datetime | None,
    month: tuple[datetime, datetime] | None,
    users: list[str],
    queues: list[str],
    output: str,
) -> None:
    """Add up GPU and CPU hours by user, queue or GPU class.

    An attempt counts what it was allocated, from its start to its end, and only its part within the period. Deleted
    jobs count, and so do those that still run. Dates are in UTC, unless a time names another zone, as in
    2027-01-01T00:00+01:00. Without --by, it adds up by user.

    \b
    Examples:
      apportion usage --by user --month 2027-01
      apportion usage --by queue,class --since 2027-01-01 --until 2027-04-01 --output csv
      apportion usage --by user --queue vision --since 7d
    """
    if month and (since or until):
        raise click.UsageError("--month gives both ends of the period; leave out --since and --until")
    since, until = month or (since, until)
    query = build(UsageQuery, by=by or None, since=since, until=until, users=users, queues=queues)

    async def add_up(client: Client) -> Usage:
        views = await client.queues() if queues else []
        known = [it.name for it in views]  # The name of a deleted queue is no error, since its usage stays.
        warn(*(f"no queue is named {it!r} now{did_you_mean(it, known)}" for it in queues if it not in known))
        return await client.usage(
            query.by, since=since, until=until, users=users, queues=with_those_below(queues, views)
        )

    found = ask(add_up)
    if output == "json":
        say_json([it.model_dump(exclude_unset=True) for it in found.items])
    elif output == "csv":
        click.echo(reports.as_csv(found, query.by), nl=False)
    else:
        say(*reports.lines(found, query.by, since, until))
    warn(*found.warnings)


COMMANDS = (usage,)
