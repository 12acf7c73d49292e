"""From the ledger's `Launch`, which says what to run, to the shim's `Spec`, which says how to run it on this machine.

This is where a job's fields take effect: as its command line, its variables or its limits.
"""

import os
import secrets
from datetime import timedelta

from apportion.amounts import CPU, DISK, MEMORY, MILLI, show
from apportion.durations import write_duration
from apportion.resources import DEFAULT_REQUESTS
from apportion_agent.drivers import containers
from apportion_agent.drivers.accounts import Accounts
from apportion_agent.drivers.attempt import ATTEMPT_VARIABLE, Attempt
from apportion_agent.drivers.cores import Cores
from apportion_agent.drivers.rendezvous import torch_variables
from apportion_agent.fingerprint.cgroups import Limits
from apportion_agent.fingerprint.gpus import VISIBLE_VARIABLE
from apportion_agent.fingerprint.machine import Machine
from apportion_agent.shim.spec import Spec
from apportion_protocol.node_messages import Launch, ProcessSpec

_TASKS_PER_THREAD = 4096


class SpecBuilder:
    def __init__(self, machine: Machine, accounts: Accounts, cores: Cores) -> None:
        self._machine, self._accounts, self._cores = machine, accounts, cores

    def build(self, attempt: Attempt, launch: Launch, rendezvous: str | None) -> Spec:
        """This assigns the attempt its threads, and names its scratch folder without creating it. Raises OSError."""
        machine, allocation = self._machine, attempt.allocation
        process, name = launch.terms or ProcessSpec(), f"apportion-{attempt.unique_id}"
        account = self._accounts.for_job(launch.queue, process.is_kept_apart)
        own_threads = self._cores.assign(allocation, process.cpu, process.pooled)
        limits = self._limits(allocation, process)
        scratch = f"{machine.scratch_root}/apportion-{secrets.token_hex(6)}"
        gpus = machine.gpus.names(launch.gpus)
        command, workdir, cgroups, container = launch.command, process.workdir or scratch, {}, []
        if process.image is None:
            env = {**account.environment(), "HOME": account.home or scratch}
            env |= self._environment(attempt, launch, scratch, rendezvous, gpus)
            cgroups = machine.cgroups.layout(name, limits)
        elif engine := machine.container_engine:
            gpus_inside = list(map(str, range(len(gpus))))  # A container sees only its own GPUs, numbered from 0.
            env_inside = {"HOME": containers.SCRATCH}
            env_inside |= self._environment(attempt, launch, containers.SCRATCH, rendezvous, gpus_inside)
            command = [
                engine.program,
                "run",
                *containers.isolation_options(engine, name, limits, self._cores.cpuset(allocation), gpus, account.ids),
                *containers.env_options(env_inside, attempt.folder / "env"),
                *containers.folder_options(engine, scratch, process.workdir),
                process.image,
                *command,
            ]
            env = helper_environment() | containers.inherited_secrets(env_inside)
            workdir, container = "/", [engine.program, name]
        else:
            raise OSError(0, "it has no container engine")
        time_limit = timedelta(milliseconds=process.time_limit_ms or 0)
        throttled = f"the job is throttled by its request of {show(CPU, process.cpu)} cpu; ask for more to speed it up"
        return Spec(
            command=command,
            env=env,
            workdir=workdir,
            scratch=scratch,
            account=account.ids,
            grace_s=launch.grace_ms / 1000,
            log_bytes=machine.settings.log_size.value,
            cgroups=cgroups,
            container=container,
            time_limit=(time_limit.total_seconds(), f"it reached its time limit of {write_duration(time_limit)}"),
            memory=(process.memory, f"it exceeded its memory request of {show(MEMORY, process.memory)}"),
            disk=(process.disk, f"its scratch folder exceeded its disk request of {show(DISK, process.disk)}"),
            throttled=throttled if limits.cpu_cap == DEFAULT_REQUESTS[CPU] else "",
            own_threads=own_threads,
            floats=allocation in self._cores.floating,
            rendezvous=rendezvous,
            private_shm=machine.settings.private_shm and not scratch.startswith("/dev/shm/"),
        )

    def _limits(self, allocation: int, process: ProcessSpec) -> Limits:
        machine, cores = self._machine, self._cores
        cap = max(process.burst_cpu or cores.pool_cpu, process.cpu) if process.pooled else process.cpu
        tasks = _TASKS_PER_THREAD * max(-(-process.cpu // MILLI), 1)
        # If the job's threads already keep it below the cap, a CPU quota would only add pauses.
        has_fixed_cpuset = machine.cgroups.mechanism("cpuset") and allocation not in cores.floating
        if cap >= machine.detected[CPU] or (has_fixed_cpuset and cap >= MILLI * len(cores.threads_of(allocation))):
            cap = 0
        return Limits(process.cpu or MILLI, cap, process.memory, tasks)

    def _environment(
        self, attempt: Attempt, launch: Launch, scratch: str, rendezvous: str | None, gpus: list[str]
    ) -> dict[str, str]:
        """Later entries win, so a job can override the defaults and the node's variables, but not Apportion's."""
        process = launch.terms or ProcessSpec()
        return {
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": scratch,
            **({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if launch.gpus else {}),  # CUDA then numbers GPUs as NVML does.
            **(torch_variables(launch, rendezvous) if rendezvous else {}),
            **self._machine.settings.env,
            **process.env,
            VISIBLE_VARIABLE: ",".join(gpus),
            ATTEMPT_VARIABLE: attempt.unique_id,
            "APPORTION_JOB": launch.job,
            "APPORTION_QUEUE": launch.queue,
            "APPORTION_REPLICA": str(launch.replica),
            "APPORTION_REPLICAS": str(launch.replicas),
            "APPORTION_NODE": self._machine.node.name,
            "APPORTION_SCRATCH": scratch,
        }


def helper_environment() -> dict[str, str]:
    """The environment of a shim or a container engine: the agent's own, without its credentials for the cluster."""
    return {name: value for name, value in os.environ.items() if not name.startswith("APPORTION_")}
