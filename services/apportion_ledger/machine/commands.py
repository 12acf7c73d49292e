"""Apply, submit, cancel and delete. Each is checked whole before it changes anything."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

from msgspec import Raw
from msgspec.structs import replace

from apportion import cluster, tree
from apportion.callers import OWNER, Caller
from apportion.errors import BadInputError, NotFoundError
from apportion.messages import Effect, Receipt, Result
from apportion_engine import changes, translate
from apportion_ledger.machine import redaction
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.journal import EventData, Journal, Step
from apportion_ledger.machine.rows import KeyRow, KnownJob, NewJobRow

MOST_JOBS = 2_000_000
KEY_OF = "\n"  # Between a caller and its key, which can hold none.
_NOT_STORED = {"running", "succeeded", "arrival"}


class FullError(BadInputError):
    """The same command may be taken once jobs have ended."""


class Submission(NamedTuple):
    """A job made ready outside the batch, since that needs nothing of the ledger's."""

    spec: bytes
    added: changes.JobAdded

    @classmethod
    def of(cls, job: cluster.Job) -> Self:
        cluster.require_small(job)
        spec = job.model_dump_json(exclude_defaults=True, exclude=_NOT_STORED)
        return cls(spec.encode(), translate.job_added(job, 0))


class Commands:
    """Ended jobs and old answers stay in Postgres. Those that a batch names are put in `jobs` and `keys` before it."""

    def __init__(self, journal: Journal, catalog: Catalog) -> None:
        self._journal, self._catalog = journal, catalog
        self.most_jobs = MOST_JOBS
        self.jobs: dict[str, KnownJob] = {}
        self.keys: dict[str, KeyRow] = {}

    def once(self, key: str | None, fingerprint: str, command: Callable[[], list[Result]]) -> bytes:
        """The command's receipt: the first one, if its key has been seen before."""
        if key and (first := self.keys.get(key)):
            if first.fingerprint != fingerprint:
                given = key.rpartition(KEY_OF)[2]
                raise BadInputError(f"the key {given!r} was used for a different command; give each command its own")
            return bytes(first.receipt)
        receipt = Receipt(results=command()).model_dump_json().encode()
        if key:
            self.keys[key] = KeyRow(key, fingerprint, Raw(receipt), self._journal.now_ms)
            self._journal.batch.keys.append(self.keys[key])
        return receipt

    def apply(
        self,
        shards: Sequence[cluster.Shard],
        queues: Sequence[cluster.Queue],
        submissions: Sequence[Submission],
        caller: Caller = OWNER,
    ) -> list[Result]:
        if (shards or queues) and caller.role != "admin":
            raise caller.refusal("change shards or queues; apply a file that has only jobs")
        for queue in dict.fromkeys(job.queue for _, job in submissions):
            caller.require_queue(self._catalog.lineage(queue), f"submit to queue {queue!r}")
        outline, new = self._catalog.with_edits(shards, queues), 0
        for spec, job in submissions:
            known = self.jobs.get(job.name)
            if known is None:
                new += 1
                tree.require_leaf(job.name, job.queue, outline.queues, outline.child_of)
                if redaction.has_hidden_parts(spec):
                    raise BadInputError(
                        f"job {job.name!r} is from a snapshot that hides its secrets; fill them in, or take the "
                        "snapshot with --show-env"
                    )
            elif known.spec != spec and (
                field := "queue" if known.queue != job.queue else _first_difference(known.spec, spec)
            ):
                raise BadInputError(
                    f"job {job.name!r} already exists, and its {field} differs; choose another name, or first "
                    f"`apportion delete job {job.name}`"
                )
        if new and new + (live := sum(len(life.state.jobs) for life in self._catalog.lives.values())) > self.most_jobs:
            raise FullError(
                f"the cluster has {live:,} jobs that have not ended, and {new:,} more would pass its limit of "
                f"{self.most_jobs:,}; submit them later"
            )
        edits, by = self._catalog.edit(outline, shards, queues), None if caller is OWNER else caller.name
        return self._done(caller, edits + [self._submit(each, by) for each in submissions])

    def cancel(self, names: Iterable[str], caller: Caller = OWNER) -> list[Result]:
        results = []
        for name, known in self._require(names, caller, "cancel").items():
            effect: Effect = "unchanged"
            if found := self._catalog.find(known.queue, known.id):
                life, job = found
                if job not in life.endings:
                    life.cancel(job)
                    effect = "cancelled"
            results.append(Result(kind="job", name=name, effect=effect))
        return self._done(caller, results)

    def delete(self, job_names: Iterable[str], queue_names: Iterable[str], caller: Caller = OWNER) -> list[Result]:
        """A job that only waits is cancelled first."""
        jobs, queues, batch = (
            self._require(job_names, caller, "delete"),
            dict.fromkeys(queue_names),
            self._journal.batch,
        )
        if queues and caller.role != "admin":
            raise caller.refusal("delete queues")
        live = [found for known in jobs.values() if (found := self._catalog.find(known.queue, known.id))]
        for life, job in live:
            if job.active or job in life.state.stopping:
                raise BadInputError(
                    f"job {job.name!r} runs or has room reserved; cancel it, and delete it once it has ended"
                )
        outline = self._catalog.without(queues, {job.id for _, job in live})
        for life, job in live:
            life.cancel(job)
        for name, known in jobs.items():
            del self.jobs[name]
            if not batch.new_jobs.pop(known.id, None):
                batch.deleted_jobs.append(known.id)
            self._journal.emit("deleted", EventData(name, known.queue, "Deleted; its name is free again."))
        self._catalog.delete(outline, queues)
        gone = [Result(kind="job", name=name, effect="deleted") for name in jobs]
        return self._done(caller, gone + [Result(kind="queue", name=name, effect="deleted") for name in queues])

    def _done(self, caller: Caller, results: list[Result]) -> list[Result]:
        self._journal.record(caller.name, results)
        return results

    def _submit(self, submission: Submission, by: str | None) -> Result:
        (spec, job), journal = submission, self._journal
        if job.name in self.jobs:
            return Result(kind="job", name=job.name, effect="unchanged")
        added = replace(job, id=next(journal), waiting_since_ms=journal.now_ms)
        self._catalog.lives[self._catalog.outline.shard_of[job.queue]].apply(added)
        self.jobs[job.name] = KnownJob(added.id, job.queue, spec)
        it = added.record
        fixed = it.priority, it.preemptible, it.replicas, it.min_replicas, it.request, it.grace_ms
        row = NewJobRow(added.id, job.name, job.queue, Raw(spec), *fixed, it.retries, journal.now_ms, by)
        journal.batch.new_jobs[row.id] = row
        journal.step(Step("submitted", EventData(job.name, job.queue, f"Submitted to queue {job.queue}."), row.id))
        return Result(kind="job", name=job.name, effect="created")

    def _require(self, names: Iterable[str], caller: Caller, deed: str) -> dict[str, KnownJob]:
        try:
            jobs = {name: self.jobs[name] for name in names}
        except KeyError as error:
            raise NotFoundError(f"unknown job {error.args[0]!r}") from None
        for queue in dict.fromkeys(known.queue for known in jobs.values()):
            caller.require_queue(self._catalog.lineage(queue), f"{deed} the jobs of queue {queue!r}")
        return jobs


def _first_difference(stored: bytes, given: bytes) -> str | None:
    """The field in which two specs differ in meaning, and not only in how they are written."""
    jobs = map(cluster.Job.model_validate_json, (stored, given))
    one, other = (job.model_dump() | {"minReplicas": job.minimum} for job in jobs)
    other = redaction.filled_in(other, one)
    return next((field for field in one if one[field] != other[field]), None)
