"""What becomes of the jobs that a command names: whose they are, on what terms, and whether they exist already.

A job's spec is stored as it was submitted, and never changes. Its user, and the priority and time limit that its queue
or an update gave it, are in its record, and the queue that it has moved to is in its row. So a job is "unchanged" both
as its first file gives it and as a snapshot shows it.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple, Self

import msgspec
from msgspec.structs import replace

from apportion import cluster, mistakes
from apportion.callers import OWNER, Caller
from apportion.durations import optional_milliseconds, write_duration
from apportion.errors import BadInputError
from apportion.jobs.indices import Indices, split_name
from apportion.messages import JobSettings
from apportion.pipelines import arrays, dependencies
from apportion.pipelines.dependencies import Dependencies
from apportion.queues import terms, tree
from apportion_engine import JobRecord, changes, translate
from apportion_ledger.machine import redaction
from apportion_ledger.machine.catalog import Catalog, Definitions
from apportion_ledger.machine.jobs.known import KnownJobs
from apportion_ledger.machine.rows import StoredJob

_NOT_STORED: dict[str, Any] = dict.fromkeys({"running", "succeeded", "arrival", "accepted", "user", "paused"}, True) | {
    "array": {"ended", "failed", "members"}
}
_DEFAULTS: dict[str, Any] = {"priority": terms.DEFAULT_PRIORITY, "timeLimit": None, "user": OWNER.name}


class Submission(NamedTuple):
    """A job that has been checked and translated. That needs no state, so it is done before the batch."""

    spec: bytes
    added: changes.JobAdded
    mistakes: tuple[str, ...] = ()  # Those that can be told without knowing the nodes.
    user: str | None = None  # If it names one.
    priority: int | None = None  # The same.
    indices: Collection[int] = ()  # If it is an array.
    parallel: int | None = None
    dependencies: Dependencies = ()
    is_paused: bool = False

    @classmethod
    def of(cls, job: cluster.Job) -> Self:
        cluster.require_small(job)
        spec = job.model_dump_json(exclude_defaults=True, exclude=_NOT_STORED)
        indices, parallel = (Indices(job.array.indices), job.array.parallel) if job.array else ((), None)
        rest = job.user, terms.given_priority(job), indices, parallel, dependencies.of_job(job), job.paused
        return cls(spec.encode(), translate.job_added(job, 0), tuple(mistakes.in_job(job)), *rest)

    @property
    def size(self) -> int:
        return len(self.indices) or 1


class Intake:
    """Checks the jobs of one command, and changes nothing. `definitions` and `moves` are as its edits leave them."""

    def __init__(self, caller: Caller, catalog: Catalog, definitions: Definitions, moves: Mapping[str, str]) -> None:
        self._caller, self._catalog, self._definitions, self._moves = caller, catalog, definitions, moves
        self._keeps_the_tree = definitions is catalog.definitions or definitions.queues == catalog.definitions.queues
        self._changed: dict[object, tuple[str, JobRecord]] = {}

    @classmethod
    def of(cls, caller: Caller, catalog: Catalog) -> Self:
        """For a command that edits no queue."""
        return cls(caller, catalog, catalog.definitions, {})

    def records(
        self, submissions: Sequence[Submission], known: KnownJobs, *, replaces: bool = False
    ) -> dict[str, JobRecord]:
        """By name, for the jobs that do not exist yet, or replace one that has ended. Raises BadInputError."""
        definitions, records, arriving = self._definitions, dict[str, JobRecord](), Counter[tuple[str, str]]()
        alike: dict[object, JobRecord] = {}
        for each in submissions:
            job = each.added
            if stored := known.by_name.get(job.name):
                if stored.array_name:
                    raise BadInputError(arrays.name_is_taken(job.name, stored.array_name))
                if not replaces:
                    self._require_same(each, stored, known)
                    continue
                self._require_replaceable(job.name, each.user or self._caller.job_user, known)
            tree.require_leaf(job.name, job.queue, definitions.queues, definitions.child_of)
            if redaction.has_hidden_parts(each.spec):
                raise BadInputError(
                    f"job {job.name!r} is from a snapshot that hides its secrets; fill them in, or take the "
                    "snapshot with --show-env"
                )
            its_terms = definitions.terms_of[job.queue]
            key = job.record, each.user, each.priority, its_terms
            record = records[job.name] = alike.get(key) or alike.setdefault(key, self._record(each, its_terms))
            if its_terms.waiting:
                arriving[job.queue, record.user] += each.size
        self.require_room_to_wait(arriving)
        if tied := [it for it in submissions if (it.indices or it.dependencies) and it.added.name in records]:
            _require_sound_ties(tied, records, known)
        return records

    def changed(
        self, name: str, queue: str, record: JobRecord, given: JobSettings, *, is_new: bool = False
    ) -> tuple[str, JobRecord]:
        """The queue and the record of a job after `update` or `rerun`. Raises BadInputError.

        The terms apply to what changes, and to the rest only if the job `is_new` or moves. So a job that is above a
        maximum which came later can still have its other setting changed.
        """
        key = queue, record, given.queue, is_new
        if key not in self._changed:
            priority, limit_ms = given.priority, optional_milliseconds(given.time_limit)
            wanted = record.priority if priority is None else priority, limit_ms or record.time_limit_ms
            queue, is_new = given.queue or queue, is_new or given.queue not in (None, queue)
            tree.require_leaf(name, queue, self._definitions.queues, self._definitions.child_of)
            self._caller.require_queue(self._catalog.lineage(queue), f"submit to queue {queue!r}")
            its_terms = self._definitions.terms_of[queue]
            if cause := its_terms.refusal(*(wanted if is_new else (priority, limit_ms))):
                raise BadInputError(f"job {name!r}: {cause}; give it a lower one")
            priority, limit_ms = its_terms.settle(name, *wanted) if is_new else wanted
            self._changed[key] = queue, replace(record, priority=priority, time_limit_ms=limit_ms)
        return self._changed[key]

    def _require_replaceable(self, name: str, user: str, known: KnownJobs) -> None:
        """All the runs of a name have one user, who can then read the output of them all."""
        [stored] = known.require([name], self._caller, "replace").values()
        members = ((member, it.queue, it.record.user) for member, it in known.members(name).items())
        known.require_rights(members, self._caller, "replace")
        if not known.ending(stored):
            raise BadInputError(f"job {name!r} has not ended, so it is not replaced; first `apportion cancel {name}`")
        if user != stored.record.user:
            raise BadInputError(
                f"job {name!r} belongs to {stored.record.user}, so a job of {user} does not replace it; "
                "choose another name, or delete it"
            )

    def _record(self, given: Submission, its_terms: terms.Terms) -> JobRecord:
        job, caller = given.added, self._caller
        if given.user not in (None, caller.job_user) and caller.role != "admin":
            raise caller.refusal(f"submit job {job.name!r} as the user {given.user!r}; only an admin may name another")
        priority, limit_ms = its_terms.settle(job.name, given.priority, job.record.time_limit_ms)
        return replace(job.record, user=given.user or caller.job_user, priority=priority, time_limit_ms=limit_ms)

    def require_room_to_wait(self, arriving: Counter[tuple[str, str]]) -> None:
        """`arriving` counts the new jobs by leaf and user, less those that leave. They all wait at first."""
        below = Counter[tuple[str, str]]()
        for (leaf, user), count in arriving.items():
            below.update({(queue, user): count for queue in tree.lineage(self._definitions.queues, leaf)})
        for most, user in dict.fromkeys((self._definitions.terms_of[leaf].waiting, user) for leaf, user in arriving):
            if not most or below[most.queue, user] <= 0:
                continue
            waiting, new = self._waiting_below(most.queue, user), below[most.queue, user]
            if waiting + new > most.value:
                raise BadInputError(
                    f"too many waiting jobs: {terms.too_many_waiting(user, most)}, has {waiting:,}, and submits "
                    f"{new:,} more; submit fewer, or wait until some have started"
                )

    def _waiting_below(self, queue: str, user: str) -> int:
        """The engine counts by the tree as it is. If the command changes that, the leaves are added up here."""
        old, new = self._catalog.definitions, self._definitions
        if self._keeps_the_tree:
            return self._catalog.waiting_jobs(queue, user)
        leaves = (it for it in old.queues if it not in old.child_of)
        inside = (it for it in leaves if queue in tree.lineage(new.queues, self._moves.get(it, it)))
        return sum(self._catalog.waiting_jobs(leaf, user) for leaf in inside)

    def _require_same(self, given: Submission, stored: StoredJob, known: KnownJobs) -> None:
        """Either answer would let a caller test guesses at a command or a variable, so another's job is not compared.

        A shared credential compares all the jobs of its queues but those that run as a person.
        """
        name, user, caller = given.added.name, stored.record.user, self._caller
        is_own = user == caller.account if caller.account else stored.account is None
        if not caller.may_use(self._catalog.lineage(stored.queue)):
            raise BadInputError(f"job {name!r} already exists, and its queue differs; choose another name")
        if not is_own and caller.role != "admin":
            raise BadInputError(f"job {name!r} already exists, and belongs to {user}; choose another name")
        if stored.queue in self._moves and self._catalog.find(stored.queue, stored.id):
            stored = stored._replace(queue=self._moves[stored.queue])
        field = "user" if given.user not in (None, user) else _first_difference(stored, given.spec)
        if field and field != "user" and given.indices:  # A snapshot has the settings of most of the members.
            settings = {(it.queue, it.record) for it in known.members(name).values()}
            like_members = (stored._replace(queue=queue, record=record) for queue, record in settings)
            field = field if all(_first_difference(it, given.spec) for it in like_members) else None
        if field:
            raise BadInputError(
                f"job {name!r} already exists, and its {field} differs; choose another name, or once it has ended, "
                "give --replace"
            )


def settled_fields(record: JobRecord) -> dict[str, Any]:
    """What the ledger may have settled for a job, as a cluster file gives it. Defaults are left out."""
    fields = {"priority": record.priority, "timeLimit": written_limit(record), "user": record.user}
    return {name: value for name, value in fields.items() if value != _DEFAULTS[name]}


def written_limit(record: JobRecord) -> str | None:
    return write_duration(timedelta(milliseconds=record.time_limit_ms)) if record.time_limit_ms else None


def rebuilt_record(spec: str | bytes, old: JobRecord) -> JobRecord:
    """A record of the present version, for a job whose stored one is older.

    The job keeps its stored request. The defaults in a request may have changed since, and its running replicas were
    given their resources by the old ones. It also keeps what the ledger has settled, which its spec does not have.
    """
    nameless = msgspec.json.decode(spec) | settled_fields(old) | {"name": "-", "queue": "-"}
    return replace(_record_of(msgspec.json.encode(nameless)), request=old.request)


@lru_cache(maxsize=256)
def _record_of(spec: bytes) -> JobRecord:
    return JobRecord.of(cluster.Job.model_validate_json(spec))


def _require_sound_ties(tied: Sequence[Submission], new: Collection[str], known: KnownJobs) -> None:
    """No member of a new array has the name of another job, and what the new jobs wait for exists and is no cycle."""
    indices_of = {it.added.name: it.indices for it in tied if it.indices}

    def array_of(name: str) -> str | None:
        parts = split_name(name)
        return parts[0] if parts and parts[1] in indices_of.get(parts[0], ()) else None

    def unit_of(name: str) -> str | None:
        if stored := known.by_name.get(name):
            return array_of(name) if stored.array_name in new else stored.array_name or name
        return name if name in new else array_of(name)

    others = (name for name, it in known.by_name.items() if it.array_name is None)
    for name in (*new, *others) if indices_of else ():
        if array := array_of(name):
            raise BadInputError(arrays.name_is_taken(name, array))
    dependencies.require_sound({it.added.name: it.dependencies for it in tied}, unit_of)


def _first_difference(stored: StoredJob, spec: bytes) -> str | None:
    """The field in which two specs differ in meaning, and not only in how they are written."""
    if stored.spec == spec:
        return None
    jobs = map(cluster.Job.model_validate_json, (stored.spec, spec))
    first, given = (dict[str, Any](job.model_dump(), minReplicas=job.minimum) for job in jobs)
    given, now = redaction.filled_in(given, first), first | _DEFAULTS | settled_fields(stored.record)
    now["queue"] = stored.queue
    for field in dependencies.VERBS:  # A snapshot leaves out the jobs that have ended.
        now[field] = given[field] if set(given[field]) <= set(first[field]) else first[field]
    return next((field for field in first if given[field] not in (first[field], now[field])), None)
