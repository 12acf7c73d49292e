"""The driver of a real node: it runs each attempt under a shim, as plain processes or in a container.

All that it knows about an attempt is in the attempt's folder. A restarted agent calls `recover`, and then treats the
shims that it finds like those that it started itself.
"""

import asyncio
import os
from contextlib import suppress

import psutil

from apportion import home
from apportion.amounts import CPU, DISK, MEMORY
from apportion_agent.drivers.accounts import Accounts
from apportion_agent.drivers.attempt import ATTEMPT_VARIABLE, Attempt
from apportion_agent.drivers.cores import Cores
from apportion_agent.drivers.data_dir import DataDir
from apportion_agent.drivers.rendezvous import local_address
from apportion_agent.drivers.spec_builder import SpecBuilder, helper_environment
from apportion_agent.fingerprint.machine import Machine
from apportion_agent.shim.spec import ABANDON, STOP
from apportion_protocol.node_messages import Launch, Measure, Report
from apportion_runtime.waiting import wait_at_most

_KILL_AGAIN_S = 0.05
_USUAL_GRACE_S = 30
_READ_GPUS_EVERY_S = 1


class ProcessDriver:
    """Raises BadInputError if jobs cannot run as the users that the settings name."""

    def __init__(self, machine: Machine, data_dir: DataDir) -> None:
        self._machine, self._data_dir = machine, data_dir
        self.accounts = Accounts(machine.settings)
        self.accounts.require_access(machine.scratch_root)
        pool = machine.node.shared_cpu
        self._cores = Cores(machine.threads, machine.node.resources[CPU].value, pool.cores.value if pool else 0)
        address = machine.settings.address or local_address(home.each_server(home.nats_url())[0])
        self._spec_builder = SpecBuilder(machine, self.accounts, self._cores, address)
        self._running: dict[int, tuple[Attempt, int]] = {}  # With the descriptor that signals the shim's exit.
        self._exited: list[Attempt] = []
        self._shim_exited = asyncio.Event()

    @property
    def enforces(self) -> dict[str, str]:
        """The limits that are enforced on this machine, each with its mechanism."""
        mechanism = self._machine.cgroups.mechanism
        mechanisms = {
            "cores": (mechanism("cpuset") or "affinity") if self._cores.can_pin else None,
            CPU: mechanism("cpu"),
            MEMORY: mechanism("memory") or "polling",
            "processes": mechanism("pids"),
            DISK: "polling",
        }
        return {limit: how for limit, how in mechanisms.items() if how}

    @property
    def has_fixed_grace(self) -> bool:
        """Whether the shim of an earlier release still runs. It gives its job 30 s, however short the lease is."""
        return any(it.spec and it.spec.keeps_running is None for it, _ in self._running.values())

    def is_pinned(self, pid: int) -> bool:
        """Whether a process belongs to one of this agent's jobs, and so is kept to that job's threads.

        Its ancestors are checked too. A job can clear its own environment, but not that of its shim or of its
        container's init.
        """
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            for each in (process, *process.parents()) if self._cores.can_pin else ():
                if each.environ().get(ATTEMPT_VARIABLE, "").startswith(self._data_dir.agent_id):
                    return True
        return False

    def recover(self) -> dict[int, str | None]:
        """Adopt the attempts of an earlier agent, whether they still run or not. Returns the rendezvous of each."""
        attempts = self._data_dir.live_attempts()
        for attempt in attempts:
            if attempt.spec:
                self._cores.record(attempt.allocation, attempt.spec.own_threads, attempt.spec.floats)
            self._watch(attempt)
        self._cores.choose_pool()
        self._repin()
        return {attempt.allocation: attempt.rendezvous for attempt in attempts}

    def close(self) -> None:
        """Stop watching the shims, and leave the jobs running."""
        for allocation in list(self._running):
            self._unwatch(allocation)

    def start(self, allocation: int, launch: Launch) -> str | None:
        attempt = self._data_dir.attempt(allocation)
        try:
            attempt.folder.mkdir()
            others = [*(each for each, _ in self._running.values()), *self._exited]
            spec = self._spec_builder.build(attempt, launch, [each.spec for each in others if each.spec])
            self._repin()
            attempt.spawn(spec, self._cores.cpuset(allocation), helper_environment(), self._data_dir.lease_file)
        except OSError as error:
            attempt.lost_reason = f"its node could not start it ({error.strerror})"
        self._watch(attempt)
        return attempt.rendezvous

    def stop(self, allocation: int, is_orphan: bool = False) -> None:
        if allocation not in self._running:
            return
        attempt, _ = self._running[allocation]
        if is_orphan:
            attempt.abandon("the cluster has given it up")
        else:
            attempt.send(STOP)

    def set_time_limit(self, allocation: int, limit_ms: int) -> None:
        if allocation in self._running:
            with suppress(OSError):  # Its folder is gone, or the disk has failed.
                self._running[allocation][0].set_time_limit(limit_ms)

    def abandon(self) -> None:
        for attempt, _ in self._running.values():
            attempt.send(ABANDON)

    def leave_failed_instances(self) -> None:
        """The ledger evicts the jobs of a whole GPU that fails, but only the agent knows who has which MIG instance."""
        for attempt, _ in self._running.values():
            for instance in filter(self._machine.gpus.has_failed, attempt.spec.mig_instances if attempt.spec else ()):
                attempt.abandon(f"its MIG instance {instance} has failed or was removed")

    def delete(self, allocation: int) -> None:
        self._data_dir.archive(allocation)

    def renew(self, until_s: float, kill_by_s: float | None = None) -> None:
        self._data_dir.renew(until_s, until_s + _USUAL_GRACE_S if kill_by_s is None else kill_by_s)

    def measure(self, allocation: int) -> Measure | None:
        attempt = self._running[allocation][0] if allocation in self._running else self._data_dir.attempt(allocation)
        return attempt.measure()

    async def keep_reading_gpus(self) -> None:
        """Run for ever. A reading each second gives short jobs a fair mean too."""
        while True:
            await asyncio.sleep(_READ_GPUS_EVERY_S)
            if users := [it for it, _ in self._running.values() if it.spec and it.spec.gpus]:
                devices = await asyncio.to_thread(self._machine.gpus.utilisation)
                for attempt in users:
                    if attempt.allocation in self._running:
                        attempt.note_gpus(devices)

    async def next_ends(self) -> list[Report]:
        while True:
            self._shim_exited.clear()
            ends = {it: it.recorded_end() or await asyncio.to_thread(it.clean_up) for it in list(self._exited)}
            if reports := [report for report in ends.values() if report]:
                self._exited = [attempt for attempt in self._exited if not ends.get(attempt)]
                for report in reports:
                    self._cores.release(report.allocation)
                self._repin()
                return reports
            await wait_at_most(self._shim_exited, _KILL_AGAIN_S if self._exited else None)

    def _repin(self) -> None:
        """The threads of floating jobs change whenever another job takes or releases its own."""
        for attempt, _ in self._running.values():
            if attempt.spec:
                attempt.pin(self._cores.cpuset(attempt.allocation))

    def _watch(self, attempt: Attempt) -> None:
        descriptor = attempt.open_exit_descriptor()
        if descriptor is None:
            self._on_shim_exit(attempt)
        else:
            self._running[attempt.allocation] = attempt, descriptor
            loop = asyncio.get_running_loop()
            loop.add_reader(descriptor, lambda: self._on_shim_exit(self._unwatch(attempt.allocation)))

    def _unwatch(self, allocation: int) -> Attempt:
        attempt, descriptor = self._running.pop(allocation)
        asyncio.get_running_loop().remove_reader(descriptor)
        os.close(descriptor)
        attempt.gpu_mean.save()
        return attempt

    def _on_shim_exit(self, attempt: Attempt) -> None:
        self._exited.append(attempt)
        self._shim_exited.set()
