"""The `apportion` command: its subcommands, and how a failure becomes a message and an exit status."""

import asyncio
import atexit
import gc
import os
import signal
import sys
from pathlib import Path

import click

from apportion.errors import ApportionError
from apportion_cli.commands import (
    agents,
    audit,
    backups,
    benchmarks,
    credentials,
    doctor,
    files,
    jobs,
    listings,
    login,
    nodes,
    processes,
    provision,
    schema,
    simulate,
    usage,
)
from apportion_cli.cupy_cache import provide_cupy_cache
from apportion_cli.repeated_options import overridden
from apportion_ops.child_process import ChildFailedError
from apportion_reports.terminal import note, warn
from apportion_runtime import gc_control

_OF_SLURM = {
    "sbatch": "submit",
    "srun": "run",
    "salloc": "run -it",
    "squeue": "get jobs --active",
    "scancel": "cancel",
    "sinfo": "get nodes",
    "sacct": "history",
}


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A repeat is not refused, because an alias may give an option that its user then overrides."""
        _open_closed_streams()
        for option in () if ctx.resilient_parsing else overridden(self, args):
            warn(f"{option} is given more than once, but takes one value; only the last counts")
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not ctx.resilient_parsing and (ours := _OF_SLURM.get(args[0])):
            ctx.fail(f"No such command {args[0]!r}. What Slurm calls so is `apportion {ours}`.")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except ApportionError as error:
            note(*f"error: {error}".split("\n"))
            ctx.exit(error.status if isinstance(error, ChildFailedError) else error.exit_status)
        except (KeyboardInterrupt, asyncio.CancelledError):
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            pass  # The reader has seen enough, as in `apportion get jobs | head`.
        except OSError as error:
            note(f"error: {error}")
            ctx.exit(ApportionError.exit_status)
        finally:
            _drop_unwritable_output()


def _open_closed_streams() -> None:
    """Open /dev/null for any standard stream that is closed, as after `>&-`. Python leaves such a stream as None."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115


def _drop_unwritable_output() -> None:
    """Discard output that cannot be written, or Python would try again as it exits and print an error."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@click.group(
    cls=_Commands,
    commands=[
        *processes.COMMANDS,
        *doctor.COMMANDS,
        *credentials.COMMANDS,
        *login.COMMANDS,
        *provision.COMMANDS,
        *files.COMMANDS,
        *jobs.COMMANDS,
        *nodes.COMMANDS,
        *listings.COMMANDS,
        *usage.COMMANDS,
        *backups.COMMANDS,
        *audit.COMMANDS,
        *agents.COMMANDS,
        *simulate.COMMANDS,
        *benchmarks.COMMANDS,
        *schema.COMMANDS,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True},
)
@click.version_option(package_name="apportion", message="apportion %(version)s")
def main() -> None:
    """A fair, explainable scheduler for shared GPU clusters.

    Commands find the cluster through APPORTION_NATS_URL, or else in APPORTION_HOME (~/.apportion), where `up` keeps
    its data, or else through `login`. The exit status is 0 for success, 2 for bad input and 3 for no connection.

    \b
    Examples:
      apportion demo
      apportion up
      echo 'queues: [{name: research}]' | apportion apply -f -
      apportion run --queue research -- echo hello
    """
    provide_cupy_cache()
    gc_control.collect_seldom()
    atexit.register(gc.freeze)  # Otherwise Python would spend a while collecting what it is about to give up.
