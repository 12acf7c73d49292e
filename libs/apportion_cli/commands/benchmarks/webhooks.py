"""The benchmark of webhooks."""

import click

from apportion_cli.commands.options import output_option, report
from apportion_ops import signals
from apportion_reports.terminal import progress


@click.command()
@click.option("--events", type=click.IntRange(2, 1_000_000), default=100_000, help="How many come at once.")
@output_option
def webhooks(events: int, as_json: bool) -> None:
    """Time a burst of events to a webhook, and submissions meanwhile.

    \b
    Examples:
      apportion bench webhooks --events 10000
    """
    from apportion_bench.webhooks.delivery import Delivery, measure

    with progress("timing a webhook"):
        delivery = signals.run_interruptibly(measure(events))
    report(delivery, as_json, Delivery.lines)


COMMANDS = (webhooks,)
