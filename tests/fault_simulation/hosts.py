"""Where a service runs, and what starts it again."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from random import Random

from apportion.callers import Caller
from apportion.errors import ApportionError
from apportion_agent.sync.agent import Agent
from apportion_agent.sync.reconciler import Reconciler
from apportion_agent.sync.utilisation import UtilisationSampler
from apportion_ledger import service as ledger
from apportion_placement import service as placement
from apportion_preemption import service as preemption
from apportion_registry import service as registry
from apportion_registry.store import NodeStore, Stores
from apportion_registry.timers import Timers as RegistryTimers
from tests.fault_simulation.clock import UNIX_START_S, Process
from tests.fault_simulation.machines import Runner
from tests.fault_simulation.network import Bus

_RESTART_DELAY_S = 5
# Polling is slower than in the product, or it would take nearly all of a run.
_FOLLOWING = {"ask_again_after_s": 5, "renew_lease_every_s": 15, "request_lease_every_s": 15}
_SERVICES = {
    "ledger": ledger.serve,
    "registry": partial(registry.serve, timers=RegistryTimers(tick_s=5, silent_after_s=40)),
    "placement": partial(
        placement.serve, shards=(), scoring="cpu", timers=placement.Timers(**_FOLLOWING, replan_after_s=5)
    ),
    "preemption": partial(preemption.serve, shards=(), timers=preemption.Timers(**_FOLLOWING, tick_s=15)),
}


class _VirtualClock:
    """The simulation's time, as an `apportion_runtime.clock.Clock`."""

    def __init__(self, clock):
        self._clock = clock

    def now_ms(self):
        return UNIX_START_S * 1000 + int(self._clock.now * 1e9) // 10**6

    def monotonic_s(self):
        return self._clock.now


class _NoUtilisation:
    """The simulated agents measure nothing."""

    async def write(self, now_ms):
        pass

    async def keep_deleting_old_hours(self, clock):
        pass


class Host:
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

    def stop(self, hands_back, away_s):
        """As SIGTERM does."""
        if not self.process.is_dead:
            process, self._hands_back = self.process, hands_back
            self._main.add_done_callback(lambda _: self.process is process and self.kill(away_s))
            process.call_soon(self._main.cancel)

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
                await (self._serve_machine(bus) if self.machine else self._serve(bus))
            except* (ApportionError, ConnectionError):
                self._cluster.tally[f"{self.role} started again"] += not self.process.is_dead
            except* Exception as errors:
                self._cluster.clock.fail(errors.exceptions[0])
            finally:
                bus.close()
            self.process.require_life()
            await asyncio.sleep(_RESTART_DELAY_S)

    async def _serve(self, bus):
        injected = {} if self.role == "ledger" else {"clock": _VirtualClock(self._cluster.clock)}
        if self.role == "registry":
            injected["open_stores"] = self._registry_stores
        await _SERVICES[self.role](bus, **injected)

    @asynccontextmanager
    async def _registry_stores(self, _is_healthy):
        postgres = self._cluster.postgres
        async with postgres.lead("registry") as connection, postgres.connect("registry"):
            yield Stores(await NodeStore.open(connection), _NoUtilisation())

    async def _serve_machine(self, bus):
        """As `apportion_agent.service.serve_machine`."""
        machine, folder = self.machine, self.machine.folder
        runner, reconciler = Runner(folder, self.process), Reconciler(folder.agent, adopts=False)
        for allocation, rendezvous in runner.recover().items():
            reconciler.started(machine.name, allocation, rendezvous)
        agent = Agent(bus, machine.offer(), reconciler, runner, UtilisationSampler())
        try:
            await agent.join()
            await agent.run(f"agent.{machine.name}", current_offer=machine.offer)
        except asyncio.CancelledError:
            await (agent.hand_back() if self._hands_back else agent.leave())
            raise
