"""The checker's own books of the shard. Amounts and bounds come from the workload, through tests/support/checker."""

from collections import Counter
from dataclasses import dataclass, field
from math import inf

from tests.support.checker.judge import Judge
from tests.support.checker.room import Room, could_ever_run
from tests.support.checker.world import GPU, Cost, Replica, World


@dataclass(eq=False)
class Entry:
    """A job that has not ended. An attempt last failed or was lost at `down_ms`, and `strikes` did so in a row."""

    spec: dict
    done: set = field(default_factory=set)
    failures: int = 0
    is_closed: bool = False
    is_paused: bool = False
    down_ms: float = -inf
    strikes: int = 0

    @property
    def name(self):
        return self.spec["name"]

    @property
    def backs_off_until_ms(self):
        return self.down_ms + min(500 << self.strikes, 600_000)


@dataclass(eq=False)
class Attempt:
    """Its phase is reserved, live, stopping or overdue. In a hold, it stands only for the resources."""

    id: int
    entry: Entry
    number: int
    node: str
    gpus: tuple
    cost: Cost
    phase: str
    since_ms: int


class Books:
    def __init__(self):
        self.shard, self.queues, self.nodes = {"name": "default"}, {}, {}
        self.entries, self.attempts, self.holds = {}, {}, {}
        self.now_ms, self.head = 0, None
        self._world, self._jobs = None, {}

    def rearrange(self):
        """A node or a setting has changed."""
        self._world, self._jobs = None, {}

    @property
    def world(self):
        if not self._world:
            top_down = sorted(self.queues.values(), key=self._depth)
            self._world = World({"shards": [self.shard], "queues": top_down, "nodes": self.nodes.values(), "jobs": ()})
            for position, name in enumerate(self.queues):
                self._world.queues[name].position = position
        return self._world

    def job(self, entry):
        """What is left of it, as the checker of plans knows a job."""
        if entry not in self._jobs:
            self._jobs[entry] = self.world.add_job(entry.spec)
        job, replicas = self._jobs[entry], entry.spec.get("replicas", 1)
        job.replicas = replicas - len(entry.done)
        job.minimum = max(entry.spec.get("minReplicas", replicas) - len(entry.done), 1)
        return job

    def replica(self, attempt):
        """A GPU that its node has lost is left out, since no other job can be given it."""
        node = self.world.nodes[attempt.node]
        gpus = tuple(device for device in attempt.gpus if device < node.size[GPU] // 1000)
        since = inf if attempt.phase == "reserved" else (attempt.since_ms - self.now_ms) / 1000
        return Replica(self.job(attempt.entry), attempt.number, node, gpus, attempt.cost, since, attempt.id)

    def among(self, *phases, of=None):
        return [it for it in self.attempts.values() if it.phase in phases and of in (None, it.entry)]

    def room(self, *phases):
        return Room(self.world, map(self.replica, self.among(*phases)))

    def step_of(self, entry):
        job, has = self.job(entry), len(self.among("reserved", "live", of=entry))
        waits = not (entry.is_closed or entry.is_paused or self.among("overdue", of=entry)) and has < job.replicas
        return max(job.minimum - has, 1) if waits else 0

    def is_broken(self, entry):
        return 0 < len(self.among("reserved", "live", of=entry)) < self.job(entry).minimum

    def judge(self):
        """A judge of plans that start from the present. Its jobs are in the order of `entries`."""
        judge, world = Judge.__new__(Judge), self.world
        world.jobs = list(map(self.job, self.entries.values()))
        world.running = list(map(self.replica, self.among("reserved", "live")))
        waiting = {self.job(entry) for entry in self.entries.values() if self.step_of(entry)}
        judge.world, judge.possible, judge.counts = world, could_ever_run(world) & waiting, Counter()
        return judge

    def fitting(self):
        """The jobs whose next increment is admitted, and fits in resources that are free and in no hold."""
        held = [place for places in self.holds.values() for place in places]
        room = Room(self.world, map(self.replica, [*self.attempts.values(), *held]))
        waiting = (it for it in self.entries.values() if not self.among("stopping", of=it))
        return [it.name for it in waiting if has_room(room, self.job(it), self.step_of(it))]

    def could_start(self):
        """The jobs that could start an increment if nothing ran."""
        empty, jobs = Room(self.world, ()), (self.job(it) for it in self.entries.values() if not it.is_closed)
        return [job.name for job in jobs if has_room(empty, job, job.minimum)]

    def _depth(self, queue):
        return 1 + self._depth(self.queues[queue["parent"]]) if "parent" in queue else 0


def has_room(room, job, step):
    return step and room.count(job, step) == step and room.can_seat([job] * step)
