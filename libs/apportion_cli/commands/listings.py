"""Commands that show the live cluster and its past."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import aclosing
from itertools import chain
from typing import TypeVar, cast, get_args

import click

from apportion.client import Client
from apportion.errors import NotFoundError, did_you_mean
from apportion.views import AllocationView, JobState, LiveJobView, NodeState, NodeView, QueueView
from apportion_cli.commands.completion import JOB, NAME, NODE, QUEUE
from apportion_cli.commands.options import KIND, ask, output_option, report, with_client
from apportion_reports import tables
from apportion_reports.terminal import note, say, say_json

View = TypeVar("View", LiveJobView, QueueView, NodeView)
_STATES = {"job": get_args(JobState), "node": get_args(NodeState), "queue": ()}


@click.command()
@click.argument("kind", metavar="jobs|queues|nodes", type=KIND)
@click.argument("names", metavar="[NAME]...", type=NAME, nargs=-1)
@click.option("--queue", "-q", type=QUEUE, help="Only the jobs of this queue and those below it.")
@click.option("--state", metavar="STATE", type=str.lower, help="Only the jobs or nodes in this state.")
@output_option
def get(kind: str, names: tuple[str, ...], queue: str | None, state: str | None, as_json: bool) -> None:
    """List jobs, queues or nodes.

    A job is pending, starting, running, stopping, succeeded, failed or cancelled. A node is ready, pressured,
    cordoned, draining, silent or lost, and its resources are shown as allocated/offered. For a pending job the table
    gives the cause, and `apportion explain job NAME` the details.

    \b
    Examples:
      apportion get queues
      apportion get jobs --queue research --state pending
      apportion get nodes gpu-01 --output json
    """
    if queue is not None and kind != "job":
        raise click.UsageError("--queue applies only to jobs")
    if state is not None and state not in _STATES[kind]:
        states = f"; its states are {', '.join(_STATES[kind])}" if _STATES[kind] else ""
        raise click.UsageError(f"a {kind} has no state {state!r}{states}")
    if kind == "job":
        jobs = ask(lambda client: _jobs(client, names, queue, cast("JobState | None", state)))
        report(jobs, as_json, tables.jobs)
        if not as_json and (hint := tables.explain_hint(jobs)):
            note(*hint)
    elif kind == "queue":
        report(_named(kind, names, ask(Client.queues)), as_json, tables.queues)
    else:
        nodes = _named(kind, names, ask(Client.nodes))
        report([node for node in nodes if state in (None, node.state)], as_json, tables.nodes)


@click.command()
@click.option("--job", type=JOB, help="Only the events of this job.")
@click.option("--queue", "-q", type=QUEUE, help="Only the events of this queue and those below it.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing new events. JSON is then one event a line.")
@output_option
def events(job: str | None, queue: str | None, follow: bool, as_json: bool) -> None:
    """Show what has happened to jobs, oldest first.

    \b
    Examples:
      apportion events --job train
      apportion events --queue research --follow --output json
    """

    async def show(client: Client) -> None:
        queues = set(await _subtree(client, queue))
        async with aclosing(client.events(job=job, queue=queue if len(queues) == 1 else None, follow=follow)) as every:
            stream = (event async for event in every if queue is None or event.data.queue in queues)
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
@click.option("--job", type=JOB, help="Only the allocations of this job.")
@click.option("--queue", "-q", type=QUEUE, help="Only the allocations of this queue and those below it.")
@click.option("--node", type=NODE, help="Only the allocations on this node.")
@output_option
def history(job: str | None, queue: str | None, node: str | None, as_json: bool) -> None:
    """List allocations, past and present, oldest first.

    An allocation is one attempt to run one replica. The allocations of deleted jobs are listed too.

    \b
    Examples:
      apportion history --job train
      apportion history --node gpu-01 --output json
    """

    async def allocations(client: Client) -> list[AllocationView]:
        parts = [await client.history(job=job, queue=each, node=node) for each in await _subtree(client, queue)]
        return sorted(chain.from_iterable(parts), key=lambda allocation: allocation.id)

    report(ask(allocations), as_json, tables.history)


@click.command()
@click.argument("name", required=False)
@click.option("--by", metavar="NAME", help="Only the actions of this credential; the home's own is `owner`.")
@output_option
def actions(name: str | None, by: str | None, as_json: bool) -> None:
    """List who did what, oldest first.

    With NAME, it lists only what was done to that job, queue, shard or node.

    \b
    Examples:
      apportion actions train
      apportion actions --by vision-team --output json
    """
    report(ask(lambda client: client.actions(by=by, name=name)), as_json, tables.actions)


async def _jobs(client: Client, names: Sequence[str], queue: str | None, state: JobState | None) -> list[LiveJobView]:
    """An unknown name is an error, but a name that a filter leaves out is not."""
    if names:
        _named("job", names, await client.jobs(names))
    found = [
        job
        for each in await _subtree(client, queue)
        for job in await client.jobs(names or None, queue=each, state=state)
    ]
    if queue is not None and not found:
        _named("queue", [queue], await client.queues())
    return sorted(found, key=lambda job: job.submitted_at)


async def _subtree(client: Client, queue: str | None) -> list[str | None]:
    """The queue and all its descendants."""
    children = defaultdict(list)
    for view in await client.queues() if queue else ():
        children[view.parent].append(view.name)
    names = [queue]
    for name in names:
        names += children[name]
    return names


def _named(kind: str, names: Sequence[str], views: list[View]) -> list[View]:
    by_name = {view.name: view for view in views}
    for name in names:
        if name not in by_name:
            raise NotFoundError(f"unknown {kind} {name!r}{did_you_mean(name, by_name)}")
    return [by_name[name] for name in dict.fromkeys(names)] or views


COMMANDS = (get, events, history, actions)
