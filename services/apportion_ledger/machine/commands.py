"""The commands. Each is checked whole before it changes anything. `jobs/` has the parts that concern only jobs."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self, TypeVar

from msgspec import Raw

from apportion import cluster, mistakes
from apportion.callers import OWNER, Caller
from apportion.errors import BadInputError
from apportion.messages import Apply, Effect, Rerun, Selection
from apportion.views import moment
from apportion.words import some
from apportion_engine import Gates, JobRecord, Request
from apportion_ledger.machine.batch import BatchBuilder, EventData
from apportion_ledger.machine.catalog import Catalog, Definitions
from apportion_ledger.machine.hooks import Hooks
from apportion_ledger.machine.job_moves import planned_moves, with_moves
from apportion_ledger.machine.jobs.creation import Creator
from apportion_ledger.machine.jobs.intake import Intake, Submission
from apportion_ledger.machine.jobs.known import KnownJobs
from apportion_ledger.machine.jobs.reruns import Reruns
from apportion_ledger.machine.jobs.updates import Updates
from apportion_ledger.machine.node_assignments import NodeAssignments
from apportion_ledger.machine.receipts import Answer, AnyResult, PlainResult
from apportion_ledger.machine.reservations import Reservations
from apportion_ledger.machine.rows import KeyRow

Given = TypeVar("Given", bound=Selection)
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

    Before each batch, the commit loop looks up those that the batch needs, and puts them in `known` and `keys`.
    """

    def __init__(
        self,
        builder: BatchBuilder,
        catalog: Catalog,
        reservations: Reservations,
        gates: Gates,
        nodes: NodeAssignments,
        hooks: Hooks,
    ) -> None:
        self._builder, self._catalog, self._reservations, self._hooks = builder, catalog, reservations, hooks
        self.max_jobs = MAX_JOBS
        self.known = KnownJobs(builder, catalog)
        self.keys: dict[str, KeyRow] = {}
        self.updates = Updates(builder, catalog, self.known, gates, nodes)
        self._gates, self._creator = gates, Creator(builder, catalog, self.known, gates)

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

    def apply(
        self, edits: Edits, submissions: Sequence[Submission], caller: Caller = OWNER, *, replaces: bool = False
    ) -> Sequence[AnyResult]:
        definitions, reserved, moves, records = self._check(edits, submissions, caller, replaces)
        for old, new in moves.items():
            self._move_jobs(old, new)
        edited = with_moves(self._catalog.edit(definitions, edits.shards, edits.queues), moves)
        edited += self._reservations.edit(edits.reservations, reserved)
        return self._recorded(caller, [*edited, *self._creator.submit(submissions, records, caller)])

    def preview(
        self, edits: Edits, submissions: Sequence[Submission], caller: Caller = OWNER, *, replaces: bool = False
    ) -> Sequence[AnyResult]:
        """What `apply` would return or raise. Changes nothing."""
        _, reserved, moves, _ = self._check(edits, submissions, caller, replaces)
        names, known = (each.added.name for each in submissions), self.known.by_name
        effect: Effect = "replaced" if replaces else "unchanged"
        jobs = [PlainResult("job", it, effect if it in known else "created") for it in names]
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
        return [*found.warnings(), *self._cancelled_at_once(it.added.name for it in submissions if it.dependencies)]

    def _check(self, edits: Edits, submissions: Sequence[Submission], caller: Caller, replaces: bool) -> _Checked:
        """Raises BadInputError unless all of it can be applied."""
        self._advance()
        if (edits.shards or edits.queues or edits.move_jobs_to) and caller.role != "admin":
            raise caller.refusal("change shards or queues; apply a file that has only jobs")
        if edits.reservations and caller.role != "admin":
            raise caller.refusal("change reservations; apply a file that has only jobs")
        for queue in dict.fromkeys(each.added.queue for each in submissions):
            caller.require_queue(self._catalog.lineage(queue), f"submit to queue {queue!r}")
        definitions = self._catalog.with_edits(edits.shards, edits.queues)
        moves = planned_moves(self._catalog, definitions, edits.move_jobs_to)
        reserved = self._reservations.with_edits(edits.reservations, edits.planned_nodes, definitions.queues)
        records = Intake(caller, self._catalog, definitions, moves).records(submissions, self.known, replaces=replaces)
        self._require_room(sum(it.size for it in submissions if it.added.name in records))
        return _Checked(definitions, reserved, moves, records)

    def change(self, act: Callable[[Given, Caller], Answer], given: Given, caller: Caller = OWNER) -> Answer:
        """`act` is a method of `updates`."""
        self._advance()
        answer = act(given, caller)
        self._recorded(caller, answer.results)
        return answer

    def rerun(self, given: Rerun, caller: Caller = OWNER) -> Answer:
        self._advance()
        reruns = Reruns(given, caller, self._catalog, self.known, self._gates)
        self._require_room(len(reruns.jobs))
        results, warnings = reruns.carry_out(self._creator)
        return Answer(self._recorded(caller, results), [*warnings, *self._cancelled_at_once(given.jobs)])

    def delete(
        self,
        job_names: Iterable[str],
        queue_names: Iterable[str],
        reservation_names: Iterable[str] = (),
        caller: Caller = OWNER,
    ) -> Sequence[AnyResult]:
        """A pending job is cancelled first. An array goes whole."""
        self._advance()
        jobs, queues = self.known.require(job_names, caller, "delete"), dict.fromkeys(queue_names)
        for name, it in jobs.items():
            if it.array_name and it.array_name not in jobs:
                raise BadInputError(f"job {name!r} is part of the array {it.array_name!r}, which is only deleted whole")
        members = self.known.require((it for name in jobs for it in self.known.members(name)), caller, "delete")
        rows = jobs | members
        reservations = dict.fromkeys(reservation_names)
        if (queues or reservations) and caller.role != "admin":
            raise caller.refusal(f"delete {'queues' if queues else 'reservations'}")
        live = [found for stored in rows.values() if (found := self._catalog.find(stored.queue, stored.id))]
        for applier, job in live:
            if job.active or job in applier.state.stopping:
                raise BadInputError(
                    f"job {job.name!r} is running or about to start; cancel it, and delete it once it has ended"
                )
        definitions = self._catalog.without(queues, {job.id for _, job in live})
        self._reservations.require_deletable(reservations, queues)
        for applier, job in live:
            self.updates.cancel_one(applier, job, caller)
        self._advance()
        for name in rows:
            self.known.forget(name)
        for name, stored in jobs.items():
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
        self._advance()
        return results

    def _advance(self) -> None:
        """Before a command, for the jobs that have ended in this batch. After it, so that no plan passes a new gate."""
        self._gates.advance(self._builder.now_ms)

    def _require_room(self, new: int) -> None:
        live = sum(len(applier.state.jobs) for applier in self._catalog.appliers.values())
        if new and new + live > self.max_jobs:
            raise FullError(
                f"the cluster has {live:,} jobs that have not ended, and {new:,} more would exceed its limit of "
                f"{self.max_jobs:,}; submit them later"
            )

    def _cancelled_at_once(self, names: Iterable[str]) -> list[str]:
        """A warning if some of these jobs, which were just added, can never start."""
        new = ((name, self.known.by_name.get(name)) for name in names)
        endings = ((name, self.known.ending(it)) for name, it in new if it and it.id in self._builder.batch.new_jobs)
        doomed = [(name, it.reason) for name, it in endings if it and it.reason]
        likewise = f"; likewise {some([name for name, _ in doomed[1:]])}" if doomed[1:] else ""
        return [f"job {name} is cancelled at once: {reason}{likewise}" for name, reason in doomed[:1]]

    def _move_jobs(self, old: str, new: str) -> None:
        """Later commands of this batch must find them in their new queue."""
        self._catalog.move_jobs(old, new)
        moved, known = self._builder.batch.moved_jobs, self.known.by_name
        arrays = filter(None, map(self._gates.array_of, [job for job, queue in moved.items() if queue == new]))
        moved |= {array.id: new for array in arrays}
        known |= {name: it._replace(queue=moved[it.id]) for name, it in known.items() if it.id in moved}
