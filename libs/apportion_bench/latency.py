"""How long one job takes to be placed: on an idle cluster, or behind a backlog."""

from time import perf_counter
from typing import Literal

from apportion.amounts import GPU, MILLI, ZERO
from apportion.cluster import Cluster, Job, Node, Queue
from apportion.errors import BadInputError
from apportion.model import Output
from apportion.words import counted
from apportion_bench.live_cluster import Latency, LiveCluster, submissions
from apportion_ops.temporary_cluster import temporary_components
from apportion_reports.terminal import progress

Obstacle = Literal["room", "limits"]
METHOD = "Each probe is timed from before its submission until its `placed` event arrives, and is then cancelled."
BACKLOG_METHOD = (
    f"The backlog is drawn from the GPU jobs. A probe joins one of its queues, and asks for an FPGA. {METHOD}"
)
_SETTLED_AFTER_S = 3


class Backlog(Output):
    nodes: int
    queues: int
    obstacle: Obstacle
    waiting: int
    submitted_per_second: float
    latency: Latency


async def on_an_idle_cluster(trace: Cluster, probes: int) -> Latency:
    """Each probe is the trace's first job."""
    with temporary_components(trace.nodes) as components:
        async with LiveCluster.running(components) as live:
            await live.client.apply(Cluster(queues=trace.queues))
            with progress("timing jobs"):
                return await live.latency(trace.jobs[0], probes)


async def behind_a_backlog(
    trace: Cluster, waiting: int, queues: int, obstacle: Obstacle, probes: int, seed: int
) -> Backlog:
    """Submit enough jobs to fill the nodes or the queues' limits, and `waiting` more. Then time the probes."""
    kinds = [job for job in trace.jobs if job.resources.get(GPU, ZERO).value]
    if not kinds:
        raise BadInputError("the backlog benchmark needs jobs that ask for GPUs")
    names = [f"queue-{number}" for number in range(queues)]
    gpus = sum(node.resources["gpu"].value for node in trace.nodes) // MILLI
    bounds = {"gpu": {"quota": "unlimited", "limit": max(gpus // 2 // queues, 1)}} if obstacle == "limits" else {}
    extra = Node.model_validate({"name": "fpga", "resources": {"fpga": 100}})
    probe = Job.model_validate({"name": "probe", "queue": names[0], "resources": {"fpga": 1}})
    with temporary_components([*trace.nodes, extra]) as components:
        async with LiveCluster.running(components) as live:
            await live.client.apply(
                Cluster(queues=[Queue.model_validate({"name": it, "resources": bounds}) for it in names])
            )
            await live.watch_log()
            jobs = waiting + 2 * len(trace.jobs)
            with progress(f"submitting {counted(jobs, 'job')}"):
                started_s = perf_counter()
                await live.submit_encoded(submissions(kinds, names, jobs, seed))
                rate = jobs / (perf_counter() - started_s)
                await live.until_quiet(_SETTLED_AFTER_S)
                running = sum(node.replicas for node in await live.client.nodes())
            with progress("timing jobs"):
                latency = await live.latency(probe, probes)
    found = {"waiting": jobs - running, "submitted_per_second": rate, "latency": latency}
    return Backlog.model_validate({"nodes": len(trace.nodes), "queues": queues, "obstacle": obstacle, **found})


def lines(it: Backlog) -> list[str]:
    return [
        f"{counted(it.waiting, 'job')} wait for {it.obstacle} in {counted(it.queues, 'queue')}, on "
        f"{counted(it.nodes, 'node')}; they were submitted at {it.submitted_per_second:,.0f} a second",
        f"a new job that fits is placed in {it.latency}",
    ]
