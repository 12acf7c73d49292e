"""The part of the ledger that scheduling depends on: commands, node facts, plans, agents' sync and the log.

Its store, its clock and its hooks are passed in, so the fault simulation runs it as it is. `service.py` adds queries,
events and accounting.
"""

from contextlib import closing
from functools import partial
from typing import NamedTuple, NoReturn, Self

from apportion import subjects
from apportion_ledger.api.endpoints import Endpoints
from apportion_ledger.api.proposer_leases import ProposerLeases
from apportion_ledger.commit_loop import CommitLoop
from apportion_ledger.events.replication_log import ReplicationLog
from apportion_ledger.machine.commands import MAX_JOBS
from apportion_ledger.machine.hooks import NO_HOOKS, Hooks
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.reads.memory import MAX_QUICK_US, Memory, MemoryReader
from apportion_ledger.storage.loading import load_ledger
from apportion_ledger.storage.store import Store
from apportion_protocol import internal, log_messages
from apportion_protocol.node_messages import ShardTimers
from apportion_runtime import gc_control
from apportion_runtime.bus import Bus
from apportion_runtime.clock import SYSTEM_CLOCK, Clock


class Options(NamedTuple):
    max_jobs: int = MAX_JOBS
    heads_every_s: float = 1
    proposer_lease_s: float = log_messages.PROPOSER_LEASE_S
    max_quick_read_us: float = MAX_QUICK_US  # With infinity, the ledger never forks.


class Core:
    def __init__(self, bus: Bus, store: Store, ledger: Ledger, clock: Clock, options: Options) -> None:
        self.ledger, self.log, self._bus = ledger, ReplicationLog(ledger), bus
        ledger.commands.max_jobs = options.max_jobs
        self.commit_loop = CommitLoop(bus, store, ledger, self.log, clock, options.heads_every_s)
        # There are two, so that a query does not wait for a read of everything.
        reader = partial(MemoryReader, self.commit_loop, Memory(ledger, self.log), options.max_quick_read_us)
        self.query_reader, self.bulk_reader = reader(), reader()
        leases = ProposerLeases(options.proposer_lease_s)
        self.endpoints = Endpoints(self.commit_loop, ledger, self.log, store, self.bulk_reader, leases, clock)

    @classmethod
    async def start(
        cls,
        bus: Bus,
        store: Store,
        clock: Clock = SYSTEM_CLOCK,
        options: Options | None = None,
        hooks: Hooks = NO_HOOKS,
    ) -> Self:
        """Take over the store, load it, and subscribe. Requests wait until `run` is called."""
        with gc_control.paused():
            ledger = await load_ledger(store, clock.now_ms(), hooks)
        core = cls(bus, store, ledger, clock, options or Options())
        await core._subscribe()
        return core

    async def run(self) -> NoReturn:
        with closing(self.query_reader), closing(self.bulk_reader):
            await self.commit_loop.run()

    def _shard_timers(self) -> ShardTimers:
        shards = self.ledger.catalog.definitions.shards
        return ShardTimers(lost_after_s={name: it.lost_after.total_seconds() for name, it in shards.items()})

    async def _subscribe(self) -> None:
        bus, endpoints, updates = self._bus, self.endpoints, self.ledger.commands.updates
        await bus.serve_as(subjects.APPLY.undecoded(), partial(endpoints.apply, subjects.APPLY.body))
        await bus.serve_as(subjects.SUBMIT.undecoded(), partial(endpoints.apply, subjects.SUBMIT.body))
        await bus.serve_as(subjects.CANCEL, partial(endpoints.change, "cancel", updates.cancel))
        await bus.serve_as(subjects.UPDATE, partial(endpoints.change, "update", updates.update))
        await bus.serve_as(subjects.PAUSE, partial(endpoints.change, "pause", updates.pause))
        await bus.serve_as(subjects.RESUME, partial(endpoints.change, "resume", updates.resume))
        await bus.serve_as(subjects.REQUEUE, partial(endpoints.change, "requeue", updates.requeue))
        await bus.serve_as(subjects.RERUN, endpoints.rerun)
        await bus.serve_as(subjects.DELETE, endpoints.delete)
        await bus.serve(internal.NODE_FACTS, endpoints.node_facts)
        await bus.serve(internal.SHARD_TIMERS, lambda _: self.commit_loop.read(self._shard_timers))
        await bus.serve_as(internal.SYNC, endpoints.sync)
        await bus.serve_as(log_messages.LEASE, endpoints.lease)
        await bus.serve_as(log_messages.PROPOSE, endpoints.propose)
        await bus.serve(log_messages.FETCH, endpoints.fetch)
        await bus.serve(log_messages.ASK_HEADS, endpoints.heads)
