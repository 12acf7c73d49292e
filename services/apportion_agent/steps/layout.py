"""Which of a job's nodes, CPUs and GPUs each step gets. A step waits while other steps have what it needs.

CPUs are only counted. All the tasks on a node share its replica's threads and memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Node(NamedTuple):
    """One replica. `host` is the name or the address at which programs reach it, and `endpoint` that of its tasks."""

    name: str
    host: str
    endpoint: str
    cpus: int
    gpus: list[str]


class Request(NamedTuple):
    """`named` must be among its nodes, and `allowed` are the indices of those that may be.

    With `takes_fewer_cpus`, the CPUs of a task are only the job's default, and shrink to what the node has. A step
    whose `gpus_per_node` is None sees all the node's GPUs, and takes none from other steps.
    """

    nodes: int
    tasks: int
    named: list[str]
    allowed: list[int]
    cpus_per_task: int = 1
    takes_fewer_cpus: bool = False
    gpus_per_task: int = 0
    gpus_per_node: int | None = None
    overlaps: bool = False


class Share(NamedTuple):
    """What a step has on one node."""

    node: int
    tasks: int
    cpus: int
    gpus: list[str] | None


def spread(tasks: int, nodes: int) -> list[int]:
    """As evenly as possible, with more on the first nodes."""
    return [tasks // nodes + (index < tasks % nodes) for index in range(nodes)]


class Layout:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._cpus_taken = [0] * len(nodes)
        self._gpus_taken: list[set[str]] = [set() for _ in nodes]

    def take(self, request: Request) -> list[Share] | None:
        """None if the step must wait. Raises ValueError if it would wait for ever."""
        shares = Layout(self._nodes)._place(request)
        if request.overlaps:
            return shares
        try:
            shares = self._place(request)
        except ValueError:
            return None
        for share in shares:
            self._cpus_taken[share.node] += share.cpus
            self._gpus_taken[share.node].update(share.gpus or ())
        return shares

    def give_back(self, request: Request, shares: Sequence[Share]) -> None:
        for share in () if request.overlaps else shares:
            self._cpus_taken[share.node] -= share.cpus
            self._gpus_taken[share.node].difference_update(share.gpus or ())

    def _place(self, request: Request) -> list[Share]:
        counts = spread(request.tasks, request.nodes)

        def rank(index: int) -> tuple[bool, int]:
            return bool(self._lack(request, self._share(request, index, counts[0]))), self._cpus_taken[index]

        left, chosen = sorted(request.allowed, key=rank), []
        for name in request.named:
            found = [it for it in left if name in (self._nodes[it].name, self._nodes[it].host)]
            if not found:
                raise ValueError(f"the step cannot have the node {name!r:.60}; the job has {self._names()}")
            chosen.append(left.pop(left.index(found[0])))
        chosen += left[: request.nodes - len(chosen)]
        if len(chosen) != request.nodes:
            raise ValueError(f"the step asks for {request.nodes} nodes, and may use {len(chosen)} of {self._names()}")
        shares = [self._share(request, node, counts[at]) for at, node in enumerate(sorted(chosen))]
        for share in shares:
            if cause := self._lack(request, share):
                raise ValueError(cause)
        return shares

    def _share(self, request: Request, index: int, tasks: int) -> Share:
        node, cpus = self._nodes[index], tasks * request.cpus_per_task
        if request.takes_fewer_cpus:
            cpus = max(min(cpus, node.cpus), tasks * bool(cpus))
        wanted = _gpus_wanted(request, tasks)
        free = [it for it in node.gpus if it not in self._gpus_taken[index]]
        return Share(index, tasks, cpus, None if wanted is None else free[:wanted])

    def _lack(self, request: Request, share: Share) -> str | None:
        node, gpus = self._nodes[share.node], _gpus_wanted(request, share.tasks) or 0
        if share.cpus > node.cpus - self._cpus_taken[share.node]:
            return f"the step needs {share.cpus} CPUs on {node.name}, where the job has {node.cpus}"
        if gpus > len(share.gpus or ()):
            return f"the step needs {gpus} GPUs on {node.name}, where the job has {len(node.gpus)}"
        return None

    def _names(self) -> str:
        return ",".join(node.name for node in self._nodes)


def _gpus_wanted(request: Request, tasks: int) -> int | None:
    return tasks * request.gpus_per_task or request.gpus_per_node
