"""Commands that copy the database to a file, and back."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING

import click

from apportion_cli.commands.options import output_option, report
from apportion_ops import signals
from apportion_reports.terminal import progress

if TYPE_CHECKING:
    from apportion_ops.backup.archive import Manifest


def _a_file(_context: click.Context, _argument: click.Parameter, file: Path) -> Path:
    if str(file) == "-" or (file.exists() and not file.is_file()):
        raise click.BadParameter(f"expected a plain file, not {str(file)!r}")
    return file


_file_argument = click.argument("file", type=click.Path(path_type=Path), callback=_a_file)


@click.command()
@_file_argument
@output_option
def backup(file: Path, as_json: bool) -> None:
    """Copy the database to a file, as it is at one moment.

    The cluster may run meanwhile. The file holds the jobs' commands and environments, so only its owner can read it.
    It replaces an earlier one of its name once it is whole. Credentials, events and the jobs' output are not in it.

    \b
    Examples:
      apportion backup monday.backup
    """
    from apportion_ops.backup.copying import back_up

    manifest = _interruptibly(lambda: back_up(file), "backing up")
    report(manifest, as_json, lambda _: [f"backed up to {file} ({file.stat().st_size:,} bytes)"])


@click.command()
@_file_argument
@click.option("--replace", is_flag=True, help="Drop the cluster that the database holds now.")
@output_option
def restore(file: Path, replace: bool, as_json: bool) -> None:
    """Put a backup into the database, all or nothing.

    That is the database of APPORTION_DATABASE_URL, or else that of APPORTION_HOME, which may be a new home. Stop
    `up`, or every ledger and registry, first. Jobs that have ended since the backup will run again, and those that
    were submitted since are forgotten.

    \b
    Examples:
      apportion restore monday.backup --replace
      APPORTION_HOME=/srv/new apportion restore monday.backup
    """
    from apportion_ops.backup import copying

    manifest = _interruptibly(lambda: copying.restore(file, replace=replace), "restoring")
    report(manifest, as_json, lambda it: [f"restored the cluster of {it.taken_at.astimezone():%Y-%m-%d %H:%M:%S %Z}"])


def _interruptibly(work: "Callable[[], Coroutine[None, None, Manifest]]", activity: str) -> "Manifest":
    with progress(activity):
        return signals.run_interruptibly(work())


COMMANDS = (backup, restore)
