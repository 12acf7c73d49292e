"""Where a service runs, and what starts it again."""

import asyncio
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
from tests.fault_simulation.clock import Process
from tests.fault_simulation.machines import Runner
from tests.fault_simulation.network import Bus

_RESTART_DELAY_S = 5
_SERVICES = {
    "ledger": ledger.serve,
    "registry": registry.serve,
    "placement": partial(placement.serve, shards=(), scoring="cpu"),
    "preemption": partial(preemption.serve, shards=()),
}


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
                await (self._serve_machine(bus) if self.machine else _SERVICES[self.role](bus))
            except* (ApportionError, ConnectionError):
                self._cluster.tally[f"{self.role} started again"] += not self.process.is_dead
            except* Exception as errors:
                self._cluster.clock.fail(errors.exceptions[0])
            finally:
                bus.close()
            self.process.require_life()
            await asyncio.sleep(_RESTART_DELAY_S)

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
