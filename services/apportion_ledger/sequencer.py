"""The one loop that touches the ledger.

It takes every change that has arrived as one batch, commits that in one transaction, and only then publishes and
answers. Reads run between batches, so they never see what is not committed. Nothing is answered before Postgres has
confirmed, after its arrival, that this ledger still leads. Any failure of that or of a commit ends the loop, and the
service starts again from the tables.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple, NoReturn, TypeVar

from apportion.errors import ApportionError, UnavailableError
from apportion_ledger.accounting.gauges import Gauges
from apportion_ledger.events.outbox import Outbox
from apportion_ledger.events.replication_log import Feed
from apportion_ledger.machine.journal import Batch
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.storage.store import Store
from apportion_protocol import internal
from apportion_runtime.bus import Bus
from apportion_runtime.service import now_ms
from apportion_runtime.waiting import wait_at_most

T = TypeVar("T")
_HEADS_EVERY_S = 1
_TIDY_EVERY_S = 600


class _Write(NamedTuple):
    act: Callable[[], object]
    jobs: Collection[str]
    key: str | None
    answer: asyncio.Future[Any]


class Sequencer:
    def __init__(self, bus: Bus, store: Store, ledger: Ledger, feed: Feed, outbox: Outbox) -> None:
        self._bus, self._store, self._ledger, self._feed = bus, store, ledger, feed
        self._outbox, self.gauges = outbox, Gauges(ledger)
        self._writes: list[_Write] = []
        self._reads: deque[tuple[Callable[[], Awaitable[object]], asyncio.Future[Any]]] = deque()
        self._unanswered: set[asyncio.Future[Any]] = set()
        self._arrived = asyncio.Event()
        self._has_ended = False

    def write(self, act: Callable[[], T], jobs: Collection[str] = (), key: str | None = None) -> asyncio.Future[T]:
        """What `act` returns or raises, once that is committed. `jobs` and `key` are those that it looks up."""
        self._writes.append(_Write(act, jobs, key, self._expect()))
        return self._writes[-1].answer

    def read(self, look: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        self._reads.append((look, self._expect()))
        return self._reads[-1][1]

    async def run(self) -> NoReturn:
        heads_at_s = tidy_at_s = 0.0
        try:
            while True:
                if self._store.connection.is_closed():
                    raise UnavailableError("lost the connection to Postgres")
                self._arrived.clear()
                waiting = len(self._reads)
                await self._commit_batch()
                for _ in range(waiting):
                    await self._answer_read(*self._reads.popleft())
                    if self._writes:
                        break
                if time.monotonic() >= heads_at_s:  # A lost last entry leaves no gap to notice.
                    heads_at_s = time.monotonic() + _HEADS_EVERY_S
                    await self._bus.publish(internal.HEADS, self._feed.heads())
                if time.monotonic() >= tidy_at_s:
                    tidy_at_s = time.monotonic() + _TIDY_EVERY_S
                    await self._store.forget_old_keys(now_ms())
                await self._rest(min(heads_at_s - time.monotonic(), (self._ledger.next_due_ms - now_ms()) / 1000))
        finally:
            self._has_ended = True
            for answer in list(self._unanswered):
                _settle(answer, UnavailableError("the ledger is starting again; try again"))

    def _expect(self) -> asyncio.Future[Any]:
        if self._has_ended:
            raise UnavailableError("the ledger is starting again; try again")
        answer = asyncio.get_running_loop().create_future()
        self._unanswered.add(answer)
        answer.add_done_callback(self._unanswered.discard)
        self._arrived.set()
        return answer

    async def _rest(self, timeout_s: float) -> None:
        await asyncio.sleep(0)  # The answers go out first.
        if not self._writes and not self._reads:
            await wait_at_most(self._arrived, timeout_s)

    async def _commit_batch(self) -> None:
        ledger, store = self._ledger, self._store
        writes, self._writes = self._writes, []
        names, keys = {name for write in writes for name in write.jobs}, {write.key for write in writes if write.key}
        ledger.commands.jobs, ledger.commands.keys = await store.look_up(names, keys)
        ledger.begin(now_ms())
        outcomes = []
        for write in writes:
            try:
                outcomes.append(write.act())
            except ApportionError as refusal:
                outcomes.append(refusal)
        batch = ledger.finish()
        started_s = time.monotonic()
        if batch.has_rows:
            await store.commit(ledger, batch)
        elif writes or self._reads or batch.changes:
            await store.confirm(ledger)
        took_s = time.monotonic() - started_s
        await self._publish(batch)
        for write, outcome in zip(writes, outcomes, strict=True):
            _settle(write.answer, outcome)
        if batch.has_rows:
            self.gauges.committed(batch, took_s)

    async def _publish(self, batch: Batch) -> None:
        for shard, changes in batch.changes.items():
            await self._bus.publish(internal.log(shard), self._feed.append(shard, changes))
        if batch.shards:
            await self._bus.publish(internal.HEADS, self._feed.heads())
        for subject in sorted(batch.nudged):
            await self._bus.publish(subject)
        if batch.events:
            self._outbox.stored(batch.events)

    async def _answer_read(self, look: Callable[[], Awaitable[object]], answer: asyncio.Future[Any]) -> None:
        try:
            _settle(answer, await look())
        except Exception as error:
            if self._store.connection.is_closed():
                raise
            _settle(answer, error)


def _settle(answer: asyncio.Future[Any], outcome: object) -> None:
    if answer.done():
        return
    if isinstance(outcome, Exception):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
