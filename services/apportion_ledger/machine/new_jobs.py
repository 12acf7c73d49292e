"""What becomes of the jobs that a command names: whose they are, and whether they exist already.

A job's spec is stored as it was submitted, and never changes. What the ledger settles, such as its user, is in its
record. So a job is "unchanged" both as its first file gives it and as a snapshot shows it.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from apportion import cluster, mistakes, tree
from apportion.callers import OWNER, Caller
from apportion.durations import write_duration
from apportion.errors import BadInputError
from apportion_engine import JobRecord, changes, translate
from apportion_ledger.machine import redaction
from apportion_ledger.machine.catalog import Catalog, Definitions
from apportion_ledger.machine.rows import StoredJob

_NOT_STORED = {"running", "succeeded", "arrival", "user"}
_DEFAULTS = {"priority": cluster.Job.model_fields["priority"].default, "timeLimit": None, "user": OWNER.name}


class Submission(NamedTuple):
    """A job that has been checked and translated. That needs no state, so it is done before the batch."""

    spec: bytes
    added: changes.JobAdded
    mistakes: tuple[str, ...] = ()  # Those that can be told without knowing the nodes.
    user: str | None = None  # If it names one.

    @classmethod
    def of(cls, job: cluster.Job) -> Self:
        cluster.require_small(job)
        spec = job.model_dump_json(exclude_defaults=True, exclude=_NOT_STORED)
        return cls(spec.encode(), translate.job_added(job, 0), tuple(mistakes.in_job(job)), job.user)


def records_of_new(
    submissions: Sequence[Submission],
    caller: Caller,
    stored_jobs: Mapping[str, StoredJob],
    catalog: Catalog,
    definitions: Definitions,
) -> dict[str, JobRecord]:
    """By name, for the jobs that do not exist yet. Raises BadInputError unless those that exist are the same.

    `definitions` are the catalog's, with the command's own edits.
    """
    records: dict[str, JobRecord] = {}
    alike: dict[tuple[JobRecord, str], JobRecord] = {}
    for each in submissions:
        job = each.added
        if stored := stored_jobs.get(job.name):
            _require_same(each, stored, caller, catalog.lineage(stored.queue))
            continue
        if redaction.has_hidden_parts(each.spec):
            raise BadInputError(
                f"job {job.name!r} is from a snapshot that hides its secrets; fill them in, or take the "
                "snapshot with --show-env"
            )
        tree.require_leaf(job.name, job.queue, definitions.queues, definitions.child_of)
        key = job.record, _user_of(each, caller)
        records[job.name] = alike.get(key) or alike.setdefault(key, replace(job.record, user=key[1]))
    return records


def settled_fields(record: JobRecord) -> dict[str, Any]:
    """What the ledger may have settled for a job, as a cluster file gives it. Defaults are left out."""
    limit = record.time_limit_ms and write_duration(timedelta(milliseconds=record.time_limit_ms))
    fields = {"priority": record.priority, "timeLimit": limit, "user": record.user}
    return {name: value for name, value in fields.items() if value != _DEFAULTS[name]}


def _user_of(submission: Submission, caller: Caller) -> str:
    if submission.user not in (None, caller.job_user) and caller.role != "admin":
        name = submission.added.name
        raise caller.refusal(f"submit job {name!r} as the user {submission.user!r}; only an admin may name another")
    return submission.user or caller.job_user


def _require_same(given: Submission, stored: StoredJob, caller: Caller, lineage: Iterable[str]) -> None:
    """Either answer would let a caller test guesses at a command or a variable, so another's job is never compared.

    Shared credentials compare all the jobs of their queues but people's.
    """
    name, user = given.added.name, stored.record.user
    is_own = user == caller.account if caller.account else stored.account is None
    if not caller.may_use(lineage):
        raise BadInputError(f"job {name!r} already exists, and its queue differs; choose another name")
    if not is_own and caller.role != "admin":
        raise BadInputError(f"job {name!r} already exists, and belongs to {user}; choose another name")
    field = "user" if given.user not in (None, user) else _first_difference(stored, given.spec)
    if field:
        raise BadInputError(
            f"job {name!r} already exists, and its {field} differs; choose another name, or first "
            f"`apportion delete job {name}`"
        )


def _first_difference(stored: StoredJob, spec: bytes) -> str | None:
    """The field in which two specs differ in meaning, and not only in how they are written."""
    if stored.spec == spec:
        return None
    jobs = map(cluster.Job.model_validate_json, (stored.spec, spec))
    first, given = (job.model_dump() | {"minReplicas": job.minimum} for job in jobs)
    given, now = redaction.filled_in(given, first), first | settled_fields(stored.record) | {"queue": stored.queue}
    return next((field for field in first if given[field] not in (first[field], now[field])), None)
