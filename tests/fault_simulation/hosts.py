"""Runs each real service on the simulated clock, network and stores, and restarts it as a supervisor would."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from math import inf
from random import Random

from apportion.callers import Caller
from apportion.errors import ApportionError
from apportion_agent.sync.agent import Agent
from apportion_agent.sync.agent import Timers as AgentTimers
from apportion_agent.sync.reconciler import Reconciler
from apportion_agent.sync.utilisation import UtilisationSampler
from apportion_ledger.core import Core, Options
from apportion_placement import service as placement
from apportion_preemption import service as preemption
from apportion_protocol.node_messages import Terms
from apportion_registry import service as registry
from apportion_registry.store import Stores
from apportion_registry.timers import Timers as RegistryTimers
from tests.fault_simulation.checkers.hooks import LedgerHooks
from tests.fault_simulation.clock import Process
from tests.fault_simulation.machines import Driver
from tests.fault_simulation.network import Bus
from tests.fault_simulation.registry_store import MemoryNodeStore, NoUtilisation
from tests.fault_simulation.stores import MemoryLedgerStore

_RESTART_DELAY_S = 5
# Polling is slower than in the product, or it would take nearly all of a run. The timers that a guarantee depends on
# (a node's lease, the loss of a node, grace periods, backoffs and timeouts) are the product's.
_LEDGER_OPTIONS = Options(heads_every_s=15, proposer_lease_s=35, max_quick_read_us=inf)
_REGISTRY_TIMERS = RegistryTimers(
    tick_s=5, late_tick_s=20, silent_after_s=40, ask_for_timers_every_s=20, max_extending_s=25, extending_poll_s=1
)
_FOLLOWING = {"ask_again_after_s": 5, "renew_lease_every_s": 15, "request_lease_every_s": 15}
_PLACEMENT_TIMERS = placement.Timers(**_FOLLOWING, replan_after_s=5)
_PREEMPTION_TIMERS = preemption.Timers(**_FOLLOWING, tick_s=15)
_AGENT_TIMERS = AgentTimers(heartbeat_s=10, sync_s=20, retry_s=4, sampler_tick_s=60)


class OlderAgent(Agent):
    """As an agent of an earlier release, it knows nothing of terms."""

    def _renew(self, _terms, asked_s, terms_then):
        super()._renew(Terms(), asked_s, terms_then)


class Host:
    """One service or agent. `process` is its latest process, and an agent has a `machine`."""

    def __init__(self, cluster, role, name, machine=None):
        self._cluster, self.role, self.name, self.machine = cluster, role, name, machine
        self._starts, self._hands_back = count(), False
        self._start()

    def kill(self, away_s):
        """False if it was dead already. Without a time, it never returns."""
        if self.process.is_dead:
            return False
        self.process.kill()
        for connection in [it for it in self._cluster.postgres.connections if it.process is self.process]:
            connection.close()
        if away_s is not None:
            self._cluster.clock.after(away_s, self._start)
        return True

    def stop(self, hands_back, away_s, then=lambda: None):
        """As SIGTERM does. `then` is called once it has ended."""
        if self.process.is_dead:
            return then()
        process, self._hands_back = self.process, hands_back
        self._main.add_done_callback(lambda _: (self.process is process and self.kill(away_s), then()))
        return process.call_soon(self._main.cancel)

    def _start(self):
        if not (self.machine and self.machine.is_gone):
            random = Random(f"{self._cluster.seed} {self.name} {next(self._starts)}")
            self.process = Process(self._cluster.clock, self.name, random)
            self._main = self.process.create_task(self._keep_running())

    async def _keep_running(self):
        """A lost server or a refusal is a reason to start again. Any other failure is a bug."""
        await asyncio.sleep(self.process.random.random())
        while True:
            bus = Bus(self._cluster.network, self.process, Caller(self.role, self.name))
            try:
                await getattr(self, f"_serve_{self.role}")(bus)
            except* (ApportionError, ConnectionError):
                self._cluster.tally[f"{self.role} started again"] += not self.process.is_dead
            except* Exception as errors:
                self._cluster.clock.fail(errors.exceptions[0])
            finally:
                bus.close()
            self.process.require_alive()
            await asyncio.sleep(_RESTART_DELAY_S)

    async def _serve_ledger(self, bus):
        """Its core alone, without queries, events, the inbox or accounting."""
        cluster = self._cluster
        async with cluster.postgres.lead("ledger") as connection:
            store = MemoryLedgerStore(connection, cluster.ledger_tables)
            hooks = LedgerHooks(cluster.checker, cluster.commands_by_key)
            core = await Core.start(bus, store, cluster.clock, _LEDGER_OPTIONS, hooks)
            hooks.loaded(core.ledger)
            await core.run()

    async def _serve_registry(self, bus):
        cluster = self._cluster

        @asynccontextmanager
        async def open_stores(_is_healthy):
            async with cluster.postgres.lead("registry") as connection:
                yield Stores(await MemoryNodeStore.open(connection, cluster.registry_tables), NoUtilisation())

        await registry.serve(bus, clock=cluster.clock, timers=_REGISTRY_TIMERS, open_stores=open_stores)

    async def _serve_placement(self, bus):
        clock, on_round = self._cluster.clock, partial(self._cluster.checker.planned, self.role)
        await placement.serve(bus, shards=(), scoring="cpu", clock=clock, timers=_PLACEMENT_TIMERS, on_round=on_round)

    async def _serve_preemption(self, bus):
        clock, on_round = self._cluster.clock, partial(self._cluster.checker.planned, self.role)
        await preemption.serve(bus, shards=(), clock=clock, timers=_PREEMPTION_TIMERS, on_round=on_round)

    async def _serve_agent(self, bus):
        """As `apportion_agent.service.serve_machine`."""
        machine, data_dir, clock = self.machine, self.machine.data_dir, self._cluster.clock
        driver, reconciler = Driver(data_dir, self.process), Reconciler(data_dir.agent, adopts=False)
        for allocation, rendezvous in driver.recover().items():
            reconciler.started(machine.name, allocation, rendezvous)
        kind = OlderAgent if driver.is_older else Agent
        agent = kind(bus, machine.offer(), reconciler, driver, UtilisationSampler(), clock, _AGENT_TIMERS)
        try:
            await agent.join()
            await agent.run(f"agent.{machine.name}", current_offer=machine.offer)
        except asyncio.CancelledError:
            await (agent.hand_back() if self._hands_back else agent.leave())
            raise
