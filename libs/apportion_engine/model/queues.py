"""The queue tree and its books. Every vector has one figure for each column."""

from __future__ import annotations

from apportion.amounts import UNLIMITED, Amount
from apportion_engine.model import changes
from apportion_engine.model.changes import QueueSpec
from apportion_engine.model.columns import UNBOUNDED, Charge, Columns

WEIGHT_ONE = 10**9


class Queue:
    def __init__(self, spec: QueueSpec, width: int) -> None:
        self.name = spec.name
        self.spec = spec
        self.index = 0
        self.parent = self
        self.children: list[Queue] = []
        self.path: tuple[Queue, ...] = ()  # Itself, then each ancestor.
        self.min_runtime_ms = 0

        self.allocated = [0] * width
        self.protected = [0] * width  # The part that non-preemptible jobs hold.
        self.promised: dict[object, tuple[Charge, bool]] = {}  # By holder: its hold, and whether it is preemptible.

        self.quota: list[int] = []
        self.limit: list[int] = []
        self.floor: list[int] = []
        self.weight: list[int] = []
        self.bounded: list[int] = []  # The columns that its terms name.

        self.want: list[int] = []
        self.deserved: list[int] = []
        self.fair_share: list[int] = []
        self.entitlement: list[int] = []
        self.full_load: list[int] = []  # The entitlement as the divisor of a load: never unbounded, and never 0.

    def up_to(self, branch: Queue) -> tuple[Queue, ...]:
        """Its path, as far as that ancestor or itself."""
        return self.path[: self.path.index(branch) + 1]

    def leaves(self) -> list[Queue]:
        """Itself, or those below it."""
        below = [self]
        for queue in below:
            below += queue.children
        return [queue for queue in below if not queue.children]


class Tree:
    """`root` stands for the shard. It is the parent of the top queues, and is on no path."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.root = Queue(QueueSpec("", None, 0, None, {}), 0)
        self.by_name: dict[str, Queue] = {}
        self.top_down: list[Queue] = []

    def configure(self, specs: list[QueueSpec], min_runtime_ms: int) -> None:
        """A queue that stays keeps its object, and a leaf its books. Only idle queues may go, or gain a first child."""
        width = len(self._columns.names)
        books = {name: (old.allocated, old.protected) for name, old in self.by_name.items() if not old.children}
        self.by_name = {spec.name: self.by_name.get(spec.name) or Queue(spec, width) for spec in specs}
        self.root.children, self.root.min_runtime_ms = [], min_runtime_ms
        for index, spec in enumerate(specs):
            queue = self.by_name[spec.name]
            queue.spec, queue.index, queue.children = spec, index, []
            queue.allocated, queue.protected = books.get(spec.name) or ([0] * width, [0] * width)
        for queue in self.by_name.values():
            queue.parent = self.by_name[queue.spec.parent] if queue.spec.parent else self.root
            queue.parent.children.append(queue)
        self.top_down = self.root.children.copy()
        for queue in self.top_down:
            self.top_down += queue.children
            queue.path = (queue, *queue.parent.path)
            own = queue.spec.min_runtime_ms
            queue.min_runtime_ms = queue.parent.min_runtime_ms if own is None else own
        for queue in reversed(self.top_down):
            if queue.children:
                queue.allocated = [sum(each) for each in zip(*(c.allocated for c in queue.children), strict=True)]
                queue.protected = [sum(each) for each in zip(*(c.protected for c in queue.children), strict=True)]

    def resolve(self, capacity: list[int]) -> None:
        """Work out the bounds, whose percentages are of the shard's capacity."""
        for queue in self.top_down:
            width = len(capacity)
            queue.quota, queue.limit = [UNBOUNDED] * width, [UNBOUNDED] * width
            queue.floor, queue.weight = [0] * width, [WEIGHT_ONE] * width
            queue.bounded = [self._columns.index[name] for name in queue.spec.terms]
            for name, terms in queue.spec.terms.items():
                column = self._columns.index[name]
                queue.quota[column] = _bound(terms.quota, capacity[column])
                queue.limit[column] = _bound(terms.limit, capacity[column])
                queue.floor[column] = min(_bound(terms.floor, capacity[column]), queue.quota[column])
                queue.weight[column] = terms.weight


def _bound(amount: changes.Amount, whole: int) -> int:
    return UNBOUNDED if amount == UNLIMITED else Amount(*amount).of(whole)
