"""What becomes of the jobs that a command names: whose they are, on what terms, and whether they exist already.

A job's spec is stored as it was submitted, and never changes. Its user, and the priority and time limit that its queue
gave it, are in its record, and the queue that it has moved to is in its row. So a job is "unchanged" both as its
first file gives it and as a snapshot shows it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from apportion import cluster, mistakes
from apportion.callers import OWNER, Caller
from apportion.durations import write_duration
from apportion.errors import BadInputError
from apportion.queues import terms, tree
from apportion_engine import JobRecord, changes, translate
from apportion_ledger.machine import redaction
from apportion_ledger.machine.catalog import Catalog, Definitions
from apportion_ledger.machine.rows import StoredJob

_NOT_STORED = {"running", "succeeded", "arrival", "accepted", "user"}
_DEFAULTS = {"priority": terms.DEFAULT_PRIORITY, "timeLimit": None, "user": OWNER.name}


class Submission(NamedTuple):
    """A job that has been checked and translated. That needs no state, so it is done before the batch."""

    spec: bytes
    added: changes.JobAdded
    mistakes: tuple[str, ...] = ()  # Those that can be told without knowing the nodes.
    user: str | None = None  # If it names one.
    priority: int | None = None  # The same.

    @classmethod
    def of(cls, job: cluster.Job) -> Self:
        cluster.require_small(job)
        spec = job.model_dump_json(exclude_defaults=True, exclude=_NOT_STORED)
        given = job.user, terms.given_priority(job)
        return cls(spec.encode(), translate.job_added(job, 0), tuple(mistakes.in_job(job)), *given)


class Intake:
    """Checks the jobs of one command, and changes nothing. `definitions` and `moves` are as its edits leave them."""

    def __init__(self, caller: Caller, catalog: Catalog, definitions: Definitions, moves: Mapping[str, str]) -> None:
        self._caller, self._catalog, self._definitions, self._moves = caller, catalog, definitions, moves
        self._keeps_the_tree = definitions is catalog.definitions or definitions.queues == catalog.definitions.queues

    def records(self, submissions: Sequence[Submission], stored_jobs: Mapping[str, StoredJob]) -> dict[str, JobRecord]:
        """By name, for the jobs that do not exist yet. Raises BadInputError."""
        definitions, records, arriving = self._definitions, dict[str, JobRecord](), Counter[tuple[str, str]]()
        alike: dict[object, JobRecord] = {}
        for each in submissions:
            job = each.added
            if stored := stored_jobs.get(job.name):
                self._require_same(each, stored)
                continue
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
                arriving[job.queue, record.user] += 1
        self._require_room_to_wait(arriving)
        return records

    def _record(self, given: Submission, its_terms: terms.Terms) -> JobRecord:
        job, caller = given.added, self._caller
        if given.user not in (None, caller.job_user) and caller.role != "admin":
            raise caller.refusal(f"submit job {job.name!r} as the user {given.user!r}; only an admin may name another")
        priority, limit_ms = its_terms.settle(job.name, given.priority, job.record.time_limit_ms)
        return replace(job.record, user=given.user or caller.job_user, priority=priority, time_limit_ms=limit_ms)

    def _require_room_to_wait(self, arriving: Counter[tuple[str, str]]) -> None:
        """`arriving` counts the new jobs by leaf and user. They all wait at first."""
        below = Counter[tuple[str, str]]()
        for (leaf, user), count in arriving.items():
            below.update({(queue, user): count for queue in tree.lineage(self._definitions.queues, leaf)})
        for most, user in dict.fromkeys((self._definitions.terms_of[leaf].waiting, user) for leaf, user in arriving):
            assert most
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

    def _require_same(self, given: Submission, stored: StoredJob) -> None:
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
        if field := "user" if given.user not in (None, user) else _first_difference(stored, given.spec):
            raise BadInputError(
                f"job {name!r} already exists, and its {field} differs; choose another name, or first "
                f"`apportion delete job {name}`"
            )


def settled_fields(record: JobRecord) -> dict[str, Any]:
    """What the ledger may have settled for a job, as a cluster file gives it. Defaults are left out."""
    limit = record.time_limit_ms and write_duration(timedelta(milliseconds=record.time_limit_ms))
    fields = {"priority": record.priority, "timeLimit": limit, "user": record.user}
    return {name: value for name, value in fields.items() if value != _DEFAULTS[name]}


def _first_difference(stored: StoredJob, spec: bytes) -> str | None:
    """The field in which two specs differ in meaning, and not only in how they are written."""
    if stored.spec == spec:
        return None
    jobs = map(cluster.Job.model_validate_json, (stored.spec, spec))
    first, given = (job.model_dump() | {"minReplicas": job.minimum} for job in jobs)
    given, now = redaction.filled_in(given, first), first | settled_fields(stored.record) | {"queue": stored.queue}
    return next((field for field in first if given[field] not in (first[field], now[field])), None)
