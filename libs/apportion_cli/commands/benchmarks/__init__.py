"""`apportion bench`. The measurements themselves are in `apportion_bench`."""

import click

from apportion_cli.commands.benchmarks import busy, engine, live, soak, usage


@click.group(commands=[*busy.COMMANDS, *engine.COMMANDS, *live.COMMANDS, *soak.COMMANDS, *usage.COMMANDS])
def bench() -> None:
    """Measure Apportion on this machine. No running cluster is touched.

    \b
    Examples:
      apportion bench busy --size 5
      apportion bench failover
      apportion bench packing
      apportion bench reclaim
      apportion bench scoring --nodes 10000
      apportion bench throughput --trace nodes.csv pods.csv
      apportion bench timed
      apportion bench usage
    """


COMMANDS = (bench,)
