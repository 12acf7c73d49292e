"""Nodes for a trace that comes without a cluster file's."""

import re
from itertools import accumulate
from typing import NamedTuple

from apportion.amounts import GPU
from apportion.cluster import Node
from apportion.errors import BadInputError
from apportion.model import build
from apportion.resources import MAX_GPUS_PER_NODE
from apportion_simulator.traces.trace import Trace

MAX_NODES, MAX_GPUS = 100_000, 1_000_000
_USUAL_GPUS = 8


class Machine(NamedTuple):
    """All its GPUs, and how many a node has. The last node takes what is left."""

    gpus: int
    per_node: int

    def nodes(self, shard: str) -> list[Node]:
        sizes = [min(self.per_node, self.gpus - first) for first in range(0, self.gpus, self.per_node)]
        kinds = {size: build(Node, name="node", shard=shard, resources={GPU: size}) for size in set(sizes)}
        return [kinds[size].model_copy(update={"name": f"node-{index}"}) for index, size in enumerate(sizes, 1)]


def parse_machine(text: str) -> Machine:
    """From `16x8`. Raises ValueError."""
    if not (found := re.fullmatch(r"([1-9]\d{0,8})\s*[x*]\s*([1-9]\d{0,8})", text.strip().lower(), re.ASCII)):
        raise ValueError("expected the number of nodes and the GPUs of each, such as 16x8")
    count, per_node = map(int, found.groups())
    if count > MAX_NODES or per_node > MAX_GPUS_PER_NODE or count * per_node > MAX_GPUS:
        raise ValueError(f"the maximum is {MAX_NODES:,} nodes, {MAX_GPUS_PER_NODE:,} GPUs on each, {MAX_GPUS:,} in all")
    return Machine(count * per_node, per_node)


def machine_of(trace: Trace) -> Machine:
    """The one in an SWF header. Raises BadInputError, with a guess from the jobs, if the trace does not give it."""
    if trace.processors:
        if trace.processors > MAX_GPUS:
            raise BadInputError(f"its header gives {trace.processors:,} processors; the maximum is {MAX_GPUS:,}")
        per_node = trace.processors // (trace.nodes or trace.processors)
        return Machine(trace.processors, min(max(per_node, _USUAL_GPUS), MAX_GPUS_PER_NODE))
    cause = "has no MaxProcs or MaxNodes in its header" if trace.format == "swf" else "does not list the nodes"
    if not (peak := _most_gpus_at_once(trace)):
        raise BadInputError(
            f"{cause}, and no job has gres/gpu in AllocTRES; add a cluster file whose nodes offer cpu and memory"
        )
    widths = (-(-job.size.gpus // job.size.nodes) for job in trace.jobs if job.size.nodes)
    per_node = max(widths, default=_USUAL_GPUS)
    raise BadInputError(
        f"{cause}; add a cluster file with 'nodes', or give --nodes. "
        f"Its jobs used up to {peak:,} GPUs at once, which --nodes {-(-peak // per_node)}x{per_node} would hold"
    )


def _most_gpus_at_once(trace: Trace) -> int:
    steps = []
    for job in trace.jobs:
        start = job.arrival + (job.wait or 0)
        steps += [(start, job.size.gpus), (start + max(job.run, 1), -job.size.gpus)]
    return max(accumulate(gpus for _, gpus in sorted(steps)), default=0)
