"""Commands that take nodes out of service, and put them back."""

import asyncio

import click

from apportion.client import Client
from apportion.messages import Receipt
from apportion.words import counted
from apportion_cli.commands.completion import NODE
from apportion_cli.commands.options import ask, output_option, report, with_client
from apportion_reports import tables
from apportion_reports.terminal import progress

_POLL_S = 0.25
_nodes_argument = click.argument("nodes", metavar="NODE...", type=NODE, nargs=-1, required=True)
_reason_option = click.option("--reason", metavar="TEXT", help="Shown with the node, until it is uncordoned.")


@click.command()
@_nodes_argument
@_reason_option
@output_option
def cordon(nodes: tuple[str, ...], reason: str | None, as_json: bool) -> None:
    """Place no new jobs on nodes. Running jobs are left alone.

    The cordon lasts until `uncordon`, through restarts of the node and of the cluster.

    \b
    Examples:
      apportion cordon gpu-01 --reason "driver upgrade on Friday"
    """
    report(ask(lambda client: client.cordon(nodes, reason)), as_json, tables.receipt)


@click.command()
@_nodes_argument
@output_option
def uncordon(nodes: tuple[str, ...], as_json: bool) -> None:
    """Let cordoned or drained nodes take jobs again.

    \b
    Examples:
      apportion uncordon gpu-01 gpu-02
    """
    report(ask(lambda client: client.uncordon(nodes)), as_json, tables.receipt)


@click.command()
@_nodes_argument
@_reason_option
@click.option("--detach", "-d", is_flag=True, help="Do not wait until the nodes are empty.")
@output_option
def drain(nodes: tuple[str, ...], reason: str | None, detach: bool, as_json: bool) -> None:
    """Cordon nodes, and evict all their jobs.

    Every job there, preemptible or not, gets SIGTERM and its grace period, and goes back to its queue without using up
    a retry. A gang stops as a whole. To let jobs finish instead, use `cordon`. Ctrl-C stops waiting; the drain goes on.

    \b
    Examples:
      apportion drain gpu-01 --reason "replacing a fan"
    """
    left: dict[str, int] = {}

    async def empty(client: Client) -> Receipt:
        receipt = await client.drain(nodes, reason)
        names = {result.name for result in receipt.results}
        while not detach:
            left.clear()
            busy = (it for it in await client.nodes() if it.name in names and it.replicas)
            left.update({it.name + " (which is silent)" * (it.state == "silent"): it.replicas for it in busy})
            if not left:
                break
            await asyncio.sleep(_POLL_S)
        return receipt

    with progress(
        lambda: f"waiting for {counted(sum(left.values()), 'replica')} to stop on {', '.join(left or nodes)}"
    ):
        receipt = with_client(empty)
    report(receipt, as_json, tables.receipt)


COMMANDS = (cordon, uncordon, drain)
