"""What the commands ask of each job in every shard: its settings, what it waits for, and how it must end.

It follows the manual, and shares no code with the product. It takes the commands from the workload, and from the
ledger only which attempts began and how they ended.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from apportion import subjects

FAR = "far"  # The second shard, if there is one.
CONDITIONS = {
    "after": {"succeeded"},
    "afterAny": {"succeeded", "failed", "cancelled"},
    "afterFailure": {"failed", "cancelled"},
}
_SETTINGS = "priority", "timeLimit", "queue"


class RefusalError(Exception):
    pass


def member_names(spec):
    first, last = map(int, spec["array"]["indices"].split("-"))
    return [f"{spec['name']}.{index}" for index in range(first, last + 1)]


@dataclass(eq=False)
class Array:
    """`members` has the latest run of each. `awaits` has pairs of a condition and a `Run` or an `Array`."""

    spec: dict
    members: dict
    awaits: list = field(default_factory=list)
    outcome: str | None = None

    @property
    def name(self):
        return self.spec["name"]

    @property
    def parallel(self):
        return self.spec["array"].get("parallel")

    @property
    def live(self):
        return [it for it in self.members.values() if not it.outcome]


@dataclass(eq=False)
class Run:
    """One run of a job. It has a `fate` once it is cancelled or has failed, and an `outcome` when it has ended.

    `processes` has the replica of each attempt that is launched, and `done` those that have succeeded. `gate` is the
    ledger's, which is checked.
    """

    spec: dict
    array: Array | None = None
    awaits: list = field(default_factory=list)
    is_paused: bool = False
    processes: dict = field(default_factory=dict)
    nominations: dict = field(default_factory=dict)
    launched: set = field(default_factory=set)  # Since its gang last restarted.
    done: set = field(default_factory=set)
    failures: int = 0
    fate: str | None = None
    outcome: str | None = None
    gate: str | None = None

    @property
    def name(self):
        return self.spec["name"]

    @property
    def unmet(self):
        return [(when, it) for when, it in (self.array or self).awaits if it.outcome not in CONDITIONS[when]]


class Runs:
    """`queues` gives the present ones by name. `events` collects those that must be sent, by name, in their order."""

    def __init__(self, queues, tally):
        self._queues, self._tally = queues, tally
        self.by_name, self.events, self.created = {}, defaultdict(list), []

    @property
    def live(self):
        return [it for it in self.by_name.values() if isinstance(it, Run) and not it.outcome]

    @property
    def live_arrays(self):
        return [it for it in self.by_name.values() if isinstance(it, Array) and not it.outcome]

    def plan(self, command):
        """A function that carries it out, and returns the runs that it changes. Raises RefusalError."""
        body = command.body
        if command.subject in (subjects.APPLY, subjects.SUBMIT):
            return self._submit(body.get("jobs", ()), body.get("replace"))
        if command.subject == subjects.RERUN:
            return self._rerun(body)
        if command.subject == subjects.DELETE:
            return self._delete(body.get("jobs", ()))
        return self._change(command.subject, body)

    def settle(self):
        """Ends whatever is over, or can never start."""
        while ended := [(it, outcome) for it in self.by_name.values() if (outcome := self._due_outcome(it))]:
            for it, outcome in ended:
                it.outcome = outcome
                self.events[it.name].append(outcome)
                self._tally[f"array {outcome}"] += isinstance(it, Array)

    def _due_outcome(self, it):
        if it.outcome:
            return None
        if isinstance(it, Array):
            outcomes = {member.outcome for member in it.members.values()}
            return next(each for each in (None, "failed", "cancelled", "succeeded") if each in outcomes)
        if not it.fate and any(other.outcome for _, other in it.unmet):
            it.fate = "cancelled"
            self._tally["jobs that could never start"] += 1
        is_done = len(it.done) == it.spec.get("replicas", 1)
        return None if it.processes else it.fate or ("succeeded" if is_done else None)

    def _submit(self, specs, replaces):
        for spec in specs:
            if (old := self.by_name.get(spec["name"])) and not (replaces and old.outcome):
                raise RefusalError(f"{old.name} exists")
        new = {name for spec in specs for name in (spec["name"], *(member_names(spec) if "array" in spec else ()))}
        gone = {name for spec in specs for name in self._names_of(spec["name"])}
        _require_known(new | (self.by_name.keys() - gone), [name for it in specs for _, name in _dependencies(it)])

        def carry_out():
            self.by_name = {name: it for name, it in self.by_name.items() if name not in gone}
            self._tally["jobs replaced"] += len(gone)
            for spec in specs:
                array = self._announce(Array(spec, {})) if "array" in spec else None
                for name in member_names(spec) if array else [spec["name"]]:
                    run = self._add(Run(spec | {"name": name}, array, is_paused=spec.get("paused", False)))
                    if not array:
                        self._announce(run)
            self._tie(self.by_name[spec["name"]] for spec in specs)
            return ()

        return carry_out

    def _rerun(self, body):
        _require_known(self.by_name, body["jobs"])
        chosen, wanted = {}, CONDITIONS["afterAny" if body.get("all") else "afterFailure"]
        for it in map(self.by_name.get, body["jobs"]):
            if isinstance(it, Array):
                chosen |= {name: member for name, member in it.members.items() if member.outcome in wanted}
            elif it.outcome:
                chosen[it.name] = it
            else:
                raise RefusalError(f"{it.name} has not ended")
        specs = {name: self._with_settings(it.spec, body) for name, it in chosen.items()}

        def carry_out():
            waiting = []
            for name, old in chosen.items():
                array = old.array and self.by_name[old.array.name]
                if array and array.outcome:
                    waiting.append(array := self._announce(Array(array.spec, dict(array.members))))
                run = self._announce(self._add(Run(specs[name], array)))
                waiting += [] if array else [run]
                self._tally["members run again" if array else "jobs run again"] += 1
            self._tie(waiting)
            return ()

        return carry_out

    def _delete(self, names):
        _require_known(self.by_name, names)
        gone = [self.by_name[it] for name in names for it in self._names_of(name)]
        runs = [it for it in gone if isinstance(it, Run)]
        if any(it.processes or it.nominations for it in runs):
            raise RefusalError("a job is running")

        def carry_out():
            for it in runs:
                it.fate = it.fate or "cancelled"
            self.settle()
            self.by_name = {name: it for name, it in self.by_name.items() if it not in gone}
            return runs

        return carry_out

    def _change(self, subject, body):
        names = [it for it in body.get("jobs", ()) if not {"*", "?"} & set(it)]
        _require_known(self.by_name, names)
        _require_known(self._queues(), body.get("queues", ()))
        if subject != subjects.CANCEL and any(self.by_name[name].outcome for name in names):
            raise RefusalError("a job has ended")
        runs, specs = [it for it in self.live if not it.fate and self._is_selected(it, body)], {}
        for it in runs if subject == subjects.UPDATE else ():
            stays = it.processes and body.get("queue") not in (None, it.spec["queue"])
            if stays and it.name in names:
                raise RefusalError(f"{it.name} runs")
            specs[it] = self._with_settings(it.spec, body | ({"queue": it.spec["queue"]} if stays else {}))

        def carry_out():
            for it in runs:
                it.spec = specs.get(it, it.spec)
                it.is_paused = {subjects.PAUSE: True, subjects.RESUME: False}.get(subject, it.is_paused)
                it.fate = "cancelled" if subject == subjects.CANCEL else None
            self._tally["cancelled by a filter"] += len(runs) * (subject == subjects.CANCEL and "jobs" not in body)
            return runs

        return carry_out

    def _is_selected(self, run, body):
        queues, lineage = self._queues(), [run.spec["queue"]]
        while parent := queues[lineage[-1]].get("parent"):
            lineage.append(parent)
        return (
            any(fnmatchcase(it.name, wanted) for wanted in body.get("jobs", "*") for it in (run, run.array or run))
            and not set(body.get("queues", lineage)).isdisjoint(lineage)
            and ("users" not in body or run.spec.get("user", "owner") in body["users"])
            and body.get("state") in (None, "running" if run.processes else "pending")
        )

    def _with_settings(self, spec, body):
        spec, queues = spec | {it: body[it] for it in _SETTINGS if it in body}, self._queues()
        _require_known(queues.keys() - {it.get("parent") for it in queues.values()}, [spec["queue"]])
        return spec

    def _names_of(self, name):
        it = self.by_name.get(name)
        return [name, *(it.members if isinstance(it, Array) else ())] if it else []

    def _add(self, run):
        self.by_name[run.name] = run
        self.created.append(run)
        if run.array:
            run.array.members[run.name] = run
        return run

    def _announce(self, it):
        self.by_name[it.name] = it
        self.events[it.name].append("submitted")
        return it

    def _tie(self, new):
        """Each waits for the runs that have those names now. A name that has been deleted is passed over."""
        for it in new:
            it.awaits = [(when, self.by_name[name]) for when, name in _dependencies(it.spec) if name in self.by_name]


def _dependencies(spec):
    return [(when, name) for when in CONDITIONS for name in spec.get(when, ())]


def _require_known(known, names):
    if unknown := [it for it in names if it not in known]:
        raise RefusalError(f"there is no {unknown[0]}")
