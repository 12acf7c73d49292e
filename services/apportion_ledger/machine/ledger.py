"""The parts of the state machine, put together."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache

from apportion.errors import NotFoundError
from apportion_engine import AllocatedResources, Applier, Ending, Gates, PendingReasons, changes, with_exact_share
from apportion_ledger.machine.batch import Batch, BatchBuilder
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.commands import Commands
from apportion_ledger.machine.fleet import Fleet
from apportion_ledger.machine.hooks import NO_HOOKS, Hooks
from apportion_ledger.machine.jobs.gate_rows import GateRecorder, StoredGates
from apportion_ledger.machine.node_assignments import NodeAssignments
from apportion_ledger.machine.recorder import LiveAllocations, Recorder
from apportion_ledger.machine.reservations import Reservations
from apportion_ledger.machine.rows import AllocationRow, StandingEntry, StandingRow
from apportion_ledger.machine.standing import StandingEntries


class Ledger:
    """Every change happens between `begin` and `finish`."""

    def __init__(self, epoch: int, last_id: int, hooks: Hooks = NO_HOOKS) -> None:
        self.epoch, self._hooks = epoch, hooks
        builder = self.builder = BatchBuilder(last_id)
        allocations, assignments = LiveAllocations(builder), NodeAssignments(builder)
        self.allocations, self.gates = allocations, Gates(GateRecorder(builder))
        self._standing: dict[str, StandingEntries] = {}

        def new_applier(shard: str) -> Applier:
            standing = self._standing[shard] = StandingEntries(shard, builder)
            parts = builder, allocations, assignments, standing
            cancelled_by = self.commands.updates.cancelled_by
            recorder = Recorder(shard, *parts, lambda: self.shard(shard).state, cancelled_by)
            self.gates.watch(applier := hooks.new_applier(builder, recorder))
            return applier

        self.catalog: Catalog = Catalog(builder, new_applier)
        self.fleet = Fleet(epoch, builder, self.catalog, allocations, assignments)
        self.reservations = Reservations(builder, self.catalog, self.fleet.specs)
        self.commands: Commands = Commands(builder, self.catalog, self.reservations, self.gates, assignments, hooks)
        self._reasons: dict[Applier, tuple[int, PendingReasons]] = {}

    @property
    def next_due_ms(self) -> int:
        due_ms = min(applier.next_due_ms for applier in self.catalog.appliers.values())
        return due_ms if self.reservations.next_due_ms is None else min(due_ms, self.reservations.next_due_ms)

    def shard(self, name: str) -> Applier:
        if name not in self.catalog.appliers:
            raise NotFoundError(f"unknown shard {name!r:.300}")
        return self.catalog.appliers[name]

    def begin(self, now_ms: int) -> None:
        self.builder.begin(now_ms)
        self._reasons.clear()
        for applier in self.catalog.appliers.values():
            applier.now_ms = self.builder.now_ms
        self.reservations.advance()

    def finish(self) -> Batch:
        self.gates.advance(self.builder.now_ms)
        for applier in self.catalog.appliers.values():
            applier.advance()
        self.gates.advance(self.builder.now_ms)
        self._hooks.batch_finished(self.builder.batch)
        return self.builder.batch

    def pending_reasons(self, applier: Applier, now_ms: int) -> PendingReasons:
        """Reused until the next batch or the next second, so that the pages of one listing share their work."""
        second, reasons = self._reasons.get(applier, (None, None))
        if reasons is None or second != now_ms // 1000:
            shards = {name: each.state for name, each in self.catalog.appliers.items()}
            reasons = PendingReasons(applier.state, max(now_ms, applier.now_ms), shards)
            self._reasons[applier] = now_ms // 1000, reasons
        return reasons

    def reindex(self) -> None:
        """Bring the backlogs' indexes up to date, which the engine puts off until they are read.

        What a forked copy indexes is lost with it, so without this each copy would index every job again.
        """
        for applier in self.catalog.appliers.values():
            _ = applier.state.backlog

    def expect_changes(self, rows: Collection[AllocationRow], gates: Iterable[StoredGates]) -> None:
        """Call it before `restore_jobs`. It only saves time."""
        gated = [job for it in gates if it.is_blocked or it.paused_by for job in it.jobs]
        for shard, applier in self.catalog.appliers.items():
            applier.state.jobs.expect_changes([*gated, *(row.job_id for row in rows if row.shard == shard)])

    def restore_jobs(
        self,
        by_shard: Mapping[str, changes.JobsAdded],
        failed: Iterable[tuple[int, str, int]],
        closed: Iterable[tuple[int, str, Ending, str | None]],
    ) -> None:
        """`failed` has a job's id, its queue and its count of failures. `closed` is as the store gives it.

        A stored backoff replaces that count later. A database from before those were stored has only the count.
        """
        appliers, shard_of = self.catalog.appliers, self.catalog.definitions.shard_of
        for shard, added in by_shard.items():
            appliers[shard].state.apply(added)
        for job, queue, ending, by in closed:
            applier = appliers[shard_of[queue]]
            applier.state.apply(changes.JobClosed(job))
            applier.endings[applier.state.jobs[job]] = ending
            if by:
                self.commands.updates.cancelled_by[job] = by
        for job, queue, failures in failed:
            if (state := appliers[shard_of[queue]].state).jobs[job].remaining:
                state.apply(changes.Backoff(job, failures, 0, None))

    def restore_allocations(self, rows: Iterable[AllocationRow]) -> None:
        """Oldest first, and after their jobs and nodes."""
        as_resources = cache(lambda amounts, pool: AllocatedResources(tuple(sorted(amounts)), pool))
        for row in rows:
            self.allocations.rows[row.id], state = row, self.catalog.appliers[row.shard].state
            stored = as_resources(tuple(row.resources.items()), row.pool_cpu)
            hardware, request = state.nodes[row.node].spec.hardware, state.jobs[row.job_id].record.request
            place = row.node, row.gpus, with_exact_share(stored, hardware, request)
            since_ms = row.placed_ms if row.launched_ms is None else row.launched_ms
            state.apply(changes.Placed(row.id, row.job_id, row.replica, *place, since_ms, row.launched_ms is None))
            if row.stopping_ms is not None and row.stop_cause:
                state.apply(changes.Stopping(row.id, row.stopping_ms, row.stop_cause, row.for_job_id))

    def restore_standing_entries(self, rows: Iterable[StandingRow]) -> None:
        """After the allocations. The first batch finds their deadlines."""
        by_shard = defaultdict[str, list[StandingEntry]](list)
        for row in rows:
            by_shard[row.shard].append(row.entry)
        for shard, entries in by_shard.items():
            self._standing[shard].restore(self.shard(shard).state, entries)
