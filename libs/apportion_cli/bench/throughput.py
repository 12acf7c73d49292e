"""How fast the live services place a batch of jobs on simulated nodes.

The clock starts before the client encodes the submission. It stops at the first poll that shows the final allocation,
and a poll shows only what Postgres has committed.
"""

import asyncio
from time import perf_counter

from apportion.amounts import GPU
from apportion.client import Client
from apportion.cluster import Cluster
from apportion.model import Output
from apportion.words import counted
from apportion_cli import signals
from apportion_cli.local.throwaway import throwaway_cluster
from apportion_cli.terminal import progress

_POLL_S = 0.02
_SETTLED_AFTER_S = 3


class Throughput(Output):
    nodes: int
    jobs: int
    placed: int
    seconds: float
    placed_per_second: float
    gpu_percent: float


async def measure(cluster: Cluster, scoring: str) -> Throughput:
    signals.cancel_on_stop()
    async with throwaway_cluster(cluster.nodes, scoring=scoring) as client:
        await client.apply(Cluster(shards=cluster.shards, queues=cluster.queues))
        with progress("placing jobs"):
            started_s = perf_counter()
            await client.submit(cluster.jobs)
            seconds = await _last_change_s(client) - started_s
        nodes, placed = await client.nodes(), len({each.job for each in await client.history()})
    offered = sum(node.resources.get(GPU, 0) for node in nodes)
    allocated = sum(node.allocated.get(GPU, 0) for node in nodes)
    return Throughput(
        nodes=len(nodes),
        jobs=len(cluster.jobs),
        placed=placed,
        seconds=seconds,
        placed_per_second=placed / seconds,
        gpu_percent=100 * allocated / offered if offered else 0,
    )


def lines(it: Throughput) -> list[str]:
    return [
        f"{it.placed:,} of {counted(it.jobs, 'job')} placed on {counted(it.nodes, 'node')} in {it.seconds:.2f} s: "
        f"{it.placed_per_second:,.0f} a second",
        f"{it.gpu_percent:.2f}% of the GPUs allocated",
    ]


async def _last_change_s(client: Client) -> float:
    seen, changed_s = None, perf_counter()
    while perf_counter() - changed_s < _SETTLED_AFTER_S:
        allocated = [queue.allocated for queue in await client.queues()]
        if allocated != seen:
            seen, changed_s = allocated, perf_counter()
        await asyncio.sleep(_POLL_S)
    return changed_s
