"""Commands that measure Apportion on this machine."""

import asyncio
from pathlib import Path

import click

from apportion_cli.commands.options import output_option, report, scoring_option

_CSV = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.group()
def bench() -> None:
    """Measure Apportion on this machine. No running cluster is touched.

    \b
    Examples:
      apportion bench reclaim
      apportion bench scoring --nodes 10000
      apportion bench throughput --trace nodes.csv pods.csv
    """


@bench.command()
@click.option(
    "--trace",
    type=(_CSV, _CSV),
    required=True,
    metavar="NODES PODS",
    help="A node list and a pod list of Alibaba's cluster-trace-gpu-v2023.",
)
@scoring_option
@output_option
def throughput(trace: tuple[Path, Path], scoring: str, as_json: bool) -> None:
    """Time a trace through the live services.

    It starts a private cluster with simulated nodes, submits all the jobs at once, and stops the clock at the last
    committed placement.

    \b
    Examples:
      apportion bench throughput --trace openb_node_list_gpu_node.csv openb_pod_list_default.csv
    """
    from apportion_cli.bench.throughput import lines, measure
    from apportion_cli.bench.trace import read_trace

    report(asyncio.run(measure(read_trace(*trace), scoring)), as_json, lines)


COMMANDS = (bench,)
