"""The cases `reclaim` and `flood`: how long one job waits for the real services, on a full cluster."""

import asyncio
import statistics
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from random import Random
from time import perf_counter
from typing import Self

from apportion.amounts import GPU
from apportion.cluster import Cluster, Job
from apportion.errors import ApportionError
from apportion.model import Output, build
from apportion.words import counted
from apportion_bench.busy import workloads
from apportion_bench.busy.workloads import GPUS_PER_NODE, BusyCluster, Entry, Size
from apportion_bench.live_cluster import LiveCluster, encoded
from apportion_ops.supervisor import AGENT
from apportion_ops.temporary_cluster import temporary_components
from apportion_reports.terminal import progress

RECLAIM_METHOD = (
    "The services fill equal nodes with jobs like those that run in `plan`. Then the backlog is submitted, and "
    "jobs keep ending and arriving. From then on, one probe after another asks for 8 GPUs, in a queue whose quota is "
    "5% of the cluster and at most half used. Each is timed from before its submission until its `placed` event "
    "arrives, which is committed together with the order to stop its victims."
)
FLOOD_METHOD = (
    "A job runs on every GPU of unlike nodes, and jobs of distinct shapes wait in the same queue. A probe joins that "
    "queue, and needs no GPU. It is timed from before its submission until its `placed` event arrives, and is then "
    "cancelled. The first probe follows the last submission at once, and is given apart from the others."
)
_OWNER = "owner"
_NODES_PER_OWNED_NODE = 20
_RECLAIM_PAUSE_S, _FLOOD_PAUSE_S = 0.5, 0.1
_FULL = 0.9
_POLL_S, _FILL_TIMEOUT_S = 0.5, 300


class Waits(Output):
    probes: int
    p50_ms: float
    p99_ms: float
    worst_ms: float

    @classmethod
    def of(cls, seconds: list[float]) -> Self:
        cuts = statistics.quantiles(seconds, n=100, method="inclusive")
        return cls(probes=len(seconds), p50_ms=1000 * cuts[49], p99_ms=1000 * cuts[98], worst_ms=1000 * max(seconds))

    def __str__(self) -> str:
        return f"p50 {self.p50_ms:,.1f} ms, p99 {self.p99_ms:,.1f} ms, worst {self.worst_ms:,.1f} ms"


class Reclaim(Output):
    """`waits` is of all the probes. Those that are not `with_victims` found room that others had left."""

    nodes: int
    backlog: int
    arrivals: int
    with_victims: int
    waits: Waits
    peak_bytes: dict[str, int]

    def __str__(self) -> str:
        return (
            f"behind {counted(self.backlog, 'job')} on {counted(self.nodes, 'node')}: {self.waits} "
            f"({self.waits.probes} probes, {self.with_victims} with victims); {_most_memory(self.peak_bytes)}"
        )


class Flood(Output):
    nodes: int
    waiting: int
    first_ms: float
    waits: Waits
    peak_bytes: dict[str, int]

    @property
    def obstacle(self) -> str:
        return f"behind {counted(self.waiting, 'shape')}"

    def __str__(self) -> str:
        return (
            f"{self.obstacle} on {counted(self.nodes, 'node')}: {self.waits} "
            f"({self.waits.probes} probes, after a first of {self.first_ms:,.1f} ms); {_most_memory(self.peak_bytes)}"
        )


class _Arrivals:
    def __init__(self, live: LiveCluster, coming: Iterator[tuple[float, Entry]]) -> None:
        self._live, self._coming, self.submitted = live, coming, 0

    @asynccontextmanager
    async def in_the_background(self) -> AsyncIterator[None]:
        """If a submission has failed, that is raised at the end."""
        task = asyncio.create_task(self._submit_each_in_time())
        try:
            yield
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def _submit_each_in_time(self) -> None:
        started_s = perf_counter()
        for at_s, job in self._coming:
            await asyncio.sleep(started_s + at_s - perf_counter())
            await self._live.submit_encoded(encoded([job]))
            self.submitted += 1


async def reclaim(size: Size, seed: int, probes: int) -> list[Reclaim]:
    nodes = size.nodes()
    owned_nodes = max(nodes // _NODES_PER_OWNED_NODE, 4)
    quota = owned_nodes * GPUS_PER_NODE
    busy = BusyCluster(nodes, size.queues(), seed, unassigned_gpus=quota)
    queues, backlog = [*busy.queues, workloads.gpu_queue(_OWNER, quota)], busy.waiting(size.of(10_000))
    names, random, waits_s = [f"probe-{number}" for number in range(probes)], Random(seed), list[float]()
    async with filled(busy.nodes, queues, busy.running, _FULL) as live:
        with progress(f"submitting {counted(len(backlog), 'job')}"):
            await live.submit_encoded(encoded(backlog))
        arrivals = _Arrivals(live, busy.arrivals())
        async with arrivals.in_the_background():
            with progress(lambda: f"timing reclaim {len(waits_s) + 1} of {probes}"):
                for number, name in enumerate(names):
                    waits_s.append(await live.placing(build(Job, name=name, queue=_OWNER, resources={GPU: 8})))
                    # Probes stay for a while, or each would only evict what had replaced the one before it.
                    if (oldest := number + 1 - owned_nodes // 2) >= 0:
                        await live.client.cancel([names[oldest]])
                    await pause(random, _RECLAIM_PAUSE_S)
        peaks = live.peak_memory()
        victims = Counter(allocation.for_job for allocation in await live.client.history())
    with_victims = sum(name in victims for name in names)
    if 2 * with_victims < probes:
        raise ApportionError(
            f"only {with_victims} of {probes} probes had victims; try a larger --size, or more --probes"
        )
    result = Reclaim(
        nodes=nodes,
        backlog=len(backlog),
        arrivals=arrivals.submitted,
        with_victims=with_victims,
        waits=Waits.of(waits_s),
        peak_bytes=peaks,
    )
    return [result]


async def flood(size: Size, seed: int, probes: int) -> list[Flood]:
    nodes, depths = size.nodes(), (size.of(20_000), size.of(200_000))
    file, jobs = workloads.one_queue(nodes, workloads.on_every_gpu(nodes)), workloads.distinct_shapes(depths[-1], seed)
    bodies = [list(encoded(jobs[first:last])) for first, last in zip((0, *depths), depths, strict=False)]
    del jobs  # Collecting garbage among so many objects would pause the process that holds the clock.
    probe = build(Job, name="probe", queue=workloads.ONLY_QUEUE, command=["true"], resources={"cpu": 1})
    random, results = Random(seed), list[Flood]()
    async with filled(file["nodes"], file["queues"], file["jobs"], 1) as live:
        for depth, submissions in zip(depths, bodies, strict=True):
            with progress(f"raising the backlog to {counted(depth, 'job')}"):
                await live.submit_encoded(submissions)
            waits_s = []
            with progress(f"timing jobs behind {counted(depth, 'shape')}"):
                for number in range(1 + probes):
                    waits_s.append(await live.probe(probe.model_copy(update={"name": f"probe-{depth}-{number}"})))
                    await pause(random, _FLOOD_PAUSE_S)
            first_ms, waits, peaks = 1000 * waits_s[0], Waits.of(waits_s[1:]), live.peak_memory()
            (queue,) = await live.client.queues()
            if (waiting := queue.requested[GPU] - queue.allocated[GPU]) != depth:
                raise ApportionError(f"{waiting:,} jobs waited while the probes were timed, instead of {depth:,}")
            results.append(Flood(nodes=nodes, waiting=depth, first_ms=first_ms, waits=waits, peak_bytes=peaks))
    return results


@asynccontextmanager
async def filled(
    nodes: list[Entry], queues: list[Entry], running: list[Entry], part: float
) -> AsyncIterator[LiveCluster]:
    """A private cluster that has placed this part of the running jobs' GPUs, or more, and has stopped filling."""
    wanted = part * sum(job["resources"][GPU] * len(job["running"]) for job in running)
    with temporary_components(build(Cluster, nodes=nodes).nodes) as components:
        async with LiveCluster.running(components) as live:
            with progress(f"filling {counted(len(nodes), 'node')}"):
                await live.client.apply(build(Cluster, queues=queues))
                await live.submit_encoded(encoded(map(workloads.resubmitted, running)))
                await _until_allocated(live, wanted)
            yield live


async def _until_allocated(live: LiveCluster, gpus: float) -> None:
    deadline_s, before = perf_counter() + _FILL_TIMEOUT_S, 0.0
    while True:
        await asyncio.sleep(_POLL_S)
        allocated = sum(queue.allocated.get(GPU, 0) for queue in await live.client.queues() if not queue.parent)
        if gpus <= allocated <= before:
            return
        if perf_counter() > deadline_s:
            raise ApportionError(
                f"the cluster did not fill in {_FILL_TIMEOUT_S} s: {allocated:,.0f} of {gpus:,.0f} GPUs are allocated"
            )
        before = allocated


async def pause(random: Random, mean_s: float) -> None:
    """The pauses vary, so that the probes do not fall into step with the services' rounds."""
    await asyncio.sleep(mean_s * random.uniform(0.5, 1.5))


def _most_memory(peak_bytes: dict[str, int]) -> str:
    peak, service = max((peak, name) for name, peak in peak_bytes.items() if name != AGENT)
    return f"most memory in a service {peak / 1e9:.2f} GB ({service})"
