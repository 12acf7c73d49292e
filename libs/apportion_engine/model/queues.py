"""The queue tree, with each queue's bounds and usage. Every vector has one figure for each column."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from apportion.amounts import GPU as GPU_NAME
from apportion.amounts import UNLIMITED, Amount
from apportion.cluster import Order
from apportion_engine.model.columns import GPU, UNBOUNDED, Charge, Columns, Footprint, plus
from apportion_engine.model.users import RUNNING, UserLoad, summed
from apportion_engine.records import values
from apportion_engine.records.values import WEIGHT_ONE, QueueSpec, nearest_thousandths

FACTOR_ONE = 10**6


class UserCap(NamedTuple):
    """The most that one user may have in a column, or in `RUNNING`, in all of the queue that sets it."""

    queue: Queue
    column: int
    most: int


class Queue:
    def __init__(self, spec: QueueSpec, width: int) -> None:
        self.name = spec.name
        self.spec = spec
        self.index = 0  # In file order, which breaks ties.
        self.parent = self
        self.children: list[Queue] = []
        self.path: tuple[Queue, ...] = ()  # Itself, then each ancestor.
        self.min_runtime_ms = 0
        self.smallest_first = self.shrinks_for_waiting = False

        self.allocated = [0] * width
        self.non_preemptible = [0] * width  # The part of `allocated` that non-preemptible jobs use.
        self.extra_parts = 0  # What its shares of GPU memory take beyond the thousandths in `allocated`.
        self.non_preemptible_extra_parts = 0
        self.held = [0] * width  # For waiting jobs, in it and below it.
        self.held_non_preemptible = [0] * width

        self.quota: list[int] = []
        self.for_non_preemptible: list[int] = []  # The quota, except on some copies. See `GpuClasses.resolve`.
        self.limit: list[int] = []
        self.floor: list[int] = []
        self.weight: list[int] = []
        self.has_limit = False
        self.past_usage = 0  # Its own and that of the queues below it. See `UsageSet`.
        self.weight_factor = FACTOR_ONE  # What that multiplies its weights by.

        self.users: dict[str, UserLoad] = {}
        self.last_starts: dict[str, tuple[int, int]] = {}  # On a leaf: each user's latest allocation, and its time.
        self.counting_users: tuple[Queue, ...] = ()  # Those on its path that keep `users`.
        self.user_caps: tuple[UserCap, ...] = ()  # In each column, that of the nearest queue which sets one.
        self.by_class: dict[str, Queue] = {}  # Its copies. See `gpu_classes.py`.
        self.has_terms = False  # On such a copy: whether it, or a queue above or below it, names the class.

    def in_class(self, gpu_class: str | None) -> Queue:
        return self.by_class[gpu_class] if gpu_class else self

    def charge(self, footprint: Footprint, preemptible: bool, sign: int) -> None:
        """Count a replica against this leaf and its ancestors (1), or stop counting it (-1)."""
        charge, extra_parts = footprint.charge, footprint.extra_parts
        for queue in self.path:
            if extra_parts:
                queue.extra_parts += sign * extra_parts
                queue.non_preemptible_extra_parts += 0 if preemptible else sign * extra_parts
            for column, amount in charge:
                queue.allocated[column] += sign * amount
            if not preemptible:
                for column, amount in charge:
                    queue.non_preemptible[column] += sign * amount

    def hold(self, charge: Charge, preemptible: bool, sign: int) -> None:
        for queue in self.path:
            queue.held = plus(queue.held, charge, sign)
            queue.held_non_preemptible = plus(queue.held_non_preemptible, charge, 0 if preemptible else sign)

    def count_jobs(self, user: str, jobs: int) -> None:
        """So many of the user's jobs are added to this leaf, or removed if that is negative."""
        for queue in self.counting_users:
            load = queue.users.get(user) or queue.users.setdefault(user, UserLoad())
            load.jobs += jobs
            if not load.jobs:
                del queue.users[user]

    @property
    def gpus_in_use(self) -> int:
        """Its GPUs as reports give them. Three thirds of a GPU are charged as 0.999, and are in truth 1.

        It stops at a quota that the charge is within, since only a queue that is charged more counts as borrowing.
        """
        charged = self.allocated[GPU]
        if not self.extra_parts:
            return charged
        in_use = charged + nearest_thousandths(self.extra_parts)
        return min(in_use, self.quota[GPU]) if charged <= self.quota[GPU] else in_use

    @property
    def gpu_weight(self) -> int:
        return self.spec.bounds[GPU_NAME].weight if GPU_NAME in self.spec.bounds else WEIGHT_ONE

    def surplus_weight(self, column: int) -> int:
        """Its weight, with its past usage taken into account. One above 0 stays so."""
        weight = self.weight[column]
        return weight and (weight * self.weight_factor // FACTOR_ONE or 1)

    def up_to(self, ancestor: Queue) -> tuple[Queue, ...]:
        """Its path, up to and including that queue, which may be itself."""
        return self.path[: self.path.index(ancestor) + 1]

    def leaves(self) -> list[Queue]:
        """The leaves below it, or itself if it is one."""
        below = [self]
        for queue in below:
            below += queue.children
        return [queue for queue in below if not queue.children]


@dataclass(slots=True)
class Share:
    """A queue's part of the shard at one moment. `fairshare.py` computes it."""

    demand: list[int]  # What runs and what waits in it, up to its limit.
    deserved: list[int]  # Its demand, up to its quota.
    fair_share: list[int]  # What it deserves, plus its part of the surplus.
    entitlement: list[int]  # The greater of its quota and its fair share, up to its limit.
    full_load: list[int]  # The entitlement, made fit to divide by: never unbounded, and never 0.
    without_past_usage: Shares | None = None  # Only the root has this, and only with `usageHalfLife`.
    by_class: Mapping[str, Shares] | None = None  # The same, with `gpuClasses`. Their keys are the real queues too.

    @property
    def reclaim_ceiling(self) -> list[int]:
        """How far it may grow by reclaiming. Only under `inQuotaReclaim` can it deserve more than its fair share."""
        return list(map(max, self.fair_share, self.deserved))


Shares = dict[Queue, Share]
"""Neither the dict nor a share is changed once it is made. A share that stays the same stays the same object."""


@dataclass(eq=False)
class Division:
    """The last shares, and what they were computed from, so that the next ones redo only what differs."""

    requested: dict[Queue, list[int]]
    shares: Shares
    counts_past_usage: bool = True
    plain: Division | None = None  # The same without past usage.
    by_class: dict[str, Division] = field(default_factory=dict)


class Tree:
    """`root` stands for the whole shard. It is the parent of the top queues, and is on no queue's path."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.root = Queue(QueueSpec("", None, 0, None, {}), 0)
        self.by_name: dict[str, Queue] = {}
        self.top_down: list[Queue] = []

    def configure(self, specs: list[QueueSpec], min_runtime_ms: int, order: Order = "submitted") -> None:
        """A queue that stays keeps its object and its usage. A leaf with jobs must stay, and stay a leaf."""
        width = len(self._columns.names)
        usage = {name: (old.allocated, old.non_preemptible) for name, old in self.by_name.items() if not old.children}
        self.by_name = {spec.name: self.by_name.get(spec.name) or Queue(spec, width) for spec in specs}
        self.root.children, self.root.min_runtime_ms = [], min_runtime_ms
        self.root.smallest_first = order == "smallestFirst"
        for index, spec in enumerate(specs):
            queue = self.by_name[spec.name]
            queue.spec, queue.index, queue.children = spec, index, []
            queue.allocated, queue.non_preemptible = usage.get(spec.name) or ([0] * width, [0] * width)
            if spec.name not in usage:
                queue.extra_parts = queue.non_preemptible_extra_parts = 0
                queue.users, queue.last_starts = {}, {}
        for queue in self.by_name.values():
            queue.parent = self.by_name[queue.spec.parent] if queue.spec.parent else self.root
            queue.parent.children.append(queue)
        self.top_down = self.root.children.copy()
        for queue in self.top_down:
            self.top_down += queue.children
            queue.path = (queue, *queue.parent.path)
            _inherit(queue)
        for queue in reversed(self.top_down):
            if queue.children:
                queue.extra_parts = sum(child.extra_parts for child in queue.children)
                queue.non_preemptible_extra_parts = sum(it.non_preemptible_extra_parts for it in queue.children)
                queue.allocated = _sum([child.allocated for child in queue.children])
                queue.non_preemptible = _sum([child.non_preemptible for child in queue.children])
                queue.users = summed(leaf.users for leaf in queue.leaves()) if queue.spec.per_user else {}
                queue.last_starts = {}

    def resolve(self, capacity: list[int]) -> None:
        """Turn each queue's bounds into vectors. A percentage is of the shard's capacity."""
        for queue in self.top_down:
            width = len(capacity)
            queue.quota, queue.limit = [UNBOUNDED] * width, [UNBOUNDED] * width
            queue.floor, queue.weight = [0] * width, [WEIGHT_ONE] * width
            for name, bounds in queue.spec.bounds.items():
                column = self._columns.index[name]
                queue.quota[column] = _resolve(bounds.quota, capacity[column])
                queue.limit[column] = _resolve(bounds.limit, capacity[column])
                queue.floor[column] = min(_resolve(bounds.floor, capacity[column]), queue.quota[column])
                queue.weight[column] = bounds.weight
            queue.has_limit, queue.for_non_preemptible = min(queue.limit) < UNBOUNDED, queue.quota
            queue.user_caps = self._user_caps(queue, capacity) if queue.spec.per_user else queue.parent.user_caps

    def _user_caps(self, queue: Queue, capacity: list[int]) -> tuple[UserCap, ...]:
        given, index = queue.spec.per_user, self._columns.index
        assert given
        own = {
            index[name]: _resolve(it, capacity[index[name]]) for name, it in given.resources.items() if name in index
        }
        own |= {} if given.running is None else {RUNNING: given.running}
        inherited = (cap for cap in queue.parent.user_caps if cap.column not in own)
        return *(UserCap(queue, column, most) for column, most in own.items() if most < UNBOUNDED), *inherited

    def weigh_past_usage(self, by_queue: Mapping[str, int]) -> None:
        """A queue that has used r times its part by weight of what its siblings used gets the factor 2 / (1 + r * r).

        That is 2 if it has used nothing, 1 if exactly its part, and 0.4 if twice that. So the factors are equal, and
        change nothing, once past use is in proportion to the weights.
        """
        for queue in reversed(self.top_down):
            queue.past_usage = by_queue.get(queue.name, 0) + sum(child.past_usage for child in queue.children)
        for siblings in (queue.children for queue in (self.root, *self.top_down)):
            used, weights = sum(it.past_usage for it in siblings), sum(it.gpu_weight for it in siblings)
            for queue in siblings:
                part, own = (queue.gpu_weight * used) ** 2, (queue.past_usage * weights) ** 2
                queue.weight_factor = 2 * FACTOR_ONE * part // (part + own) if part else FACTOR_ONE

    def allocated(self, column: int) -> int:
        """What all queues use together."""
        return sum(queue.allocated[column] for queue in self.root.children)


def _inherit(queue: Queue) -> None:
    spec, parent = queue.spec, queue.parent
    queue.min_runtime_ms = parent.min_runtime_ms if spec.min_runtime_ms is None else spec.min_runtime_ms
    queue.smallest_first = parent.smallest_first if spec.order is None else spec.order == "smallestFirst"
    shrinks = spec.shrinks_for_waiting
    queue.shrinks_for_waiting = parent.shrinks_for_waiting if shrinks is None else shrinks
    queue.counting_users = (queue,) * bool(spec.per_user or not queue.children) + parent.counting_users


def _sum(vectors: list[list[int]]) -> list[int]:
    return [sum(column) for column in zip(*vectors, strict=True)]


def _resolve(amount: values.Amount, whole: int) -> int:
    return UNBOUNDED if amount == UNLIMITED else Amount(*amount).of(whole)
