"""The case `simulate`: how fast the virtual clock runs on a busy cluster."""

from apportion.errors import ApportionError
from apportion.model import Output
from apportion.words import counted
from apportion_bench.busy.command import time_command, written
from apportion_bench.busy.workloads import BusyCluster, Size
from apportion_engine import warm_up_preemption
from apportion_reports.terminal import progress
from apportion_simulator.report import Simulation

METHOD = (
    "The cluster starts full and with a backlog. Jobs last an hour on average, and arrive as fast as others end. The "
    "CPU time is that of the whole process of `apportion simulate FILE --until 1h --compare none --no-html --output "
    "json`."
)
_SIMULATED_S = 3600


class Speed(Output):
    """`evictions` includes moves."""

    nodes: int
    jobs: int
    succeeded: int
    evictions: int
    simulated_seconds: float
    cpu_seconds: float
    simulated_per_cpu_second: float

    def __str__(self) -> str:
        return (
            f"{self.simulated_per_cpu_second:,.0f} simulated seconds for each CPU second: {self.cpu_seconds:.1f} s of "
            f"CPU on {counted(self.nodes, 'node')}; {self.succeeded:,} of {counted(self.jobs, 'job')} end, with "
            f"{counted(self.evictions, 'eviction')}"
        )


def measure(size: Size, seed: int) -> list[Speed]:
    file = BusyCluster(size.nodes(200), size.queues(50), seed).file(size.of(1000), arrivals_for_s=_SIMULATED_S)
    with written(file) as path, progress("simulating an hour"):
        warm_up_preemption()  # The command then finds the kernels in the cache.
        cpu_s, printed = time_command("simulate", path, "--until", f"{_SIMULATED_S}s", "--compare", "none", "--no-html")
    simulation = Simulation.model_validate_json(printed)
    (run,) = simulation.runs
    succeeded = sum(job.state == "succeeded" for job in run.jobs)
    if not (succeeded and run.evictions):
        missing = "was evicted" if succeeded else "ended"
        raise ApportionError(f"no job {missing} in the simulation; try a larger --size, or another --seed")
    speed = Speed(
        nodes=len(file["nodes"]),
        jobs=len(run.jobs),
        succeeded=succeeded,
        evictions=len(run.evictions),
        simulated_seconds=simulation.seconds,
        cpu_seconds=cpu_s,
        simulated_per_cpu_second=simulation.seconds / cpu_s,
    )
    return [speed]
