"""A large cluster with a deep backlog: how fast it fills, its services' memory, and how soon it restarts."""

import asyncio
from time import perf_counter

from apportion.amounts import GPU, MILLI, ZERO
from apportion.cluster import Cluster, Job, Queue
from apportion.errors import BadInputError
from apportion.model import Output
from apportion.words import counted
from apportion_bench.live_cluster import LiveCluster, submissions
from apportion_ops.temporary_cluster import temporary_components
from apportion_reports.terminal import progress
from apportion_runtime import database
from apportion_runtime.clock import now_ms

METHOD = (
    "Preemptible jobs are drawn from the list, and poured 2,000 at a time into leaves with equal GPU quotas. "
    "A restart is timed from the services' SIGKILL."
)
_LEAVES_PER_PARENT = 25
_RESTARTS = {
    "placement": ["placement"],
    "the ledger": ["ledger"],
    "all four": ["ledger", "registry", "placement", "preemption"],
}
_TIMED_SHARE = 0.95
_PLACEMENTS = "SELECT placed_ms FROM allocations WHERE launched_ms = placed_ms AND job <> 'before' ORDER BY id"


class Restart(Output):
    """`ready_seconds` is until what was restarted answers, and `placing_seconds` until a new job is placed."""

    of: str
    ready_seconds: float
    placing_seconds: float


class Scale(Output):
    """The rate is that of the first 95% of the placements. The rest trickle in with the jobs that fit what is left."""

    nodes: int
    queues: int
    jobs: int
    placed: int
    placed_per_second: float
    submitted_per_second: float
    peak_bytes: dict[str, int]
    restarts: list[Restart]


async def measure(trace: Cluster, copies: int, queues: int, jobs: int, seed: int) -> Scale:
    """The leaves have equal GPU quotas, and every job may be evicted."""
    nodes = [it.model_copy(update={"name": f"{it.name}.{copy}"}) for copy in range(copies) for it in trace.nodes]
    quota = sum(node.resources.get(GPU, ZERO).value for node in nodes) // MILLI // queues
    leaves = {f"queue-{number}": f"group-{number // _LEAVES_PER_PARENT}" for number in range(queues)}
    tree = [{"name": name, "resources": {GPU: {"quota": quota * _LEAVES_PER_PARENT}}} for name in set(leaves.values())]
    tree.sort(key=lambda queue: str(queue["name"]))
    tree += [{"name": name, "parent": parent, "resources": {GPU: {"quota": quota}}} for name, parent in leaves.items()]
    kinds = [job.model_copy(update={"preemptible": True}) for job in trace.jobs]
    bodies = list(submissions(kinds, list(leaves), jobs, seed))
    with temporary_components(nodes) as components:
        async with LiveCluster.running(components) as live:
            await live.client.apply(Cluster(queues=list(map(Queue.model_validate, tree))))
            with progress(f"submitting {counted(jobs, 'job')}"):
                started_s, started_ms = perf_counter(), now_ms()
                await live.submit_encoded(bodies)
                submitted_s = perf_counter() - started_s
                await live.probe(Job(name="before", queue="queue-0"))
            async with database.connect("ledger") as tables:
                placements = [(at_ms - started_ms) / 1000 for (at_ms,) in await tables.fetch(_PLACEMENTS)]
            peaks, restarts = live.peak_memory(), []
            for of, killed in _RESTARTS.items():
                with progress(f"restarting {of}"):
                    restarts.append(await _restart(live, of, killed, peaks))
    if not placements:
        raise BadInputError("none of the jobs fits these nodes")
    last = int(_TIMED_SHARE * (len(placements) - 1))
    return Scale(
        nodes=len(nodes),
        queues=queues,
        jobs=jobs,
        placed=len(placements),
        placed_per_second=(last + 1) / placements[last],
        submitted_per_second=jobs / submitted_s,
        peak_bytes=peaks,
        restarts=restarts,
    )


async def _restart(live: LiveCluster, of: str, killed: list[str], peaks: dict[str, int]) -> Restart:
    started_s = perf_counter()
    await live.restart(killed)
    ready_s = perf_counter() - started_s
    await live.probe(Job(name=f"after-{len(killed)}-{killed[0]}", queue="queue-0"))
    placing_s = perf_counter() - started_s
    await asyncio.sleep(ready_s / 2)  # Preemption reloads its copy of the shard too, and does not say when it is done.
    peaks |= {name: max(peak, peaks[name]) for name, peak in live.peak_memory().items()}
    return Restart(of=of, ready_seconds=ready_s, placing_seconds=placing_s)


def lines(it: Scale) -> list[str]:
    return [
        f"{counted(it.nodes, 'node')}, {counted(it.queues, 'queue')}, {counted(it.jobs, 'job')}",
        f"submitted at {it.submitted_per_second:,.0f} a second; meanwhile {it.placed:,} were placed, the first "
        f"{_TIMED_SHARE:.0%} at {it.placed_per_second:,.0f} a second",
        "peak memory: " + ", ".join(f"{name} {peak / 1e9:.2f} GB" for name, peak in it.peak_bytes.items()),
        *(
            f"restart of {each.of}: ready in {each.ready_seconds:.1f} s, placing after {each.placing_seconds:.1f} s"
            for each in it.restarts
        ),
    ]
