"""The long-running benchmark."""

import click

from apportion.durations import parse_duration
from apportion_cli.commands.options import output_option, report
from apportion_ops import signals


@click.command()
@click.option(
    "--for",
    "length_s",
    type=lambda text: parse_duration(text).total_seconds(),
    metavar="TIME",
    default="30m",
    help="How long the load lasts. The first third is the warm-up.",
)
@click.option("--rate", type=click.IntRange(1, 1000), default=30, help="How many jobs to submit each second.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Picks the jobs.")
@output_option
def soak(length_s: float, rate: int, seed: int, as_json: bool) -> None:
    """Watch memory under a steady load, then back up and restore.

    A few of the jobs are real processes on this machine, which print a line and sleep. The exit status is 1 if the
    restored cluster answers differently.

    \b
    Examples:
      apportion bench soak
      apportion bench soak --for 5m --rate 100 --output json
    """
    from apportion_bench.soak import SHORTEST_S, lines, measure

    if length_s < SHORTEST_S:
        raise click.BadParameter(f"must be at least {SHORTEST_S}s", param_hint="--for")
    report(result := signals.run_interruptibly(measure(length_s, rate, seed)), as_json, lines)
    if result.differences:
        click.get_current_context().exit(1)


COMMANDS = (soak,)
