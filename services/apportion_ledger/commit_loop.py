"""The one loop that changes the ledger.

Each turn takes all the writes that have arrived, as one batch:

1. Look up the jobs and keys that they name.
2. Apply them to the state in memory, which collects the rows to write.
3. Commit those rows in one transaction. If there are none, only confirm that this ledger still leads.
4. Publish the changes, and answer the writes.
5. Run the short reads that arrived before the turn began. The memory and the tables now agree.

From step 2 until the commit, the memory is ahead of the tables, and nothing may read it for an answer. If a commit
fails, the memory is not rolled back: the loop ends, and the service loads the tables again.

Long reads do not run here. `apportion_ledger.reads` explains where they do.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple, NoReturn, TypeVar

from apportion.errors import ApportionError, UnavailableError
from apportion_ledger.events.replication_log import ReplicationLog
from apportion_ledger.machine.batch import Batch
from apportion_ledger.machine.jobs.known import Needs
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.storage.look_up import look_up
from apportion_ledger.storage.store import Store
from apportion_protocol import log_messages
from apportion_runtime.bus import Bus
from apportion_runtime.clock import Clock
from apportion_runtime.waiting import wait_at_most

T = TypeVar("T")
_KEYS_KEPT_MS = 24 * 3_600_000
_DELETE_KEYS_EVERY_S = 600
_REINDEX_AFTER_CHANGES = 4000
_RESTARTING = "the ledger is starting again; try again"


class _Write(NamedTuple):
    act: Callable[[], object]
    jobs: Collection[str]
    key: str | None
    needs: Needs | None
    answer: asyncio.Future[Any]


class CommitLoop:
    """Each of `listeners` is called with every batch that has been stored, and the seconds that its commit took."""

    def __init__(
        self, bus: Bus, store: Store, ledger: Ledger, log: ReplicationLog, clock: Clock, heads_every_s: float = 1
    ) -> None:
        self._bus, self._store, self._ledger, self._log, self._clock = bus, store, ledger, log, clock
        self._heads_every_s = heads_every_s
        self.listeners: list[Callable[[Batch, float], None]] = []
        self.version = 0  # Counts the batches that have changed anything.
        self._writes: list[_Write] = []
        self._reads: deque[tuple[Callable[[], Awaitable[object]], asyncio.Future[Any]]] = deque()
        self._unanswered: set[asyncio.Future[Any]] = set()
        self._arrived = asyncio.Event()
        self._unindexed_changes = 0
        self._is_committing = self._has_ended = False

    def write(
        self, act: Callable[[], T], jobs: Collection[str] = (), key: str | None = None, needs: Needs | None = None
    ) -> asyncio.Future[T]:
        """What `act` returns or raises, once that is committed. The rest says what it looks up."""
        self._writes.append(_Write(act, jobs, key, needs, self._new_answer()))
        return self._writes[-1].answer

    def read(self, look: Callable[[], T]) -> asyncio.Future[T]:
        """What `look` returns or raises, between two batches. Commits wait for it, so it must be short."""

        async def run() -> T:
            return look()

        return self.read_with_store(run)

    def read_with_store(self, look: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        """As `read`, for an agent's sync, which needs the memory and the store at the same moment."""
        self._reads.append((look, self._new_answer()))
        return self._reads[-1][1]

    def has_writes(self) -> bool:
        """Whether any are waiting or being committed. If not, the memory shows only what is committed."""
        return self._is_committing or bool(self._writes)

    async def run(self) -> NoReturn:
        clock, heads_at_s, delete_keys_at_s = self._clock, 0.0, 0.0
        try:
            while True:
                if self._store.is_closed():
                    raise UnavailableError("lost the connection to Postgres")
                self._arrived.clear()
                confirmed_reads = len(self._reads)
                await self._commit_batch()
                await self._answer_reads(confirmed_reads)
                if clock.monotonic_s() >= heads_at_s:  # Or a follower that lost the last entry would never know.
                    heads_at_s = clock.monotonic_s() + self._heads_every_s
                    await self._bus.publish(log_messages.HEADS, self._log.heads())
                if clock.monotonic_s() >= delete_keys_at_s:
                    delete_keys_at_s = clock.monotonic_s() + _DELETE_KEYS_EVERY_S
                    await self._store.delete_keys(clock.now_ms() - _KEYS_KEPT_MS)
                due_in_s = (self._ledger.next_due_ms - clock.now_ms()) / 1000
                await self._wait_for_work(min(heads_at_s - clock.monotonic_s(), due_in_s))
        finally:
            self._has_ended = True
            for answer in list(self._unanswered):
                _settle(answer, UnavailableError(_RESTARTING))

    def _new_answer(self) -> asyncio.Future[Any]:
        if self._has_ended:
            raise UnavailableError(_RESTARTING)
        answer = asyncio.get_running_loop().create_future()
        self._unanswered.add(answer)
        answer.add_done_callback(self._unanswered.discard)
        self._arrived.set()
        return answer

    async def _wait_for_work(self, timeout_s: float) -> None:
        await asyncio.sleep(0)  # The answers go out first.
        if self._unindexed_changes >= _REINDEX_AFTER_CHANGES:
            self._unindexed_changes = 0
            self._ledger.reindex()
        if not self._writes and not self._reads:
            await wait_at_most(self._arrived, timeout_s)

    async def _commit_batch(self) -> None:
        ledger, store = self._ledger, self._store
        writes, self._writes, self._is_committing = self._writes, [], True
        names, keys = {name for write in writes for name in write.jobs}, {write.key for write in writes if write.key}
        needs = [write.needs for write in writes if write.needs]
        ledger.commands.known.by_name, ledger.commands.keys = await look_up(store, names, keys, needs)
        ledger.begin(self._clock.now_ms())
        outcomes = []
        for write in writes:
            try:
                outcomes.append(write.act())
            except ApportionError as refusal:
                outcomes.append(refusal)
        batch = ledger.finish()
        started_s = self._clock.monotonic_s()
        if batch.has_rows:
            await store.commit(batch, ledger.builder.last_id)
        elif writes or self._reads or batch.changes:
            await store.confirm()
        took_s = self._clock.monotonic_s() - started_s
        await self._publish(batch)
        for write, outcome in zip(writes, outcomes, strict=True):
            _settle(write.answer, outcome)
        self._is_committing = False
        if batch.has_rows or batch.changes:
            self.version += 1
            self._unindexed_changes += sum(map(len, batch.changes.values())) + len(batch.gates) + len(batch.new_jobs)
        if batch.has_rows:
            for listener in self.listeners:
                listener(batch, took_s)

    async def _publish(self, batch: Batch) -> None:
        for shard, changes in batch.changes.items():
            await self._bus.publish(log_messages.log(shard), self._log.append(shard, changes))
        if batch.shards:
            await self._bus.publish(log_messages.HEADS, self._log.heads())
        for subject in sorted(batch.nudged):
            await self._bus.publish(subject)

    async def _answer_reads(self, count: int) -> None:
        """At least one, so that writes cannot starve them, and then only for as long as no write waits."""
        for number in range(count):
            if number:
                await asyncio.sleep(0)  # A write can arrive only while the event loop runs.
                if self._writes:
                    return
            look, answer = self._reads.popleft()
            try:
                if not answer.cancelled():
                    _settle(answer, await look())
            except Exception as error:
                if self._store.is_closed():
                    raise
                _settle(answer, error)


def _settle(answer: asyncio.Future[Any], outcome: object) -> None:
    if answer.done():
        return
    if isinstance(outcome, Exception):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
