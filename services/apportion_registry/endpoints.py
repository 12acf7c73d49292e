"""The registry's handlers for offers, heartbeats, cordons and deletions, and how their changes reach the ledger.

The registry and the ledger both store the nodes, and the ledger may refuse a change. So changes go one at a time, each
in three steps:

1. Store the change as *unanswered*.
2. Push it to the ledger.
3. Apply it to the nodes if the ledger accepts it, or discard it if the ledger refuses.

After a crash or a lost reply, the unanswered change is pushed again before any other. So the two services differ only
while the ledger is away.

Heartbeats are answered all the while, except for an agent whose jobs the unanswered change requeues. With a renewed
lease, that agent could start a job just before the ledger gives it to another node.

A lease goes out only after a statement that began after its request arrived. That stores its length, and shows that
this registry still led at that time. All the heartbeats that wait share one statement.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from apportion.callers import Caller
from apportion.errors import ApportionError, BadInputError, UnavailableError
from apportion.messages import Cordon, DeleteNodes, Effect, Receipt, Result, Uncordon
from apportion_protocol import internal
from apportion_protocol.node_messages import Following, Heartbeat, Lease, NodeFact, NodeFacts, Offer, Order
from apportion_registry.directory import NodeDirectory
from apportion_registry.store import NodeStore
from apportion_registry.timers import Timers
from apportion_runtime.bus import Bus
from apportion_runtime.clock import Clock

_MakeFacts = Callable[[int, float], list[NodeFact]]  # From the next version and the time.
_log = logging.getLogger(__name__)


class NodeEndpoints:
    def __init__(self, bus: Bus, store: NodeStore, directory: NodeDirectory, clock: Clock, timers: Timers) -> None:
        self._now_s = clock.monotonic_s
        self._timers = timers
        self._bus = bus
        self._store = store
        self._directory = directory
        self._changing = asyncio.Lock()
        self._ledger_has_all = False
        self._agents_losing_jobs = directory.agents_losing_jobs(store.unanswered)
        self._using_store = asyncio.Lock()  # It takes one statement at a time.
        self._save_due, self._next_save_done = asyncio.Event(), asyncio.Event()
        self._checked_at = asyncio.get_running_loop().time()
        # Nodes whose deletion went through after its caller was told to try again. That retry must succeed.
        self._deleted_late: set[str] = set()

    async def offer(self, caller: Caller, offer: Offer) -> Lease:
        def make_facts(version: int, now_s: float) -> list[NodeFact]:
            self._directory.require_offer(caller, offer)
            return self._directory.offer(offer, version, now_s)

        # An offer that changes nothing skips the ledger, so agents can rejoin while a large ledger is still loading.
        if make_facts(0, asked_s := self._now_s()) or self._store.unanswered:
            try:
                await self._change(make_facts)
            except BadInputError as refusal:
                taken = [it for it in make_facts(0, self._now_s()) if self._directory.changes_agent(it)]
                if self._directory.guarded(taken, self._now_s()):
                    # The node's new agent should keep trying until the old agent's jobs are sure to be gone.
                    raise UnavailableError(str(refusal)) from None
                raise
        if not self._directory.has_left_since(offer.agent, asked_s):
            self._renew(offer.agent, offer.follows)
        return await self._stored_lease(offer.agent)

    async def heartbeat(self, caller: Caller, beat: Heartbeat) -> Lease:
        self._directory.require_agent(caller, beat.agent)
        # An agent that leaves hands its jobs back next, and they must not be placed on its nodes again.
        if self._renew(beat.agent, beat.follows, leaving=beat.leaving) and beat.leaving:
            await self.update_presence()
        return await self._stored_lease(beat.agent)

    async def order(self, order: Order, caller: Caller, command: Uncordon) -> Receipt:
        names, reason = dict.fromkeys(command.nodes), command.reason if isinstance(command, Cordon) else None
        await self._change(partial(self._directory.order, names, order, reason), (caller.name, order))
        return Receipt(results=[Result(kind="node", name=name, effect=order) for name in names])

    async def delete(self, caller: Caller, command: DeleteNodes) -> Receipt:
        names = dict.fromkeys(command.nodes)

        def make_facts(version: int, now_s: float) -> list[NodeFact]:
            left = [it for it in names if it in self._directory.facts or it not in self._deleted_late]
            return self._directory.delete(left, version, now_s)

        await self._change(make_facts, (caller.name, "deleted"), force=command.force)
        return Receipt(results=[Result(kind="node", name=name, effect="deleted") for name in names])

    async def update_presence(self) -> None:
        with suppress(UnavailableError):
            await self._change(self._directory.expire)

    async def keep_saving_leases(self) -> NoReturn:
        leases = self._directory.leases
        while True:
            await self._save_due.wait()
            async with self._using_store:
                self._save_due.clear()
                done, self._next_save_done = self._next_save_done, asyncio.Event()
                lengths, leases.unsaved = leases.unsaved, {}
                await self._store.save_lease_lengths(lengths)
            done.set()

    def _overlook_any_outage(self) -> None:
        """Silence counts only while the control plane is up: not while this is frozen, cut off or without a ledger."""
        checked_before, self._checked_at = self._checked_at, asyncio.get_running_loop().time()
        since_s = self._checked_at - checked_before
        if since_s > self._timers.late_tick_s or not self._bus.is_connected():
            self._directory.leases.overlook(since_s, self._now_s())

    def _renew(self, agent: str, follows: Following | None, *, leaving: bool = False) -> bool:
        if agent in self._agents_losing_jobs:
            raise UnavailableError("the ledger has yet to requeue the jobs of this node; try again")
        return self._directory.renew(agent, self._now_s(), follows, leaving=leaving)

    async def _stored_lease(self, agent: str) -> Lease:
        lease = self._directory.lease(agent)
        self._save_due.set()
        await self._next_save_done.wait()
        return lease

    async def _change(
        self, make_facts: _MakeFacts, action: tuple[str, Effect] | None = None, *, force: bool = False
    ) -> None:
        try:
            async with asyncio.timeout(self._timers.max_wait_s):
                await self._changing.acquire()
        except TimeoutError:
            raise UnavailableError("the registry is waiting for the ledger; try again") from None
        try:
            await self._reconcile()
            self._overlook_any_outage()
            if facts := make_facts(self._store.version + 1, self._now_s()):
                guarded = [] if force else self._directory.guarded(facts, self._now_s())
                change = NodeFacts(facts=facts, guarded=guarded, action=action)
                self._agents_losing_jobs = self._directory.agents_losing_jobs(change)
                async with self._using_store:
                    await self._store.begin(change)
                await self._push_and_record(change)
        finally:
            self._changing.release()

    async def _reconcile(self) -> None:
        """Finish an unanswered change. After a start, also push every node unless the ledger is at our version."""
        if not self._ledger_has_all and not self._store.unanswered:
            self._ledger_has_all = await self._push(NodeFacts(facts=[])) == str(self._store.version).encode()
        if change := self._store.unanswered:
            with suppress(BadInputError):  # Its caller was told to try again, and will be refused then.
                await self._push_and_record(change)
                self._deleted_late = {it.name for it in change.facts if not it.spec} or self._deleted_late
        if not self._ledger_has_all:
            await self._push(NodeFacts(facts=list(self._directory.facts.values())))
            self._ledger_has_all = True

    async def _push_and_record(self, change: NodeFacts) -> None:
        try:
            await self._push(change)
        except BadInputError:
            async with self._using_store:
                await self._store.discard()
            self._agents_losing_jobs = set()
            raise
        async with self._using_store:
            await self._store.accept()
        self._agents_losing_jobs = set()
        self._directory.record(change.facts, self._now_s())
        counts = Counter(fact.presence if fact.spec else "deleted" for fact in change.facts)
        _log.info("nodes: %s", ", ".join(f"{count} {state}" for state, count in counts.items()))

    async def _push(self, facts: NodeFacts) -> bytes:
        try:
            return await self._bus.ask(internal.NODE_FACTS, facts)
        except BadInputError:
            raise
        except ApportionError as error:
            raise UnavailableError(f"the ledger has not taken the change to the nodes yet ({error})") from None
