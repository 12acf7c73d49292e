"""How long jobs wait under Apportion's orders, beside textbook backfill on the same jobs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import attrgetter
from random import Random
from statistics import mean

from apportion.cluster import Cluster, Order
from apportion.errors import BadInputError
from apportion.model import Output
from apportion.words import counted
from apportion_bench import easy_backfill
from apportion_bench.easy_backfill import Task
from apportion_reports.terminal import table
from apportion_simulator.comparison import Comparison
from apportion_simulator.traces.nodes import machine_of
from apportion_simulator.traces.reading import read
from apportion_simulator.traces.trace import Size, Trace, TracedJob
from apportion_simulator.traces.workload import Options, TimeLimits, workload
from apportion_simulator.variants import variants

METHOD = (
    "Each sample starts on an empty cluster. Jobs are in one queue, are never evicted, and may have their GPUs "
    "anywhere. Run times are known exactly, except with no limits. Slowdown is (wait + run) / run, where a run counts "
    "as 10 s at least. No figure depends on the machine."
)
_GPUS, _LOAD, _SHORTEST_RUN_S = 256, 0.8, 10
_SIZES = {1: 30, 2: 12, 4: 14, 6: 3, 8: 16, 12: 3, 16: 9, 24: 2, 32: 6, 64: 3, 128: 2}  # Each with its weight.
_TEXTBOOK = {"first come + EASY": attrgetter("arrival"), "shortest + EASY": attrgetter("run")}
_OURS: dict[str, tuple[Order, TimeLimits]] = {
    "submitted": ("submitted", "exact"),
    "smallestFirst": ("smallestFirst", "exact"),
    "submitted, no limits": ("submitted", "none"),
}


class Policy(Output):
    """Each figure is a mean over the samples."""

    name: str
    slowdown: float
    mean_wait_hours: float
    max_wait_hours: float


class Timed(Output):
    source: str
    gpus: int
    jobs: int
    samples: int
    method: str
    policies: list[Policy]


def generated(jobs: int, seed: int) -> Trace:
    """Most jobs are small and short, and wide ones run longer. They arrive at random, and ask for 80% of the GPUs."""
    random = Random(seed)
    sizes = random.choices(list(_SIZES), list(_SIZES.values()), k=jobs)
    runs = [round(min(random.lognormvariate(6, 2) * size**0.4, 2 * 86_400)) + 1 for size in sizes]
    gap_s = mean(size * run for size, run in zip(sizes, runs, strict=True)) / (_GPUS * _LOAD)
    arrivals = accumulate(round(random.expovariate(1 / gap_s)) for _ in sizes)
    rows = enumerate(zip(arrivals, runs, sizes, strict=True))
    made = [TracedJob(str(index), "", at, None, run, None, Size(size)) for index, (at, run, size) in rows]
    return Trace("swf", made, processors=_GPUS)


def read_swf(path: str) -> Trace:
    _, trace = read([path], "none")
    if not (trace and trace.processors):
        raise BadInputError(f"{path}: expected the Standard Workload Format, with MaxProcs or MaxNodes in its header")
    return trace


def measure(trace: Trace, source: str, jobs: int, samples: int) -> Timed:
    """The samples are the first stretches of so many jobs. Raises BadInputError if the trace is too short."""
    gpus = machine_of(trace).gpus
    usable = sorted((job for job in trace.jobs if job.size.gpus <= gpus), key=attrgetter("arrival"))
    if len(usable) < jobs * samples:
        raise BadInputError(f"{source}: has {counted(len(usable), 'job')}; lower --jobs or --runs")
    figures = defaultdict[str, list[tuple[float, float, float]]](list)
    for first in range(0, jobs * samples, jobs):
        sample = replace(trace, jobs=usable[first : first + jobs])
        tasks = [Task(job.arrival, max(job.run, 1), job.size.gpus) for job in sample.jobs]
        for name, waits in _waits(sample, tasks, gpus):
            slowdowns = ((wait + it.run) / max(it.run, _SHORTEST_RUN_S) for wait, it in zip(waits, tasks, strict=True))
            figures[name].append((mean(max(it, 1) for it in slowdowns), mean(waits) / 3600, max(waits) / 3600))
    means = {name: [mean(column) for column in zip(*rows, strict=True)] for name, rows in figures.items()}
    policies = [Policy(name=name, slowdown=a, mean_wait_hours=b, max_wait_hours=c) for name, (a, b, c) in means.items()]
    return Timed(source=source, gpus=gpus, jobs=jobs, samples=samples, method=METHOD, policies=policies)


def _waits(sample: Trace, tasks: Sequence[Task], gpus: int) -> Iterator[tuple[str, list[float]]]:
    for name, rank in _TEXTBOOK.items():
        yield name, easy_backfill.waits(tasks, gpus, rank)
    for name, (order, limits) in _OURS.items():
        cluster = workload(Cluster(), sample, Options(time_limits=limits)).cluster
        (run,) = Comparison(variants(cluster, ["none"], {"order": order}), None, None).run().runs
        if any(job.state != "succeeded" for job in run.jobs):
            raise AssertionError(f"some jobs never ran under {name}")
        yield name, [job.wait_seconds for job in run.jobs]


def lines(it: Timed) -> list[str]:
    rows = (
        [each.name, f"{each.slowdown:,.1f}", f"{each.mean_wait_hours:,.2f} h", f"{each.max_wait_hours:,.1f} h"]
        for each in it.policies
    )
    return [
        *table(["POLICY", "SLOWDOWN", "MEAN WAIT", "MAX WAIT"], rows),
        f"Means over {counted(it.samples, 'sample')} of {counted(it.jobs, 'job')}, on {it.gpus:,} GPUs ({it.source}).",
        it.method,
    ]
