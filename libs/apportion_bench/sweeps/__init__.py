"""Large arrays and long chains of jobs, on a running cluster that is full."""

import statistics
from collections import defaultdict
from collections.abc import Awaitable
from time import perf_counter

from apportion.client import Client
from apportion.cluster import Cluster, Job, Node, Queue
from apportion.errors import ApportionError
from apportion.model import build
from apportion_bench.live_cluster import LiveCluster
from apportion_bench.timings import Row
from apportion_ops.temporary_cluster import temporary_components

_NODES = 200
_QUIET_S = 2
_ENV = {f"VARIABLE_{number}": "x" * 70 for number in range(60)}  # About what `run --here` takes along.


async def measure(members: int, links: int, runs: int) -> list[Row]:
    """Each run has two arrays: one that fills the GPUs and waits for more, and one that runs 8 jobs at a time."""
    sizes = [{"gpu": 4 << at % 2, "cpu": 64 + at, "memory": f"{512 + at}Gi"} for at in range(_NODES)]
    nodes = [build(Node, name=f"n{at}", resources=it) for at, it in enumerate([*sizes, {"fpga": 1}])]
    times_ms = defaultdict[str, list[float]](list)

    async def timed(case: str, request: Awaitable[object]) -> None:
        started_s = perf_counter()
        await request
        times_ms[case].append(1000 * (perf_counter() - started_s))
        await live.until_quiet(_QUIET_S)

    with temporary_components(nodes) as components:
        async with LiveCluster.running(components) as live:
            client, fields = live.client, {"queue": "q", "resources": {"gpu": 1}, "env": _ENV}
            await client.apply(Cluster(queues=[Queue(name="q")]))
            await live.watch_log()
            for run in range(runs):
                whole, capped, indices = f"whole-{run}", f"capped-{run}", f"1-{members}"
                await timed("submit an array", client.submit([build(Job, name=whole, array=indices, **fields)]))
                job = build(Job, name=capped, array=f"{indices}%8", **fields)
                await timed("submit an array, 8 at a time", client.submit([job]))
                await timed("list both, as one row each", client.jobs(fold=True, active=True))
                times_ms["a link of a chain behind them"].append(await _link_ms(client, f"chain-{run}", links))
                await timed("change an array's priority", client.update([capped], priority=10))
                await timed("cancel an array", client.cancel([capped]))
                await client.cancel([whole])
                await client.wait(whole)
                await timed("delete an array", client.delete(jobs=[whole]))
                await _until_events_are_sent(live, run)
    return [Row(name=case, median=statistics.median(it), best=min(it), unit="ms") for case, it in times_ms.items()]


async def _link_ms(client: Client, name: str, links: int) -> float:
    """From the end of one job to the end of the next, which takes no time itself. It is the mean over the chain."""
    names = [f"{name}-{at}" for at in range(links + 1)]
    fields = {"queue": "q", "resources": {"fpga": 1}, "duration": 0}
    await client.submit([build(Job, name=it, after=names[at - 1 : at], **fields) for at, it in enumerate(names)])
    last, first = await client.wait(names[-1]), await client.job(names[0])
    if last.state != "succeeded" or not (last.ended_at and first.ended_at):
        raise ApportionError(f"the chain's last job is {last.state}: {last.reason}")
    return (last.ended_at - first.ended_at).total_seconds() * 1000 / links


async def _until_events_are_sent(live: LiveCluster, run: int) -> None:
    """Events come in order, so this one follows those of all the cancelled jobs."""
    await live.probe(build(Job, name=f"probe-{run}", queue="q", resources={"fpga": 1}))
