"""Commands that follow, cancel and delete jobs."""

from collections import defaultdict

import click

from apportion.client import Client
from apportion.messages import Receipt, Stream
from apportion.views import AllocationView, LiveJobView
from apportion_cli.commands.completion import JOB, NAME
from apportion_cli.commands.options import KIND, ask, output_option, report, with_client
from apportion_cli.foreground import StatusNotes, exit_status
from apportion_cli.job_output import JobOutput, to_own_streams
from apportion_cli.repeated_options import several
from apportion_reports import tables
from apportion_reports.terminal import say_json

_REPLICA = click.IntRange(min=0)


def _numbers(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[int]:
    return [_REPLICA(text, option, context) for text in several(context, option, given)]


@click.command()
@click.argument("jobs", metavar="JOB...", type=JOB, nargs=-1, required=True)
@output_option
def wait(jobs: tuple[str, ...], as_json: bool) -> None:
    """Wait until jobs have ended, and exit with their status.

    The exit status is that of the first job named that did not succeed, or else 0. Ctrl-C leaves the jobs running.

    \b
    Examples:
      apportion wait train
      apportion wait $(apportion run --queue research --detach -- sleep 5)
    """

    async def until_ended(client: Client) -> list[LiveJobView]:
        for name in jobs:  # An unknown name is refused at once.
            await client.job(name)
        return [
            await JobOutput(client, name, None).follow(StatusNotes(is_new=False).update) for name in dict.fromkeys(jobs)
        ]

    ended = with_client(until_ended)
    report(ended, as_json, tables.jobs)
    click.get_current_context().exit(next(filter(None, map(exit_status, ended)), 0))


@click.command()
@click.argument("job", type=JOB)
@click.option(
    "--replica", "replicas", metavar="N,...", multiple=True, callback=_numbers, help="Only these, counted from 0."
)
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job ends.")
@output_option
def logs(job: str, replicas: list[int], follow: bool, as_json: bool) -> None:
    """Print a job's output.

    Each attempt's standard output and standard error are copied unchanged to this command's. Output is kept on the node
    that ran the attempt, so that node's agent must be running. If the output is very long, only its end is kept.

    \b
    Examples:
      apportion logs train
      apportion logs train --replica 0 --follow
    """
    attempts: dict[tuple[int, int, str], dict[Stream, bytearray]] = defaultdict(
        lambda: {"stdout": bytearray(), "stderr": bytearray()}
    )

    def collect(allocation: AllocationView, stream: Stream, data: bytes) -> None:
        attempts[allocation.id, allocation.replica, allocation.node][stream] += data

    async def show(client: Client) -> None:
        output = JobOutput(client, job, collect if as_json else to_own_streams, replicas)
        await (output.follow() if follow else output.so_far())

    with_client(show)
    if as_json:
        say_json(
            [
                dict(zip(("allocation", "replica", "node"), attempt, strict=True))
                | {stream: data.decode(errors="replace") for stream, data in streams.items()}
                for attempt, streams in attempts.items()
            ]
        )


@click.command()
@click.argument("jobs", metavar="JOB...", type=JOB, nargs=-1, required=True)
@output_option
def cancel(jobs: tuple[str, ...], as_json: bool) -> None:
    """Stop jobs permanently.

    Running replicas get SIGTERM, and SIGKILL after the job's grace period.

    \b
    Examples:
      apportion cancel train
      apportion cancel sweep-1 sweep-2
    """
    report(ask(lambda client: client.cancel(jobs)), as_json, tables.receipt)


@click.command()
@click.argument("kind", metavar="job|queue|node|reservation", type=KIND)
@click.argument("names", metavar="NAME...", type=NAME, nargs=-1, required=True)
@click.option("--force", is_flag=True, help="For nodes whose machines are off: requeue their jobs at once.")
@output_option
def delete(kind: str, names: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Delete jobs, queues, nodes or reservations, and free their names.

    A job must be finished or pending, a queue must have only finished jobs, and a node's agent must have stopped. A
    reservation that has begun ends at once. The history is kept.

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
        return await (client.delete(jobs=names) if kind == "job" else client.delete(queues=names))

    report(ask(send), as_json, tables.receipt)


COMMANDS = (wait, logs, cancel, delete)
