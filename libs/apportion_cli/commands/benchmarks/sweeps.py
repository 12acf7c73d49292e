"""The benchmark of arrays and chains of jobs."""

import click

from apportion.jobs.indices import MAX_MEMBERS
from apportion_cli.commands.options import output_option, report
from apportion_ops import signals
from apportion_reports.terminal import progress


@click.command()
@click.option("--members", type=click.IntRange(1, MAX_MEMBERS), default=MAX_MEMBERS, help="The jobs of each array.")
@click.option("--links", type=click.IntRange(1, 100_000), default=1000, help="The length of the chain.")
@click.option("--runs", type=click.IntRange(1, 100), default=3, help="How many times to run each case.")
@output_option
def sweeps(members: int, links: int, runs: int, as_json: bool) -> None:
    """Time large arrays, and a chain of jobs that each wait for the one before.

    \b
    Examples:
      apportion bench sweeps --members 10000
    """
    from apportion_bench.sweeps import measure
    from apportion_bench.timings import lines

    with progress("timing arrays and chains"):
        rows = signals.run_interruptibly(measure(members, links, runs))
    report(rows, as_json, lines)


COMMANDS = (sweeps,)
