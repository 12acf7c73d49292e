"""Update, pause, resume, requeue and cancel. Each is checked whole before it changes anything."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from apportion.callers import Caller
from apportion.errors import BadInputError, ForbiddenError
from apportion.events import EventKind
from apportion.messages import Difference, Effect, Result, Selection, Update
from apportion.words import some
from apportion_engine import NEVER, Applier, Gates, Job, JobRecord, edits
from apportion_ledger.machine.batch import BatchBuilder, EventData
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.jobs.intake import Intake, written_limit
from apportion_ledger.machine.jobs.known import KnownJobs
from apportion_ledger.machine.jobs.selection import Live, Selector, Target
from apportion_ledger.machine.node_assignments import NodeAssignments
from apportion_ledger.machine.receipts import Answer, AnyResult, PlainResult

_OLD_AGENT = "keeps its old time limit until its next attempt, since the agent of its node is too old to change it"
_RAISING = "only an admin or a lead may raise the time limit of a job that runs"


class _Edit(NamedTuple):
    applier: Applier
    job: Job
    queue: str
    record: JobRecord


class Updates:
    def __init__(
        self, builder: BatchBuilder, catalog: Catalog, known: KnownJobs, gates: Gates, nodes: NodeAssignments
    ) -> None:
        self._nodes = nodes
        self._builder, self._catalog, self._known, self._gates = builder, catalog, known, gates
        self._selector = Selector(catalog, known, gates)
        self.cancelled_by: dict[int, str] = {}  # For each cancelled job that has not ended yet.

    def cancel(self, given: Selection, caller: Caller) -> Answer:
        targets = self._selector.targets(given, caller, "cancel")
        return Answer([_done(it, "cancelled", lambda live: self.cancel_one(*live, caller)) for it in targets])

    def cancel_one(self, applier: Applier, job: Job, caller: Caller) -> bool:
        """False if the job is closed already."""
        if is_open := job not in applier.endings and job.id in applier.state.jobs:
            self.cancelled_by[job.id] = caller.job_user
            applier.cancel(job)
        return is_open

    def pause(self, given: Selection, caller: Caller) -> Answer:
        targets, by = self._open_targets(given, caller, "pause"), caller.job_user
        running = [live[1].name for it in targets for live in it.live if edits.has_processes(*live)]
        results = [_done(it, "paused", lambda live: self._gates.pause(*live, by)) for it in targets]
        self._emit(targets, results, "paused", f"Paused by {by}.")
        return Answer(
            results, _about(running, "is not stopped by a pause; `apportion requeue` stops it until `resume`")
        )

    def resume(self, given: Selection, caller: Caller) -> Answer:
        targets = self._open_targets(given, caller, "resume")
        for _, job in () if caller.role == "admin" or caller.is_lead else (live for it in targets for live in it.live):
            if (by := self._gates.paused_by.get(job.id)) not in (None, caller.job_user, job.record.user):
                raise ForbiddenError(f"not allowed: {by} has paused job {job.name!r}; ask them, a lead or an admin")
        results = [_done(it, "resumed", lambda live: self._gates.resume(*live)) for it in targets]
        self._emit(targets, results, "resumed", f"Resumed by {caller.job_user}.")
        return Answer(results)

    def requeue(self, given: Selection, caller: Caller) -> Answer:
        targets = self._open_targets(given, caller, "requeue")
        return Answer([_done(it, "requeued", lambda live: edits.requeue(*live, caller.job_user)) for it in targets])

    def update(self, given: Update, caller: Caller) -> Answer:
        targets, intake = self._open_targets(given, caller, "update"), Intake.of(caller, self._catalog)
        skipped: dict[str, list[str]] = {}
        planned = [list(self._edits(it, given, intake, caller, skipped)) for it in targets]
        arriving = Counter[tuple[str, str]]()
        for it in (it for each in planned for it in each if it.queue != it.job.queue.name):
            arriving[it.queue, it.record.user] += 1
            arriving[it.job.queue.name, it.record.user] -= 1
        intake.require_room_to_wait(arriving)
        results = [self._updated(target, each, caller) for target, each in zip(targets, planned, strict=True)]
        return Answer(results, [it for cause, names in skipped.items() for it in _about(names, cause)])

    def _open_targets(self, given: Selection, caller: Caller, verb: str) -> list[Target]:
        targets = self._selector.targets(given, caller, verb)
        for it in targets:
            if (stored := self._known.by_name.get(it.name)) and not it.live and self._known.ending(stored):
                raise BadInputError(f"job {it.name!r} has ended, so there is nothing to {verb}; `rerun` runs it again")
        return [it._replace(live=[each for each in it.live if each[1] not in each[0].endings]) for it in targets]

    def _edits(
        self, target: Target, given: Update, intake: Intake, caller: Caller, skipped: dict[str, list[str]]
    ) -> Iterator[_Edit]:
        for applier, job in target.live:
            wanted, runs = given, edits.has_processes(applier, job)
            if runs and given.queue not in (None, job.queue.name):
                if target.is_exact:
                    raise BadInputError(
                        f"job {job.name!r} runs, so its queue cannot change; first pause it and requeue it"
                    )
                skipped.setdefault("runs, and so stays in its queue", []).append(job.name)
                wanted = given.model_copy(update={"queue": None})
            queue, record = intake.changed(job.name, job.queue.name, job.record, wanted)
            is_longer = (record.time_limit_ms or NEVER) > (job.record.time_limit_ms or NEVER)
            if runs and is_longer and not (caller.role == "admin" or caller.is_lead):
                if target.is_exact:
                    raise ForbiddenError(f"not allowed: job {job.name!r} has started, and {_RAISING}")
                skipped.setdefault(f"is unchanged, since {_RAISING}", []).append(job.name)
            elif (queue, record) != (job.queue.name, job.record):
                if runs and record.time_limit_ms != job.record.time_limit_ms and self._nodes.keeps_time_limit(job):
                    skipped.setdefault(_OLD_AGENT, []).append(job.name)
                yield _Edit(applier, job, queue, record)

    def _updated(self, target: Target, planned: Sequence[_Edit], caller: Caller) -> AnyResult:
        """An array shows the settings of the last member that has changed."""
        if not planned:
            return PlainResult("job", target.name, "unchanged")
        _, job, queue, record = planned[-1]
        values = [
            Difference(field=field, old=old, new=new)
            for field, old, new in (
                ("queue", job.queue.name, queue),
                ("priority", job.record.priority, record.priority),
                ("timeLimit", written_limit(job.record), written_limit(record)),
            )
            if old != new
        ]
        for it in planned:
            self._carry_out(it)
        if array := self._gates.arrays.get(target.name):
            self._store(array.id, array.name, queue, record, has_moved=queue != job.queue.name)
        how = "; ".join(f"its {it.field} is {it.new}" for it in values)
        self._builder.emit(
            "updated", EventData(target.name, queue, f"Updated by {caller.job_user}: {how}.", record.user)
        )
        return Result(
            kind="job", name=target.name, effect="updated", changed=[it.field for it in values], values=values
        )

    def _carry_out(self, edit: _Edit) -> None:
        applier, job, queue, record = edit
        if has_moved := queue != job.queue.name:
            target = self._catalog.appliers[self._catalog.definitions.shard_of[queue]]
            edits.move(applier, job, target, queue, record)
            self._gates.moved(job.id, target)
        else:
            edits.change_record(applier, job, record)
        self._store(job.id, job.name, queue, record, has_moved=has_moved)

    def _store(self, id: int, name: str, queue: str, record: JobRecord, *, has_moved: bool) -> None:
        self._builder.batch.records[id] = record
        if has_moved:
            self._builder.batch.moved_jobs[id] = queue
        if stored := self._known.by_name.get(name):
            self._known.by_name[name] = stored._replace(queue=queue if has_moved else stored.queue, record=record)

    def _emit(self, targets: Sequence[Target], results: Sequence[PlainResult], kind: EventKind, message: str) -> None:
        for target, result in zip(targets, results, strict=True):
            if result.effect != "unchanged":
                _, job = target.live[0]
                self._builder.emit(kind, EventData(target.name, job.queue.name, message, job.record.user))


def _done(target: Target, effect: Effect, act: Callable[[Live], bool]) -> PlainResult:
    """`act` says whether it has changed a job."""
    return PlainResult("job", target.name, effect if sum(map(act, dict.fromkeys(target.live))) else "unchanged")


def _about(names: Sequence[str], what: str) -> list[str]:
    likewise = f"; likewise {some(names[1:])}" if names[1:] else ""
    return [f"job {name} {what}{likewise}" for name in names[:1]]
