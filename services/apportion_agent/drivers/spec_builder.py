"""From the ledger's `Launch`, which says what to run, to the shim's `Spec`, which says how to run it on this machine.

This is where a job's fields take effect: as its command line, its variables or its limits.
"""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from apportion.amounts import CPU, DISK, MEMORY, MILLI, UNLIMITED, show
from apportion.jobs.output_marks import file_mark
from apportion.jobs.ports import port_variable
from apportion.messages import DEFAULT_TERM
from apportion.resources import DEFAULT_REQUESTS
from apportion_agent.drivers import containers, scripts
from apportion_agent.drivers.accounts import Account, Accounts
from apportion_agent.drivers.attempt import ATTEMPT_VARIABLE, Attempt, shim_program, time_limit_of
from apportion_agent.drivers.cores import Cores
from apportion_agent.drivers.mig import choose_instances
from apportion_agent.drivers.rendezvous import choose_named_ports, choose_port, lone_variables, port_of, torch_variables
from apportion_agent.fingerprint.cgroups import Limits
from apportion_agent.fingerprint.devices import gpu_devices, shared_devices
from apportion_agent.fingerprint.gpus import VISIBLE_VARIABLE
from apportion_agent.fingerprint.machine import Machine
from apportion_agent.shim import users
from apportion_agent.shim.spec import Spec
from apportion_protocol.node_messages import Launch, ProcessSpec

UNATTENDED_S = 60  # How long an interactive job runs without a client.
_TASKS_PER_THREAD = 4096


class SpecBuilder:
    def __init__(self, machine: Machine, accounts: Accounts, cores: Cores, address: str) -> None:
        self._machine, self._accounts, self._cores, self._address = machine, accounts, cores, address

    def build(self, attempt: Attempt, launch: Launch, others: Sequence[Spec]) -> Spec:
        """`others` are the attempts that have not ended. Raises OSError.

        This assigns the attempt its threads, and names its scratch folder without creating it.
        """
        machine, allocation, process = self._machine, attempt.allocation, launch.terms or ProcessSpec()
        if process.account:
            account = self._accounts.for_person(process.account)
        else:
            account = self._accounts.for_job(launch.queue, process.is_kept_apart)
        instances = choose_instances(machine.gpus, launch, others, machine.settings.resources)
        rendezvous, port = self._meeting_place(launch, others, has_gpus=bool(launch.gpus or instances))
        ports = choose_named_ports(process.ports, others)
        machine.cgroups.restore()
        own_threads = self._cores.assign(allocation, process.cpu, process.pooled)
        limits = self._limits(allocation, process)
        scratch, enclosure = f"{machine.scratch_root}/apportion-{secrets.token_hex(6)}", ""
        if account.ids or (process.account and not os.geteuid()):
            scratch, enclosure = f"{scratch}/scratch", scratch
        memlock = machine.settings.memlock
        mark = file_mark(launch.job, launch.replica, machine.node.name, allocation, datetime.now(UTC))
        throttled = f"the job is throttled by its request of {show(CPU, process.cpu)} cpu; ask for more to speed it up"
        spec = Spec(
            command=launch.command,
            env={},
            workdir=process.workdir or scratch,
            scratch=scratch,
            account=account.ids,
            grace_s=launch.grace_ms / 1000,
            log_bytes=machine.settings.log_size.value,
            cgroups={},
            container=[],
            time_limit=time_limit_of(process.time_limit_ms or 0),
            memory=(process.memory, f"it exceeded its memory request of {show(MEMORY, process.memory)}"),
            disk=(process.disk, f"its scratch folder exceeded its disk request of {show(DISK, process.disk)}"),
            throttled=throttled if limits.cpu_cap == DEFAULT_REQUESTS[CPU] else "",
            own_threads=own_threads,
            floats=allocation in self._cores.floating,
            rendezvous=rendezvous,
            private_shm=machine.settings.private_shm and not scratch.startswith("/dev/shm/"),
            gpus=launch.gpus,
            mig_instances=instances,
            port=port,
            memlock=-1 if memlock == UNLIMITED else memlock.value,
            keeps_running=process.keeps_running,
            person=process.account or "",
            min_uid=machine.settings.min_uid,
            enclosure=enclosure,
            gpu_share=launch.share,
            output_files=[
                (it.path, it.streams, "" if it.is_shared and not process.is_repeat else mark, it.is_shared)
                for it in process.output_files
            ],
            obeys_relimit=True,
            ports=ports,
            stdin=process.stdin,
            tty=process.tty,
            unattended_s=UNATTENDED_S,
            enter_command=shim_program("interactive.enter"),
        )
        if process.image is not None:
            return self._in_container(spec, attempt, launch, account, limits, process.image)
        home = account.home or scratch
        env = {**account.environment(), "HOME": home}
        spec = spec._replace(
            env=env | self._environment(spec, attempt, launch, scratch, self._gpu_names(spec)),
            cgroups=machine.cgroups.layout(f"apportion-{attempt.unique_id}", limits),
            users=account.entries(account.ids, home) if account.ids and not account.is_listed else (),
        )
        if process.script is None:
            return spec
        return scripts.with_script(spec, launch, process, machine.node.name, self._address, self._gpu_names(spec))

    def _in_container(
        self, spec: Spec, attempt: Attempt, launch: Launch, account: Account, limits: Limits, image: str
    ) -> Spec:
        machine, name, gpus = self._machine, f"apportion-{attempt.unique_id}", self._gpu_names(spec)
        if not (engine := machine.container_engine):
            raise OSError(0, "it has no container engine")
        process = launch.terms or ProcessSpec()
        is_guarded = bool(spec.person or (process.is_kept_apart and account.ids))
        # The shim gives a person's ids, unless they are the agent's own.
        ids = [] if spec.person and not os.geteuid() else containers.user_ids(engine, account.ids)
        is_root = ids[:1] == [0]
        account = account._replace(name="root") if is_root else account
        controllers = containers.usable_controllers(engine, has_gpus=bool(gpus), floats=spec.floats)
        # A container sees only its own GPUs, numbered from 0. A MIG instance has no number.
        gpus_inside = gpus if spec.mig_instances else list(map(str, range(len(gpus))))
        env = {**account.variables, "HOME": containers.SCRATCH}
        env |= self._environment(spec, attempt, launch, containers.SCRATCH, gpus_inside)
        env |= containers.gpu_variables(engine, gpus)
        env, inherited = containers.disguise(env) if is_guarded else (env, containers.inherited_secrets(env))
        options = [
            *containers.isolation_options(engine, name),
            *containers.console_options(stdin=spec.stdin, tty=spec.tty),
            *(users.options(ids) if ids else ()),
            *containers.limit_options(controllers, limits, self._cores.cpuset(attempt.allocation)),
            containers.memlock_option(engine, spec.memlock or 0),
            *containers.gpu_options(engine, gpus, gpu_devices(machine.gpus, launch.gpus, list(spec.mig_instances))),
            *containers.device_options(shared_devices(machine.settings)),
            *containers.env_options(env, attempt.folder / "env"),
            *containers.folder_options(machine.settings.mounts, spec.scratch, None if is_guarded else process.workdir),
        ]
        return spec._replace(
            command=[*shim_program("run_image"), image, *options, *(() if is_guarded else (image, *launch.command))],
            env=helper_environment() | inherited,
            workdir=str(attempt.folder),
            container=[engine.program, name],
            # Root keeps the image's own files, because a package manager must be able to replace them.
            users=account.entries(ids, containers.SCRATCH) if ids and not is_root else (),
            controllers=controllers,
            guarded_command=launch.command if is_guarded else None,
            guarded_workdir=process.workdir,
            mounts=machine.settings.mounts,
        )

    def _gpu_names(self, spec: Spec) -> list[str]:
        return [*self._machine.gpus.names(spec.gpus or []), *spec.mig_instances]

    def _meeting_place(self, launch: Launch, others: Sequence[Spec], *, has_gpus: bool) -> tuple[str | None, int]:
        """A gang's rendezvous, or the port for `torchrun` in a job of one replica, which can also do without."""
        if launch.terms and launch.terms.rendezvous:
            return launch.terms.rendezvous, 0
        taken = set(map(port_of, others))
        if launch.terms and launch.terms.script is not None:
            return scripts.open_rendezvous(self._address) if launch.replicas > 1 else None, 0
        if launch.replicas > 1:
            return f"{self._address}:{choose_port(taken)}", 0
        with suppress(OSError):
            return None, choose_port(taken) if has_gpus else 0
        return None, 0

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
        self, spec: Spec, attempt: Attempt, launch: Launch, scratch: str, gpus: list[str]
    ) -> dict[str, str]:
        """Later entries win, so a job can override the defaults and the node's variables, but not Apportion's."""
        process = launch.terms or ProcessSpec()
        for_torch = torch_variables(launch, spec.rendezvous) if spec.rendezvous else lone_variables(launch, spec.port)
        return {
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": scratch,
            **({"TERM": DEFAULT_TERM} if spec.tty else {}),
            **({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if launch.gpus else {}),  # CUDA then numbers GPUs as NVML does.
            **(for_torch if process.script is None else {}),  # A script sets its own, as under Slurm.
            **self._machine.settings.env,
            **process.env,
            VISIBLE_VARIABLE: ",".join(gpus),
            ATTEMPT_VARIABLE: attempt.unique_id,
            "APPORTION_JOB": launch.job,
            "APPORTION_QUEUE": launch.queue,
            "APPORTION_REPLICA": str(launch.replica),
            "APPORTION_REPLICAS": str(launch.replicas),
            **{port_variable(name): str(port) for name, port in spec.ports.items()},
            "APPORTION_NODE": self._machine.node.name,
            "APPORTION_SCRATCH": scratch,
        }


def helper_environment() -> dict[str, str]:
    """The environment of a shim or a container engine: the agent's own, without its credentials for the cluster."""
    return {name: value for name, value in os.environ.items() if not name.startswith("APPORTION_")}
