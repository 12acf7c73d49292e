"""Job names are kept only in Postgres. Before each batch, the commit loop looks up those that the batch needs."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from apportion.callers import Caller
from apportion.errors import NotFoundError
from apportion.jobs.indices import member_name, parse_indices
from apportion.pipelines.dependencies import Condition, Dependencies
from apportion_engine import Ending
from apportion_ledger.machine.batch import BatchBuilder
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.rows import StoredJob


class Needs(NamedTuple):
    """What a command needs to have looked up, besides the jobs that it names."""

    arrays: Collection[str] = ()  # For the arrays that it submits: the jobs whose names their members could have.
    members: Collection[str] = ()  # For those of these names that are arrays: all their members.
    reruns: Collection[str] = ()  # The same, and a member's whole array, and the jobs that any of those wait for.


class ArraySpec(msgspec.Struct):
    indices: str
    parallel: int | None = None


class Ties(msgspec.Struct, rename="camel"):
    """The part of a stored spec that ties a job to others."""

    array: ArraySpec | None = None
    after: list[str] = []
    after_any: list[str] = []
    after_failure: list[str] = []

    @property
    def dependencies(self) -> Dependencies:
        lists: dict[Condition, list[str]] = {
            "after": self.after,
            "afterAny": self.after_any,
            "afterFailure": self.after_failure,
        }
        return [(condition, name) for condition, names in lists.items() for name in dict.fromkeys(names)]


ties_of = msgspec.json.Decoder(Ties).decode


class KnownJobs:
    """Each command keeps `by_name` up to date for the later ones of its batch."""

    def __init__(self, builder: BatchBuilder, catalog: Catalog) -> None:
        self._builder, self._catalog = builder, catalog
        self.by_name: dict[str, StoredJob] = {}
        self._deleted_specs: dict[int, bytes] | None = None

    def require(self, names: Iterable[str], caller: Caller, verb: str) -> dict[str, StoredJob]:
        """Raises BadInputError unless they exist, and the caller may change them all."""
        try:
            jobs = {name: self.by_name[name] for name in names}
        except KeyError as error:
            raise NotFoundError(f"unknown job {error.args[0]!r}") from None
        judged = ((name, it.queue, it.record.user) for name, it in jobs.items() if not self._outlives_its_queue(it))
        self.require_rights(judged, caller, verb)
        return jobs

    def _outlives_its_queue(self, job: StoredJob) -> bool:
        """True of an array whose live members are all in other queues. The rights to those decide."""
        return job.array_size is not None and job.queue not in self._catalog.definitions.queues and not self.ending(job)

    def require_rights(self, jobs: Iterable[tuple[str, str, str]], caller: Caller, verb: str) -> None:
        """Each job is a name, a queue and a user."""
        for (queue, user), name in {(queue, user): name for name, queue, user in jobs}.items():
            lineage = list(self._catalog.lineage(queue))
            caller.require_queue(lineage, f"{verb} the jobs of queue {queue!r}")
            caller.require_job(user, lineage, f"{verb} job {name!r}")

    def ending(self, job: StoredJob) -> Ending | None:
        """None unless it has ended, if only in this batch."""
        end = self._builder.batch.job_ends.get(job.id)
        return Ending(end.outcome, end.exit_code, end.reason) if end and end.ended_ms is not None else job.ending

    def members(self, name: str) -> dict[str, StoredJob]:
        """Of an array that was looked up with them. Retention may have deleted some of an old one."""
        if self.by_name[name].array_size is None:
            return {}
        array = ties_of(self.by_name[name].spec).array
        assert array
        found = ((it, self.by_name.get(it)) for it in (member_name(name, at) for at in parse_indices(array.indices)))
        return {member: it for member, it in found if it and it.array_name == name}

    def forget(self, name: str) -> StoredJob:
        """Delete its row."""
        stored, batch = self.by_name.pop(name), self._builder.batch
        if self._deleted_specs is not None:
            self._deleted_specs[stored.id] = stored.spec
        if not batch.new_jobs.pop(stored.id, None):
            batch.deleted_jobs.append(stored.id)
        return stored

    @contextmanager
    def keeping_deleted_specs(self) -> Iterator[dict[int, bytes]]:
        """The specs, by id, of the jobs that are deleted inside this block. Only one such block may be open."""
        self._deleted_specs = {}
        try:
            yield self._deleted_specs
        finally:
            self._deleted_specs = None
