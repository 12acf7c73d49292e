"""Which jobs may not start yet, whatever is free: those that are paused, wait for others, or wait their array's turn.

Such a job is in its shard's state with a *gate*, a sentence that says why. The scheduler and the fair shares ignore
it. A job may wait for one of another shard, so one `Gates` serves all the shards of a cluster:

    gates.add(train, [(Awaited(prepare_id, "prepare", "after"), None)])
    gates.join(train, applier, [train.id])
    gates.advance(now_ms)             # The gate of `train` is "waiting for job prepare to succeed".
    applier.exited(of_prepare, 0)
    gates.advance(now_ms)             # It has no gate. Had `prepare` failed, `train` would now be cancelled.

A job is *blocked* until its dependencies are met and its array has a turn for it. That happens once: an evicted member
keeps its turn. Pausing is apart from that, except that a paused member without a process gives its turn back.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from apportion.pipelines.dependencies import VERBS, Condition, is_met
from apportion.views import JobOutcome
from apportion.words import counted, some
from apportion_engine.applier import edits
from apportion_engine.applier.applier import Applier
from apportion_engine.applier.observer import Ending
from apportion_engine.model.entities import Job

_HAS: dict[JobOutcome, str] = {"succeeded": "has succeeded", "failed": "has failed", "cancelled": "was cancelled"}


class Awaited(NamedTuple):
    """A job or an array that another waits for."""

    id: int
    name: str
    condition: Condition


@dataclass(eq=False, slots=True)
class Unit:
    """What was submitted under one name: an array of `size` members, or without a size one job with dependencies."""

    id: int
    name: str
    size: int | None = None
    parallel: int | None = None
    unsuccessful: dict[str, Ending] = field(default_factory=dict)  # The members that ended so, by name.
    awaited: dict[Awaited, None] = field(default_factory=dict)  # Those that have not ended, in the order given.
    jobs: dict[int, Applier] = field(default_factory=dict)  # Those that have not finished.
    blocked: set[int] = field(default_factory=set)
    line: list[int] = field(default_factory=list)  # A heap with the blocked jobs, and some that no longer are.
    doom: str | None = None  # Why its blocked jobs can never start.

    def why_blocked(self) -> str:
        if first := next(iter(self.awaited), None):
            return f"waiting for job {first.name} to {VERBS[first.condition]}"
        return f"its array runs {counted(self.parallel or 0, 'job')} at a time"

    def ending(self) -> Ending:
        """Of an array whose members have all ended. Its exit code is that of the first one that failed."""
        names = sorted(self.unsuccessful, key=lambda name: (len(name), name))
        if failed := [name for name in names if self.unsuccessful[name].outcome == "failed"]:
            reason = f"{len(failed):,} of its {self.size:,} jobs failed: {some(failed)}"
            return Ending("failed", self.unsuccessful[failed[0]].exit_code, reason)
        if len(names) == self.size:
            return self.unsuccessful[names[-1]]
        if names:
            return Ending("cancelled", None, f"{len(names):,} of its {self.size:,} jobs were cancelled: {some(names)}")
        return Ending("succeeded", 0)


class GateObserver:
    """The ledger stores what it is told here. This base class ignores it."""

    def gate_set(self, job: int, is_blocked: bool, paused_by: str | None, has_opened: bool) -> None: ...

    def array_ended(self, array: Unit, last: Job, ending: Ending) -> None: ...


class Gates:
    """Nothing takes effect before `advance`, which must follow each change before the next plan is checked."""

    def __init__(self, observer: GateObserver | None = None) -> None:
        self.arrays: dict[str, Unit] = {}  # Those that have not ended.
        self.unit_of: dict[int, Unit] = {}  # By job. A job without an array leaves it once it is no longer blocked.
        self.paused_by: dict[int, str] = {}
        self._observer = observer or GateObserver()
        self._waiting_for = defaultdict[int, dict[tuple[Unit, Awaited], None]](dict)
        self._idle = deque[tuple[Applier, Job, Ending | None]]()
        self._unsettled: dict[Unit, None] = {}
        self._stale: dict[int, Applier] = {}  # The jobs whose gates may be out of date.
        self._reworded: dict[Unit, None] = {}  # Its blocked jobs stay so, for another reason.

    def watch(self, applier: Applier) -> None:
        applier.when_idle = partial(self._note_idle, applier)

    def add(self, unit: Unit, dependencies: Iterable[tuple[Awaited, JobOutcome | None]]) -> None:
        """Each dependency comes with its outcome, if it has ended."""
        if unit.size is not None:
            self.arrays[unit.name] = unit
        for awaited, outcome in dependencies:
            if outcome:
                self._judge(unit, awaited, outcome)
            else:
                unit.awaited[awaited] = None
                self._waiting_for[awaited.id][unit, awaited] = None

    def join(self, unit: Unit, applier: Applier, jobs: Collection[int], *, may_start: bool = False) -> None:
        """These jobs of the unit have just been added to the state. With `may_start`, they have had their turn."""
        unit.jobs.update(dict.fromkeys(jobs, applier))
        self.unit_of.update(dict.fromkeys(jobs, unit))
        if not may_start and (unit.awaited or unit.parallel or unit.doom):
            self._block(unit, applier, jobs)
        self._unsettled[unit] = None

    def pause(self, applier: Applier, job: Job, by: str) -> bool:
        """False if it is paused already."""
        if job.id in self.paused_by:
            return False
        self.paused_by[job.id], self._stale[job.id] = by, applier
        self._give_turn_back(applier, job)
        return True

    def resume(self, applier: Applier, job: Job) -> bool:
        """False if it is not paused."""
        if self.paused_by.pop(job.id, None) is None:
            return False
        self._stale[job.id] = applier
        if (unit := self.unit_of.get(job.id)) and job.id in unit.blocked:
            self._block(unit, applier, (job.id,))
        return True

    def array_of(self, job: int) -> Unit | None:
        unit = self.unit_of.get(job)
        return unit if unit and unit.size is not None else None

    def doomed_by(self, unsuccessful: Collection[int]) -> set[int]:
        """The jobs that will be cancelled once these have ended without success."""
        doomed, in_turn, left = set[int](), list(unsuccessful), dict[Unit, int]()
        for job in in_turn:
            waiting = list(self._waiting_for.get(job, ()))
            if array := self.array_of(job):
                left[array] = left.get(array, len(array.jobs)) - 1
                waiting += () if left[array] else self._waiting_for.get(array.id, ())
            for unit in (unit for unit, awaited in waiting if not is_met(awaited.condition, "cancelled")):
                in_turn += unit.blocked - doomed
                doomed |= unit.blocked
        return doomed

    def moved(self, job: int, applier: Applier) -> None:
        if unit := self.unit_of.get(job):
            unit.jobs[job] = applier

    def advance(self, now_ms: int) -> None:
        """A job that can never start is cancelled, which may doom others in turn."""
        while self._idle or self._unsettled or self._stale or self._reworded:
            while self._idle:
                self._take_note(*self._idle.popleft())
            if self._unsettled:
                units, self._unsettled = self._unsettled, {}
                for unit in units:
                    self._settle(unit, now_ms)
            else:
                self._set_gates(now_ms)

    def _note_idle(self, applier: Applier, job: Job, ending: Ending | None) -> None:
        if job.id in self.unit_of or job.id in self._waiting_for or job.id in self.paused_by or job.id in self._stale:
            self._idle.append((applier, job, ending))

    def _take_note(self, applier: Applier, job: Job, ending: Ending | None) -> None:
        if not ending:
            if job.id in self.paused_by and applier.state.jobs.get(job.id) is job:
                self._give_turn_back(applier, job)
            return
        self.paused_by.pop(job.id, None)
        self._stale.pop(job.id, None)
        self._resolve(job.id, ending.outcome)
        if unit := self.unit_of.pop(job.id, None):
            del unit.jobs[job.id]
            unit.blocked.discard(job.id)
            self._unsettled[unit] = None
            if unit.size is not None and ending.outcome != "succeeded":
                unit.unsuccessful[job.name] = ending
            if not unit.jobs:
                self._stop_waiting(unit)
            if unit.size is not None and not unit.jobs:
                del self.arrays[unit.name]
                self._observer.array_ended(unit, job, whole := unit.ending())
                self._resolve(unit.id, whole.outcome)

    def _stop_waiting(self, unit: Unit) -> None:
        for awaited in unit.awaited:
            del self._waiting_for[awaited.id][unit, awaited]
            if not self._waiting_for[awaited.id]:
                del self._waiting_for[awaited.id]
        unit.awaited.clear()

    def _resolve(self, ended: int, outcome: JobOutcome) -> None:
        for unit, awaited in self._waiting_for.pop(ended, ()):
            was_named = next(iter(unit.awaited)) == awaited
            del unit.awaited[awaited]
            self._judge(unit, awaited, outcome)
            if was_named:
                self._reworded[unit] = None
            self._unsettled[unit] = None

    def _judge(self, unit: Unit, awaited: Awaited, outcome: JobOutcome) -> None:
        if not unit.doom and not is_met(awaited.condition, outcome):
            unit.doom = f"it waited for job {awaited.name} to {VERBS[awaited.condition]}, which {_HAS[outcome]}"

    def _settle(self, unit: Unit, now_ms: int) -> None:
        if unit.doom:
            for job in sorted(unit.blocked):
                applier = _at(unit.jobs[job], now_ms)
                applier.cancel(applier.state.jobs[job], unit.doom)
            unit.blocked.clear()
        elif not unit.awaited:
            while unit.line and len(unit.jobs) - len(unit.blocked) < (unit.parallel or len(unit.jobs)):
                job = heapq.heappop(unit.line)
                if job in unit.blocked and not (unit.parallel and job in self.paused_by):
                    unit.blocked.remove(job)
                    self._stale[job] = unit.jobs[job]
            if unit.size is None and unit.jobs:
                del unit.jobs[unit.id], self.unit_of[unit.id]

    def _block(self, unit: Unit, applier: Applier, jobs: Collection[int]) -> None:
        unit.blocked.update(jobs)
        for job in jobs:
            heapq.heappush(unit.line, job)
        self._stale.update(dict.fromkeys(jobs, applier))
        self._unsettled[unit] = None

    def _give_turn_back(self, applier: Applier, job: Job) -> None:
        unit = self.unit_of.get(job.id)
        if unit and unit.parallel and not edits.has_processes(applier, job):
            self._block(unit, applier, (job.id,))

    def _set_gates(self, now_ms: int) -> None:
        stale, self._stale = self._stale, {}
        changed, reasons = defaultdict[tuple[Applier, str | None], list[int]](list), dict[Unit, str]()
        for job, applier in stale.items():
            unit, paused_by, reason = self.unit_of.get(job), self.paused_by.get(job), None
            if is_blocked := unit is not None and job in unit.blocked:
                assert unit
                reason = reasons.get(unit) or reasons.setdefault(unit, unit.why_blocked())
            if paused_by:
                reason = f"paused by {paused_by}. It starts nothing until `apportion resume`"
            if differs := reason != applier.state.jobs[job].gate:
                changed[applier, reason].append(job)
            self._observer.gate_set(job, is_blocked, paused_by, differs and not reason)
        while self._reworded:  # The observer is not told, since it stores no reasons.
            unit, _ = self._reworded.popitem()
            reason = unit.why_blocked()
            for job in unit.blocked:
                if job not in stale and job not in self.paused_by:
                    changed[unit.jobs[job], reason].append(job)
        for (applier, reason), jobs in changed.items():
            edits.set_gates(_at(applier, now_ms), sorted(jobs), reason)


def _at(applier: Applier, now_ms: int) -> Applier:
    """In a replay, each shard has a clock of its own, which stands still between its events."""
    applier.now_ms = max(applier.now_ms, now_ms)
    return applier
