"""How fast the live services place a batch of jobs on simulated nodes."""

import asyncio
import sys
import zlib
from time import perf_counter

from nats.aio.msg import Msg

from apportion import clusterfile, home, subjects
from apportion.amounts import GPU
from apportion.cluster import Cluster, Shard
from apportion.errors import ApportionError
from apportion.model import Output
from apportion.words import counted
from apportion_bench.live_cluster import LiveCluster
from apportion_ops.temporary_cluster import temporary_components
from apportion_reports.terminal import progress

METHODS = {
    "client": "The clock runs from before the client encodes the jobs until Postgres has committed the last placement.",
    "apply": "The clock runs from before `apportion apply` starts on a YAML file until the last `started` event.",
}
_SETTLED_AFTER_S, _TIMEOUT_S = 3, 120


class Throughput(Output):
    """With several shards, each has a copy of the nodes and jobs. `alike` says that all were placed alike."""

    through: str
    shards: int
    nodes: int
    jobs: int
    placed: int
    seconds: float
    placed_per_second: float
    gpu_percent: float
    decisions: str
    alike: bool


async def measure(trace: Cluster, scoring: str, through: str, shards: int) -> Throughput:
    copies = [_copy(trace, f"s{number}") for number in range(shards)]
    with temporary_components([node for copy in copies for node in copy.nodes], scoring=scoring) as components:
        async with LiveCluster.running(components) as live:
            for copy in copies:
                await live.client.apply(Cluster(shards=copy.shards, queues=copy.queues))
            await live.watch_log()
            with progress("placing jobs"):
                seconds = await (_by_apply if through == "apply" else _by_client)(live, copies)
            nodes, history = await live.client.nodes(), await live.client.history()
    by_shard: dict[str, set[object]] = {copy.shards[0].name: set() for copy in copies}
    for it in history:
        shard, _, job = it.job.partition(".")
        by_shard[shard].add((job, it.node.partition(".")[2], *it.gpus))
    offered, placed = sum(node.resources.get(GPU, 0) for node in nodes), len({each.job for each in history})
    return Throughput(
        through=through,
        shards=shards,
        nodes=len(nodes),
        jobs=len(trace.jobs) * shards,
        placed=placed,
        seconds=seconds,
        placed_per_second=placed / seconds,
        gpu_percent=100 * sum(node.allocated.get(GPU, 0) for node in nodes) / offered if offered else 0,
        decisions=f"{zlib.crc32(repr(sorted(map(repr, by_shard['s0']))).encode()):08x}",
        alike=all(each == by_shard["s0"] for each in by_shard.values()),
    )


def lines(it: Throughput) -> list[str]:
    alike = f"; the {it.shards} shards decided {'alike' if it.alike else 'differently'}" if it.shards > 1 else ""
    return [
        f"{it.placed:,} of {counted(it.jobs, 'job')} {'started' if it.through == 'apply' else 'placed'} on "
        f"{counted(it.nodes, 'node')} in {it.seconds:.2f} s: {it.placed_per_second:,.0f} a second",
        f"{it.gpu_percent:.2f}% of the GPUs allocated; checksum of the decisions {it.decisions}{alike}",
    ]


def _copy(trace: Cluster, shard: str) -> Cluster:
    def named(name: str) -> str:
        return f"{shard}.{name}"

    return Cluster(
        shards=[Shard(name=shard)],
        queues=[it.model_copy(update={"name": named(it.name), "shard": shard}) for it in trace.queues],
        nodes=[it.model_copy(update={"name": named(it.name), "shard": shard}) for it in trace.nodes],
        jobs=[it.model_copy(update={"name": named(it.name), "queue": named(it.queue)}) for it in trace.jobs],
    )


async def _by_client(live: LiveCluster, copies: list[Cluster]) -> float:
    started_s = perf_counter()
    await asyncio.gather(*(live.client.submit(copy.jobs) for copy in copies))
    await live.until_quiet(_SETTLED_AFTER_S)
    return live.last_placement_s() - started_s


async def _by_apply(live: LiveCluster, copies: list[Cluster]) -> float:
    file, starts_s = home.home() / "jobs.yaml", []
    file.write_text(clusterfile.dump(Cluster(jobs=[job for copy in copies for job in copy.jobs])))

    async def record(event: Msg) -> None:
        if b'.job.started"' in event.data:
            starts_s.append(perf_counter())

    await live.connection.subscribe(subjects.ALL_EVENTS, cb=record)
    started_s = perf_counter()
    command = sys.executable, "-P", "-m", "apportion_cli", "apply", "-f", file
    if await (await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL)).wait():
        raise ApportionError("`apportion apply` failed")
    await live.until_quiet(_SETTLED_AFTER_S)
    placed, deadline_s = sum(node.replicas for node in await live.client.nodes()), perf_counter() + _TIMEOUT_S
    while len(starts_s) < placed:
        if perf_counter() > deadline_s:
            raise ApportionError(f"only {len(starts_s):,} of the {placed:,} jobs that were placed have started")
        await asyncio.sleep(0.1)
    return max(starts_s, default=perf_counter()) - started_s
