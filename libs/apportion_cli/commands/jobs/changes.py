"""Commands that change, cancel and delete jobs."""

import click

from apportion.client import Client
from apportion.messages import Receipt
from apportion_cli.commands.completion import JOB, NAME
from apportion_cli.commands.options import KIND, ask, output_option, report
from apportion_reports import tables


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


COMMANDS = (cancel, delete)
