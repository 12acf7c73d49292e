"""`apportion bench`. The measurements themselves are in `apportion_bench`."""

import click

from apportion_cli.commands.benchmarks import busy, engine, live, shell, soak, sweeps, usage, webhooks


@click.group(
    commands=[it for module in (busy, engine, live, shell, soak, sweeps, usage, webhooks) for it in module.COMMANDS]
)
def bench() -> None:
    """Measure Apportion on this machine. No running cluster is touched.

    \b
    Examples:
      apportion bench busy --size 5
      apportion bench failover
      apportion bench packing
      apportion bench reclaim
      apportion bench scoring --nodes 10000
      apportion bench shell
      apportion bench sweeps
      apportion bench throughput --trace nodes.csv pods.csv
      apportion bench timed
      apportion bench usage
      apportion bench webhooks
    """


COMMANDS = (bench,)
