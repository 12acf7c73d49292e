"""Commands that change, cancel and delete jobs."""

from collections.abc import Awaitable, Callable
from typing import Any, get_args

import click

from apportion.client import Client
from apportion.messages import LiveState, Receipt
from apportion_cli.commands.completion import JOB, NAME, QUEUE
from apportion_cli.commands.jobs.finding import own_user, resolved
from apportion_cli.commands.options import KIND, ask, output_option, report
from apportion_cli.repeated_options import filter_option
from apportion_reports import tables
from apportion_reports.terminal import note, warn

_PRIORITY = click.option("--priority", type=int, metavar="N", help="Inside the queue, higher goes first.")
_TIME_LIMIT = click.option("--time-limit", metavar="TIME", help="How long an attempt may run, such as 2h or 2:00:00.")
_QUEUE = click.option("--queue", "-q", type=QUEUE, help="The queue to move it to.")
_JOBS = click.argument("jobs", metavar="JOB...", type=JOB, nargs=-1, required=True)


def _selecting(send: Callable[..., Awaitable[Receipt]]) -> Callable[[Callable[[], None]], click.Command]:
    """Makes a command of a function that only has its name and help. `send` is the method of `Client` that it calls."""

    def make(described: Callable[[], None]) -> click.Command:
        @click.command(described.__name__, help=described.__doc__)
        @click.argument("jobs", metavar="[JOB]...", type=JOB, nargs=-1)
        @filter_option("--queue", "-q", "queues", type=QUEUE, help="Only jobs of these queues and those below them.")
        @filter_option("--user", "-u", "users", metavar="USER", help="Only jobs of these users.")
        @click.option("--mine", is_flag=True, help="Only your own jobs.")
        @click.option(
            "--state", type=click.Choice(get_args(LiveState), case_sensitive=False), help="Only jobs in this state."
        )
        @output_option
        def command(jobs: tuple[str, ...], users: list[str], mine: bool, as_json: bool, **filters: Any) -> None:
            if not (jobs or users or mine or filters["queues"]):
                raise click.UsageError("no job was named; give a name, a pattern, --mine, --queue or --user")
            users = [*users, own_user()] if mine else users
            _show(receipt := ask(lambda client: send(client, jobs, users=users, **filters)), as_json)
            if not (receipt.results or as_json or mine):
                note("no live job that you may change matches; `get jobs --active` shows each one's queue and user")

        return command

    return make


def _show(receipt: Receipt, as_json: bool) -> None:
    report(receipt, as_json, tables.receipt)
    warn(*receipt.warnings)


@_selecting(Client.cancel)
def cancel() -> None:
    """Stop jobs permanently.

    Running replicas get SIGTERM, and SIGKILL after the job's grace period. The name of an array stands for all its
    jobs. Patterns and filters choose among the jobs that you may change.

    \b
    Examples:
      apportion cancel train
      apportion cancel sweep.7 'test-*'
      apportion cancel --mine --state pending
      apportion cancel --queue research --user ann
    """


@_selecting(Client.pause)
def pause() -> None:
    """Keep jobs from starting, until `resume`.

    A paused job keeps its place in its queue. One that runs goes on; to stop it for now, also `requeue` it.

    \b
    Examples:
      apportion pause sweep
      apportion pause --mine --queue research
    """


@_selecting(Client.resume)
def resume() -> None:
    """Let paused jobs start.

    \b
    Examples:
      apportion resume sweep
      apportion resume --mine
    """


@_selecting(Client.requeue)
def requeue() -> None:
    """Stop running jobs, and have them wait in their queues again.

    They get SIGTERM and their grace period, and use up no retry. For a job that has ended, see `rerun`.

    \b
    Examples:
      apportion requeue train
    """


@click.command()
@_JOBS
@_PRIORITY
@_TIME_LIMIT
@_QUEUE
@output_option
def update(jobs: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Change the priority, the time limit or the queue of jobs that have not ended.

    A running job's priority and time limit can change, and the limit still counts from its start. Only an admin or a
    lead may raise that limit. The name of an array stands for all its jobs, and a name may be a pattern.

    \b
    Examples:
      apportion update train --time-limit 72h
      apportion update sweep --priority 10 --queue batch
    """
    _show(ask(lambda client: client.update(jobs, **settings)), as_json)


@click.command()
@_JOBS
@click.option("--all", "all", is_flag=True, help="Of an array, also the jobs that have succeeded.")
@_PRIORITY
@_TIME_LIMIT
@_QUEUE
@output_option
def rerun(jobs: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Run jobs that have ended again, under the same names.

    The history and the output of their earlier runs are kept. Of an array, the jobs that failed or were cancelled run
    again. Each job waits again for those that it comes after, so name all the steps of a pipeline that should run.

    \b
    Examples:
      apportion rerun train --time-limit 8h
      apportion rerun sweep
      apportion rerun prepare train evaluate
    """

    async def send(client: Client) -> Receipt:
        return await client.rerun(await resolved(client, jobs), **settings)

    _show(ask(send), as_json)


@click.command()
@click.argument("kind", metavar="job|queue|node|reservation", type=KIND)
@click.argument("names", metavar="NAME...", type=NAME, nargs=-1, required=True)
@click.option("--force", is_flag=True, help="For nodes whose machines are off: requeue their jobs at once.")
@output_option
def delete(kind: str, names: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Delete jobs, queues, nodes or reservations, and free their names.

    A job must be finished or pending, a queue must have only finished jobs, and a node's agent must have stopped. A
    reservation that has begun ends at once. The history is kept. A job's name may be a pattern with * and ?.

    \b
    Examples:
      apportion delete job train
      apportion delete queue team-a team-b
      apportion delete node gpu-01
      apportion delete reservation new-pdu
    """
    if force and kind != "node":
        raise click.UsageError("--force applies only to nodes")

    async def send(client: Client) -> Receipt:
        if kind == "node":
            return await client.delete_nodes(names, force=force)
        if kind == "reservation":
            return await client.delete(reservations=names)
        return await (
            client.delete(jobs=await resolved(client, names)) if kind == "job" else client.delete(queues=names)
        )

    report(ask(send), as_json, tables.receipt)


COMMANDS = (update, pause, resume, requeue, rerun, cancel, delete)
