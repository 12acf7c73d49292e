"""Apply, submit, cancel and delete. Each is checked whole before it changes anything."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

from msgspec import Raw
from msgspec.structs import replace

from apportion import cluster, mistakes
from apportion.callers import OWNER, Caller
from apportion.errors import BadInputError, NotFoundError
from apportion.messages import Apply, Effect
from apportion.views import moment
from apportion_engine import Applier, Job, JobRecord, Request
from apportion_ledger.machine.batch import BatchBuilder, EventData, TracedEvent
from apportion_ledger.machine.catalog import Catalog, Definitions
from apportion_ledger.machine.hooks import Hooks
from apportion_ledger.machine.job_moves import planned_moves, with_moves
from apportion_ledger.machine.new_jobs import Intake, Submission
from apportion_ledger.machine.receipts import AnyResult, PlainResult
from apportion_ledger.machine.reservations import Reservations
from apportion_ledger.machine.rows import KeyRow, NewJobRow, StoredJob

MAX_JOBS = 2_000_000
KEY_SEPARATOR = "\n"  # Between a caller's name and its key. A key cannot contain it.


class FullError(BadInputError):
    """The cluster has too many live jobs. The same command may succeed once some have ended."""


class Edits(NamedTuple):
    """What only an admin may apply."""

    shards: Sequence[cluster.Shard] = ()
    queues: Sequence[cluster.Queue] = ()
    reservations: Sequence[cluster.Reservation] = ()
    planned_nodes: Sequence[cluster.Node] = ()
    move_jobs_to: Sequence[str] = ()

    @classmethod
    def of(cls, command: Apply) -> Self:
        """Past usage is measured, and cannot be set."""
        queues = [
            it if it.used_gpu_hours is None else it.model_copy(update={"used_gpu_hours": None}) for it in command.queues
        ]
        return cls(command.shards, queues, command.reservations, command.planned_nodes, command.move_jobs_to)

    def encoded(self) -> list[bytes]:
        specs = *self.shards, *self.queues, *self.reservations, *self.planned_nodes
        return [*(it.to_json().encode() for it in specs), *(name.encode() for name in self.move_jobs_to)]


class _Checked(NamedTuple):
    """What a command defines, as it will be, the leaves whose jobs it moves, and its new jobs' records by name."""

    definitions: Definitions
    reservations: dict[str, cluster.Reservation]
    moves: dict[str, str]
    records: dict[str, JobRecord]


class Commands:
    """Job names and the receipts of keyed commands are kept only in Postgres.

    Before each batch, the commit loop looks up those that the batch names, and puts them in `jobs` and `keys`.
    """

    def __init__(self, builder: BatchBuilder, catalog: Catalog, reservations: Reservations, hooks: Hooks) -> None:
        self._builder, self._catalog, self._reservations, self._hooks = builder, catalog, reservations, hooks
        self.max_jobs = MAX_JOBS
        self.jobs: dict[str, StoredJob] = {}
        self.keys: dict[str, KeyRow] = {}
        self.cancelled_by: dict[int, str] = {}  # For each cancelled job that has not ended yet.
        self._deleted_specs: dict[int, bytes] | None = None

    @contextmanager
    def keeping_deleted_specs(self) -> Iterator[dict[int, bytes]]:
        """The specs, by id, of the jobs that are deleted inside this block. Only one such block may be open."""
        self._deleted_specs = {}
        try:
            yield self._deleted_specs
        finally:
            self._deleted_specs = None

    def once(self, key: str | None, fingerprint: str, command: Callable[[], bytes]) -> bytes:
        """Run the command and return its receipt. If its key has been used before, only return the first receipt."""
        if key and (first := self.keys.get(key)):
            if first.fingerprint != fingerprint:
                given = key.rpartition(KEY_SEPARATOR)[2]
                raise BadInputError(f"the key {given!r} was used for a different command; give each command its own")
            return bytes(first.receipt)
        self._hooks.command_begins(key)
        receipt = command()
        self._hooks.command_accepted()
        if key:
            self.keys[key] = KeyRow(key, fingerprint, Raw(receipt), self._builder.now_ms)
            self._builder.batch.keys.append(self.keys[key])
        return receipt

    def apply(self, edits: Edits, submissions: Sequence[Submission], caller: Caller = OWNER) -> Sequence[AnyResult]:
        definitions, reserved, moves, records = self._check(edits, submissions, caller)
        for old, new in moves.items():
            self._move_jobs(old, new)
        edited = with_moves(self._catalog.edit(definitions, edits.shards, edits.queues), moves)
        edited += self._reservations.edit(edits.reservations, reserved)
        jobs = (self._submit(each, records.get(each.added.name), caller) for each in submissions)
        return self._recorded(caller, [*edited, *jobs])

    def preview(self, edits: Edits, submissions: Sequence[Submission], caller: Caller = OWNER) -> Sequence[AnyResult]:
        """What `apply` would return or raise. Changes nothing."""
        _, reserved, moves, _ = self._check(edits, submissions, caller)
        names = (each.added.name for each in submissions)
        jobs = [PlainResult("job", it, "unchanged" if it in self.jobs else "created") for it in names]
        reservations = self._reservations.results_of(edits.reservations, reserved)
        return [*with_moves(self._catalog.results_of(edits.shards, edits.queues), moves), *reservations, *jobs]

    def warnings(self, edits: Edits, submissions: Sequence[Submission]) -> list[str]:
        """For a command that `apply` or `preview` has accepted."""
        found, offered = mistakes.Collector(), self._catalog.offered
        queues = self._catalog.definitions.queues
        if edited := {queue.name: queue for queue in edits.queues}:
            queues = queues | edited
            for name, cause in mistakes.in_queues(edited, queues, offered):
                found.add("queue", name, [cause])
        if edits.reservations:
            coverage, now = self._reservations.coverage(edits.planned_nodes), moment(self._builder.now_ms)
            for it in edits.reservations:
                found.add("reservation", it.name, mistakes.in_reservation(it, coverage, queues, offered, now))
        of_request: dict[Request, tuple[str, ...]] = {}
        for each in submissions:
            request = each.added.record.request
            if (causes := of_request.get(request)) is None:
                selectors = request.require + request.prefer
                causes = of_request[request] = tuple(mistakes.in_request(request.amounts, selectors, offered))
            if causes or each.mistakes:
                found.add("job", each.added.name, causes + each.mistakes)
        return found.warnings()

    def _check(self, edits: Edits, submissions: Sequence[Submission], caller: Caller) -> _Checked:
        """Raises BadInputError unless all of it can be applied."""
        if (edits.shards or edits.queues or edits.move_jobs_to) and caller.role != "admin":
            raise caller.refusal("change shards or queues; apply a file that has only jobs")
        if edits.reservations and caller.role != "admin":
            raise caller.refusal("change reservations; apply a file that has only jobs")
        for queue in dict.fromkeys(each.added.queue for each in submissions):
            caller.require_queue(self._catalog.lineage(queue), f"submit to queue {queue!r}")
        definitions = self._catalog.with_edits(edits.shards, edits.queues)
        moves = planned_moves(self._catalog, definitions, edits.move_jobs_to)
        reserved = self._reservations.with_edits(edits.reservations, edits.planned_nodes, definitions.queues)
        records = Intake(caller, self._catalog, definitions, moves).records(submissions, self.jobs)
        new, live = len(records), sum(len(applier.state.jobs) for applier in self._catalog.appliers.values())
        if new and new + live > self.max_jobs:
            raise FullError(
                f"the cluster has {live:,} jobs that have not ended, and {new:,} more would exceed its limit of "
                f"{self.max_jobs:,}; submit them later"
            )
        return _Checked(definitions, reserved, moves, records)

    def cancel(self, names: Iterable[str], caller: Caller = OWNER) -> Sequence[AnyResult]:
        results = []
        for name, stored in self._require_jobs(names, caller, "cancel").items():
            found = self._catalog.find(stored.queue, stored.id)
            effect: Effect = "cancelled" if found and self._cancel(*found, caller) else "unchanged"
            results.append(PlainResult("job", name, effect))
        return self._recorded(caller, results)

    def delete(
        self,
        job_names: Iterable[str],
        queue_names: Iterable[str],
        reservation_names: Iterable[str] = (),
        caller: Caller = OWNER,
    ) -> Sequence[AnyResult]:
        """A pending job is cancelled first."""
        jobs, queues, batch = (
            self._require_jobs(job_names, caller, "delete"),
            dict.fromkeys(queue_names),
            self._builder.batch,
        )
        reservations = dict.fromkeys(reservation_names)
        if (queues or reservations) and caller.role != "admin":
            raise caller.refusal(f"delete {'queues' if queues else 'reservations'}")
        live = [found for stored in jobs.values() if (found := self._catalog.find(stored.queue, stored.id))]
        for applier, job in live:
            if job.active or job in applier.state.stopping:
                raise BadInputError(
                    f"job {job.name!r} is running or about to start; cancel it, and delete it once it has ended"
                )
        definitions = self._catalog.without(queues, {job.id for _, job in live})
        self._reservations.require_deletable(reservations, queues)
        for applier, job in live:
            self._cancel(applier, job, caller)
        for name, stored in jobs.items():
            del self.jobs[name]
            if self._deleted_specs is not None:
                self._deleted_specs[stored.id] = stored.spec
            if not batch.new_jobs.pop(stored.id, None):
                batch.deleted_jobs.append(stored.id)
            self._builder.emit(
                "deleted", EventData(name, stored.queue, "Deleted; its name is free again.", stored.record.user)
            )
        self._reservations.delete(reservations)
        self._catalog.delete(definitions, queues)
        gone = [PlainResult("job", name, "deleted") for name in jobs]
        gone += [PlainResult("reservation", name, "deleted") for name in reservations]
        return self._recorded(caller, gone + [PlainResult("queue", name, "deleted") for name in queues])

    def _recorded(self, caller: Caller, results: Sequence[AnyResult]) -> Sequence[AnyResult]:
        self._builder.record_actions(caller.name, results)
        return results

    def _move_jobs(self, old: str, new: str) -> None:
        """Later commands of this batch must find them in their new queue."""
        self._catalog.move_jobs(old, new)
        moved = self._builder.batch.moved_jobs
        self.jobs |= {name: it._replace(queue=moved[it.id]) for name, it in self.jobs.items() if it.id in moved}

    def _cancel(self, applier: Applier, job: Job, caller: Caller) -> bool:
        """False if the job is closed already."""
        if is_open := job not in applier.endings:
            self.cancelled_by[job.id] = caller.job_user
            applier.cancel(job)
        return is_open

    def _submit(self, submission: Submission, record: JobRecord | None, caller: Caller) -> PlainResult:
        """Without a record, the job exists already."""
        spec, job, builder = submission.spec, submission.added, self._builder
        if record is None:
            return PlainResult("job", job.name, "unchanged")
        added = replace(job, id=next(builder), record=record, waiting_since_ms=builder.now_ms)
        self._catalog.appliers[self._catalog.definitions.shard_of[job.queue]].apply(added)
        # A job that an admin gives to another user runs as neither of them.
        account = caller.account if caller.account == record.user else None
        self.jobs[job.name] = StoredJob(added.id, job.queue, spec, record, account)
        whose = record.user, None if caller is OWNER else caller.name, account
        row = NewJobRow(added.id, job.name, job.queue, Raw(spec), record, builder.now_ms, *whose)
        builder.batch.new_jobs[row.id] = row
        data = EventData(job.name, job.queue, f"Submitted to queue {job.queue}.", record.user)
        builder.emit_traced(TracedEvent("submitted", data, row.id))
        return PlainResult("job", job.name, "created")

    def _require_jobs(self, names: Iterable[str], caller: Caller, verb: str) -> dict[str, StoredJob]:
        try:
            jobs = {name: self.jobs[name] for name in names}
        except KeyError as error:
            raise NotFoundError(f"unknown job {error.args[0]!r}") from None
        for (queue, user), name in {(it.queue, it.record.user): name for name, it in jobs.items()}.items():
            lineage = list(self._catalog.lineage(queue))
            caller.require_queue(lineage, f"{verb} the jobs of queue {queue!r}")
            caller.require_job(user, lineage, f"{verb} job {name!r}")
        return jobs
