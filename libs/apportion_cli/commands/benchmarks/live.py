"""The benchmarks that run the real services, on a private cluster with simulated nodes."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, Literal, TypeVar

import click

from apportion.cluster import Cluster
from apportion.model import Output
from apportion_cli.commands.options import output_option, scoring_option
from apportion_ops import signals
from apportion_reports.terminal import say, say_json

T = TypeVar("T", bound=Output)
Trace = tuple[Path, Path] | None
_SERVICES = "ledger", "registry", "placement", "preemption"
_FAULTS: tuple[Literal["kill", "freeze"], ...] = "kill", "freeze"
_CSV = click.Path(exists=True, dir_okay=False, path_type=Path)

trace_option = click.option(
    "--trace",
    type=(_CSV, _CSV),
    metavar="NODES PODS",
    help="A node list and a pod list of Alibaba's cluster-trace-gpu-v2023. Without it, both are generated.",
)
_nodes_option = click.option(
    "--nodes", type=click.IntRange(1, 100_000), help="How many nodes to generate; by default 1,000."
)
_seed_option = click.option("--seed", type=click.IntRange(0), default=0, help="Picks generated jobs, and their queues.")
_peer_option = click.option(
    "--peer", metavar="COMMAND", help="Run this first to measure another scheduler; see docs/performance.md."
)
_probes_option = click.option("--probes", type=click.IntRange(2, 10_000), default=200, help="How many jobs to time.")
_queues_option = click.option("--queues", type=click.IntRange(1, 50_000), default=1000, help="How many leaf queues.")
_jobs_option = click.option("--jobs", type=click.IntRange(1, 10_000_000), default=1_000_000, help="How many jobs.")


@click.command()
@trace_option
@_nodes_option
@_seed_option
@click.option(
    "--through",
    type=click.Choice(["client", "apply"], case_sensitive=False),
    default="client",
    help="With apply, the command's start-up and the jobs' starts count too.",
)
@click.option("--shards", type=click.IntRange(1, 64), default=1, help="Each gets a copy of the nodes and the jobs.")
@_peer_option
@scoring_option
@output_option
def throughput(through: str, shards: int, scoring: str, **common: Any) -> None:
    """Time many jobs, submitted at once, until the last is placed.

    \b
    Examples:
      apportion bench throughput --trace openb_node_list_gpu_node.csv openb_pod_list_default.csv
      apportion bench throughput --through apply --shards 2
    """
    from apportion_bench.throughput import METHODS, lines, measure

    _run(lambda cluster: measure(cluster, scoring, through, shards), lines, METHODS[through], **common)


@click.command()
@trace_option
@_nodes_option
@_seed_option
@_probes_option
@_peer_option
@output_option
def latency(probes: int, **common: Any) -> None:
    """Time single jobs on an idle cluster.

    \b
    Examples:
      apportion bench latency --probes 50
    """
    from apportion_bench.latency import METHOD, on_an_idle_cluster

    _run(
        lambda cluster: on_an_idle_cluster(cluster, probes), lambda it: [f"one job is placed in {it}"], METHOD, **common
    )


@click.command()
@trace_option
@_nodes_option
@_seed_option
@_jobs_option
@_queues_option
@click.option(
    "--obstacle",
    type=click.Choice(["room", "limits"], case_sensitive=False),
    default="room",
    help="What the backlog waits for: full nodes, or its queues' limits.",
)
@_probes_option
@output_option
def backlog(jobs: int, queues: int, obstacle: Literal["room", "limits"], probes: int, **common: Any) -> None:
    """Time single jobs that fit, behind many that do not.

    \b
    Examples:
      apportion bench backlog --jobs 100000 --obstacle limits
    """
    from apportion_bench.latency import BACKLOG_METHOD, behind_a_backlog, lines

    seed = common["seed"]
    _run(
        lambda cluster: behind_a_backlog(cluster, jobs, queues, obstacle, probes, seed), lines, BACKLOG_METHOD, **common
    )


@click.command()
@trace_option
@_nodes_option
@_seed_option
@_jobs_option
@_queues_option
@click.option("--copies", type=click.IntRange(1, 100), default=10, help="How many copies of the nodes to use.")
@output_option
def scale(jobs: int, queues: int, copies: int, **common: Any) -> None:
    """Measure a large cluster's rate, memory and restarts.

    \b
    Examples:
      apportion bench scale --copies 2 --jobs 100000
    """
    from apportion_bench.scale import METHOD, lines, measure

    _run(lambda cluster: measure(cluster, copies, queues, jobs, common["seed"]), lines, METHOD, **common)


@click.command()
@click.option(
    "--service",
    "services",
    type=click.Choice(_SERVICES, case_sensitive=False),
    multiple=True,
    help="The service whose leader to stop; by default each in turn.",
)
@click.option(
    "--fault",
    "faults",
    type=click.Choice(_FAULTS, case_sensitive=False),
    multiple=True,
    help="How to stop it; by default both ways.",
)
@click.option("--runs", type=click.IntRange(1, 1000), default=3, help="How many times to run each case.")
@output_option
def failover(services: tuple[str, ...], faults: tuple[str, ...], runs: int, as_json: bool) -> None:
    """Time a standby's takeover from a killed or frozen leader.

    \b
    Examples:
      apportion bench failover
      apportion bench failover --service ledger --fault freeze --runs 10
    """
    from apportion_bench.failover import METHOD, lines, measure
    from apportion_bench.timings import machine

    chosen = [it for it in _SERVICES if it in (services or _SERVICES)]
    result = signals.run_interruptibly(measure(chosen, [it for it in _FAULTS if it in (faults or _FAULTS)], runs))
    if as_json:
        say_json(result.model_dump() | {"method": METHOD, "machine": machine()})
    else:
        say(*lines(result), METHOD, f"Runs of each case: {runs}. Machine: {machine()}.")


def _run(
    measure: Callable[[Cluster], Coroutine[None, None, T]],
    lines: Callable[[T], list[str]],
    method: str,
    *,
    trace: Trace,
    nodes: int | None,
    seed: int,
    as_json: bool,
    peer: str | None = None,
) -> None:
    from apportion_bench.peer import run_peer
    from apportion_bench.synthetic import workload
    from apportion_bench.timings import machine
    from apportion_bench.trace import read_trace

    if trace and nodes:
        raise click.UsageError("--nodes is for generated data, so it does not go with --trace")
    cluster, source = (read_trace(*trace), trace[1].name) if trace else (workload(nodes or 1000, seed), "generated")
    other = None if peer is None else run_peer(peer)
    result = signals.run_interruptibly(measure(cluster))
    if as_json:
        setting = {"source": source, "seed": seed, "method": method, "machine": machine(), "peer": other}
        say_json(result.model_dump() | setting)
    else:
        say(*lines(result), *[str(other)] * bool(other), method, f"Data: {source}, seed {seed}. Machine: {machine()}.")


COMMANDS = (throughput, latency, backlog, scale, failover)
