"""The gates of a cluster file's jobs. A job's id is its index in the file, and those of the arrays follow."""

from collections.abc import Iterable, Mapping
from itertools import count

from apportion.jobs.indices import parse_indices
from apportion.pipelines import dependencies
from apportion.pipelines.arrays import Expanded, Member, as_written
from apportion.queues import terms
from apportion.views import JobOutcome
from apportion_engine.applier.applier import Applier
from apportion_engine.applier.gates import Awaited, Gates, Unit
from apportion_engine.applier.observer import Ending, Observer
from apportion_engine.model.entities import Job
from apportion_engine.model.state import State


class FileGates(Gates):
    """It knows all units from the start, so a job may wait for one that arrives later."""

    def __init__(self, cluster: Expanded) -> None:
        super().__init__()
        self._specs, self._units = cluster.jobs, dict[str, Unit]()
        alone = [it for it in cluster.jobs if not (isinstance(it, Member) or it.running or it.succeeded)]
        waiting = {it.name: named for it in (*alone, *cluster.arrays) if (named := dependencies.of_job(it))}
        has_moved = any(member.queue for it in cluster.arrays if it.array for member in it.array.members)
        self.joins_shards = bool(waiting) or has_moved  # Whether an end in one shard may open a gate in another.
        if waiting or cluster.arrays:
            self._add_units(cluster, waiting)

    def arrive(self, applier: Applier, job: Job) -> None:
        """Call it for each job, once that is in the state."""
        spec = self._specs[job.id]
        if job.remaining:
            if unit := self._units.get(as_written(spec).name):
                self.join(unit, applier, (job.id,), may_start=bool(spec.running or spec.succeeded))
            if spec.paused:
                self.pause(applier, job, terms.user_of(spec))

    def _add_units(self, cluster: Expanded, waiting: Mapping[str, dependencies.Dependencies]) -> None:
        ids = {it.name: id for id, it in enumerate((*cluster.jobs, *cluster.arrays))}
        outcomes: dict[str, JobOutcome] = {it.name: "succeeded" for it in cluster.jobs if it.succeeded == it.replicas}
        for it in cluster.arrays:
            assert it.array
            self._units[it.name] = Unit(ids[it.name], it.name, len(parse_indices(it.array.indices)), it.array.parallel)
        for array, name, outcome in cluster.ended():
            outcomes[name] = outcome
            if outcome != "succeeded":
                self._units[array.name].unsuccessful[name] = Ending(outcome)
        live = {it.of.name for it in cluster.jobs if isinstance(it, Member) and it.name not in outcomes}
        outcomes |= {name: unit.ending().outcome for name, unit in self._units.items() if name not in live}
        self._units |= {name: Unit(ids[name], name) for name in waiting if name not in self._units}
        for name, unit in self._units.items():
            named = waiting.get(name, ())
            self.add(unit, [(Awaited(ids.get(it, -1), it, condition), outcomes.get(it)) for condition, it in named])


def close_gates(cluster: Expanded, states: Iterable[State]) -> list[tuple[Job, Ending]]:
    """Gate the jobs of states that have just been loaded. Returns those that can never start, which are gone."""
    if not any(it.paused or isinstance(it, Member) or dependencies.of_job(it) for it in cluster.jobs):
        return []
    gates, cancelled = FileGates(cluster), _Finished()
    for state in states:
        gates.watch(applier := Applier(state, count(), cancelled))
        for job in state.jobs.values():
            gates.arrive(applier, job)
    gates.advance(0)
    return cancelled.jobs


class _Finished(Observer):
    def __init__(self) -> None:
        self.jobs: list[tuple[Job, Ending]] = []

    def finished(self, job: Job, ending: Ending) -> None:
        self.jobs.append((job, ending))
