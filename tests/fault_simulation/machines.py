"""The nodes, and the processes that really run on them. A `Run` behaves as the shim and its job do together."""

import asyncio
import signal

from apportion.cluster import Node
from apportion_agent.shim.main import ABANDON_GRACE_S, FENCE_GRACE_S
from apportion_protocol.node_messages import Condition, Offer, Report

_TERMINATED, _KILLED = 128 + signal.SIGTERM, 128 + signal.SIGKILL


class Machine:
    """`witness` hears when a job's process starts and when it is gone."""

    def __init__(self, clock, spec, habits, witness, tally):
        self.clock, self.name, self.habits, self.witness, self.tally = clock, spec["name"], habits, witness, tally
        self.built_as = spec
        self.runs, self.pressure, self._installs = {}, (), 0
        self.is_gone = False
        self.reinstall()
        self.become(spec)

    def reinstall(self):
        """The next agent has a new identity, and knows nothing of what runs."""
        self._installs += 1
        self.folder = Folder(self, f"{self.name}-{self._installs}")
        self._offer = None

    def become(self, spec, pressure=()):
        self.spec, self.pressure, self._offer = spec, pressure, None

    def offer(self):
        if not self._offer:
            condition = Condition(pressure=self.pressure)
            self._offer = Offer(agent=self.folder.agent, nodes=[Node.model_validate(self.spec)], condition=condition)
        return self._offer

    def lose_power(self):
        for run in list(self.runs.values()):
            run.vanish()


class Folder:
    """What outlives an agent: the lease, and the attempts whose ends the ledger has not acknowledged."""

    def __init__(self, machine, agent):
        self.machine, self.agent, self.attempts = machine, agent, {}
        self.on_end = lambda run: None
        self._lease_until_s, self._look = 0, None

    def renew(self, until_s):
        self._lease_until_s = until_s
        self.watch_lease()

    def watch_lease(self):
        """A shim checks its lease once a second."""
        if self._look:
            self._look.cancel()
        clock = self.machine.clock
        self._look = clock.after(max(self._lease_until_s - clock.now, 0) + 0.9, self.fence)

    def fence(self):
        grace_s = max(self._lease_until_s + FENCE_GRACE_S - self.machine.clock.now, 0)
        for run in self.attempts.values():
            if run.is_alive:
                self.machine.tally["fault: node fenced itself"] += 1
                run.stop("lost", "its node was out of touch", grace_s)


class Run:
    def __init__(self, folder, allocation, launch):
        self.folder, self.machine, self.allocation, self.launch = folder, folder.machine, allocation, launch
        self.is_alive, self.has_finished, self.report = True, False, None
        self._habits, self._ending, clock = self.machine.habits[launch.job], None, self.machine.clock
        clock.guarded(self.machine.witness.process_starts, self)
        self.machine.runs[allocation] = self
        clock.after(self._habits.duration_s, self._exit, self._habits.exit_code)

    def stop(self, event="exited", message=None, longest_grace_s=float("inf")):
        clock, habits = self.machine.clock, self._habits
        if self.is_alive and not self._ending:
            self._ending = event, message
            self.machine.tally["fault: slow exit"] += habits.stops_after_s > 1
            clock.after(habits.stops_after_s, self._exit, 0 if habits.stops_cleanly else _TERMINATED)
        clock.after(min(self.launch.grace_ms / 1000, longest_grace_s), self._exit, _KILLED)

    def vanish(self):
        if self.is_alive:
            self._die()
            self._record(Report(self.allocation, "lost", message="its machine restarted"))

    def _exit(self, exit_code):
        if not self.is_alive:
            return
        self._die()
        event, message = self._ending or ("exited", None)
        self.has_finished = not self._ending and exit_code == 0
        report = Report(self.allocation, event, None if event == "lost" else exit_code, message)
        report.by_itself = self.has_finished
        self.machine.clock.after(self._habits.lingers_s if self._ending else 0, self._record, report)

    def _die(self):
        self.is_alive = False
        del self.machine.runs[self.allocation]

    def _record(self, report):
        self.report = report
        self.folder.on_end(self)


class Runner:
    """Stands for `apportion_agent.drivers.processes.ProcessDriver`."""

    def __init__(self, folder, process):
        self._folder, self._process = folder, process
        self._ended, self._some_ended = [run for run in folder.attempts.values() if run.report], asyncio.Event()
        folder.on_end = self._note_end

    def recover(self):
        return {allocation: _rendezvous(run) for allocation, run in self._folder.attempts.items()}

    def start(self, allocation, launch):
        self._process.require_life()
        run = self._folder.attempts[allocation] = Run(self._folder, allocation, launch)
        self._folder.watch_lease()
        return _rendezvous(run)

    def stop(self, allocation):
        self._process.require_life()
        self._folder.attempts[allocation].stop()

    def abandon(self):
        self._process.require_life()
        for run in self._folder.attempts.values():
            run.stop("lost", "its node's agent was stopped", ABANDON_GRACE_S)

    def delete(self, allocation):
        self._process.require_life()
        self._folder.attempts.pop(allocation, None)

    def renew(self, until_s):
        self._process.require_life()
        self._folder.renew(until_s)

    async def next_ends(self):
        while not self._ended:
            self._some_ended.clear()
            await self._some_ended.wait()
        ended, self._ended = self._ended, []
        return [run.report for run in ended]

    def _note_end(self, run):
        self._ended.append(run)
        self._some_ended.set()


def _rendezvous(run):
    return run.launch.terms.rendezvous or f"{run.machine.name}:29500" if run.launch.replicas > 1 else None
