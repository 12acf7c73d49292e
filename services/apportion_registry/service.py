"""The registry's shell: requests in, facts out to the ledger.

Changes go one at a time. One that the ledger has not answered is sent again before any other, so the two never differ
for longer than the ledger is away. Heartbeats are answered from memory all the while, unless that change requeues the
agent's jobs: with a new lease, it could start one of them just before the ledger gives it to another node.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.resources import files

from apportion import subjects
from apportion.callers import OWNER, Caller
from apportion.errors import ApportionError, BadInputError, UnavailableError
from apportion.messages import Cordon, DeleteNodes, Effect, Receipt, Result, Uncordon
from apportion_protocol import internal
from apportion_protocol.audit_messages import Readings
from apportion_protocol.node_messages import Heartbeat, Lease, NodeFact, NodeFacts, Offer, Order
from apportion_registry.roster import Roster
from apportion_registry.store import Store
from apportion_registry.usage import UsageBook
from apportion_runtime import database
from apportion_runtime.bus import Bus
from apportion_runtime.telemetry import metrics

_Plan = Callable[[int, float], list[NodeFact]]
_log = logging.getLogger(__name__)
_TICK_S = 0.5
_LONGEST_WAIT_S = 10
_TRUSTS_ITS_LEAD_S = 30  # One that wakes from a longer freeze may have a successor, which has given up on an agent.


async def serve(bus: Bus) -> None:
    async with (
        database.lead("registry", files("apportion_registry") / "migrations", bus.is_connected) as connection,
        database.connect("registry") as second_connection,
        asyncio.TaskGroup() as tasks,
    ):
        store, roster = await Store.open(connection), Roster()
        roster.record(await store.facts(), time.monotonic())
        registry = _Registry(bus, store, roster)
        await bus.serve_as(internal.OFFER, registry.offer)
        await bus.serve_as(internal.HEARTBEAT, registry.heartbeat)
        await bus.serve_as(subjects.DELETE_NODES, registry.delete)
        await bus.serve_as(subjects.CORDON, partial(registry.order, "cordoned"))
        await bus.serve_as(subjects.DRAIN, partial(registry.order, "drained"))
        await bus.serve_as(subjects.UNCORDON, partial(registry.order, "uncordoned"))
        book = UsageBook(second_connection)
        tasks.create_task(book.run())

        async def hear_readings(caller: Caller, message: Readings) -> None:
            roster.require_agent(caller, message.agent)
            if caller is OWNER or roster.held_by(message.agent):
                await book.hear(message)

        await bus.serve_as(internal.READINGS, hear_readings)
        await bus.serve(internal.USAGE, book.usage)
        await bus.announce_ready("registry")
        with metrics.reporting(lambda: [metrics.leading("registry", bus.is_connected()), *book.points()]):
            while not connection.is_closed():
                await registry.update_presence()
                await asyncio.sleep(_TICK_S)
            raise UnavailableError("lost the connection to Postgres")


class _Registry:
    def __init__(self, bus: Bus, store: Store, roster: Roster) -> None:
        self._bus = bus
        self._store = store
        self._roster = roster
        self._changing = asyncio.Lock()
        self._pushed_all = False
        self._losers = roster.losers(store.unanswered)
        self._confirmed_s = time.monotonic()
        self._deleted_late: set[str] = set()  # Whoever was told to try again must not hear that it failed.

    async def offer(self, caller: Caller, offer: Offer) -> Lease:
        def plan(version: int, now_s: float) -> list[NodeFact]:
            self._roster.require_offer(caller, offer)
            return self._roster.offer(offer, version, now_s)

        # The same again needs no ledger, so its agent goes on to heartbeats while a large ledger is still loading.
        if plan(0, asked_s := time.monotonic()) or self._store.unanswered:
            try:
                await self._change(plan)
            except BadInputError as refusal:  # A node's new agent waits until the old one's jobs are sure to be gone.
                taken = [it for it in plan(0, time.monotonic()) if self._roster.changes_hands(it)]
                raise (
                    UnavailableError(str(refusal)) if self._roster.guarded(taken, time.monotonic()) else refusal
                ) from None
        if not self._roster.has_left_since(offer.agent, asked_s):
            self._hear(offer.agent)
        return Lease(nodes=self._roster.held_by(offer.agent))

    async def heartbeat(self, caller: Caller, beat: Heartbeat) -> Lease:
        self._roster.require_agent(caller, beat.agent)
        # An agent that leaves hands its jobs back next, and they must not be placed on its nodes again.
        if self._hear(beat.agent, leaving=beat.leaving) and beat.leaving:
            await self.update_presence()
        return Lease(nodes=self._roster.held_by(beat.agent))

    async def order(self, order: Order, caller: Caller, command: Uncordon) -> Receipt:
        names, reason = dict.fromkeys(command.nodes), command.reason if isinstance(command, Cordon) else None
        await self._change(partial(self._roster.order, names, order, reason), (caller.name, order))
        return Receipt(results=[Result(kind="node", name=name, effect=order) for name in names])

    async def delete(self, caller: Caller, command: DeleteNodes) -> Receipt:
        names = dict.fromkeys(command.nodes)

        def plan(version: int, now_s: float) -> list[NodeFact]:
            left = [it for it in names if it in self._roster.facts or it not in self._deleted_late]
            return self._roster.delete(left, version, now_s)

        await self._change(plan, (caller.name, "deleted"), force=command.force)
        return Receipt(results=[Result(kind="node", name=name, effect="deleted") for name in names])

    async def update_presence(self) -> None:
        with suppress(UnavailableError):
            await self._change(self._roster.lapse)

    def _hear(self, agent: str, *, leaving: bool = False) -> bool:
        if time.monotonic() - self._confirmed_s > _TRUSTS_ITS_LEAD_S:
            raise UnavailableError("the registry is not sure that it still leads; try again")
        if agent in self._losers:
            raise UnavailableError("the ledger has yet to requeue the jobs of this node; try again")
        return self._roster.hear(agent, time.monotonic(), leaving=leaving)

    async def _change(self, plan: _Plan, action: tuple[str, Effect] | None = None, *, force: bool = False) -> None:
        try:
            async with asyncio.timeout(_LONGEST_WAIT_S):
                await self._changing.acquire()
        except TimeoutError:
            raise UnavailableError("the registry is waiting for the ledger; try again") from None
        try:
            if (asked_s := time.monotonic()) - self._confirmed_s > _TRUSTS_ITS_LEAD_S / 10:
                await self._store.confirm()
                self._confirmed_s = asked_s
            await self._catch_up()
            if facts := plan(self._store.version + 1, time.monotonic()):
                guarded = [] if force else self._roster.guarded(facts, time.monotonic())
                change = NodeFacts(facts=facts, guarded=guarded, action=action)
                self._losers = self._roster.losers(change)
                await self._store.propose(change)
                await self._settle(change)
        finally:
            self._changing.release()

    async def _catch_up(self) -> None:
        if not self._pushed_all and not self._store.unanswered:
            self._pushed_all = await self._push(NodeFacts(facts=[])) == str(self._store.version).encode()
        if change := self._store.unanswered:
            with suppress(BadInputError):  # Whoever asked for it was told to try again, and will be refused then.
                await self._settle(change)
                self._deleted_late = {it.name for it in change.facts if not it.spec} or self._deleted_late
        if not self._pushed_all:
            await self._push(NodeFacts(facts=list(self._roster.facts.values())))
            self._pushed_all = True

    async def _settle(self, change: NodeFacts) -> None:
        try:
            await self._push(change)
        except BadInputError:
            await self._store.discard()
            self._losers = set()
            raise
        await self._store.accept()
        self._losers = set()
        self._roster.record(change.facts, time.monotonic())
        counts = Counter(fact.presence if fact.spec else "deleted" for fact in change.facts)
        _log.info("nodes: %s", ", ".join(f"{count} {state}" for state, count in counts.items()))

    async def _push(self, facts: NodeFacts) -> bytes:
        try:
            return await self._bus.ask(internal.NODE_FACTS, facts)
        except BadInputError:
            raise
        except ApportionError as error:
            raise UnavailableError(f"the ledger has not taken the change to the nodes yet ({error})") from None
