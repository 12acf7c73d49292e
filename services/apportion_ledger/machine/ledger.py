"""The parts of the state machine, put together."""

from collections.abc import Iterable, Mapping

from apportion.errors import NotFoundError
from apportion_engine import AllocatedResources, Applier, Ending, changes
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.commands import Commands
from apportion_ledger.machine.fleet import Fleet
from apportion_ledger.machine.journal import Batch, Journal
from apportion_ledger.machine.node_assignments import Postings
from apportion_ledger.machine.recorder import Attempts, Recorder
from apportion_ledger.machine.rows import AllocationRow


class Ledger:
    """Every change happens between `begin` and `finish`."""

    def __init__(self, epoch: int, last_id: int) -> None:
        self.epoch = epoch
        journal = self.journal = Journal(last_id)
        attempts, postings = Attempts(journal), Postings(journal)
        self.attempts = attempts
        self.catalog: Catalog = Catalog(
            journal, lambda shard: Recorder(shard, journal, attempts, postings, lambda: self.shard(shard).state)
        )
        self.commands = Commands(journal, self.catalog)
        self.fleet = Fleet(epoch, journal, self.catalog, attempts, postings)

    @property
    def next_due_ms(self) -> int:
        return min(life.next_due_ms for life in self.catalog.lives.values())

    def shard(self, name: str) -> Applier:
        if name not in self.catalog.lives:
            raise NotFoundError(f"unknown shard {name!r:.300}")
        return self.catalog.lives[name]

    def begin(self, now_ms: int) -> None:
        self.journal.begin(now_ms)
        for life in self.catalog.lives.values():
            life.now_ms = self.journal.now_ms

    def finish(self) -> Batch:
        for life in self.catalog.lives.values():
            life.advance()
        return self.journal.batch

    def restore_jobs(
        self,
        by_shard: Mapping[str, changes.JobsAdded],
        failed: Iterable[tuple[int, str, int]],
        closed: Iterable[tuple[int, str, Ending]],
    ) -> None:
        """Those that have failed or are closed come with their id and queue.

        A backoff or a hold that was under way is not restored, and starts afresh if it is still called for.
        """
        lives, shard_of = self.catalog.lives, self.catalog.outline.shard_of
        for shard, added in by_shard.items():
            lives[shard].state.apply(added)
        for job, queue, failures in failed:
            lives[shard_of[queue]].state.apply(changes.Backoff(job, failures, 0, None))
        for job, queue, ending in closed:
            life = lives[shard_of[queue]]
            life.state.apply(changes.JobClosed(job))
            life.endings[life.state.jobs[job]] = ending

    def restore_allocations(self, rows: Iterable[AllocationRow]) -> None:
        """Oldest first, and after their jobs and nodes."""
        for row in rows:
            self.attempts.rows[row.id], state = row, self.catalog.lives[row.shard].state
            place = row.node, row.gpus, AllocatedResources(tuple(sorted(row.resources.items())), row.pool_cpu)
            since_ms = row.placed_ms if row.launched_ms is None else row.launched_ms
            state.apply(changes.Placed(row.id, row.job_id, row.replica, *place, since_ms, row.launched_ms is None))
            if row.stopping_ms is not None and row.stop_cause:
                state.apply(changes.Stopping(row.id, row.stopping_ms, row.stop_cause, row.for_job_id))
