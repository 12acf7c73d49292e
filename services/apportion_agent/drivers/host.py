"""This machine as a place to run jobs: what it offers and enforces, and the terms on which each attempt runs."""

import os
import secrets
import tempfile
from datetime import timedelta
from pathlib import Path

from apportion import home
from apportion.amounts import CPU, DISK, MEMORY, MILLI, show
from apportion.durations import write_duration
from apportion.errors import BadInputError
from apportion.resources import DEFAULT_REQUESTS
from apportion_agent.drivers import containers, rendezvous
from apportion_agent.drivers.accounts import Account, account_of_queue, job_account
from apportion_agent.drivers.attempt import MARK_VARIABLE
from apportion_agent.drivers.cores import Cores
from apportion_agent.fingerprint import hardware
from apportion_agent.fingerprint.cgroups import Cgroups, Limits
from apportion_agent.fingerprint.gpus import VISIBLE_VARIABLE, Gpus
from apportion_agent.settings import Settings
from apportion_agent.shim.spec import Spec
from apportion_protocol.node_messages import Launch, Terms

_TASKS_PER_THREAD = 4096


class Host:
    """Raises BadInputError if the settings do not suit the machine."""

    def __init__(self, settings: Settings, gpus: Gpus, held_by_jobs: int = 0) -> None:
        self.settings, self.gpus = settings, gpus
        self.account = job_account(settings.user)
        self._accounts = {queue: job_account(user) for queue, user in settings.users.items()}
        self.work_folder = self._usable_work_folder()
        self.engine = containers.find_engine(settings)
        self.cgroups = Cgroups().claim(f"apportion-probe-{secrets.token_hex(4)}")
        self._found = hardware.measure(self.cgroups, gpus, self.work_folder, held_by_jobs)
        self.node = hardware.offer(settings, self._found, gpus, self.engine.name if self.engine else None)
        self._pool_cpu = self.node.shared_cpu.cores.value if self.node.shared_cpu else 0
        self.cores = Cores(hardware.threads(), self.node.resources[CPU].value, self._pool_cpu)
        self.address = settings.address or rendezvous.address_towards(home.each_server(home.nats_url())[0])

    @property
    def enforces(self) -> dict[str, str]:
        means = self.cgroups.means
        found = {
            "cores": (means("cpuset") or "affinity") if self.cores.are_enough else None,
            CPU: means("cpu"),
            MEMORY: means("memory") or "polling",
            "processes": means("pids"),
            DISK: "polling",
        }
        return {what: how for what, how in found.items() if how}

    def threads_of(self, allocation: int) -> str:
        return ",".join(map(str, self.cores.threads_of(allocation)))

    def spec(self, allocation: int, mark: str, folder: Path, launch: Launch, meeting: str | None) -> Spec:
        """It takes the attempt's threads, and names a scratch folder that is yet to be made. Raises OSError."""
        terms, name = launch.terms or Terms(), f"apportion-{mark}"
        account = self._account_for(launch.queue, terms)
        own = self.cores.take(allocation, terms.cpu, terms.pooled)
        limits = self._limits(allocation, terms)
        scratch = f"{self.work_folder}/apportion-{secrets.token_hex(6)}"
        command, workdir, cgroups, container = launch.command, terms.workdir or scratch, {}, []
        if terms.image is None:
            base = {**account.environment(), "HOME": account.home or scratch}
            env = base | self._environment(launch, mark, scratch, meeting, self.gpus.names(launch.gpus))
            cgroups = self.cgroups.layout(name, limits)
        elif self.engine:
            devices, seen_as = self.gpus.names(launch.gpus), list(map(str, range(len(launch.gpus))))
            inside = {"HOME": containers.SCRATCH} | self._environment(
                launch, mark, containers.SCRATCH, meeting, seen_as
            )
            secret = containers.through_the_engine(inside)
            command = [
                *self.engine.confinement(name, limits, self.threads_of(allocation), devices, account.ids),
                *self.engine.contents(scratch, terms.workdir, inside, folder / "env"),
                terms.image,
                *command,
            ]
            env, workdir, container = own_environment() | secret, "/", [self.engine.program, name]
        else:
            raise OSError(0, "it has no container engine")
        time_limit = timedelta(milliseconds=terms.time_limit_ms or 0)
        slow = f"the job is slowed down by its request of {show(CPU, terms.cpu)} cpu; ask for more to run it faster"
        return Spec(
            command=command,
            env=env,
            workdir=workdir,
            scratch=scratch,
            account=account.ids,
            grace_s=launch.grace_ms / 1000,
            log_bytes=self.settings.log_size.value,
            cgroups=cgroups,
            container=container,
            time_limit=(time_limit.total_seconds(), f"it reached its time limit of {write_duration(time_limit)}"),
            memory=(terms.memory, f"it passed its memory request of {show(MEMORY, terms.memory)}"),
            disk=(terms.disk, f"its scratch folder passed its disk request of {show(DISK, terms.disk)}"),
            throttled=slow if limits.cpu_cap == DEFAULT_REQUESTS[CPU] else "",
            own_threads=own,
            floats=allocation in self.cores.floating,
            rendezvous=meeting,
            private_shm=self.settings.private_shm and not scratch.startswith("/dev/shm/"),
        )

    def _account_for(self, queue: str, terms: Terms) -> Account:
        """Jobs that share a user can signal each other, and read each other's variables and files."""
        if queue in self._accounts:
            return self._accounts[queue]
        is_free_to_choose = not os.geteuid() and not self.settings.user
        return account_of_queue(queue) if terms.is_kept_apart and is_free_to_choose else self.account

    def _limits(self, allocation: int, terms: Terms) -> Limits:
        cap = max(terms.burst_cpu or self._pool_cpu, terms.cpu) if terms.pooled else terms.cpu
        tasks = _TASKS_PER_THREAD * max(-(-terms.cpu // MILLI), 1)
        # A cap that its threads already impose would only add pauses.
        is_fenced = self.cgroups.means("cpuset") and allocation not in self.cores.floating
        if cap >= self._found[CPU] or (is_fenced and cap >= MILLI * len(self.cores.threads_of(allocation))):
            cap = 0
        return Limits(terms.cpu or MILLI, cap, terms.memory, tasks)

    def _environment(
        self, launch: Launch, mark: str, scratch: str, meeting: str | None, gpus: list[str]
    ) -> dict[str, str]:
        terms = launch.terms or Terms()
        return {
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": scratch,
            **({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if launch.gpus else {}),  # As NVML counts them.
            **(rendezvous.variables(launch, meeting) if meeting else {}),
            **self.settings.env,
            **terms.env,
            VISIBLE_VARIABLE: ",".join(gpus),
            MARK_VARIABLE: mark,
            "APPORTION_JOB": launch.job,
            "APPORTION_QUEUE": launch.queue,
            "APPORTION_REPLICA": str(launch.replica),
            "APPORTION_REPLICAS": str(launch.replicas),
            "APPORTION_NODE": self.node.name,
            "APPORTION_SCRATCH": scratch,
        }

    def _usable_work_folder(self) -> str:
        folder = Path(self.settings.work_dir).resolve()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryDirectory(dir=folder).cleanup()
        except OSError as error:
            raise BadInputError(f"cannot keep scratch folders in {folder} ({error.strerror}); set --work-dir") from None
        for it in (self.account, *self._accounts.values()):
            if not it.can_enter(str(folder)):
                raise BadInputError(f"jobs run as {it.name}, who cannot enter {folder}; set --work-dir or --user")
        return str(folder)


def own_environment() -> dict[str, str]:
    """For a shim and a container engine, which may need the agent's settings but not its way into the cluster."""
    return {name: value for name, value in os.environ.items() if not name.startswith("APPORTION_")}
