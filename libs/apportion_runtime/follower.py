"""A proposer's copy of a shard, which changes only by the ledger's log."""

import asyncio
import gc
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Collection, Coroutine
from contextlib import nullcontext, suppress
from typing import NoReturn, TypeVar

from apportion.errors import NotFoundError, UnavailableError
from apportion.messages import Query
from apportion.subjects import Subject
from apportion_engine import Decision, State
from apportion_protocol import log_messages
from apportion_protocol.log_messages import Claim, Entry, Fetch, Head, Heads, Plan, ProposerRole, decode_changes
from apportion_runtime import collector
from apportion_runtime.bus import Bus
from apportion_runtime.service import now_ms
from apportion_runtime.telemetry import metrics, traces
from apportion_runtime.telemetry.metrics import Point
from apportion_runtime.waiting import wait_at_most

T = TypeVar("T")
R = TypeVar("R")
_log = logging.getLogger(__name__)
_ON_ITS_WAY_S = 0.05
_RETRY_S = 0.25
_RENEW_EVERY_S, _CLAIM_EVERY_S = 1, 0.5
_MOST_ENTRIES_WAITING = 10_000
_FETCH_TIMEOUT_S, _LONGEST_TIMEOUT_S = 20, 120


class Replica:
    """Only `catch_up` changes `state`, and may replace it. In between, a thread may plan on it."""

    def __init__(self, bus: Bus, shard: str, service: ProposerRole) -> None:
        self.shard = shard
        self.labels = {"service": service, "shard": shard}
        self.has_turn: bool | None = None  # Without it, the replica is only kept up to date.
        self.on_turn: Callable[[], None] = lambda: None  # Called when that changes.
        self._claim = Claim(shard, service, secrets.token_hex(8))
        self.state = State()
        self.head: Head | None = None
        self._bus = bus
        self._entries: deque[Entry] = deque(maxlen=_MOST_ENTRIES_WAITING)  # What is dropped is fetched.
        self._latest: Head | None = None  # The furthest that the log is known to have got.
        self._news = asyncio.Event()

    def hear(self, entry: Entry) -> None:
        self._entries.append(entry)
        self.hear_of(entry.head)

    def hear_of(self, head: Head) -> None:
        if self._latest is None or head.epoch != self._latest.epoch or head.position > self._latest.position:
            self._latest = head
        if self._latest != self.head:
            self._news.set()

    async def wait_for_news(self, timeout_s: float | None = None) -> None:
        await wait_at_most(self._news, timeout_s)

    async def catch_up(self) -> None:
        """Reach the furthest head that has been heard of so far."""
        goal = self._latest
        self._apply_heard()
        if self.head and not self._has_reached(goal):
            await self.wait_for_news(_ON_ITS_WAY_S)  # Word of a head may overtake its entry.
            self._apply_heard()
        if not self._has_reached(goal):
            await self._fetch()
        if not self._has_reached(self._latest):
            self._news.set()

    async def decide(self, one_round: Callable[[], list[Decision]]) -> list[Decision]:
        """In a thread, so that messages are still heard."""
        started_ms, started_s = now_ms(), time.monotonic()
        decisions = await asyncio.to_thread(one_round)
        metrics.ROUND.record(time.monotonic() - started_s, **self.labels)
        if traces.sampler:
            for decision in decisions:
                self._trace(decision, started_ms)
        return decisions

    async def propose(self, decisions: list[Decision]) -> int:
        """How many the ledger took. If it does not answer, its log will tell."""
        try:
            verdict = await self._bus.ask(log_messages.PROPOSE, Plan(self._claim, decisions))
        except UnavailableError:
            return 0
        self.hear_of(verdict.head)
        return verdict.taken

    async def claim_turn(self) -> None:
        """If the ledger does not answer, nothing changes."""
        with suppress(UnavailableError, NotFoundError):
            turn = await self._bus.ask(log_messages.LEASE, self._claim, timeout_s=_RENEW_EVERY_S)
            if turn.is_granted != self.has_turn:
                _log.info("shard %s: %s", self.shard, "leading" if turn.is_granted else "standing by")
                self.has_turn = turn.is_granted
                self._news.set()
                self.on_turn()

    async def keep_claiming(self) -> NoReturn:
        while True:
            await asyncio.sleep(_RENEW_EVERY_S if self.has_turn else _CLAIM_EVERY_S)
            await self.claim_turn()

    def _trace(self, decision: Decision, started_ms: int) -> None:
        steps = [(f"propose {decision.rule}", decision.job), *(("choose as victim", it.job) for it in decision.victims)]
        for name, job_id in steps:
            if traces.is_traced(job_id):
                job, details = self.state.jobs[job_id], {"shard": self.shard, "rule": decision.rule}
                traces.record(name, (job_id, job.name, job.queue.name), started_ms, now_ms(), details)

    def _has_reached(self, goal: Head | None) -> bool:
        if self.head is None or goal is None:
            return self.head is not None
        return self.head.epoch == goal.epoch and self.head.position >= goal.position

    def _apply_heard(self) -> None:
        self._news.clear()
        while self._entries:
            entry = self._entries.popleft()
            if self.head and entry.changes and entry.head == (self.head.epoch, self.head.position + 1):
                try:
                    self._apply(entry.changes)
                    self.head = entry.head
                except Exception as error:  # Whoever can publish there can send anything.
                    _log.warning("shard %s: loading afresh after a bad log entry (%.200r)", self.shard, error)
                    self.head = None

    async def _fetch(self) -> None:
        self._latest = None
        fetched = await _ask_ledger(self._bus, log_messages.FETCH, Fetch(self.shard, self.head), _FETCH_TIMEOUT_S)
        if fetched.snapshot:
            vars(self.state).clear()  # The caller still holds it, and two large states would not fit in memory.
            self.state = State()
            gc.collect()
        with collector.paused() if fetched.snapshot else nullcontext():
            for changes in fetched.entries:
                self._apply(changes)
        self.head = fetched.head
        self._apply_heard()

    def _apply(self, changes: bytes) -> None:
        for change in decode_changes(changes):
            self.state.apply(change)


Work = Callable[[Replica], Coroutine[None, None, NoReturn]]


async def follow(
    bus: Bus,
    service: ProposerRole,
    shards: Collection[str],
    work: Work,
    ready: Callable[[int], Coroutine[None, None, None]],
) -> None:
    """Run `work` on a replica of each of these shards, or of every one, as they come to exist.

    `ready` is called once those that exist now are loaded, with the number of nodes in the largest.
    """
    replicas: dict[str, Replica] = {}
    found: asyncio.Queue[Replica] = asyncio.Queue()

    def hear(heads: Heads) -> None:
        for shard, head in heads.shards.items():
            if shard not in replicas and (shard in shards or not shards):
                found.put_nowait(replicas.setdefault(shard, Replica(bus, shard, service)))
            if shard in replicas:
                replicas[shard].hear_of(head)

    async def start(replica: Replica) -> None:
        try:
            await replica.catch_up()
        except NotFoundError:  # A stray message named it.
            del replicas[replica.shard]
            return
        await bus.listen(log_messages.log(replica.shard), replica.hear)
        await bus.flush()
        hear(await _ask_ledger(bus, log_messages.ASK_HEADS, Query()))  # The log may have grown before it was heard.
        await replica.claim_turn()
        tasks.create_task(replica.keep_claiming())
        tasks.create_task(work(replica))

    await bus.listen(log_messages.HEADS, hear)
    hear(await _ask_ledger(bus, log_messages.ASK_HEADS, Query()))
    for missing in sorted(set(shards).difference(replicas)):
        _log.warning("there is no shard %s yet", missing)
    with metrics.reporting(
        lambda: [
            Point("apportion_leader", bool(it.has_turn) and bus.is_connected(), it.labels) for it in replicas.values()
        ]
    ):
        async with asyncio.TaskGroup() as tasks:
            while not found.empty():
                await start(found.get_nowait())
            await ready(max((len(replica.state.nodes) for replica in replicas.values()), default=0))
            while True:
                await start(await found.get())


async def _ask_ledger(bus: Bus, subject: Subject[T, R], message: T, timeout_s: float = 10) -> R:
    """A reply may be lost, or be so large that it takes long. So it waits longer after each that has not come."""
    while True:
        asked_s = time.monotonic()
        with suppress(UnavailableError):
            return await bus.ask(subject, message, timeout_s=timeout_s)
        timeout_s = min(max(timeout_s, 1.5 * (time.monotonic() - asked_s)), _LONGEST_TIMEOUT_S)
        await asyncio.sleep(_RETRY_S)
