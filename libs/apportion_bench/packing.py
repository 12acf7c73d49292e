"""How much of a cluster's GPU capacity each placement policy allocates, when jobs arrive in order and none ends."""

from collections.abc import Iterator
from itertools import count
from random import Random
from statistics import mean
from time import perf_counter
from typing import get_args

from apportion.amounts import GPU, MILLI
from apportion.cluster import DEFAULT_SHARD, Cluster, Placement, Shard
from apportion.errors import BadInputError
from apportion.model import Output
from apportion.words import counted
from apportion_bench.timings import machine
from apportion_engine import GPU_COLUMN, Mode, Scheduler, load, settle, warm_up
from apportion_reports.terminal import table

MAX_JOBS = 1_000_000


class Run(Output):
    seed: int
    jobs: int
    placed: int
    gpu_percent: float
    seconds: float


class Policy(Output):
    name: Placement
    gpu_percent: float
    runs: list[Run]


class Packing(Output):
    source: str
    nodes: int
    gpus: int
    demand_percent: int
    seeds: list[int]
    method: str
    machine: str
    policies: list[Policy]


def measure(cluster: Cluster, source: str, demand_percent: int, seeds: range) -> Packing:
    """The cluster's jobs are the list that arrivals are drawn from. Every policy gets the same arrivals."""
    state = load(cluster, count())[DEFAULT_SHARD]
    capacity = state.layout.capacity[GPU_COLUMN]
    asked = [state.layout.fit(job.shape).estimate_by_name.get(GPU, 0) for job in state.jobs.values()]
    if not capacity or not any(asked):
        raise BadInputError("the packing benchmark needs a node with a GPU, and a job that asks for one")
    wanted = capacity * demand_percent // 100
    if wanted * len(asked) > MAX_JOBS * sum(asked):
        raise BadInputError(f"it would take over {MAX_JOBS:,} of these jobs to ask for {demand_percent}% of the GPUs")

    warm_up("cpu")
    runs: dict[Placement, list[Run]] = {policy: [] for policy in get_args(Placement)}
    for seed in seeds:
        drawn = _arrivals(asked, wanted, Random(seed))
        jobs = [cluster.jobs[index].model_copy(update={"name": f"j{turn}"}) for turn, index in enumerate(drawn)]
        for policy, its_runs in runs.items():
            shards = [Shard(name=DEFAULT_SHARD, placement=policy)]
            its_runs.append(_run(cluster.model_copy(update={"shards": shards, "jobs": jobs}), seed))
    return Packing(
        source=source,
        nodes=len(cluster.nodes),
        gpus=capacity // MILLI,
        demand_percent=demand_percent,
        seeds=list(seeds),
        method=f"Jobs arrive in shuffled passes over the list until they ask for {demand_percent}% of the GPUs. "
        "All wait from the start, each is placed in its turn if it fits, and none ends.",
        machine=f"{machine()}, scoring on the CPU",
        policies=[
            Policy(name=policy, gpu_percent=mean(run.gpu_percent for run in its_runs), runs=its_runs)
            for policy, its_runs in runs.items()
        ],
    )


def lines(it: Packing) -> list[str]:
    seeds = f"seeds {it.seeds[0]} to {it.seeds[-1]}" if it.seeds[1:] else f"seed {it.seeds[0]}"
    return [
        *table(["POLICY", "GPUS ALLOCATED", "RANGE", "JOBS PLACED", "TIME"], map(_cells, it.policies)),
        f"Means over {seeds}, on {counted(it.nodes, 'node')} with {counted(it.gpus, 'GPU')} ({it.source}).",
        it.method,
        f"Machine: {it.machine}. Only the times depend on it.",
    ]


def _cells(policy: Policy) -> list[str]:
    percents = [run.gpu_percent for run in policy.runs]
    return [
        policy.name,
        f"{policy.gpu_percent:.2f}%",
        f"{min(percents):.2f} to {max(percents):.2f}",
        f"{mean(run.placed for run in policy.runs):,.0f} of {mean(run.jobs for run in policy.runs):,.0f}",
        f"{mean(run.seconds for run in policy.runs):.2f} s",
    ]


def _arrivals(asked: list[int], wanted: int, random: Random) -> Iterator[int]:
    """Indices of jobs in shuffled passes over the list, until their requests add up to `wanted`."""
    order = list(range(len(asked)))
    while True:
        random.shuffle(order)
        for index in order:
            yield index
            wanted -= asked[index]
            if wanted <= 0:
                return


def _run(cluster: Cluster, seed: int) -> Run:
    ids = count(1)
    state = load(cluster, ids)[DEFAULT_SHARD]
    started_s = perf_counter()
    settle(Scheduler(state, Mode.INSTANT), ids)
    seconds = perf_counter() - started_s
    allocated = sum(allocation.footprint.gpu for allocation in state.allocations.values())
    return Run(
        seed=seed,
        jobs=len(state.jobs),
        placed=len(state.allocations),
        gpu_percent=100 * allocated / state.layout.capacity[GPU_COLUMN],
        seconds=seconds,
    )
