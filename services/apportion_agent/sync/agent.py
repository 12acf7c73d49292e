"""The agent's async loops, which real and simulated nodes share.

`join` offers the nodes to the registry. `run` then keeps these loops going:

    lease       sends heartbeats to the registry. Each answer lets the driver's jobs run for a while longer.
    sync        sends reports to the ledger, and passes the reconciler's instructions to the driver
    exits       takes ended attempts from the driver, and asks for a sync
    health      sends a new offer when the node's condition changes
    measuring   sends GPU utilisation, for the audit

The ledger nudges the agent when it has new work, and the sync also polls in case a nudge is lost.

The lease is what keeps a job from running twice. If the agent is cut off at 0 s, then by default its lease expires at
120 s, the shims have killed the jobs by 150 s, and only at 180 s are the jobs requeued. Each answer has the `Terms`
that set those times, and each request names the terms that the agent follows. The registry's `leases.py` says why.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Protocol, TypeVar

from apportion.errors import ApportionError, BadInputError
from apportion.subjects import Subject
from apportion_agent.sync.reconciler import Delete, Reconciler, SetTimeLimit, Start, Stop
from apportion_agent.sync.utilisation import UtilisationSampler
from apportion_protocol import internal
from apportion_protocol.audit_messages import Readings
from apportion_protocol.node_messages import HEARTBEAT_S, Following, Heartbeat, Launch, Offer, Report, Terms
from apportion_runtime.bus import Bus
from apportion_runtime.clock import BOOT_CLOCK, Clock
from apportion_runtime.telemetry import traces
from apportion_runtime.waiting import wait_at_most

T = TypeVar("T")
R = TypeVar("R")
_log = logging.getLogger(__name__)
_CHECKS_BETWEEN_OFFERS = 30
_STOP_TIMEOUT_S = 7
_LEAVE_TIMEOUT_S = 2
_MEASURE_EVERY_S = 10
_MAX_READINGS_PER_S = 10_000


@dataclass(frozen=True)
class Timers:
    """How often the agent polls. The length of its lease is not here, since the registry relies on that."""

    heartbeat_s: float = HEARTBEAT_S  # Or less, under a short lease. The node's health is checked as often.
    sync_s: float = 2
    retry_s: float = 0.25
    sampler_tick_s: float = 1


TIMERS = Timers()


class Driver(Protocol):
    """Runs attempts. Each one that is started ends in exactly one report from `next_ends`."""

    def start(self, allocation: int, launch: Launch) -> str | None:
        """Returns the attempt's rendezvous, if it has one."""

    def stop(self, allocation: int, *, is_orphan: bool = False) -> None:
        """An orphan gets only a few seconds of grace."""

    def set_time_limit(self, allocation: int, limit_ms: int) -> None:
        """Replace an attempt's limit, which counts from its start. 0 means none."""

    def delete(self, allocation: int) -> None:
        """Delete the record of an attempt whose end the ledger has acknowledged."""

    async def next_ends(self) -> list[Report]:
        """Wait until some attempts have ended."""

    def renew(self, until_s: float, kill_by_s: float) -> None:
        """Replace the lease: attempts may run until the first time on CLOCK_BOOTTIME, and be gone by the second."""

    @property
    def has_fixed_grace(self) -> bool:
        """Whether some attempts ignore that second time, since an earlier release started them."""

    def abandon(self) -> None:
        """The agent is giving up the node. Quickly stop the attempts that no other agent could adopt."""


class Agent:
    """The monotonic time of `clock` must be the one on which the driver enforces the lease."""

    def __init__(
        self,
        bus: Bus,
        offer: Offer,
        reconciler: Reconciler,
        driver: Driver,
        sampler: UtilisationSampler,
        clock: Clock = BOOT_CLOCK,
        timers: Timers = TIMERS,
    ) -> None:
        self._bus = bus
        self._offer = offer
        self._reconciler = reconciler
        self._driver = driver
        self._sampler = sampler
        self._clock = clock
        self._timers = timers
        self._sync_due = asyncio.Event()
        self._leased_nodes = 0
        self._terms, self._terms_changed = Terms(), asyncio.Event()
        self._lease_until_s = self._sync_valid_until_s = 0.0
        self._last_errors: dict[str, str] = {}

    async def join(self) -> None:
        """Return once the nodes are accepted. Raises BadInputError if they are refused."""
        offer = self._offer
        nudges = internal.nudge_simulator(offer.agent) if offer.simulated else internal.nudge(offer.nodes[0].name)
        await self._bus.listen(nudges, lambda _: self._sync_due.set())
        await self._make_offer()

    async def run(self, service: str, detail: str = "ready", current_offer: Callable[[], Offer] | None = None) -> None:
        """Run for ever. `service` is announced as ready after the first sync. `current_offer` may block."""
        async with asyncio.TaskGroup() as tasks:
            if current_offer:
                tasks.create_task(self._keep_checking_health(current_offer))
            tasks.create_task(self._keep_lease())
            tasks.create_task(self._keep_collecting_exits())
            tasks.create_task(self._keep_measuring())
            tasks.create_task(self._keep_in_sync(service, detail))

    async def hand_back(self) -> None:
        """Stop every attempt so that it is requeued, and leave."""
        self._reconciler.leave()
        # This comes first, so that a gang's replicas on other nodes are not blamed when they lose their peers.
        await self._announce_leaving()
        self._driver.abandon()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_TIMEOUT_S):
                while self._reconciler.has_live_attempts:
                    await self._collect_exits()
        await self.leave()

    async def leave(self) -> None:
        """Take no more jobs, and send the last reports. The next agent sends any that do not arrive in time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LEAVE_TIMEOUT_S):
                await self._announce_leaving()
                while await self._sync() and self._reconciler.needs_sync:
                    pass

    async def _announce_leaving(self) -> None:
        beat = Heartbeat(agent=self._offer.agent, leaving=True, follows=self._following())
        await self._ask(internal.HEARTBEAT, beat, _LEAVE_TIMEOUT_S)

    async def _make_offer(self, *, again: bool = False) -> None:
        while True:
            asked_s, terms_then = self._clock.monotonic_s(), self._terms
            offer = self._offer.model_copy(update={"again": again, "follows": self._following()})
            if lease := await self._ask(internal.OFFER, offer):
                break
            await asyncio.sleep(self._timers.retry_s)
        if not lease.nodes:
            raise ApportionError("another agent has taken over all the nodes of this one")
        self._leased_nodes = lease.nodes
        self._renew(lease.terms, asked_s, terms_then)
        self._reconciler.request_full_sync()

    async def _keep_lease(self) -> None:
        while True:
            await wait_at_most(self._terms_changed, min(self._timers.heartbeat_s, self._terms.max_heartbeat_s))
            self._terms_changed.clear()
            asked_s, terms_then = self._clock.monotonic_s(), self._terms
            beat = Heartbeat(agent=self._offer.agent, follows=self._following())
            lease = await self._ask(internal.HEARTBEAT, beat, self._timers.heartbeat_s)
            if lease and lease.nodes >= self._leased_nodes:
                self._renew(lease.terms, asked_s, terms_then)
            elif lease:
                _log.warning(
                    "the lease covers only %d of %d nodes; offering them again", lease.nodes, self._leased_nodes
                )
                try:
                    await self._make_offer(again=True)
                except BadInputError:
                    self._driver.abandon()
                    raise

    def _following(self) -> Following | None:
        return Following(terms=self._terms.id, has_fixed_grace=self._driver.has_fixed_grace) if self._terms.id else None

    def _renew(self, terms: Terms, asked_s: float, terms_then: Terms) -> None:
        """The lease counts from the request, so it expires before the registry's even if the reply was slow.

        An offer and a heartbeat can be under way together. Once one has brought new terms, the other's may be older.
        """
        if self._terms not in (terms_then, terms):
            return
        self._lease_until_s = asked_s + terms.stop_after_s
        self._sync_valid_until_s = min(self._sync_valid_until_s, self._lease_until_s)
        self._driver.renew(self._lease_until_s, asked_s + terms.kill_after_s)
        if terms != self._terms:
            if terms.extension_s:
                _log.info("the control plane is stopping; jobs may run for %.0f s without it", terms.stop_after_s)
            self._terms = terms
            self._terms_changed.set()

    async def _keep_checking_health(self, current_offer: Callable[[], Offer]) -> None:
        """An unchanged offer is also repeated at times, since a delayed older one may have replaced it."""
        for checks in count(1):
            await asyncio.sleep(self._timers.heartbeat_s)
            before, self._offer = self._offer, await asyncio.to_thread(current_offer)
            if self._offer != before:
                _log.warning("node health changed: %s", "; ".join(self._offer.condition.troubles) or "healthy again")
            if self._offer != before or not checks % _CHECKS_BETWEEN_OFFERS:
                with suppress(BadInputError):  # Another agent has the name. The next heartbeat handles that.
                    await self._make_offer()

    async def _keep_measuring(self) -> None:
        sampler, due_s = self._sampler, 0.0
        while True:
            await asyncio.sleep(self._timers.sampler_tick_s + len(sampler.launches) / _MAX_READINGS_PER_S)
            if sampler.has_changed or (sampler.launches and self._clock.monotonic_s() >= due_s):
                sampler.has_changed, due_s = False, self._clock.monotonic_s() + _MEASURE_EVERY_S
                readings = await asyncio.to_thread(sampler.read, list(sampler.launches.values()))
                await self._ask(internal.READINGS, Readings(self._offer.agent, readings))

    async def _keep_collecting_exits(self) -> None:
        while True:
            await self._collect_exits()
            self._sync_due.set()

    async def _collect_exits(self) -> None:
        for report in await self._driver.next_ends():
            self._reconciler.ended(report)

    async def _keep_in_sync(self, service: str, detail: str) -> None:
        await self._sync_until_answered()
        await self._bus.announce_ready(service, detail)
        while True:
            if not self._reconciler.needs_sync:
                await wait_at_most(self._sync_due, self._timers.sync_s)
            await self._sync_until_answered()

    async def _sync_until_answered(self) -> None:
        # Without a lease there is no sync: each new attempt would be stopped at once, and be placed here again.
        while self._clock.monotonic_s() >= self._lease_until_s or not await self._sync():
            await asyncio.sleep(self._timers.retry_s)

    async def _sync(self) -> bool:
        self._sync_due.clear()
        request, self._sync_valid_until_s = self._reconciler.request(), self._lease_until_s
        desired = await self._ask(internal.SYNC, request)
        # If the agent was frozen until its lease expired, the attempts in this reply may have been requeued since.
        if desired is None or self._clock.monotonic_s() >= self._sync_valid_until_s:
            return False
        self._sampler.track(desired)
        for instruction in self._reconciler.synced(request, desired):
            match instruction:
                case Start(allocation, launch):
                    self._start(allocation, launch)
                case Stop(allocation, is_orphan):
                    self._driver.stop(allocation, is_orphan=is_orphan)
                case SetTimeLimit(allocation, limit_ms):
                    self._driver.set_time_limit(allocation, limit_ms)
                case Delete(allocation):
                    self._driver.delete(allocation)
                    self._sampler.remove(allocation)
        return True

    def _start(self, allocation: int, launch: Launch) -> None:
        began_ms = self._clock.now_ms()
        if rendezvous := self._driver.start(allocation, launch):
            self._reconciler.set_rendezvous(allocation, rendezvous)
        if launch.started_ms is None and traces.is_traced(launch.job_id):
            job = launch.job_id, launch.job, launch.queue
            traces.record("launch", job, began_ms, self._clock.now_ms(), {"replica": launch.replica})

    async def _ask(self, subject: Subject[T, R], message: T, timeout_s: float = 10) -> R | None:
        """Returns None after a failure that is worth a retry. A failure that repeats is logged only once."""
        if not self._bus.is_connected():  # nats-py would keep the requests of a long outage, and send them all at once.
            return None
        try:
            answer = await self._bus.ask(subject, message, timeout_s=timeout_s)
        except ApportionError as error:
            if isinstance(error, BadInputError) and isinstance(message, Offer):
                raise
            if self._last_errors.get(subject) != str(error):
                _log.warning("%s", error)
            self._last_errors[subject] = str(error)
            return None
        self._last_errors.pop(subject, None)
        return answer
