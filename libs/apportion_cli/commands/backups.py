"""Commands that copy the database to a file, and back."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING

import click

from apportion_cli.commands.options import output_option, report
from apportion_ops import signals
from apportion_reports.terminal import note, progress

if TYPE_CHECKING:
    from apportion_ops.backup.archive import Manifest


def _require_plain_file(_context: click.Context, _argument: click.Parameter, file: Path) -> Path:
    if str(file) == "-" or (file.exists() and not file.is_file()):
        raise click.BadParameter(f"expected a plain file, not {str(file)!r}")
    return file


_file_argument = click.argument("file", type=click.Path(path_type=Path), callback=_require_plain_file)


@click.command()
@_file_argument
@click.option("--credentials", is_flag=True, help="Add what a new head needs so that issued addresses keep working.")
@output_option
def backup(file: Path, credentials: bool, as_json: bool) -> None:
    """Save a consistent copy of the database to a file.

    The cluster can keep running. The file contains the jobs' commands and environments, so only its owner can read it.
    An existing file is replaced only once the new one is complete. Events and the jobs' output are not backed up.

    With --credentials it also has the owner's password and the TLS key. Whoever can read it can then run commands on
    every node.

    \b
    Examples:
      apportion backup monday.backup
      apportion backup monday.backup --credentials
    """
    from apportion_ops.backup.operations import back_up

    manifest = _interruptibly(lambda: back_up(file, with_credentials=credentials), "backing up")
    if credentials:
        note(f"{file} has the owner's password and the TLS key; keep it as secret as the home")
    report(manifest, as_json, lambda _: [f"backed up to {file} ({file.stat().st_size:,} bytes)"])


@click.command()
@_file_argument
@click.option("--replace", is_flag=True, help="Delete the cluster that is in the database now.")
@click.option(
    "--credentials/--no-credentials",
    default=None,
    help="Restore the backup's credentials too.  [default: if it has any, and the home has issued none]",
)
@output_option
def restore(file: Path, replace: bool, credentials: bool | None, as_json: bool) -> None:
    """Restore the database from a backup.

    It restores into APPORTION_DATABASE_URL, or else into APPORTION_HOME, which may be a new home. First stop `up`, or
    every ledger and registry. If it fails, nothing changes. Jobs that have ended since the backup will run again, and
    jobs that were submitted since are lost.

    \b
    Examples:
      apportion restore monday.backup --replace
      APPORTION_HOME=/srv/new apportion restore monday.backup
    """
    from apportion_ops.backup import operations

    manifest = _interruptibly(
        lambda: operations.restore(file, replace=replace, with_credentials=credentials), "restoring"
    )
    report(manifest, as_json, lambda it: [f"restored the backup of {it.taken_at.astimezone():%Y-%m-%d %H:%M:%S %Z}"])


def _interruptibly(work: "Callable[[], Coroutine[None, None, Manifest]]", activity: str) -> "Manifest":
    with progress(activity):
        return signals.run_interruptibly(work())


COMMANDS = (backup, restore)
