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
@click.option(
    "--tail", "-n", type=click.IntRange(0, 10**9), metavar="N", help="Only the last N lines of each replica's streams."
)
@click.option("--last", is_flag=True, help="Only the latest run of a job that was run again.")
@output_option
def logs(job: str, replicas: list[int], follow: bool, tail: int | None, last: bool, as_json: bool) -> None:
    """Print a job's output, or that of all the jobs of an array.

    Each attempt's standard output and standard error are copied unchanged to this command's. A mark on standard error
    says where another attempt, run or job begins. Output is kept on the node that ran the attempt, which keeps only the
    end if it is very long. If that node has gone, it is read from the job's output file, if this machine has that.

    \b
    Examples:
      apportion logs train
      apportion logs train --replica 0 --tail 20 --follow
    """
    attempts: dict[tuple[int, int, str, str, int], dict[Stream, bytearray]] = defaultdict(
        lambda: {"stdout": bytearray(), "stderr": bytearray()}
    )

    def collect(allocation: AllocationView, stream: Stream, data: bytes) -> None:
        attempts[allocation.id, allocation.replica, allocation.node, allocation.job, allocation.run][stream] += data

    async def show(client: Client) -> None:
        sink = collect if as_json else to_own_streams
        output = JobOutput(client, job, sink, replicas, all_runs=not last, marks=not as_json, tail=tail)
        await (output.follow() if follow else output.so_far())

    with_client(show)
    if as_json:
        say_json(
            [
                dict(zip(("allocation", "replica", "node", "job", "run"), attempt, strict=True))
                | {stream: data.decode(errors="replace") for stream, data in streams.items()}
                for attempt, streams in attempts.items()
            ]
        )


COMMANDS = (logs,)
