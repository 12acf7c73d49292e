"""The jobs, attempts and holds of a shard, as its log has made them."""

from copy import copy
from dataclasses import dataclass, field
from math import inf

from apportion_engine import changes
from tests.support.checker.occupancy import Occupancy
from tests.support.checker.shard_model import GPU, Footprint, Job, Replica


@dataclass(eq=False)
class LoggedJob:
    """`done` has the numbers of its replicas that have succeeded, and `attempts` the ids of all that it has had."""

    spec: dict
    waiting_since_ms: int
    done: set = field(default_factory=set)
    attempts: set = field(default_factory=set)

    @property
    def name(self):
        return self.spec["name"]


@dataclass(eq=False)
class Attempt:
    """Its phase is nominated, live, stopping or overdue. In a hold, it stands only for a place.

    `since_ms` is when it was launched or, until then, placed. `stop` is the entry that told it to stop.
    """

    id: int | None
    job: LoggedJob
    number: int | None
    node: str
    gpus: tuple
    footprint: Footprint
    phase: str = "nominated"
    since_ms: float = 0
    stop: changes.Stopping | None = None


@dataclass(eq=False)
class Hold:
    job: LoggedJob
    places: list
    start_ms: int | None
    lent_to: tuple


class History:
    """`model_of` gives a `ShardModel` with the present nodes, queues and reservations. `specs` has the jobs by name."""

    def __init__(self, model_of, specs, clock):
        self._model_of, self._specs, self.clock = model_of, specs, clock
        self.jobs, self.attempts, self.holds = {}, {}, {}
        self._source = None

    @property
    def model(self):
        """A copy of its own. Only `world` fills in what runs."""
        if (source := self._model_of()) is not self._source:
            self._source, self._model, self._modelled = source, copy(source), {}
        self._model.now = self.clock() / 1000
        return self._model

    def world(self):
        model = self.model
        model.running = list(map(self.replica, self.attempts_in("nominated", "live")))
        return model

    def apply(self, change):
        match change:
            case changes.JobAdded():
                self.add_job(change.id, change.name)
                if change.submitted_ms is not None:  # It comes from another queue.
                    self.jobs[change.id].waiting_since_ms = change.waiting_since_ms
                    self.jobs[change.id].done = set(change.succeeded)
            case changes.Gated(reason=None):
                for id in change.jobs:
                    self.jobs[id].waiting_since_ms = change.at_ms
            case changes.Restarted():
                self.jobs[change.job].done = set()
            case changes.JobRemoved():
                del self.jobs[change.job]
            case changes.Placed():
                pooled = change.resources.pool is not None
                attempt = self.add_attempt(change.id, change.job, change.replica, change.node, change.gpus, pooled)
                attempt.phase, attempt.since_ms = "nominated" if change.nominated else "live", change.at_ms
            case changes.Launched():
                attempt = self.attempts[change.allocation]
                attempt.phase, attempt.since_ms = "live", change.at_ms
            case changes.Stopping():
                attempt = self.attempts[change.allocation]
                attempt.phase, attempt.stop = "stopping", change
            case changes.Overdue():
                self.attempts[change.allocation].phase = "overdue"
            case changes.Released():
                attempt = self.attempts.pop(change.allocation)
                attempt.job.done |= {attempt.number} if change.succeeded else set()
                if attempt.phase != "nominated":
                    attempt.job.waiting_since_ms = change.at_ms
            case changes.HoldSet():
                job = self.jobs[change.job]
                places = [self.place(job, node, gpus, it.pool is not None) for node, gpus, it in change.placements]
                self.holds[job] = Hold(job, places, change.start_ms, change.lent_to)
            case changes.HoldLifted():
                self.holds.pop(self.jobs[change.job], None)

    def add_job(self, id, name):
        self.jobs[id] = LoggedJob(self._specs[name], self.clock())

    def add_attempt(self, id, job, number, node, gpus, pooled):
        attempt = self.attempts[id] = self.place(self.jobs[job], node, gpus, pooled)
        attempt.id, attempt.number = id, number
        attempt.job.attempts.add(id)
        return attempt

    def place(self, job, node, gpus, pooled):
        return Attempt(None, job, None, node, gpus, self.modelled(job).footprint_on(self.model.nodes[node], pooled))

    def modelled(self, logged):
        """The replicas that it has yet to run, as a job of the model."""
        model, spec = self.model, logged.spec
        if logged not in self._modelled:
            self._modelled[logged] = Job(spec, model.queues[spec["queue"]], model.nodes.values())
        job, replicas = self._modelled[logged], spec.get("replicas", 1)
        job.replicas = replicas - len(logged.done)
        job.minimum = max(spec.get("minReplicas", replicas) - len(logged.done), 1)
        return job

    def replica(self, attempt):
        """A GPU that its node has lost is left out."""
        node = self.model.nodes[attempt.node]
        gpus = tuple(device for device in attempt.gpus if device < node.size[GPU] // 1000)
        since = inf if attempt.phase == "nominated" else (attempt.since_ms - self.clock()) / 1000
        return Replica(self.modelled(attempt.job), attempt.number, node, gpus, attempt.footprint, since, attempt.id)

    def attempts_in(self, *phases, of=None):
        return [it for it in self.attempts.values() if it.phase in phases and of in (None, it.job)]

    def occupancy(self, attempts):
        return Occupancy(self.model, map(self.replica, attempts))

    def held_places(self, but_for=()):
        return [place for hold in self.holds.values() if hold.job not in but_for for place in hold.places]

    def has_lent(self, hold, job):
        return not job.attempts.isdisjoint(hold.lent_to)

    def grace_ms(self, job):
        return 1000 * self.modelled(job).grace

    def end_ms(self, attempt, since_ms=None):
        """When it has exited at the latest, if it is launched at `since_ms` or else at its own."""
        limit, since_ms = self.modelled(attempt.job).time_limit, attempt.since_ms if since_ms is None else since_ms
        return (
            inf if limit is None else (0 if since_ms == -inf else since_ms) + 1000 * limit + self.grace_ms(attempt.job)
        )
