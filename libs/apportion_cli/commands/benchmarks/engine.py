"""The benchmarks that time the engine and the audit in this process."""

from pathlib import Path

import click

from apportion_cli.commands.benchmarks.live import trace_option
from apportion_cli.commands.completion import FILE
from apportion_cli.commands.options import output_option, report
from apportion_reports.terminal import progress


@click.command()
@trace_option
@click.option("--nodes", type=click.IntRange(1, 100_000), help="How many nodes to generate; by default 500.")
@click.option("--demand", type=click.IntRange(1, 1000), default=130, help="The percentage of the GPUs asked for.")
@click.option("--runs", type=click.IntRange(1, 1000), default=3, help="How many orders of arrival to try.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Picks the first order. Each run takes the next seed.")
@output_option
def packing(
    trace: tuple[Path, Path] | None, nodes: int | None, demand: int, runs: int, seed: int, as_json: bool
) -> None:
    """Compare how much GPU capacity each placement policy allocates.

    Jobs arrive in a random order. Each is placed in its turn if it fits, and none ends.

    \b
    Examples:
      apportion bench packing --nodes 100 --demand 100
      apportion bench packing --trace openb_node_list_gpu_node.csv openb_pod_list_default.csv --runs 10
    """
    from apportion_bench.packing import lines, measure
    from apportion_bench.synthetic import generated
    from apportion_bench.trace import read_trace

    if trace and nodes:
        raise click.UsageError("--nodes is for generated data, so it does not go with --trace")
    with progress("packing"):
        cluster, source = (read_trace(*trace), trace[1].name) if trace else (generated(nodes or 500), "generated")
        result = measure(cluster, source, demand, range(seed, seed + runs))
    report(result, as_json, lines)


@click.command()
@click.option("--runs", type=click.IntRange(1, 1000), default=15, help="How many times to run each case.")
@output_option
def reclaim(runs: int, as_json: bool) -> None:
    """Time first, uncached reclaim decisions.

    The nodes have 8 GPUs each, and are full of one-GPU jobs. Every decision is checked before its time counts.

    \b
    Examples:
      apportion bench reclaim --runs 31 --output json
    """
    from apportion_bench.reclaim import measure
    from apportion_bench.timings import lines

    with progress("timing reclaim"):
        rows = measure(runs)
    report(rows, as_json, lines)


@click.command()
@click.option("--nodes", type=click.IntRange(1, 1_000_000), default=10_000, help="How many nodes to generate.")
@click.option("--shapes", type=int, default=100, help="How many different requests to generate.")
@click.option("--seed", type=int, default=0, help="Picks the nodes and the requests.")
@output_option
def scoring(nodes: int, shapes: int, seed: int, as_json: bool) -> None:
    """Time `defrag` on the CPU, and on a GPU if there is one.

    \b
    Examples:
      apportion bench scoring --nodes 100000 --shapes 1000
    """
    from apportion_bench.scoring import lines, measure

    with progress("timing scoring"):
        timings = measure(nodes, shapes, seed)
    report(timings, as_json, lines)


@click.command()
@click.option("--queues", type=click.IntRange(1, 50_000), default=5000, help="How many queues to generate.")
@click.option("--jobs", type=click.IntRange(1, 2_000_000), default=100_000, help="How many jobs; half of them run.")
@click.option("--allocations", type=click.IntRange(1, 20_000_000), default=1_000_000, help="How many in the week.")
@click.option("--runs", type=click.IntRange(1, 1000), default=5, help="How many times to run each case.")
@click.option("--seed", type=int, default=0, help="Picks the quotas and the jobs.")
@output_option
def audit(queues: int, jobs: int, allocations: int, runs: int, seed: int, as_json: bool) -> None:
    """Time the audit of a large cluster, and of a week of history.

    \b
    Examples:
      apportion bench audit --queues 500 --jobs 10000
    """
    from apportion_bench.audit import measure
    from apportion_bench.timings import lines

    with progress("timing the audit"):
        rows = measure(queues, jobs, allocations, runs, seed)
    report(rows, as_json, lines)


@click.command()
@click.option("--swf", type=FILE, metavar="FILE", help="Take the jobs from a Standard Workload Format file.")
@click.option("--jobs", type=click.IntRange(1, 10_000), default=1024, help="How many jobs a sample has.")
@click.option("--runs", type=click.IntRange(1, 100), default=3, help="How many samples, one after another.")
@click.option("--seed", type=int, default=0, help="Picks the generated jobs.")
@output_option
def timed(swf: str | None, jobs: int, runs: int, seed: int, as_json: bool) -> None:
    """Compare simulated waits with those of textbook backfill.

    \b
    Examples:
      apportion bench timed --jobs 300 --runs 1
      apportion bench timed --swf lublin_256.swf
    """
    from apportion_bench.timed import generated, lines, measure, read_swf

    with progress("replaying"):
        trace, source = (read_swf(swf), Path(swf).name) if swf else (generated(jobs * runs, seed), "generated")
        result = measure(trace, source, jobs, runs)
    report(result, as_json, lines)


COMMANDS = (packing, timed, reclaim, scoring, audit)
