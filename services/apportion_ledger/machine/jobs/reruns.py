"""Running ended jobs again, from their stored specs, as the same user, and with the settings that they had last.

Each gets a new row and a new id, so it joins the end of its queue with all its retries. It waits again for the jobs
that it names, as they are now, which is how `rerun prepare train` makes a pipeline again.
"""

from collections import Counter
from collections.abc import Iterator

import msgspec

from apportion.callers import Caller
from apportion.errors import BadInputError
from apportion.messages import Rerun
from apportion.pipelines import dependencies
from apportion_engine import JOB_RECORD_VERSION, Gates, Unit
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.jobs.creation import Creator, NewUnit
from apportion_ledger.machine.jobs.intake import Intake, rebuilt_record
from apportion_ledger.machine.jobs.known import KnownJobs, ties_of
from apportion_ledger.machine.receipts import Answer, PlainResult
from apportion_ledger.machine.rows import StoredJob


class _Program(msgspec.Struct):
    """These fields of a job's spec."""

    script: str | None = None
    stdin: bool = False
    tty: bool = False


_decode_program = msgspec.json.Decoder(_Program).decode


class Reruns:
    """Making one checks the command, and changes nothing. Raises BadInputError."""

    def __init__(self, given: Rerun, caller: Caller, catalog: Catalog, known: KnownJobs, gates: Gates) -> None:
        self._known, self._gates, self._warnings = known, gates, list[str]()
        self._chosen = {
            name: dict(self._choose(name, given.all)) for name in known.require(given.jobs, caller, "rerun")
        }
        old = {name: it for each in self._chosen.values() for name, it in each.items()}
        known.require_rights(((name, it.queue, it.record.user) for name, it in old.items()), caller, "rerun")
        for account, name in {it.account: name for name, it in old.items()}.items():
            caller.require_account(account, f"rerun job {name!r}")
        for name in dict.fromkeys(it.array_name or name for name, it in old.items()):
            self._check_program(name, _decode_program(known.by_name[name].spec))
        intake = Intake.of(caller, catalog)
        self.jobs = {name: self._as_new(name, it, given, intake) for name, it in old.items()}
        intake.require_room_to_wait(Counter((it.queue, it.record.user) for it in self.jobs.values()))
        units = dict.fromkeys(it.array_name or name for name, it in self.jobs.items())
        self._waiting = {name: list(self._dependencies(name)) for name in units if name not in gates.arrays}
        dependencies.require_sound(self._waiting, lambda name: known.by_name[name].array_name or name)

    def carry_out(self, creator: Creator) -> Answer:
        known, units = self._known, list[NewUnit]()
        last_of = {it.array_name: it for it in self.jobs.values()}
        for name in filter(last_of.__contains__, self._waiting):
            head = known.by_name[name]._replace(queue=last_of[name].queue, record=last_of[name].record)
            units.append(NewUnit(self._revived(name, creator.add(name, head)), self._waiting[name]))
        added = {name: creator.add(name, it) for name, it in self.jobs.items()}
        alone = {name: Unit(it.id, name) for name, it in added.items() if self._waiting.get(name)}
        creator.add_units([*units, *(NewUnit(unit, self._waiting[name]) for name, unit in alone.items())])
        for name, it in added.items():
            if unit := self._gates.arrays[it.array_name] if it.array_name else alone.get(name):
                unit.unsuccessful.pop(name, None)
                self._gates.join(unit, creator.applier_of(it.queue), (it.id,))
        results = (PlainResult("job", name, "resubmitted" if it else "unchanged") for name, it in self._listed())
        return Answer(list(results), self._warnings)

    def _choose(self, name: str, is_all: bool) -> Iterator[tuple[str, StoredJob]]:
        """Of an array, the members that have ended without success, or with `is_all` those that have ended."""
        known = self._known
        if known.by_name[name].array_size is None:
            if not known.ending(known.by_name[name]):
                raise BadInputError(f"job {name!r} has not ended; `requeue` starts a running job again")
            yield name, known.by_name[name]
            return
        endings = ((member, it, known.ending(it)) for member, it in known.members(name).items())
        chosen = [
            (member, it) for member, it, ending in endings if ending and (is_all or ending.outcome != "succeeded")
        ]
        if not chosen:
            what = "has ended" if is_all else "has failed or was cancelled"
            self._warnings.append(
                f"nothing runs again, since no job of array {name} {what}{'; see --all' * (not is_all)}"
            )
        yield from chosen

    def _check_program(self, name: str, program: _Program) -> None:
        if program.stdin or program.tty:
            raise BadInputError(f"job {name!r} is interactive, and needs a client; use `apportion run -it` again")
        if program.script:
            self._warnings.append(
                f"job {name} runs its script as that was when it was submitted; "
                "to run an edited one, use `apportion submit --replace`"
            )

    def _listed(self) -> Iterator[tuple[str, bool]]:
        """An array by its own name only if all of it runs again, or none."""
        for name, chosen in self._chosen.items():
            if len(chosen) in (0, self._known.by_name[name].array_size):
                yield name, bool(chosen)
            else:
                yield from ((member, True) for member in chosen)

    def _as_new(self, name: str, old: StoredJob, given: Rerun, intake: Intake) -> StoredJob:
        record = old.record if old.record.version == JOB_RECORD_VERSION else rebuilt_record(old.spec, old.record)
        queue, record = intake.changed(name, old.queue, record, given, is_new=True)
        return old._replace(queue=queue, record=record)

    def _dependencies(self, name: str) -> Iterator[tuple[dependencies.Condition, str]]:
        for condition, other in ties_of(self._known.by_name[name].spec).dependencies:
            if other in self._known.by_name:
                yield condition, other
            else:
                self._warnings.append(f"job {name} does not wait for {other}, which has been deleted")

    def _revived(self, name: str, head: StoredJob) -> Unit:
        array, endings = ties_of(head.spec).array, self._known.ending
        assert array
        ended = ((member, endings(it)) for member, it in self._known.members(name).items())
        unsuccessful = {member: it for member, it in ended if it and it.outcome != "succeeded"}
        return Unit(head.id, name, head.array_size, array.parallel, unsuccessful)
