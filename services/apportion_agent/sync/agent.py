"""The async shell that both kinds of agent share: the lease with the registry, and the sync with the ledger."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Protocol, TypeVar

from apportion.errors import ApportionError, BadInputError
from apportion.subjects import Subject
from apportion_agent.sync.meter import Meter
from apportion_agent.sync.reconciler import Forget, Reconciler, Start, Stop
from apportion_protocol import internal
from apportion_protocol.audit_messages import Readings
from apportion_protocol.node_messages import HEARTBEAT_S, SELF_FENCE_AFTER_S, Heartbeat, Launch, Offer, Report
from apportion_runtime.bus import Bus
from apportion_runtime.service import now_ms
from apportion_runtime.telemetry import traces
from apportion_runtime.waiting import wait_at_most

T = TypeVar("T")
R = TypeVar("R")
_log = logging.getLogger(__name__)
_SYNC_S = 2
_LOOKS_BETWEEN_OFFERS = 30
_RETRY_S = 0.25
_STOPPING_S = 7
_FAREWELL_S = 2
_MEASURE_EVERY_S = 10
_READINGS_A_SECOND = 10_000


class Runner(Protocol):
    """What runs attempts. Each one that is started ends in exactly one report from `next_ends`."""

    def start(self, allocation: int, launch: Launch) -> str | None:
        """Returns its rendezvous, if it has one."""

    def stop(self, allocation: int) -> None: ...

    def forget(self, allocation: int) -> None: ...

    async def next_ends(self) -> list[Report]: ...

    def renew(self, until_s: float) -> None:
        """Attempts may run until this time on CLOCK_BOOTTIME."""

    def abandon(self) -> None:
        """The node is given up: stop soon whatever another agent could not carry on."""


class Agent:
    def __init__(self, bus: Bus, offer: Offer, reconciler: Reconciler, runner: Runner, meter: Meter) -> None:
        self._bus = bus
        self._offer = offer
        self._reconciler = reconciler
        self._runner = runner
        self._meter = meter
        self._sync_due = asyncio.Event()
        self._nodes_held = 0
        self._lease_until_s = 0.0
        self._failing: dict[str, str] = {}

    async def join(self) -> None:
        """Return once the nodes are accepted. Raises BadInputError if they are refused."""
        offer = self._offer
        nudges = internal.nudge_simulator(offer.agent) if offer.simulated else internal.nudge(offer.nodes[0].name)
        await self._bus.listen(nudges, lambda _: self._sync_due.set())
        await self._make_offer()

    async def run(self, service: str, detail: str = "ready", look: Callable[[], Offer] | None = None) -> None:
        """Be ready as `service` after the first sync, and carry on for ever. `look` finds the present offer."""
        async with asyncio.TaskGroup() as tasks:
            if look:
                tasks.create_task(self._keep_looking(look))
            tasks.create_task(self._keep_lease())
            tasks.create_task(self._keep_collecting())
            tasks.create_task(self._keep_measuring())
            tasks.create_task(self._keep_in_sync(service, detail))

    async def hand_back(self) -> None:
        """Stop every attempt so that it is requeued, and leave."""
        self._reconciler.leave()
        await self._say_goodbye()  # First, so that a gang's replicas on other nodes are not blamed for failing.
        self._runner.abandon()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOPPING_S):
                while self._reconciler.has_live_attempts:
                    await self._collect()
        await self.leave()

    async def leave(self) -> None:
        """Take no more work. What the ledger does not hear in time, the next agent reports."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_S):
                await self._say_goodbye()
                while await self._sync() and self._reconciler.has_news:
                    pass

    async def _say_goodbye(self) -> None:
        await self._ask(internal.HEARTBEAT, Heartbeat(agent=self._offer.agent, leaving=True), _FAREWELL_S)

    async def _make_offer(self, *, again: bool = False) -> None:
        while True:
            asked_s, offer = _now_s(), self._offer.model_copy(update={"again": again})
            if lease := await self._ask(internal.OFFER, offer):
                break
            await asyncio.sleep(_RETRY_S)
        if not lease.nodes:
            raise ApportionError("another agent has taken over all the nodes of this one")
        self._nodes_held = lease.nodes
        self._renew(asked_s)
        self._reconciler.want_everything()

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            asked_s = _now_s()
            lease = await self._ask(internal.HEARTBEAT, Heartbeat(agent=self._offer.agent), HEARTBEAT_S)
            if lease and lease.nodes >= self._nodes_held:
                self._renew(asked_s)
            elif lease:
                _log.warning("the registry holds %d of %d nodes; offering again", lease.nodes, self._nodes_held)
                try:
                    await self._make_offer(again=True)
                except BadInputError:
                    self._runner.abandon()
                    raise

    def _renew(self, asked_s: float) -> None:
        """The lease counts from the question, so it ends before the registry's, however slow the answer was."""
        self._lease_until_s = asked_s + SELF_FENCE_AFTER_S
        self._runner.renew(self._lease_until_s)

    async def _keep_looking(self, look: Callable[[], Offer]) -> None:
        """The same offer is repeated now and then, since an older one may have arrived after it."""
        for looks in count(1):
            await asyncio.sleep(HEARTBEAT_S)
            before, self._offer = self._offer, await asyncio.to_thread(look)
            if self._offer != before:
                _log.warning("the node's condition: %s", "; ".join(self._offer.condition.troubles) or "well again")
            if self._offer != before or not looks % _LOOKS_BETWEEN_OFFERS:
                with suppress(BadInputError):  # Its name is taken, which the next heartbeat shows too.
                    await self._make_offer()

    async def _keep_measuring(self) -> None:
        meter, due_s = self._meter, 0.0
        while True:
            await asyncio.sleep(1 + len(meter.launches) / _READINGS_A_SECOND)
            if meter.has_changed or (meter.launches and _now_s() >= due_s):
                meter.has_changed, due_s = False, _now_s() + _MEASURE_EVERY_S
                readings = await asyncio.to_thread(meter.read, list(meter.launches.values()))
                await self._ask(internal.READINGS, Readings(self._offer.agent, readings))

    async def _keep_collecting(self) -> None:
        while True:
            await self._collect()
            self._sync_due.set()

    async def _collect(self) -> None:
        for report in await self._runner.next_ends():
            self._reconciler.ended(report)

    async def _keep_in_sync(self, service: str, detail: str) -> None:
        await self._sync_until_answered()
        await self._bus.announce_ready(service, detail)
        while True:
            if not self._reconciler.has_news:
                await wait_at_most(self._sync_due, _SYNC_S)
            await self._sync_until_answered()

    async def _sync_until_answered(self) -> None:
        # Without a lease each new attempt would be stopped at once, and be placed here again.
        while _now_s() >= self._lease_until_s or not await self._sync():
            await asyncio.sleep(_RETRY_S)

    async def _sync(self) -> bool:
        self._sync_due.clear()
        request, holds_until_s = self._reconciler.request(), self._lease_until_s
        desired = await self._ask(internal.SYNC, request)
        # An agent that was frozen may wake to an answer whose attempts have been requeued since.
        if desired is None or _now_s() >= holds_until_s:
            return False
        self._meter.follow(desired)
        for instruction in self._reconciler.synced(request, desired):
            match instruction:
                case Start(allocation, launch):
                    self._start(allocation, launch)
                case Stop(allocation):
                    self._runner.stop(allocation)
                case Forget(allocation):
                    self._runner.forget(allocation)
                    self._meter.forget(allocation)
        return True

    def _start(self, allocation: int, launch: Launch) -> None:
        began_ms = now_ms()
        if rendezvous := self._runner.start(allocation, launch):
            self._reconciler.meets_at(allocation, rendezvous)
        if launch.started_ms is None and traces.is_traced(launch.job_id):
            job = launch.job_id, launch.job, launch.queue
            traces.record("launch", job, began_ms, now_ms(), {"replica": launch.replica})

    async def _ask(self, subject: Subject[T, R], message: T, timeout_s: float = 10) -> R | None:
        """None if it is worth asking again. Of a run of failures with one cause, only the first is logged."""
        try:
            answer = await self._bus.ask(subject, message, timeout_s=timeout_s)
        except ApportionError as error:
            if isinstance(error, BadInputError) and isinstance(message, Offer):
                raise
            if self._failing.get(subject) != str(error):
                _log.warning("%s", error)
            self._failing[subject] = str(error)
            return None
        self._failing.pop(subject, None)
        return answer


def _now_s() -> float:
    """A clock that processes share, and that runs on while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
