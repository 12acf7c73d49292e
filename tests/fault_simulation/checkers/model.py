"""The checkers' own model of the shard: its nodes, queues, jobs and attempts, as of the last commit.

It shares no code with the engine. Requests and bounds come from the workload, and tests/support/checker does the sums.
"""

from collections import Counter
from dataclasses import dataclass, field
from math import inf

from tests.support.checker.occupancy import Occupancy, could_ever_run
from tests.support.checker.plan_checker import PlanChecker
from tests.support.checker.shard_model import GPU, Footprint, Replica, ShardModel


@dataclass(eq=False)
class TrackedJob:
    """A job that has not ended. `done` has the numbers of its replicas that have succeeded.

    `failures` counts against its retries. `failed_ms` and `failed_in_a_row` decide its backoff. `setbacks` counts
    the attempts that have failed or got lost.
    """

    spec: dict
    done: set = field(default_factory=set)
    failures: int = 0
    setbacks: int = 0
    is_closed: bool = False
    is_gated: bool = False
    in_backoff: bool = False
    failed_ms: float = -inf
    failed_in_a_row: int = 0

    @property
    def name(self):
        return self.spec["name"]

    @property
    def backs_off_until_ms(self):
        return self.failed_ms + min(500 << self.failed_in_a_row, 600_000)


@dataclass(eq=False)
class Attempt:
    """Its phase is nominated, live, stopping or overdue. In a hold, it stands only for the resources."""

    id: int
    job: TrackedJob
    number: int
    node: str
    gpus: tuple
    cost: Footprint
    phase: str
    since_ms: int


class Model:
    """`reservations` are by name, with their times in Unix seconds. `past_usage` is the log's, which is checked."""

    def __init__(self):
        self.shard, self.queues, self.nodes = {"name": "default"}, {}, {}
        self.jobs, self.attempts, self.holds = {}, {}, {}
        self.last_holds = {}  # By job: its latest `HoldSet`.
        self.reservations, self.past_usage = {}, {}
        self.now_ms = 0
        self._model, self._world_jobs = None, {}

    def change(self, tracked, spec):
        tracked.spec = spec
        self._world_jobs.pop(tracked, None)

    def invalidate(self):
        """Call it when a node or a setting has changed."""
        self._model, self._world_jobs = None, {}

    @property
    def model(self):
        if not self._model:
            top_down = sorted(self.queues.values(), key=self._depth)
            cluster = {"shards": [self.shard], "queues": top_down, "nodes": self.nodes.values(), "jobs": ()}
            self._model = ShardModel(cluster | {"reservations": self.reservations.values()})
            for position, name in enumerate(self.queues):
                self._model.queues[name].position = position
        self._model.now = self.now_ms / 1000
        return self._model

    def remaining(self, tracked):
        """The replicas that the job has yet to run, as a job of `world`."""
        if tracked not in self._world_jobs:
            self._world_jobs[tracked] = self.model.add_job(tracked.spec)
        job, replicas = self._world_jobs[tracked], tracked.spec.get("replicas", 1)
        job.replicas = replicas - len(tracked.done)
        job.minimum = max(tracked.spec.get("minReplicas", replicas) - len(tracked.done), 1)
        return job

    def replica(self, attempt):
        """A GPU that its node has lost is left out, since no other job can be given it."""
        node = self.model.nodes[attempt.node]
        gpus = tuple(device for device in attempt.gpus if device < node.size[GPU] // 1000)
        since = inf if attempt.phase == "nominated" else (attempt.since_ms - self.now_ms) / 1000
        return Replica(self.remaining(attempt.job), attempt.number, node, gpus, attempt.cost, since, attempt.id)

    def attempts_in(self, *phases, of=None):
        return [it for it in self.attempts.values() if it.phase in phases and of in (None, it.job)]

    def room(self, *phases):
        """The nodes and queues, as the attempts in these phases occupy them."""
        return Occupancy(self.model, map(self.replica, self.attempts_in(*phases)))

    def hold_terms(self):
        return {it.name: (self.last_holds[it].start_ms, self.last_holds[it].lent_to) for it in self.holds}

    def increment_of(self, tracked):
        """How many replicas the job would start next, or 0 if it is not waiting."""
        job, has = self.remaining(tracked), len(self.attempts_in("nominated", "live", of=tracked))
        may_start = not (tracked.is_closed or tracked.is_gated or tracked.in_backoff)
        waits = may_start and not self.attempts_in("overdue", of=tracked) and has < job.replicas
        return max(job.minimum - has, 1) if waits else 0

    def is_broken(self, tracked):
        return 0 < len(self.attempts_in("nominated", "live", of=tracked)) < self.remaining(tracked).minimum

    def judge(self):
        """A judge of plans that start from the present. Its jobs are in the order of `jobs`."""
        judge, world = PlanChecker.__new__(PlanChecker), self.model
        for queue in world.queues.values():
            queue.used = self.past_usage.get(queue.name, 0)
        world.jobs = list(map(self.remaining, self.jobs.values()))
        world.running = list(map(self.replica, self.attempts_in("nominated", "live")))
        waiting = {self.remaining(tracked) for tracked in self.jobs.values() if self.increment_of(tracked)}
        judge.model, judge.possible, judge.counts = world, could_ever_run(world) & waiting, Counter()
        judge.checks_known_ends = False  # It does not know how long a job has waited.
        return judge

    def fitting(self):
        """The jobs whose next increment is admitted, and fits in resources that are free and in no hold."""
        held = [place for places in self.holds.values() for place in places]
        room = Occupancy(self.model, map(self.replica, [*self.attempts.values(), *held]))
        waiting = (it for it in self.jobs.values() if not self.attempts_in("stopping", of=it))
        return [it.name for it in waiting if can_start(room, self.remaining(it), self.increment_of(it))]

    def could_start(self):
        """The jobs that could start an increment if nothing ran."""
        empty = Occupancy(self.model, (), ignores_reservations=True)
        jobs = (self.remaining(it) for it in self.jobs.values() if not (it.is_closed or it.is_gated))
        return [job.name for job in jobs if can_start(empty, job, job.minimum)]

    def _depth(self, queue):
        return 1 + self._depth(self.queues[queue["parent"]]) if "parent" in queue else 0


def can_start(room, job, increment):
    return increment and room.count(job, increment) == increment and room.can_place([job] * increment)
