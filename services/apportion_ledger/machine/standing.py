"""The entries of a shard's log that are stored as they are, because no job, node or allocation implies them.

An entry *stands* until a later one replaces it or ends it. Each is written in the batch that made it.
"""

from collections.abc import Callable, Iterable
from typing import Any

from apportion_engine import Change, State, changes
from apportion_ledger.machine.batch import BatchBuilder
from apportion_ledger.machine.rows import StandingEntry, StandingRow

# The first words of the keys.
_BACKOFF, _EXPIRY, _HOLD, _PAUSE, _USAGE = "backoff", "expiry", "hold", "pause", "usage"


class StandingEntries:
    def __init__(self, shard: str, builder: BatchBuilder) -> None:
        self._shard, self._builder = shard, builder
        self.holds: dict[int, changes.HoldSet] = {}  # By job.
        self._kinds_of_job: dict[int, set[str]] = {}  # What is stored, so that other jobs' ends delete nothing.
        self._paused: set[str] = set()
        self._handlers: dict[type, Callable[[Any], None]] = {
            changes.Backoff: self._backed_off,
            changes.HoldSet: self._held,
            changes.HoldLifted: self._lifted,
            changes.JobRemoved: self._removed,
            changes.HoldsPaused: self._holds_paused,
            changes.UsageSet: self._used,
            changes.Configured: self._configured,
        }

    def note(self, change: Change) -> None:
        if handler := self._handlers.get(type(change)):
            handler(change)

    def attempt_ended(self, job: int) -> None:
        """The job's wait begins anew, so it no longer counts that a hold of it ran out."""
        self._forget(_EXPIRY, job)

    def leaf_renamed(self, state: State, old: str, new: str) -> None:
        """The state has moved these entries to the new name."""
        if old in self._paused:
            self._unpause(old)
            self._holds_paused(changes.HoldsPaused(new, state.holds_paused_until_ms[new]))
        if new in state.past_usage.by_queue:
            self._used(state.past_usage)

    def restore(self, state: State, entries: Iterable[StandingEntry]) -> None:
        """After the jobs and their allocations. The rows that this notes are not written, since no batch has begun."""
        # A hold comes after the end of the job's earlier one, which would lift it.
        for entry in sorted(entries, key=lambda it: it.job if isinstance(it, changes.HoldSet) else -1):
            state.apply(entry)
            self.note(entry)

    def _backed_off(self, backoff: changes.Backoff) -> None:
        self._keep(_BACKOFF, backoff.job, backoff)

    def _held(self, hold: changes.HoldSet) -> None:
        self.holds[hold.job] = hold
        self._keep(_HOLD, hold.job, hold)

    def _lifted(self, lifted: changes.HoldLifted) -> None:
        self.holds.pop(lifted.job, None)
        self._forget(_HOLD, lifted.job)
        if lifted.expired_at_ms is not None:
            self._keep(_EXPIRY, lifted.job, lifted)

    def _removed(self, removed: changes.JobRemoved) -> None:
        for kind in sorted(self._kinds_of_job.pop(removed.job, ())):
            self.holds.pop(removed.job, None)
            self._write(f"{kind} {removed.job}", None)

    def _holds_paused(self, pause: changes.HoldsPaused) -> None:
        self._paused.add(pause.queue)
        self._write(f"{_PAUSE} {self._shard} {pause.queue}", pause)

    def _used(self, usage: changes.UsageSet) -> None:
        self._write(f"{_USAGE} {self._shard}", usage)

    def _configured(self, settings: changes.Configured) -> None:
        for queue in sorted(self._paused.difference(it.name for it in settings.queues)):
            self._unpause(queue)

    def _unpause(self, queue: str) -> None:
        self._paused.remove(queue)
        self._write(f"{_PAUSE} {self._shard} {queue}", None)

    def _keep(self, kind: str, job: int, entry: StandingEntry) -> None:
        self._kinds_of_job.setdefault(job, set()).add(kind)
        self._write(f"{kind} {job}", entry)

    def _forget(self, kind: str, job: int) -> None:
        if kind in self._kinds_of_job.get(job, ()):
            self._kinds_of_job[job].remove(kind)
            self._write(f"{kind} {job}", None)

    def _write(self, key: str, entry: StandingEntry | None) -> None:
        self._builder.batch.standing[key] = None if entry is None else StandingRow(key, self._shard, entry)
