"""The benchmark of usage reports."""

import click

from apportion_cli.commands.options import output_option, report
from apportion_ops import signals
from apportion_reports.terminal import progress


@click.command()
@click.option("--allocations", type=click.IntRange(1, 20_000_000), default=1_000_000, help="How many in the year.")
@click.option("--runs", type=click.IntRange(1, 1000), default=5, help="How many times to run each case.")
@output_option
def usage(allocations: int, runs: int, as_json: bool) -> None:
    """Time `usage` on a year of history, and submissions meanwhile.

    \b
    Examples:
      apportion bench usage --allocations 100000
    """
    from apportion_bench.timings import lines
    from apportion_bench.usage import measure

    with progress("timing usage"):
        rows = signals.run_interruptibly(measure(allocations, runs))
    report(rows, as_json, lines)


COMMANDS = (usage,)
