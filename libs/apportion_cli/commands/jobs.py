"""Commands that run, watch and remove single jobs."""

import re
import secrets
from collections import defaultdict
from pathlib import PurePath

import click

from apportion.client import Client
from apportion.cluster import Job
from apportion.messages import Receipt, Stream
from apportion.model import build
from apportion.views import AllocationView
from apportion_cli import tables
from apportion_cli.commands.options import KIND, ask, output_option, report, with_client
from apportion_cli.foreground import run_in_foreground
from apportion_cli.job_output import JobOutput, to_own_streams
from apportion_cli.terminal import say_json


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--queue", "-q", metavar="QUEUE", required=True, help="The queue that the job is charged to.")
@click.option("--name", metavar="NAME", help="By default, one is made up.")
@click.option("--cpu", metavar="AMOUNT", help="Threads for each replica, such as 4, 500m or 25%.")
@click.option("--memory", metavar="AMOUNT", help="Memory for each replica, such as 8Gi or 25%.")
@click.option("--gpu", metavar="AMOUNT", help="Whole GPUs for each replica, or a share of one, such as 0.25.")
@click.option("--gpu-memory", metavar="AMOUNT", help="In place of --gpu: memory of one GPU, such as 10Gi.")
@click.option("--replicas", type=int, metavar="N", help="How many copies start together; by default 1.")
@click.option("--priority", type=int, metavar="N", help="Inside the queue, higher goes first; by default 50.")
@click.option("--grace-period", metavar="TIME", help="From SIGTERM to SIGKILL when it is stopped; by default 30s.")
@click.option("--non-preemptible", is_flag=True, help="Never evict it. It must then fit in the queue's quota.")
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def run(
    command: tuple[str, ...],
    name: str | None,
    cpu: str | None,
    memory: str | None,
    gpu: str | None,
    gpu_memory: str | None,
    non_preemptible: bool,
    **fields: object,
) -> None:
    """Run a command as a job, and exit with its status.

    It runs on a node, in the working directory of that node's agent, so name files by their full paths. Standard output
    holds only the job's own. An evicted job goes back to its queue and runs again. Ctrl-C cancels the job.

    \b
    Examples:
      apportion run --queue research -- echo hello
      apportion run --queue research --gpu 2 --memory 32Gi -- python /shared/train.py
    """
    job = build(
        Job,
        name=_made_up_name(command[0]) if name is None else name,
        command=list(command),
        resources={"gpu": gpu, "gpuMemory": gpu_memory, "cpu": cpu, "memory": memory},
        preemptible=not non_preemptible,
        **fields,
    )
    click.get_current_context().exit(with_client(lambda client: run_in_foreground(client, job)))


@click.command()
@click.argument("job")
@click.option("--replica", type=click.IntRange(min=0), metavar="N", help="Only this replica, counted from 0.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends.")
@output_option
def logs(job: str, replica: int | None, follow: bool, as_json: bool) -> None:
    """Print what a job has written.

    Each attempt's standard output and standard error go to the same streams here, as they are. The output is kept on
    the node that ran the attempt, so that node's agent must be running.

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
        output = JobOutput(client, job, collect if as_json else to_own_streams, replica)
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
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@output_option
def cancel(jobs: tuple[str, ...], as_json: bool) -> None:
    """Stop jobs for good.

    Running replicas get SIGTERM, and SIGKILL after the job's grace period.

    \b
    Examples:
      apportion cancel train
      apportion cancel sweep-1 sweep-2
    """
    report(ask(lambda client: client.cancel(jobs)), as_json, tables.receipt)


@click.command()
@click.argument("kind", metavar="job|queue|node", type=KIND)
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@output_option
def delete(kind: str, names: tuple[str, ...], as_json: bool) -> None:
    """Forget jobs, queues or nodes, and free their names.

    A job must hold nothing, a queue must have no live jobs, and a node's agent must have stopped. The history stays.

    \b
    Examples:
      apportion delete job train
      apportion delete queue team-a team-b
      apportion delete node gpu-01
    """

    async def forget(client: Client) -> Receipt:
        if kind == "node":
            return await client.delete_nodes(names)
        return await (client.delete(jobs=names) if kind == "job" else client.delete(queues=names))

    report(ask(forget), as_json, tables.receipt)


def _made_up_name(program: str) -> str:
    stem = "-".join(re.findall(r"[A-Za-z0-9]+", PurePath(program).stem))[:30]
    return f"{stem or 'job'}-{secrets.token_hex(4)}"


COMMANDS = (run, logs, cancel, delete)
