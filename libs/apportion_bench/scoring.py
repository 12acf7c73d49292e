"""What scoring costs on the CPU and, where there is one, on a GPU. Times include the host's part and all transfers."""

from collections.abc import Callable, Iterator
from itertools import count
from random import Random
from statistics import median
from time import perf_counter
from typing import Literal

from apportion.amounts import CPU, GPU, MEMORY, MILLI
from apportion.errors import BadInputError
from apportion.model import Output
from apportion_bench.timings import machine
from apportion_engine import JOB_RECORD_VERSION, JobRecord, QueueSpec, Request, State, warm_up
from apportion_engine.model.shapes import Shape
from apportion_engine.records.changes import Configured, JobAdded, NodeSet, Placed
from apportion_engine.records.values import Hardware
from apportion_engine.scoring.backends import Backend, gpu_problem
from apportion_engine.scoring.scorer import Scorer
from apportion_engine.scoring.table import MAX_ASKS, Ask
from apportion_reports.terminal import table

Work = Literal["fill", "batch", "one job", "one job of a new shape"]

BATCH_JOBS = 1000
_BATCHES, _ROUNDS, _NEW_SHAPE_ROUNDS = 5, 200, 9
_GIB = 1 << 30
_MACHINES = {"small": (2, 32, 256), "medium": (4, 64, 512), "large": (8, 96, 768)}  # GPUs, cores and GiB.
_GPU_REQUESTS = 0, 100, 200, 250, 330, 500, 650, 800, 1000, 1000, 1000, 2000, 4000, 8000


class Timing(Output):
    path: Backend
    work: Work
    seconds: float


def measure(nodes: int, shapes: int, seed: int) -> list[Timing]:
    """Time `defrag` on partly used nodes. Every path gets the same work.

    `fill` scores every shape on every node, once. `batch` places `BATCH_JOBS` jobs of random shapes in order, and
    the other two are the scoring of a round with one job; these are medians.
    """
    if nodes < 1 or not 1 <= shapes <= MAX_ASKS:
        raise BadInputError(f"the scoring benchmark takes at least 1 node, and from 1 to {MAX_ASKS} shapes")
    paths: list[Backend] = ["cpu"] if gpu_problem() else ["cpu", "gpu"]
    return [
        Timing(path=path, work=work, seconds=seconds)
        for path in paths
        for work, seconds in _Bench(path, nodes, shapes, seed).run()
    ]


def lines(timings: list[Timing]) -> list[str]:
    by_work: dict[Work, list[str]] = {}
    for each in timings:
        by_work.setdefault(each.work, []).append(f"{1000 * each.seconds:,.2f} ms")
    paths = dict.fromkeys(each.path.upper() for each in timings)
    remarks = [f"The GPU was not timed: {problem}."] if (problem := gpu_problem()) else []
    remarks.insert(0, f"Machine: {machine()}. The CPU's kernels use one core.")
    return [*table(["WORK", *paths], ([work, *cells] for work, cells in by_work.items())), *remarks]


class _Bench:
    def __init__(self, path: Backend, nodes: int, shapes: int, seed: int) -> None:
        warm_up(path)
        self._random, self._ids, self._state = Random(seed), count(), State()
        self._state.apply(Configured("disabled", "defrag", 0, 0, [QueueSpec("all", None, 0, None, {})]))
        for index in range(nodes):
            self._state.apply(self._node(f"n{index}"))
        self._job_of: dict[Shape, int] = {}
        while len(self._job_of) < shapes:
            self._add_job()
        self._shapes = list(self._job_of)
        self._use_nodes()
        self._scorer = Scorer(self._state, path)
        self._scorer.fitting([Shape(self._request())])  # Builds the table, which no timing includes.

    def run(self) -> Iterator[tuple[Work, float]]:
        scorer, shapes, random = self._scorer, self._shapes, self._random
        yield "fill", _seconds(lambda: scorer.fitting(shapes))
        yield "batch", median(self._time_batch() for _ in range(_BATCHES))
        # Each shape's first turn catches up with the batches, which a round in a steady stream does not have to do.
        scorer.fitting(shapes)
        yield "one job", median(self._time_round(random.choice(shapes)) for _ in range(_ROUNDS))
        yield (
            "one job of a new shape",
            median(self._time_round(Shape(self._request())) for _ in range(_NEW_SHAPE_ROUNDS)),
        )

    def _time_batch(self) -> float:
        """The placements are not applied, so every batch starts from the same nodes. One ends early if they fill up."""
        fitting = self._scorer.fitting(self._shapes) or self._shapes
        increments = [(Ask(shape), 1) for shape in self._random.choices(fitting, k=BATCH_JOBS)]
        return _seconds(lambda: self._scorer.place(increments))

    def _time_round(self, shape: Shape) -> float:
        return _seconds(lambda: self._scorer.fitting([shape]) and self._scorer.place([(Ask(shape), 1)]))

    def _node(self, name: str) -> NodeSet:
        machine = self._random.choice(list(_MACHINES))
        gpus, cores, gibibytes = _MACHINES[machine]
        hardware = Hardware(((CPU, cores * MILLI), (GPU, gpus * MILLI), (MEMORY, gibibytes * _GIB)), 0, 0, MILLI)
        return NodeSet(name, hardware, {"class": machine}, "ready", simulated=True)

    def _request(self) -> Request:
        random = self._random
        gpu = random.choice(_GPU_REQUESTS)
        devices = max(gpu // MILLI, 1)
        cpu, memory = devices * random.randint(2, 20) * MILLI // 2, devices * random.randint(4, 64) * _GIB
        amounts = tuple((name, (value, False)) for name, value in ((CPU, cpu), (GPU, gpu), (MEMORY, memory)) if value)
        require = (("class", ("large",)),) if random.random() < 0.2 else ()
        return Request(amounts, shared_cpu=False, require=require, prefer=(), has_command=False)

    def _add_job(self) -> None:
        job = next(self._ids)
        self._state.apply(
            JobAdded(job, f"j{job}", "all", JobRecord(JOB_RECORD_VERSION, 0, True, 1, 1, self._request(), 0, 0), 0)
        )
        self._job_of[self._state.jobs[job].shape] = job

    def _use_nodes(self) -> None:
        """Offer each node two random replicas, which it takes if it can."""
        layout = self._state.layout
        for node in layout.nodes:
            for shape in self._random.choices(self._shapes, k=2):
                for footprint in layout.fit(shape).options_on(node):
                    if footprint.count_in(node.free, node.devices):
                        with_room = [device for device, left in enumerate(node.devices) if left >= footprint.per_device]
                        place = node.name, tuple(with_room[: footprint.devices]), footprint.resources
                        replica = next(self._ids)
                        self._state.apply(Placed(replica, self._job_of[shape], replica, *place, 0))


def _seconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start
