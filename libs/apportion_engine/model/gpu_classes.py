"""The GPU classes for which a shard's queues have terms.

Each class has a copy of the queue tree, as if its nodes were a shard of their own. There a queue's `gpu` bounds are its
terms for the class, it has no other bounds, and it uses only what runs on those nodes:

    vision.in_class("h100").allocated[GPU]  # What vision runs on nodes of class h100.
    vision.in_class(None) is vision

So the same code divides, orders and reclaims in a class as in the whole shard. A queue that does not name the class has
no quota of it, or if it is a parent, its children's together. `policy/class_rights.py` says how the two sets of terms
bear on each other.
"""

from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from apportion.amounts import GPU as GPU_NAME
from apportion.amounts import UNLIMITED
from apportion_engine.model.columns import GPU, UNBOUNDED, Columns
from apportion_engine.model.entities import Allocation, Hold, Job, Node
from apportion_engine.model.layout import ClassNodes
from apportion_engine.model.queues import Queue, Tree
from apportion_engine.records.values import QueueBounds

_NOTHING = 0, False


class GpuClasses:
    """It is false if no queue has `gpuClasses`."""

    def __init__(self, tree: Tree, columns: Columns) -> None:
        self._tree, self._columns = tree, columns
        self.trees: dict[str, Tree] = {}
        self.capacity: dict[str, list[int]] = {}  # Of the usable nodes.
        self.limited: tuple[str, ...] = ()  # The classes of which some queue has a limit.
        self._of_any: tuple[str, ...] | None = None  # The classes, if every usable GPU is of one of them.

    def __bool__(self) -> bool:
        return bool(self.trees)

    def of(self, node: Node) -> str | None:
        """None unless some queue has terms for the node's class."""
        return node.gpu_class if node.gpu_class in self.trees else None

    def of_replicas(self, allocations: Iterable[Allocation]) -> set[str | None]:
        """The classes of their GPUs."""
        return {self.of(each.node) for each in allocations if each.footprint.gpu}

    def outside(self, classes: Collection[str | None]) -> ClassNodes:
        """The nodes that are of none of these."""
        named = frozenset(filter(None, classes))
        return ClassNodes(frozenset(self.trees) - named) if None in classes else ClassNodes(named, all_but=True)

    def accepted_by(self, job: Job) -> list[str]:
        """The classes whose GPUs it could use, going by its `require`."""
        shape = job.shape
        return [name for name in self.trees if shape.classes is None or name in shape.classes] * shape.wants_gpus

    def left_by_limits(self, leaf: Queue, classes: tuple[str, ...] | None) -> int:
        """The most GPUs that the leaf could add for jobs which accept these classes. None stands for any."""
        if (classes := classes or self._of_any) is None or not all(name in self.limited for name in classes):
            return UNBOUNDED
        copies = (leaf.by_class[name] for name in classes)
        return sum(max(min(it.limit[GPU] for it in copy.path) - copy.allocated[GPU], 0) for copy in copies)

    def rebuild(self, allocations: Iterable[Allocation], holds: Mapping[Job, Hold]) -> None:
        """Call it when the queues, the columns or a node's class have changed, and then `resolve`."""
        queues = list(self._tree.by_name.values())
        self.trees = {name: Tree(self._columns) for name in sorted({it for q in queues for it in q.spec.gpu_classes})}
        for name, tree in self.trees.items():
            tree.configure([replace(it.spec, bounds={GPU_NAME: _bounds(it, name)}, per_user=None) for it in queues], 0)
            for leaf in (it for it in tree.top_down if not it.children):
                if any(name in it.spec.gpu_classes for it in leaf.path):
                    for queue in leaf.path:
                        queue.has_terms = True
        for queue in (self._tree.root, *queues):
            queue.by_class = {name: tree.by_name.get(queue.name, tree.root) for name, tree in self.trees.items()}
        for allocation in allocations if self.trees else ():
            if not allocation.stop:
                self.count(allocation, 1)
        for job, hold in holds.items() if self.trees else ():
            self.count_hold(job, hold, 1)

    def resolve(self, usable: Iterable[Node], all_gpus: int) -> None:
        """A percentage is of the class's GPUs.

        Non-preemptible jobs of a leaf without terms may have the GPUs that no quota promises, and no others.
        """
        self.capacity = {name: [0] * len(self._columns.names) for name in self.trees}
        for node in usable:
            if name := self.of(node):
                for resource, amount in node.spec.hardware.resources:
                    self.capacity[name][self._columns.index[resource]] += amount
        for name, tree in self.trees.items():
            tree.resolve(self.capacity[name])
            for queue in reversed(tree.top_down):
                if name not in queue.spec.gpu_classes:
                    queue.quota[GPU] = min(sum(child.quota[GPU] for child in queue.children), UNBOUNDED)
                    queue.floor[GPU] = min(sum(child.floor[GPU] for child in queue.children), UNBOUNDED)
            unpromised = max(self.capacity[name][GPU] - sum(it.quota[GPU] for it in tree.root.children), 0)
            for queue in (it for it in tree.top_down if name not in it.spec.gpu_classes):
                queue.for_non_preemptible = queue.quota.copy()
                queue.for_non_preemptible[GPU] = UNBOUNDED if queue.has_terms or queue.children else unpromised
        gpus = sum(it[GPU] for it in self.capacity.values())
        self._of_any = tuple(self.trees) if gpus == all_gpus else None
        self.limited = tuple(name for name, tree in self.trees.items() if any(it.has_limit for it in tree.top_down))

    def count(self, allocation: Allocation, sign: int) -> None:
        if name := self.of(allocation.node):
            allocation.job.queue.by_class[name].charge(allocation.footprint, allocation.job.record.preemptible, sign)

    def count_hold(self, job: Job, hold: Hold, sign: int) -> None:
        for node, footprint, _ in hold.bindings:
            if name := self.of(node):
                job.queue.by_class[name].hold(footprint.charge, job.record.preemptible, sign)


def _bounds(queue: Queue, name: str) -> QueueBounds:
    return queue.spec.gpu_classes.get(name) or QueueBounds(_NOTHING, UNLIMITED[:], _NOTHING, queue.gpu_weight)
