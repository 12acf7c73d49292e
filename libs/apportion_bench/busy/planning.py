"""The cases `plan` and `shapes`: what `apportion plan` costs, and how that is spread over its rounds."""

import gc
from collections.abc import Callable
from itertools import count
from pathlib import Path
from time import process_time

from apportion import clusterfile
from apportion.errors import ApportionError
from apportion.model import Output
from apportion.views import PlanView
from apportion.words import counted
from apportion_bench.busy import workloads
from apportion_bench.busy.command import time_command, written
from apportion_bench.busy.workloads import BusyCluster, File, Size
from apportion_engine import Decision, Mode, Scheduler, State, load, settle, warm_up_preemption
from apportion_reports.terminal import progress

_TIMING = (
    "The CPU time is that of the whole process of `apportion plan FILE --scoring cpu --output json`, with starting "
    "Python, reading the JSON file and printing. The rounds are timed in a second run, in this process."
)
PLAN_METHOD = f"Jobs were started on random nodes until no more fitted, and a backlog waits. {_TIMING}"
SHAPES_METHOD = f"One-GPU jobs of one queue wait for empty nodes, no two of which have the same memory. {_TIMING}"


class Plan(Output):
    """All seconds are of CPU time. `started` counts the waiting jobs that run at the end. A move is an eviction too."""

    name: str
    nodes: int
    running: int
    waiting: int
    started: int
    evictions: int
    cpu_seconds: float
    rounds: int
    rounds_seconds: float
    longest_round_seconds: float

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.cpu_seconds:.1f} s of CPU on {counted(self.nodes, 'node')}; {self.started:,} of "
            f"{counted(self.waiting, 'waiting job')} start, with {counted(self.evictions, 'eviction')}; "
            f"{counted(self.rounds, 'round')} take {self.rounds_seconds:.2f} s, "
            f"the longest {self.longest_round_seconds:.2f} s"
        )


class _TimedScheduler(Scheduler):
    def __init__(self, state: State) -> None:
        super().__init__(state, Mode.INSTANT)
        self.round_times_s: list[float] = []

    def placement_round(self, now_ms: int) -> list[Decision]:
        return self._time_round(super().placement_round, now_ms)

    def preemption_round(self, now_ms: int) -> list[Decision]:
        return self._time_round(super().preemption_round, now_ms)

    def _time_round(self, run: Callable[[int], list[Decision]], now_ms: int) -> list[Decision]:
        started_s = process_time()
        decisions = run(now_ms)
        self.round_times_s.append(process_time() - started_s)
        return decisions


def full_clusters(size: Size, seed: int) -> list[Plan]:
    plans = []
    for name, varied in {"equal nodes": False, "unlike nodes and requests": True}.items():
        plan = _measure(name, BusyCluster(size.nodes(), size.queues(), seed, varied=varied).file(size.of(10_000)))
        if not plan.evictions:
            raise ApportionError(f"the plan with {name} evicted nothing; try a larger --size, or another --seed")
        plans.append(plan)
    return plans


def many_shapes(size: Size, seed: int) -> list[Plan]:
    plans = []
    kinds = {"distinct shapes": workloads.distinct_shapes, "percentages of memory": workloads.percentage_shapes}
    for name, jobs in kinds.items():
        plan = _measure(name, workloads.one_queue(size.nodes(), jobs(size.of(10_000), seed)))
        if plan.started < plan.waiting:
            raise ApportionError(f"the plan with {name} started {plan.started:,} jobs, though all {plan.waiting:,} fit")
        plans.append(plan)
    return plans


def _measure(name: str, file: File) -> Plan:
    waiting = {job["name"] for job in file["jobs"] if "running" not in job}
    with written(file) as path, progress(f"planning with {name}"):
        warm_up_preemption()  # The command then finds the kernels in the cache.
        rounds_s, evictions = _time_rounds(path)
        cpu_s, printed = time_command("plan", path, "--scoring", "cpu")
    outcome = PlanView.model_validate_json(printed)
    if len(outcome.evictions) != evictions:
        raise ApportionError(f"two plans with {name} differ: {len(outcome.evictions):,} and {evictions:,} evictions")
    return Plan(
        name=name,
        nodes=len(file["nodes"]),
        running=len(file["jobs"]) - len(waiting),
        waiting=len(waiting),
        started=sum(job.name in waiting and job.state == "running" for job in outcome.jobs),
        evictions=evictions,
        cpu_seconds=cpu_s,
        rounds=len(rounds_s),
        rounds_seconds=sum(rounds_s),
        longest_round_seconds=max(rounds_s),
    )


def _time_rounds(path: Path) -> tuple[list[float], int]:
    """The CPU seconds of each round, and the number of evictions."""
    ids = count(1)
    (state,) = load(clusterfile.load(path), ids).values()
    gc.collect()  # So that no round pays for the garbage of loading.
    scheduler = _TimedScheduler(state)
    return scheduler.round_times_s, len(settle(scheduler, ids))
