"""Commands that show the live cluster and its past."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import aclosing
from functools import partial
from itertools import product
from typing import Any, TypeVar, get_args

import click

from apportion.client import Client
from apportion.errors import NotFoundError, did_you_mean
from apportion.jobs.patterns import is_pattern
from apportion.messages import Action
from apportion.views import (
    AllocationView,
    JobState,
    LiveJobView,
    NodeState,
    NodeView,
    QueueView,
    ReservationState,
    ReservationView,
    UserView,
)
from apportion_cli.commands.completion import JOB, NAME, NODE, QUEUE
from apportion_cli.commands.jobs.finding import each_value, find_jobs, own_user
from apportion_cli.commands.options import KIND, ask, output_option, report, with_client
from apportion_cli.repeated_options import filter_option
from apportion_reports import tables
from apportion_reports.terminal import note, say, say_json

View = TypeVar("View", LiveJobView, QueueView, NodeView, ReservationView)
_STATES = {
    "job": get_args(JobState),
    "node": get_args(NodeState),
    "queue": (),
    "user": (),
    "reservation": get_args(ReservationState),
}
_KIND = type(KIND)([*KIND.choices, "user"])


@click.command()
@click.argument("kind", metavar="jobs|queues|nodes|reservations|users", type=_KIND)
@click.argument("names", metavar="[NAME]...", type=NAME, nargs=-1)
@filter_option(
    "--queue", "-q", "queues", type=QUEUE, help="Only the jobs or users of these queues and those below them."
)
@filter_option("--user", "-u", "users", metavar="USER", help="Only the jobs of these users.")
@filter_option("--state", "states", metavar="STATE", type=str.lower, help="Only those in these states.")
@click.option("--mine", is_flag=True, help="Only your own jobs.")
@click.option("--active", is_flag=True, help="Only the jobs that have not ended.")
@click.option(
    "--fold/--no-fold",
    default=None,
    help="Show an array as one row, or each of its jobs.  [default: one row in a table, each job in JSON]",
)
@output_option
def get(
    kind: str,
    names: tuple[str, ...],
    queues: list[str],
    users: list[str],
    states: list[str],
    mine: bool,
    active: bool,
    fold: bool | None,
    as_json: bool,
) -> None:
    """List jobs, queues, nodes, reservations or users.

    A job is pending, starting, running, stopping, succeeded, failed or cancelled. A node is ready, pressured,
    cordoned, draining, silent or lost, and its resources are shown as allocated/offered. A reservation is upcoming or
    active. For a pending job the table gives the cause, how many jobs of its queue are ahead, and when it should start
    if that is known; `apportion explain job NAME` has the details. Jobs that are named are shown with their time
    limit, what they have used and their command. Users are shown with what they hold in each leaf. To give a filter
    several values, repeat it, or write A,B. A job's name may be a pattern with * and ?. An array is one row, which is
    followed by its jobs if it is named.

    \b
    Examples:
      apportion get queues
      apportion get reservations
      apportion get jobs --queue research --state pending,running
      apportion get jobs --mine --active
      apportion get jobs 'train-*' --user ann,bob
      apportion get jobs sweep --state failed
      apportion get job train
      apportion get users --queue research
      apportion get nodes gpu-01 --output json
    """
    if (mine or active or fold is not None) and kind != "job":
        raise click.UsageError("--mine, --active and --fold apply only to jobs")
    if (queues or users) and kind not in ("job", "user"):
        raise click.UsageError(f"{'--queue' if queues else '--user'} applies only to jobs and users")
    if unknown := [state for state in states if state not in _STATES[kind]]:
        known = f"; its states are {', '.join(_STATES[kind])}" if _STATES[kind] else ""
        raise click.UsageError(f"a {kind} has no state {unknown[0]!r}{known}")
    if kind == "job":
        users, fold = [*users, own_user()] if mine else users, bool(fold) if as_json else fold
        jobs = ask(lambda client: _jobs(client, names, queues, users, states, active=active, fold=fold))
        report(jobs, as_json, partial(tables.jobs, in_full=not all(map(is_pattern, names))))
        if not as_json and (hint := tables.explain_hint(jobs)):
            note(*hint)
    elif kind == "queue":
        report(_named(kind, names, ask(Client.queues)), as_json, tables.queues)
    elif kind == "user":
        found = ask(lambda client: _users(client, [*names, *users], queues))
        if as_json:
            say_json([{"queue": queue, **view.model_dump()} for queue, view in found])
        else:
            say(*tables.users(found))
    elif kind == "reservation":
        reservations = _named(kind, names, ask(Client.reservations))
        report([it for it in reservations if _passes(it.state, states)], as_json, tables.reservations)
    else:
        nodes = _named(kind, names, ask(Client.nodes))
        report([node for node in nodes if _passes(node.state, states)], as_json, tables.nodes)


@click.command()
@filter_option("--job", "jobs", type=JOB, help="Only the events of these jobs.")
@filter_option("--queue", "-q", "queues", type=QUEUE, help="Only the events of these queues and those below them.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing new events. JSON is then one event a line.")
@output_option
def events(jobs: list[str], queues: list[str], follow: bool, as_json: bool) -> None:
    """Show what has happened to jobs, oldest first.

    \b
    Examples:
      apportion events --job train
      apportion events --queue research --follow --output json
    """

    async def show(client: Client) -> None:
        below = await _subtrees(client, queues)
        async with aclosing(client.events(job=_only(jobs), queue=_only(below), follow=follow)) as every:
            stream = (it async for it in every if _passes(it.data.job, jobs) and _passes(it.data.queue, below))
            if as_json and not follow:
                say_json([event async for event in stream], exclude_none=True)
                return
            event = None
            async for event in stream:
                if as_json:
                    say_json(event, indent=None, exclude_none=True)
                else:
                    say(tables.event(event))
            if event is None:
                note("no events")

    with_client(show)


@click.command()
@filter_option("--job", "jobs", type=JOB, help="Only the allocations of these jobs.")
@filter_option("--queue", "-q", "queues", type=QUEUE, help="Only the allocations of these queues and those below them.")
@filter_option("--node", "nodes", type=NODE, help="Only the allocations on these nodes.")
@filter_option("--user", "-u", "users", metavar="USER", help="Only the allocations of these users.")
@output_option
def history(jobs: list[str], queues: list[str], nodes: list[str], users: list[str], as_json: bool) -> None:
    """List allocations, past and present, oldest first.

    An allocation is one attempt to run one replica. The allocations of deleted jobs are listed too.

    \b
    Examples:
      apportion history --job train
      apportion history --node gpu-01 --output json
    """

    async def allocations(client: Client) -> list[AllocationView]:
        filters = product(
            each_value(jobs), each_value(await _subtrees(client, queues)), each_value(nodes), each_value(users)
        )
        found = [
            it
            for job, queue, node, user in filters
            for it in await client.history(job=job, queue=queue, node=node, user=user)
        ]
        return sorted(found, key=lambda allocation: allocation.id)

    report(ask(allocations), as_json, tables.history)


@click.command()
@click.argument("name", required=False)
@filter_option("--by", metavar="NAME", help="Only the actions of these credentials; the home's own is `owner`.")
@output_option
def actions(name: str | None, by: list[str], as_json: bool) -> None:
    """List who did what, oldest first.

    With NAME, it lists only what was done to that job, queue, shard, node or reservation.

    \b
    Examples:
      apportion actions train
      apportion actions --by vision-team --output json
    """

    async def done(client: Client) -> list[Action]:
        return [it for it in await client.actions(by=_only(by), name=name) if _passes(it.by, by)]

    report(ask(done), as_json, tables.actions)


async def _jobs(
    client: Client, names: Sequence[str], queues: list[str], users: list[str], states: list[str], **how: Any
) -> list[LiveJobView]:
    jobs = await find_jobs(client, names, await _subtrees(client, queues), users, states, **how)
    if without_jobs := sorted(set(queues).difference(job.queue for job in jobs)):
        _named("queue", without_jobs, await client.queues())
    return jobs


async def _users(client: Client, names: list[str], queues: list[str]) -> list[tuple[str, UserView]]:
    """Each with a leaf in which they have jobs. A user without any is not known, and so is no error."""
    views = await client.queues()
    _named("queue", queues, views)
    below = with_those_below(queues, views)
    found = [(it.name, user) for it in views if _passes(it.name, below) for user in it.users]
    return sorted((it for it in found if _passes(it[1].name, names)), key=lambda it: it[1].name)


async def _subtrees(client: Client, queues: list[str]) -> Collection[str]:
    """The queues and all their descendants, each once."""
    return with_those_below(queues, await client.queues() if queues else [])


def with_those_below(queues: list[str], views: list[QueueView]) -> Collection[str]:
    children = defaultdict(list)
    for view in views:
        children[view.parent].append(view.name)
    names = queues.copy()
    for name in names:
        names += children.pop(name, ())
    return dict.fromkeys(names).keys()


def _only(values: Collection[str]) -> str | None:
    """A query takes one value. If a filter has more, everything is fetched and then filtered here."""
    return next(iter(values)) if len(values) == 1 else None


def _passes(value: str, wanted: Collection[str]) -> bool:
    return not wanted or value in wanted


def _named(kind: str, names: Sequence[str], views: list[View]) -> list[View]:
    by_name = {view.name: view for view in views}
    for name in names:
        if name not in by_name:
            raise NotFoundError(f"unknown {kind} {name!r}{did_you_mean(name, by_name)}")
    return [by_name[name] for name in dict.fromkeys(names)] or views


COMMANDS = (get, events, history, actions)
