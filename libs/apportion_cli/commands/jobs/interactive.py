"""Entering a running job, and reaching its ports."""

import asyncio
import signal
import time
from contextlib import AsyncExitStack

import click

from apportion.client import Client
from apportion.errors import UnavailableError
from apportion.interactive.forwarding import LOOPBACK
from apportion.views import LiveJobView
from apportion_cli.commands.completion import JOB
from apportion_cli.commands.options import with_client
from apportion_cli.foreground import StatusNotes
from apportion_cli.interactive import own_terminal
from apportion_cli.interactive.own_terminal import Wishes
from apportion_ops import signals
from apportion_reports.terminal import note, say

_POLL_S = 0.25
_WATCH_EVERY_S = 2
_SAME_WARNING_EVERY_S = 10

_replica_option = click.option(
    "--replica", type=click.IntRange(min=0), metavar="N", help="Counted from 0; by default the first that runs."
)


class _Exec(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Without `--`, the -i of `exec train grep -i loss log` would be taken for this command's own."""
        given = list(args)
        rest = super().parse_args(ctx, args)
        command = list(ctx.params.get("command") or ())
        if command and given[-len(command) :] != command and not ctx.resilient_parsing:
            raise click.UsageError("put -- before the command, so that its options are not taken for these", ctx)
        return rest


@click.command("exec", cls=_Exec)
@click.argument("job", type=JOB)
@click.option("--stdin", "-i", is_flag=True, help="Pass standard input to the command.")
@click.option("--tty", "-t", is_flag=True, help="Give the command a terminal.")
@_replica_option
@click.argument("command", metavar="-- COMMAND...", nargs=-1)
def exec_(job: str, stdin: bool, tty: bool, replica: int | None, command: tuple[str, ...]) -> None:
    """Run a command inside a running job, and exit with its status.

    It has the job's user, limits, GPUs, variables, working folder and container, and ends with the job at the latest.
    Without -t, its output is passed on unchanged. Only those who may change the job can enter it.

    \b
    Examples:
      apportion exec -it train -- bash
      apportion exec train --replica 1 -- nvidia-smi
      apportion exec train -- tar c results > results.tar
    """
    if not command:
        raise click.UsageError("nothing to run; name the command after --, as in `apportion exec -it JOB -- bash`")
    wishes = Wishes.granted(stdin=stdin, tty=tty)

    async def enter(client: Client) -> int:
        size, term = own_terminal.size(), own_terminal.kind()
        async with client.enter(job, command, replica=replica, size=size, term=term, **wishes._asdict()) as process:
            exit_code = await own_terminal.connect(process, wishes)
        if process.reason:
            note(f"error: {process.reason}")
        return exit_code

    async def enter_until_stopped(client: Client) -> int:
        entering, status = asyncio.create_task(enter(client)), 0

        def stop(number: signal.Signals) -> None:
            nonlocal status
            status = 128 + number
            entering.cancel()

        signals.on_stop(stop)
        await asyncio.wait([entering])
        if not status and isinstance(entering.exception(), BrokenPipeError):
            return 128 + signal.SIGPIPE
        return status or entering.result()

    click.get_current_context().exit(with_client(enter_until_stopped))


def _ports(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> list[tuple[str, int]]:
    pairs = []
    for text in given:
        name, colon, local = (part.strip() for part in text.partition(":"))
        if colon and not (local.isascii() and local.isdecimal() and len(local) <= 5):
            raise click.BadParameter(f"expected a port's name and perhaps a local number, as in web:8888, not {text!r}")
        pairs.append((name, int(local or 0)))
    return pairs


@click.command()
@click.argument("job", type=JOB)
@click.argument("ports", metavar="PORT[:LOCAL]...", nargs=-1, required=True, callback=_ports)
@_replica_option
def forward(job: str, ports: list[tuple[str, int]], replica: int | None) -> None:
    """Reach a job's port on this machine's loopback.

    PORT is a name that the job has declared, as with `run --port web`. Without LOCAL, a free port is chosen. This waits
    for the job to start, and runs until Ctrl-C or the job's end. Only those who may change the job can reach its ports.

    \b
    Examples:
      apportion run -d --name lab --port web -- sh -c 'jupyter lab --port $APPORTION_PORT_WEB'
      apportion forward lab web:8888
    """
    warned_at: dict[str, float] = {}

    def warn_seldom(message: str) -> None:
        if time.monotonic() - warned_at.get(message, -_SAME_WARNING_EVERY_S) >= _SAME_WARNING_EVERY_S:
            warned_at[message] = time.monotonic()
            note(f"dropped a connection: {message}")

    async def serve(client: Client) -> None:
        signals.cancel_on_stop()
        await _until_started(client, job)
        async with AsyncExitStack() as stack:
            tunnels = [client.forward(job, name, local, replica=replica, warn=warn_seldom) for name, local in ports]
            numbers = [await stack.enter_async_context(each) for each in tunnels]
            for (name, _), number in zip(ports, numbers, strict=True):
                say(f"forwarding http://{LOOPBACK}:{number} to the port {name} of job {job}")
            ended = await _until_ended(client, job)
        note(f"job {job} has ended ({ended.state})")

    with_client(serve)


async def _until_started(client: Client, name: str) -> None:
    """An array is left for the ledger to refuse."""
    notes = StatusNotes(is_new=False)
    while (job := await client.job(name)).state in ("pending", "starting") and not job.array:
        notes.update(job, [])
        await asyncio.sleep(_POLL_S)


async def _until_ended(client: Client, name: str) -> LiveJobView:
    """Open connections do not need the ledger, so this outlasts its absence."""
    while True:
        await asyncio.sleep(_WATCH_EVERY_S)
        try:
            if (job := await client.job(name)).ended_at:
                return job
        except UnavailableError:
            if client.is_refused:
                raise


COMMANDS = (exec_, forward)
