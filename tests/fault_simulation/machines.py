"""The machines, and the jobs' processes on them. A `Run` stands for one attempt's shim and process together."""

import asyncio
import signal
from random import Random
from typing import NamedTuple

from apportion.cluster import Node
from apportion_agent.shim.main import ABANDON_GRACE_S
from apportion_protocol.node_messages import Condition, Offer, Report

_TERMINATED, _KILLED, _TIMED_OUT = 128 + signal.SIGTERM, 128 + signal.SIGKILL, 124
_OLDER_FENCE_GRACE_S = 30


class Behaviour(NamedTuple):
    """How a job's processes behave."""

    duration_s: float
    exit_code: int = 0
    stops_after_s: float = 0.1  # From SIGTERM.
    stops_cleanly: bool = False  # Whether it then exits with 0.
    reports_after_s: float = 0  # From the exit of a process that was stopped, until its agent can see that.
    stagger_s: float = 0  # Each replica takes this much longer than the one before it.
    failing_share: float = 0  # Of its attempts, which then exit with 1.


class Machine:
    """`runs` has the processes that are alive, by allocation. `checker` is told of each that starts."""

    def __init__(self, clock, spec, behaviours, checker, tally):
        self.clock, self.name, self.behaviours = clock, spec["name"], behaviours
        self.checker, self.tally = checker, tally
        self.first_spec = spec
        self.runs, self.pressure, self.identities = {}, (), []
        self.is_gone = self.has_older_agent = False
        self.reinstall()
        self.change_to(spec)

    def reinstall(self):
        """The next agent has a new identity, and knows nothing of what runs. No lease would stop a job that keeps
        running, so those end here, as docs/faults.md asks of the admin.
        """
        for run in [it for it in self.runs.values() if it.keeps_running]:
            run.vanish()
        self.identities.append(f"{self.name}-{len(self.identities) + 1}")
        self.data_dir = DataDir(self, self.identities[-1])
        self._offer = None

    def change_to(self, spec, pressure=()):
        self.spec, self.pressure, self._offer = spec, pressure, None

    def offer(self):
        if not self._offer:
            condition = Condition(pressure=self.pressure)
            self._offer = Offer(agent=self.data_dir.agent, nodes=[Node.model_validate(self.spec)], condition=condition)
        return self._offer

    def lose_power(self):
        for run in list(self.runs.values()):
            run.vanish()


class DataDir:
    """What outlives an agent: the lease, and the attempts whose ends the ledger has not acknowledged."""

    def __init__(self, machine, agent):
        self.machine, self.agent, self.attempts = machine, agent, {}
        self.on_end = lambda run: None
        self._lease_until_s, self.kill_by_s, self._lease_timer = 0, 0, None

    def renew(self, until_s, kill_by_s):
        self._lease_until_s, self.kill_by_s = until_s, kill_by_s
        self.watch_lease()

    def watch_lease(self):
        """A shim checks its lease once a second."""
        if self._lease_timer:
            self._lease_timer.cancel()
        clock = self.machine.clock
        self._lease_timer = clock.after(max(self._lease_until_s - clock.now, 0) + 0.9, self.fence)

    def fence(self):
        for run in self.attempts.values():
            if run.is_alive and not run.keeps_running:
                kill_by_s = self._lease_until_s + _OLDER_FENCE_GRACE_S if run.has_older_shim else self.kill_by_s
                self.machine.tally["fault: node fenced itself"] += 1
                self.machine.clock.guarded(self.machine.checker.process_is_fenced, run)
                run.stop("lost", "its node was out of touch", max(kill_by_s - self.machine.clock.now, 0))


class Run:
    def __init__(self, data_dir, allocation, launch, has_older_shim):
        self.data_dir, self.machine, self.allocation, self.launch = data_dir, data_dir.machine, allocation, launch
        self.has_older_shim, self.keeps_running = has_older_shim, launch.terms.keeps_running and not has_older_shim
        self.is_alive, self.has_finished, self.report = True, False, None
        self._has_timed_out = self.is_given_up = False
        self._behaviour, self._ending, clock = self.machine.behaviours[launch.job], None, self.machine.clock
        clock.guarded(self.machine.checker.process_starts, self)
        self.machine.runs[allocation] = self
        behaviour = self._behaviour
        exit_code = behaviour.exit_code or int(Random(allocation).random() < behaviour.failing_share)
        clock.after(behaviour.duration_s + launch.replica * behaviour.stagger_s, self._exit, exit_code)
        self._started_s, self._limit_ms = clock.monotonic_s(), 0
        self.set_time_limit(launch.terms.time_limit_ms or 0)

    def set_time_limit(self, limit_ms):
        clock = self.machine.clock
        if limit_ms and limit_ms != self._limit_ms:
            clock.after(max(limit_ms / 1000 - (clock.monotonic_s() - self._started_s), 0), self._time_out, limit_ms)
        self._limit_ms = limit_ms

    def stop(self, event="exited", message=None, max_grace_s=float("inf")):
        clock, behaviour = self.machine.clock, self._behaviour
        if self.is_alive and not self._ending:
            self._ending = event, message
            self.machine.tally["fault: slow exit"] += behaviour.stops_after_s > 1
            clock.after(behaviour.stops_after_s, self._exit, 0 if behaviour.stops_cleanly else _TERMINATED)
        clock.after(min(self.launch.grace_ms / 1000, max_grace_s), self._exit, _KILLED)

    def vanish(self):
        if self.is_alive:
            self._die()
            self._record(Report(self.allocation, "lost", message="its machine restarted"))

    def _time_out(self, limit_ms):
        if self.is_alive and not self._ending and limit_ms == self._limit_ms:
            self._has_timed_out = True
            self.machine.tally["fault: time limit reached"] += 1
            self.stop(message="it reached its time limit")

    def _exit(self, exit_code):
        if not self.is_alive:
            return
        self._die()
        exit_code = _TIMED_OUT if self._has_timed_out else exit_code
        event, message = self._ending or ("exited", None)
        self.has_finished = not self._ending and exit_code == 0
        report = Report(self.allocation, event, None if event == "lost" else exit_code, message)
        report.by_itself = self.has_finished
        self.machine.clock.after(self._behaviour.reports_after_s if self._ending else 0, self._record, report)

    def _die(self):
        self.is_alive = False
        del self.machine.runs[self.allocation]

    def _record(self, report):
        self.report = report
        self.data_dir.on_end(self)


class Driver:
    """Stands for `apportion_agent.drivers.processes.ProcessDriver`."""

    def __init__(self, data_dir, process):
        self._data_dir, self._process, self.is_older = data_dir, process, data_dir.machine.has_older_agent
        self._ended, self._some_ended = [run for run in data_dir.attempts.values() if run.report], asyncio.Event()
        data_dir.on_end = self._on_end

    @property
    def has_fixed_grace(self):
        return any(run.is_alive and run.has_older_shim for run in self._data_dir.attempts.values())

    def recover(self):
        return {allocation: _rendezvous(run) for allocation, run in self._data_dir.attempts.items()}

    def start(self, allocation, launch):
        self._process.require_alive()
        run = self._data_dir.attempts[allocation] = Run(self._data_dir, allocation, launch, self.is_older)
        self._data_dir.watch_lease()
        return _rendezvous(run)

    def stop(self, allocation, *, is_orphan=False):
        self._process.require_alive()
        how = ("lost", "the cluster has given it up", ABANDON_GRACE_S) if is_orphan else ()
        self._data_dir.attempts[allocation].stop(*how)

    def set_time_limit(self, allocation, limit_ms):
        self._process.require_alive()
        self._data_dir.attempts[allocation].set_time_limit(limit_ms)

    def abandon(self):
        self._process.require_alive()
        for run in self._data_dir.attempts.values():
            run.stop("lost", "its node's agent was stopped", ABANDON_GRACE_S)

    def delete(self, allocation):
        self._process.require_alive()
        self._data_dir.attempts.pop(allocation, None)

    def renew(self, until_s, kill_by_s):
        self._process.require_alive()
        self._data_dir.renew(until_s, kill_by_s)

    async def next_ends(self):
        while not self._ended:
            self._some_ended.clear()
            await self._some_ended.wait()
        ended, self._ended = self._ended, []
        return [run.report for run in ended]

    def _on_end(self, run):
        self._ended.append(run)
        self._some_ended.set()


def _rendezvous(run):
    return run.launch.terms.rendezvous or f"{run.machine.name}:29500" if run.launch.replicas > 1 else None
