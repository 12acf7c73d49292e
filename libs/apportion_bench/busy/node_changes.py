"""The case `nodes`: what one change of a node costs the scheduler, behind many distinct requests."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from random import Random
from statistics import median
from time import process_time
from typing import NamedTuple

from apportion.cluster import Cluster, Node
from apportion.errors import ApportionError
from apportion.model import Output
from apportion_bench.busy import workloads
from apportion_bench.busy.workloads import GPUS_PER_NODE, Size
from apportion_engine import Applier, Mode, Observer, Scheduler, changes, load, translate, warm_up_preemption
from apportion_reports.terminal import progress

_TURNS = 10
METHOD = (
    "A job runs on every GPU of unlike nodes, and jobs of distinct shapes wait in the same queue. The CPU time is that "
    "of applying one change, and of the next live round of placement and of preemption, in this process. The kinds of "
    f"change take turns, {_TURNS} times each. What the rounds decide is committed between the timings."
)
_JOIN = "a node joins"
_BETWEEN_CHANGES_MS = 500  # All the turns end before any job has waited long enough for a hold.
_MOST_ROUNDS_TO_REST = 100


class Cost(Output):
    """In CPU time. The last three are the medians of the parts."""

    change: str
    nodes: int
    waiting: int
    times: int
    placed: int
    median_ms: float
    worst_ms: float
    apply_ms: float
    placement_ms: float
    preemption_ms: float

    def __str__(self) -> str:
        return (
            f"{self.change}: median {self.median_ms:,.1f} ms, worst {self.worst_ms:,.1f} ms (applying "
            f"{self.apply_ms:,.1f}, placement {self.placement_ms:,.1f}, preemption {self.preemption_ms:,.1f})"
        )


class _Timing(NamedTuple):
    """`placed` counts the replicas that the timed round of placement placed."""

    apply_ms: float
    placement_ms: float
    preemption_ms: float
    placed: int

    @property
    def total_ms(self) -> float:
        return self.apply_ms + self.placement_ms + self.preemption_ms


class _Shard:
    def __init__(self, nodes: int, waiting: int, seed: int) -> None:
        jobs = workloads.on_every_gpu(nodes) + workloads.distinct_shapes(waiting, seed)
        cluster, ids = Cluster.model_validate(workloads.one_queue(nodes, jobs)), count(1)
        (state,) = load(cluster, ids).values()
        self._nodes, self._numbers, self._random = list(cluster.nodes), count(nodes), Random(seed)
        self._applier, self._scheduler = Applier(state, ids, Observer()), Scheduler(state, Mode.LIVE)

    def one_of_each_change(self) -> Iterator[tuple[str, Callable[[], None]]]:
        """A new node takes the place of one that leaves, so the shard keeps its size."""
        old = self._nodes.pop(self._random.randrange(len(self._nodes)))
        new = Node.model_validate(workloads.node(next(self._numbers), unlike=True))
        self._nodes.append(new)
        yield "no change", lambda: None
        yield "a cordon", self._setting(old.model_copy(update={"cordoned": True}))
        yield "an uncordon", self._setting(old)
        yield "a new label", self._setting(old.model_copy(update={"labels": old.labels | {"successor": new.name}}))
        yield _JOIN, self._setting(new)
        yield "a node leaves", partial(self._remove, old.name)

    def time(self, change: Callable[[], None]) -> _Timing:
        self._applier.now_ms += _BETWEEN_CHANGES_MS
        started_s = process_time()
        change()
        applied_s = process_time()
        decisions = self._scheduler.placement_round(self._applier.now_ms)
        placed_s = process_time()
        self._scheduler.preemption_round(self._applier.now_ms)
        ended_s = process_time()
        self._applier.commit_plan(decisions)
        self.rest()
        spans_s = applied_s - started_s, placed_s - applied_s, ended_s - placed_s
        apply_ms, placement_ms, preemption_ms = (1000 * span_s for span_s in spans_s)
        return _Timing(apply_ms, placement_ms, preemption_ms, sum(len(each.placements) for each in decisions))

    def rest(self) -> None:
        scheduler, now_ms = self._scheduler, self._applier.now_ms
        for _ in range(_MOST_ROUNDS_TO_REST):
            if not self._applier.commit_plan(scheduler.placement_round(now_ms) or scheduler.preemption_round(now_ms)):
                return
        raise ApportionError(f"the scheduler still made changes after {_MOST_ROUNDS_TO_REST} rounds on a full cluster")

    def _setting(self, node: Node) -> Callable[[], None]:
        return partial(self._applier.set_node, translate.node_set(node, "ready", simulated=True))

    def _remove(self, name: str) -> None:
        self._applier.lose_node(self._applier.state.nodes[name], f"node {name} was deleted")
        self._applier.apply(changes.NodeRemoved(name))


def measure(size: Size, seed: int) -> list[Cost]:
    nodes, waiting = size.nodes(), size.of(6000)
    timings = defaultdict[str, list[_Timing]](list)
    with progress("changing nodes"):
        warm_up_preemption()
        shard = _Shard(nodes, waiting, seed)
        shard.rest()  # The first rounds build the indexes and the score tables.
        gc.collect()
        for _ in range(_TURNS):
            for name, change in shard.one_of_each_change():
                timing, fitting = shard.time(change), GPUS_PER_NODE * (name == _JOIN)
                if timing.placed != fitting:
                    raise ApportionError(f"the round after '{name}' placed {timing.placed} jobs, where {fitting} fit")
                timings[name].append(timing)
    return [
        Cost(
            change=name,
            nodes=nodes,
            waiting=waiting,
            times=len(each),
            placed=sum(it.placed for it in each),
            median_ms=median(it.total_ms for it in each),
            worst_ms=max(it.total_ms for it in each),
            apply_ms=median(it.apply_ms for it in each),
            placement_ms=median(it.placement_ms for it in each),
            preemption_ms=median(it.preemption_ms for it in each),
        )
        for name, each in timings.items()
    ]
