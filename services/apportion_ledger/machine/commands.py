"""Apply, submit, cancel and delete. Each is checked whole before it changes anything."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

from msgspec import Raw
from msgspec.structs import replace

from apportion import cluster, tree
from apportion.errors import BadInputError, NotFoundError
from apportion.messages import Effect, Receipt, Result
from apportion_engine import translate
from apportion_engine.changes import JobAdded
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.journal import EventData, Journal
from apportion_ledger.machine.rows import KeyRow, KnownJob, NewJobRow

_NOT_STORED = {"running", "succeeded", "arrival"}


class Submission(NamedTuple):
    """A job made ready outside the batch, since that needs nothing of the ledger's."""

    spec: bytes
    added: JobAdded

    @classmethod
    def of(cls, job: cluster.Job) -> Self:
        spec = job.model_dump_json(exclude_defaults=True, exclude=_NOT_STORED)
        return cls(spec.encode(), translate.job_added(job, 0))


class Commands:
    """Ended jobs and old answers stay in Postgres. Those that a batch names are put in `jobs` and `keys` before it."""

    def __init__(self, journal: Journal, catalog: Catalog) -> None:
        self._journal, self._catalog = journal, catalog
        self.jobs: dict[str, KnownJob] = {}
        self.keys: dict[str, KeyRow] = {}

    def once(self, key: str | None, fingerprint: str, command: Callable[[], list[Result]]) -> bytes:
        """The command's receipt: the first one, if its key has been seen before."""
        if key and (first := self.keys.get(key)):
            if first.fingerprint != fingerprint:
                raise BadInputError(f"the key {key!r} was used for a different command; give each command its own")
            return bytes(first.receipt)
        receipt = Receipt(results=command()).model_dump_json().encode()
        if key:
            self.keys[key] = KeyRow(key, fingerprint, Raw(receipt), self._journal.now_ms)
            self._journal.batch.keys.append(self.keys[key])
        return receipt

    def apply(
        self, shards: Sequence[cluster.Shard], queues: Sequence[cluster.Queue], submissions: Sequence[Submission]
    ) -> list[Result]:
        outline = self._catalog.with_edits(shards, queues)
        for spec, job in submissions:
            known = self.jobs.get(job.name)
            if known is None:
                tree.require_leaf(job.name, job.queue, outline.queues, outline.child_of)
            elif known.spec != spec and (field := _first_difference(known.spec, spec)):
                raise BadInputError(
                    f"job {job.name!r} already exists, and its {field} differs; choose another name, or first "
                    f"`apportion delete job {job.name}`"
                )
        return self._catalog.edit(outline, shards, queues) + [self._submit(each) for each in submissions]

    def cancel(self, names: Iterable[str]) -> list[Result]:
        results = []
        for name, known in self._require(names).items():
            effect: Effect = "unchanged"
            if found := self._catalog.find(known.queue, known.id):
                life, job = found
                if job not in life.endings:
                    life.cancel(job)
                    effect = "cancelled"
            results.append(Result(kind="job", name=name, effect=effect))
        return results

    def delete(self, job_names: Iterable[str], queue_names: Iterable[str]) -> list[Result]:
        """A job that only waits is cancelled first."""
        jobs, queues, batch = self._require(job_names), dict.fromkeys(queue_names), self._journal.batch
        live = [found for known in jobs.values() if (found := self._catalog.find(known.queue, known.id))]
        for life, job in live:
            if job.held or job in life.state.stopping:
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
        return [Result(kind="job", name=name, effect="deleted") for name in jobs] + [
            Result(kind="queue", name=name, effect="deleted") for name in queues
        ]

    def _submit(self, submission: Submission) -> Result:
        (spec, job), journal = submission, self._journal
        if job.name in self.jobs:
            return Result(kind="job", name=job.name, effect="unchanged")
        added = replace(job, id=next(journal), waiting_since_ms=journal.now_ms)
        self._catalog.lives[self._catalog.outline.shard_of[job.queue]].apply(added)
        self.jobs[job.name] = KnownJob(added.id, job.queue, spec)
        fixed = added.priority, added.preemptible, added.replicas, added.minimum, added.request, added.grace_ms
        row = NewJobRow(added.id, job.name, job.queue, Raw(spec), *fixed, added.retries, journal.now_ms)
        journal.batch.new_jobs[row.id] = row
        journal.emit("submitted", EventData(job.name, job.queue, f"Submitted to queue {job.queue}."))
        return Result(kind="job", name=job.name, effect="created")

    def _require(self, names: Iterable[str]) -> dict[str, KnownJob]:
        try:
            return {name: self.jobs[name] for name in names}
        except KeyError as error:
            raise NotFoundError(f"unknown job {error.args[0]!r}") from None


def _first_difference(stored: bytes, given: bytes) -> str | None:
    """The field in which two specs differ in meaning, and not only in how they are written."""
    jobs = map(cluster.Job.model_validate_json, (stored, given))
    one, other = (job.model_dump() | {"minReplicas": job.minimum} for job in jobs)
    return next((field for field in one if one[field] != other[field]), None)
