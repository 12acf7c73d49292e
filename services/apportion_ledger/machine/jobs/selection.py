"""Which live jobs a command means, by their names, by patterns, or by their queues and users."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from apportion.callers import Caller
from apportion.errors import NotFoundError, did_you_mean
from apportion.jobs import patterns
from apportion.messages import Selection
from apportion_engine import Applier, Gates, Job, edits
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.jobs.known import KnownJobs

Live = tuple[Applier, Job]


class Target(NamedTuple):
    """A job or a whole array, which gets one result. `live` is empty if it has ended, or if a filter leaves it out.

    Unless it `is_exact`, which a job is if the command gave its own name, what cannot be done to it is skipped.
    """

    name: str
    live: list[Live]
    is_exact: bool = False


class Selector:
    def __init__(self, catalog: Catalog, known: KnownJobs, gates: Gates) -> None:
        self._catalog, self._known, self._gates = catalog, known, gates

    def targets(self, given: Selection, caller: Caller, verb: str) -> list[Target]:
        """Raises BadInputError for a name that the caller may not change. Patterns and filters pass over such jobs.

        No job is in two targets, even if the command names both a member and its array.
        """
        for queue in given.queues:
            if queue not in (queues := self._catalog.definitions.queues):
                raise NotFoundError(f"unknown queue {queue!r}{did_you_mean(queue, queues)}")
            caller.require_queue(self._catalog.lineage(queue), f"{verb} the jobs of queue {queue!r}")
        (names, wanted), passes = patterns.split(given.jobs), self._filter(given)
        stored = self._known.require(names, caller, verb)
        targets = [self._named(name, passes) for name, it in stored.items() if it.array_name not in stored]
        members = (job for it in targets if not it.is_exact for _, job in it.live)
        self._known.require_rights(((it.name, it.queue.name, it.record.user) for it in members), caller, verb)
        if wanted or (not names and (given.queues or given.users)):
            named = {job for it in targets for _, job in it.live}
            found = (it for it in self._matching(wanted, caller) if passes(it) and it[1] not in named)
            targets += self._grouped(found)
        return targets

    def _named(self, name: str, passes: Callable[[Live], bool]) -> Target:
        stored = self._known.by_name[name]
        if stored.array_size is None:
            found = self._catalog.find(stored.queue, stored.id)
            return Target(name, [found] if found and passes(found) else [], is_exact=True)
        members = self._gates.arrays[name].jobs if name in self._gates.arrays else {}
        return Target(name, list(filter(passes, ((members[id], members[id].state.jobs[id]) for id in sorted(members)))))

    def _filter(self, given: Selection) -> Callable[[Live], bool]:
        queues, users = set(given.queues), set(given.users)
        is_below = cache(lambda leaf: not queues or not queues.isdisjoint(self._catalog.lineage(leaf)))

        def passes(live: Live) -> bool:
            if given.state and edits.has_processes(*live) != (given.state == "running"):
                return False
            return is_below(live[1].queue.name) and (not users or live[1].record.user in users)

        return passes

    def _matching(self, wanted: list[str], caller: Caller) -> Iterator[Live]:
        matches = patterns.matcher(wanted or ["*"])
        array_matches = cache(matches)
        may_change = cache(lambda user, leaf: caller.may_change(user, self._catalog.lineage(leaf)))
        for applier in self._catalog.appliers.values():
            for job in applier.state.jobs.values():
                if may_change(job.record.user, job.queue.name):
                    array = self._gates.array_of(job.id)
                    if (array and array_matches(array.name)) or matches(job.name):
                        yield applier, job

    def _grouped(self, found: Iterator[Live]) -> Iterator[Target]:
        """An array is one target if all its live members are among them."""
        by_name = dict[str, list[Live]]()
        for live in sorted(found, key=lambda it: it[1].id):
            by_name.setdefault((self._gates.array_of(live[1].id) or live[1]).name, []).append(live)
        for name, jobs in by_name.items():
            if name in self._gates.arrays and len(jobs) == len(self._gates.arrays[name].jobs):
                yield Target(name, jobs)
            else:
                yield from (Target(it[1].name, [it]) for it in jobs)
