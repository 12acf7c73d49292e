"""Jobs, their shapes, and the allocations of their replicas."""

from collections.abc import Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from apportion_engine.model.changes import JobAdded, Request, Stopping
from apportion_engine.model.columns import Charge, Footprint, total
from apportion_engine.model.nodes import Node
from apportion_engine.model.queues import Queue

if TYPE_CHECKING:
    from apportion_engine.model.backlog import Group

# A rank is one integer that sorts the jobs of a queue: higher priority, then stage, then the earlier submission.
ID_MASK = (1 << 64) - 1
AT_MINIMUM, ABOVE_MINIMUM = 1 << 64, 2 << 64  # Below it, the stage is 0.
_PRIORITY_SHIFT = 66
LONG_AGO_MS = -(1 << 60)
_NONE_DONE: frozenset[int] = frozenset()
_AGE = attrgetter("since_ms", "id")


class Shape:
    """A request, and how many jobs make it. `gangs` counts those of them with a minimum above one, by minimum."""

    __slots__ = ("__weakref__", "gangs", "jobs", "request")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.jobs = 0
        self.gangs: dict[int, int] = {}

    def count(self, minimum: int, sign: int) -> None:
        """So many jobs come, or go if that is negative."""
        self.jobs += sign
        if minimum > 1 and (gangs := self.gangs.pop(minimum, 0) + sign):
            self.gangs[minimum] = gangs


class Job:
    """`held` has the allocations that count, by replica: reserved and live ones, and none that is stopping.

    `wanted` and `least` are `replicas` and `minimum` less the replicas that have succeeded. `group` and the `filed`
    fields are the backlog's, and say where it last put the job.
    """

    __slots__ = (
        "_lowest_idle",
        "done",
        "filed_as",
        "filed_lacking",
        "filed_running",
        "grace_ms",
        "group",
        "held",
        "id",
        "least",
        "minimum",
        "name",
        "overdue",
        "paused",
        "preemptible",
        "priority",
        "queue",
        "replicas",
        "retries",
        "seniority",
        "shape",
        "waiting_since_ms",
        "wanted",
    )

    def __init__(self, added: JobAdded, shape: Shape, id: int, name: str, queue: Queue, waiting_since_ms: int) -> None:
        self.id, self.name, self.queue, self.shape = id, name, queue, shape
        self.priority, self.preemptible, self.grace_ms = added.priority, added.preemptible, added.grace_ms
        self.replicas, self.minimum = added.replicas, added.minimum
        self.retries, self.waiting_since_ms, self.paused = added.retries, waiting_since_ms, False
        self.overdue = 0  # Its attempts that have not stopped in time. It starts nothing beside those.
        self.seniority = (-added.priority << _PRIORITY_SHIFT) | id
        self.held: dict[int, Allocation] = {}
        self.done: set[int] | frozenset[int] = _NONE_DONE
        self.wanted, self.least, self._lowest_idle = added.replicas, added.minimum, 0
        self.group: Group | None = None
        self.filed_as, self.filed_lacking, self.filed_running = 0, 0, False
        for replica in added.done:
            self.succeed(replica)

    @property
    def step(self) -> int:
        """How many replicas it would start next, all or none."""
        held = len(self.held)
        return 0 if held >= self.wanted or self.paused or self.overdue else max(self.least - held, 1)

    @property
    def rank(self) -> int:
        held = len(self.held)
        if held < self.least:
            return self.seniority
        return self.seniority | (AT_MINIMUM if held == self.least else ABOVE_MINIMUM)

    @property
    def is_broken(self) -> bool:
        return 0 < len(self.held) < self.least

    def oldest_first(self) -> list["Allocation"]:
        return sorted(self.held.values(), key=_AGE)

    def idle_replicas(self) -> Iterator[int]:
        """The replicas that neither hold room nor have succeeded, lowest first."""
        while self._lowest_idle in self.held or self._lowest_idle in self.done:
            self._lowest_idle += 1
        return (n for n in range(self._lowest_idle, self.replicas) if n not in self.held and n not in self.done)

    def let_go(self, replica: int) -> None:
        del self.held[replica]
        if replica < self._lowest_idle:
            self._lowest_idle = replica

    def succeed(self, replica: int) -> None:
        if not isinstance(self.done, set):
            self.done = set()
        self.done.add(replica)
        self.wanted, self.least = max(self.wanted - 1, 0), max(self.least - 1, 1)


class Allocation:
    """One attempt to run one replica. `since_ms` is when it was launched or, while it is reserved, placed.

    A trial's allocations have ids above every real one, and get their node after they are charged to their queue.
    """

    __slots__ = ("footprint", "gpus", "id", "job", "node", "replica", "reserved", "since_ms", "stop")
    node: Node

    def __init__(self, id: int, job: Job, replica: int, footprint: Footprint, since_ms: int, reserved: bool) -> None:
        self.id, self.job, self.replica, self.footprint = id, job, replica, footprint
        self.since_ms, self.reserved = since_ms, reserved
        self.gpus: tuple[int, ...] = ()
        self.stop: Stopping | None = None


Place = tuple[Node, Footprint, tuple[int, ...]]
"""Where one replica goes: its node, what it takes there, and its devices."""


class Hold(NamedTuple):
    places: list[Place]
    until_ms: int

    @property
    def charge(self) -> Charge:
        return total(footprint.charge for _, footprint, _ in self.places)
