"""The benchmark of shells in jobs."""

import click

from apportion_cli.commands.options import output_option, report
from apportion_ops import signals
from apportion_reports.terminal import progress


@click.command()
@click.option("--keys", type=click.IntRange(2, 100_000), default=500, help="How many keys to time.")
@output_option
def shell(keys: int, as_json: bool) -> None:
    """Time a key's echo in `run -it -- bash`, and the output of `exec`.

    \b
    Examples:
      apportion bench shell --keys 100
    """
    from apportion_bench.shell import lines, measure

    with progress("timing a shell"):
        figures = signals.run_interruptibly(measure(keys))
    report(figures, as_json, lines)


COMMANDS = (shell,)
