"""Printing a job's output."""

from collections import defaultdict

import click

from apportion.client import Client
from apportion.messages import Stream
from apportion.views import AllocationView
from apportion_cli.commands.completion import JOB
from apportion_cli.commands.options import output_option, with_client
from apportion_cli.job_output import JobOutput, to_own_streams
from apportion_cli.repeated_options import several
from apportion_reports.terminal import say_json

_REPLICA = click.IntRange(min=0)


def _numbers(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[int]:
    return [_REPLICA(text, option, context) for text in several(context, option, given)]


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


COMMANDS = (logs,)
