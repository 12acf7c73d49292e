"""A proposer's copy of a shard, which changes only by following the ledger's log.

The ledger publishes each entry once, and announces the log's head from time to time. Messages may be lost, repeated or
reordered, so a follower applies only the entry that comes right after its own head, and fetches whatever it lacks.
For example, a follower at position 7 that receives entry 9 drops it, and fetches all that comes after 7. If the ledger
has not kept those entries, or is in a new epoch, it sends a snapshot instead.

Several processes may follow a shard. Only the one with the shard's lease proposes, and the others stay up to date so
that they can take over at once.
"""

import asyncio
import gc
import logging
import secrets
from collections import deque
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from apportion.errors import NotFoundError, UnavailableError
from apportion.messages import Query
from apportion.subjects import Subject
from apportion_engine import Decision, State, changes
from apportion_protocol import log_messages
from apportion_protocol.checkup_messages import RELEASE
from apportion_protocol.log_messages import Entry, Fetch, Head, Heads, LeaseRequest, Plan, ProposerRole, decode_changes
from apportion_runtime import gc_control
from apportion_runtime.bus import Bus
from apportion_runtime.clock import SYSTEM_CLOCK, Clock
from apportion_runtime.telemetry import metrics, traces
from apportion_runtime.telemetry.metrics import Point
from apportion_runtime.waiting import wait_at_most

T = TypeVar("T")
R = TypeVar("R")
_log = logging.getLogger(__name__)
_WAIT_FOR_ENTRY_S = 0.05
_MAX_BUFFERED_ENTRIES, _MAX_BUFFERED_BYTES = 10_000, 64 << 20
_FETCH_TIMEOUT_S, _MAX_TIMEOUT_S = 20, 120
_LARGE_STATE = 1000  # Jobs and nodes. A smaller state is not worth a full garbage collection.

OnRound = Callable[["Follower", list[Decision]], None]
"""Sees each round's decisions, in the round's thread, with the follower still at the head that they were made for."""


@dataclass(frozen=True)
class FollowerTimers:
    ask_again_after_s: float = 0.1  # When the ledger has not answered.
    renew_lease_every_s: float = 1
    request_lease_every_s: float = 0.5  # While another process has it.


_TIMERS = FollowerTimers()


class Follower:
    """Only `catch_up` changes `state`, and may replace it. In between, a thread may plan on it."""

    def __init__(
        self,
        bus: Bus,
        shard: str,
        service: ProposerRole,
        clock: Clock = SYSTEM_CLOCK,
        timers: FollowerTimers = _TIMERS,
        on_round: OnRound | None = None,
    ) -> None:
        self.shard = shard
        self.labels = {"service": service, "shard": shard}
        self.has_lease: bool | None = None  # None until the ledger has answered.
        self.on_lease_change: Callable[[], None] = lambda: None
        self._lease_request = LeaseRequest(shard, service, secrets.token_hex(8))
        self.state = State()
        self.head: Head | None = None
        self._bus, self._clock, self._timers, self._on_round = bus, clock, timers, on_round
        self._entries: deque[Entry] = deque()
        self._buffered_bytes = 0
        self._latest: Head | None = None  # The furthest head that the ledger has told of.
        self._changed = asyncio.Event()

    def receive_entry(self, entry: Entry) -> None:
        """An entry for which there is no room is fetched later."""
        if len(self._entries) < _MAX_BUFFERED_ENTRIES and self._buffered_bytes < _MAX_BUFFERED_BYTES:
            self._entries.append(entry)
            self._buffered_bytes += len(entry.changes or b"")
        self.receive_head(entry.head)

    def receive_head(self, head: Head) -> None:
        if self._latest is None or head.epoch != self._latest.epoch or head.position > self._latest.position:
            self._latest = head
        if self._latest != self.head:
            self._changed.set()

    async def wait_for_change(self, timeout_s: float | None = None) -> None:
        await wait_at_most(self._changed, timeout_s)

    async def catch_up(self) -> None:
        """Reach the furthest head that has been received so far."""
        goal = self._latest
        must_fetch = any(entry.changes is None for entry in self._entries)
        self._apply_received()
        if self.head and not self._has_reached(goal) and not must_fetch:
            await self.wait_for_change(_WAIT_FOR_ENTRY_S)  # A head may arrive just before its entry.
            self._apply_received()
        if not self._has_reached(goal):
            await self._fetch()
        if not self._has_reached(self._latest):
            self._changed.set()

    async def run_round(self, one_round: Callable[[], list[Decision]]) -> list[Decision]:
        """The round runs in a thread, so that messages are still received."""

        def run() -> list[Decision]:
            decisions = one_round()
            if self._on_round:
                self._on_round(self, decisions)
            return decisions

        started_ms, started_s = self._clock.now_ms(), self._clock.monotonic_s()
        decisions = await asyncio.to_thread(run)
        metrics.ROUND.record(self._clock.monotonic_s() - started_s, **self.labels)
        if traces.sampler:
            for decision in decisions:
                self._trace(decision, started_ms)
        return decisions

    async def propose(self, decisions: list[Decision]) -> int:
        """How many decisions the ledger committed. Without an answer that is 0, and the log shows what happened."""
        try:
            result = await self._bus.ask(log_messages.PROPOSE, Plan(self._lease_request, decisions))
        except UnavailableError:
            return 0
        self.receive_head(result.head)
        return result.taken

    async def request_lease(self) -> None:
        """If the ledger does not answer, nothing changes."""
        with suppress(UnavailableError, NotFoundError):
            request = replace(self._lease_request, release=RELEASE, now_ms=self._clock.now_ms())
            reply = await self._bus.ask(log_messages.LEASE, request, timeout_s=self._timers.renew_lease_every_s)
            if reply.is_granted != self.has_lease:
                _log.info("shard %s: %s", self.shard, "leading" if reply.is_granted else "standing by")
                self.has_lease = reply.is_granted
                self._changed.set()
                self.on_lease_change()

    async def keep_requesting_lease(self) -> NoReturn:
        while True:
            await asyncio.sleep(
                self._timers.renew_lease_every_s if self.has_lease else self._timers.request_lease_every_s
            )
            await self.request_lease()

    def _trace(self, decision: Decision, started_ms: int) -> None:
        steps = [(f"propose {decision.rule}", decision.job), *(("choose as victim", it.job) for it in decision.victims)]
        for name, job_id in steps:
            if traces.is_traced(job_id):
                job, details = self.state.jobs[job_id], {"shard": self.shard, "rule": decision.rule}
                traces.record(name, (job_id, job.name, job.queue.name), started_ms, self._clock.now_ms(), details)

    def _has_reached(self, goal: Head | None) -> bool:
        if self.head is None or goal is None:
            return self.head is not None
        return self.head.epoch == goal.epoch and self.head.position >= goal.position

    def _apply_received(self) -> None:
        self._changed.clear()
        while self._entries:
            entry = self._entries.popleft()
            self._buffered_bytes -= len(entry.changes or b"")
            if self.head and entry.changes and entry.head == (self.head.epoch, self.head.position + 1):
                try:
                    self._apply(entry.changes)
                    self.head = entry.head
                except Exception as error:  # The owner's programs can publish anything on the log's subject.
                    _log.warning("shard %s: bad log entry; loading a snapshot (%.200r)", self.shard, error)
                    self.head = None

    async def _fetch(self) -> None:
        self._latest = None
        fetch = Fetch(self.shard, self.head)
        fetched = await _ask_ledger(self._bus, self._clock, self._timers, log_messages.FETCH, fetch, _FETCH_TIMEOUT_S)
        if fetched.snapshot:
            was_large = len(self.state.jobs) + len(self.state.nodes) >= _LARGE_STATE
            vars(self.state).clear()  # The caller still refers to it, and two large states may not fit in memory.
            self.state = State()
            if was_large:
                gc.collect()
            with gc_control.paused():
                self._load(fetched.entries)
        else:
            for entry in fetched.entries:
                self._apply(entry)
        self.head = fetched.head
        self._apply_received()

    def _load(self, pages: list[bytes]) -> None:
        snapshot = [change for page in pages for change in decode_changes(page)]
        gated = [job for change in snapshot if isinstance(change, changes.Gated) for job in change.jobs]
        self.state.jobs.expect_changes([*gated, *(it.job for it in snapshot if isinstance(it, changes.Placed))])
        for change in snapshot:
            self.state.apply(change)

    def _apply(self, entry: bytes) -> None:
        for change in decode_changes(entry):
            self.state.apply(change)


Work = Callable[[Follower], Coroutine[None, None, NoReturn]]


async def follow(
    bus: Bus,
    service: ProposerRole,
    shards: Collection[str],
    work: Work,
    ready: Callable[[int], Coroutine[None, None, None]],
    clock: Clock,
    timers: FollowerTimers,
    on_round: OnRound | None = None,
) -> None:
    """Run `work` on a follower of each of these shards, or of every one, as they come to exist.

    `ready` is called once those that exist now are loaded, with the number of nodes in the largest.
    """
    followers: dict[str, Follower] = {}
    found: asyncio.Queue[Follower] = asyncio.Queue()

    def receive_heads(heads: Heads) -> None:
        for shard, head in heads.shards.items():
            if shard not in followers and (shard in shards or not shards):
                found.put_nowait(followers.setdefault(shard, Follower(bus, shard, service, clock, timers, on_round)))
            if shard in followers:
                followers[shard].receive_head(head)

    async def ask_for_heads() -> None:
        receive_heads(await _ask_ledger(bus, clock, timers, log_messages.ASK_HEADS, Query()))

    async def start(follower: Follower) -> None:
        try:
            await follower.catch_up()
        except NotFoundError:  # A stray message named a shard that does not exist.
            del followers[follower.shard]
            return
        await bus.listen(log_messages.log(follower.shard), follower.receive_entry)
        await bus.flush()
        await ask_for_heads()  # The log may have grown before the subscription began.
        await follower.request_lease()
        tasks.create_task(follower.keep_requesting_lease())
        tasks.create_task(work(follower))

    await bus.listen(log_messages.HEADS, receive_heads)
    await ask_for_heads()
    for missing in sorted(set(shards).difference(followers)):
        _log.warning("there is no shard %s yet", missing)
    with metrics.reporting(
        lambda: [
            Point("apportion_leader", bool(it.has_lease) and bus.is_connected(), it.labels) for it in followers.values()
        ]
    ):
        async with asyncio.TaskGroup() as tasks:
            while not found.empty():
                await start(found.get_nowait())
            await ready(max((len(follower.state.nodes) for follower in followers.values()), default=0))
            while True:
                await start(await found.get())


async def _ask_ledger(
    bus: Bus, clock: Clock, timers: FollowerTimers, subject: Subject[T, R], message: T, timeout_s: float = 10
) -> R:
    """Ask until the ledger answers. The timeout grows with each try, in case the reply is large and slow, not lost."""
    while True:
        asked_s = clock.monotonic_s()
        with suppress(UnavailableError):
            return await bus.ask(subject, message, timeout_s=timeout_s)
        timeout_s = min(max(timeout_s, 1.5 * (clock.monotonic_s() - asked_s)), _MAX_TIMEOUT_S)
        await asyncio.sleep(timers.ask_again_after_s)
