"""The sandbox of a job with an image. The shim's child is `docker run`, which relays output, signals and exit code.

A container that has GPUs is never changed through its engine. NVIDIA's hook grants the GPUs behind the engine's back,
so `docker update` takes them away again. The shim writes to the container's cpuset itself.
"""

import os
import signal
from contextlib import suppress

from apportion_agent.shim import process_tree
from apportion_agent.shim.files import read, write
from apportion_agent.shim.sandbox import Sandbox, pids_in, set_affinity, was_out_of_memory
from apportion_agent.shim.spec import OOM_FILE, SOURCE_FILE, Spec

ENGINE_TIMEOUT_S = 20
_MASK_PASSES = 3  # A process that forks during one pass over the job's processes keeps the mask that it had.
_CGROUPS = "/sys/fs/cgroup"


class ContainerSandbox(Sandbox):
    """What the engine has no controller for is done as for plain processes: by an affinity mask, and by polling."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._engine, self._name = spec.container
        self._init_pid = 0
        self._memory_groups: list[str] = []
        self._cpuset_groups: list[str] = []
        self._cpu_time_groups: list[str] = []
        self._threads, self._written = "", b""
        self._mask_passes = 0 if "cpuset" in spec.controllers else _MASK_PASSES
        self._was_out_of_memory = False

    def open(self, threads: str) -> None:
        self._threads = threads

    def enter(self, threads: str) -> None:
        if "cpuset" not in self._spec.controllers:
            set_affinity([os.getpid()], threads)

    def refresh(self) -> None:
        """Find the container, which exists only once the image is pulled, and keep it on its threads."""
        if not self._init_pid:
            self._find()
        if self._init_pid and self._mask_passes:
            self._mask_passes -= 1
            set_affinity(self.pids(), self._threads)
        elif self._written:
            with suppress(OSError):  # When systemd reloads, it puts back the threads that the container started with.
                if self._read_cpusets() != self._written:
                    self._write_cpusets()

    def pin(self, threads: str) -> bool:
        if not self._init_pid:
            return False
        self._threads = threads
        if "cpuset" in self._spec.controllers:
            if self._cpuset_groups:
                with suppress(OSError):
                    self._write_cpusets()
                    return True
            if not self._spec.gpus and not self._spec.mig_instances:
                return self._run("update", "--cpuset-cpus", threads, self._name) is not None
        self._mask_passes = _MASK_PASSES
        return True

    def pids(self) -> list[int]:
        if self._memory_groups:
            return pids_in(self._memory_groups)
        return [self._init_pid, *process_tree.descendants(self._init_pid)] if self._init_pid else []

    def groups(self) -> list[str]:
        return list({*self._memory_groups[:1], *self._cpu_time_groups[:1]})

    def exceeded_memory(self) -> bool:
        """The cgroup goes with the container, often before it is read, and Podman before 5.0 never says OOMKilled.

        Its monitor leaves a file in the folder in which Podman was run, which is the attempt's.
        """
        limit = self._spec.memory[0]
        if self._was_out_of_memory or os.path.exists(f"{self._spec.workdir}/{OOM_FILE}"):
            return True
        if "memory" not in self._spec.controllers:
            return process_tree.exceeds_memory(self.pids(), limit)
        return any(was_out_of_memory(folder, limit) for folder in self._memory_groups)

    def terminate(self, main_pid: int) -> None:
        if main_pid:
            os.kill(main_pid, signal.SIGTERM)

    def kill(self) -> None:
        self.close()
        process_tree.signal_descendants(signal.SIGKILL)

    def close(self) -> bool:
        """Returns False if the engine does not answer, since it may still be running the container."""
        self._init_pid = 0
        state = self._run("inspect", "--format", "{{.State.OOMKilled}} {{.State.Running}}", self._name) or ""
        self._was_out_of_memory |= state.startswith("true")
        if state.endswith("true"):
            self._run("kill", self._name)
        is_removed = state and self._run("rm", "--force", "--volumes", self._name)
        if not is_removed and self._run("ps", "--all", "--quiet", "--filter", f"name=^{self._name}$") != "":
            return False
        if os.path.exists(f"{self._spec.workdir}/{SOURCE_FILE}"):  # That container never runs, so nothing waits for it.
            self._run("rm", "--force", "--volumes", self._spec.source_container)
        return True

    def _find(self) -> None:
        answer = self._run("inspect", "--format", "{{.Id}} {{.State.Pid}}", self._name) or ""
        container, _, pid = answer.rpartition(" ")
        with suppress(OSError, ValueError):
            paths = dict(line.split(":", 2)[1:] for line in read(f"/proc/{int(pid)}/cgroup").decode().splitlines())
            self._memory_groups = _own_groups(paths, "memory", container)
            self._cpuset_groups = _own_groups(paths, "cpuset", container)
            self._cpu_time_groups = _own_groups(paths, "cpuacct", container)
            self._init_pid = int(pid)

    def _read_cpusets(self) -> bytes:
        return b"".join(read(f"{folder}/cpuset.cpus") for folder in self._cpuset_groups)

    def _write_cpusets(self) -> None:
        for folder in self._cpuset_groups:
            write(f"{folder}/cpuset.cpus", self._threads)
        self._written = self._read_cpusets()

    def _run(self, *arguments: str) -> str | None:
        """The output of an engine's command, or None if it fails."""
        import subprocess  # Here, so that jobs without a container do not wait for it to load.

        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(
                [self._engine, "container", *arguments],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                text=True,
                timeout=ENGINE_TIMEOUT_S,
            ).strip()
        return None


def _own_groups(paths: dict[str, str], controller: str, container: str) -> list[str]:
    """The group that is named for the container, and those below it down to that of its init.

    There are none if the engine could make no cgroup, in which case the container shares one with other processes.
    """
    mounted = next((names for names in paths if controller in names.split(",")), "")
    parts = paths.get(mounted, "").split("/")
    first = next((depth for depth, part in enumerate(parts) if container and container in part), len(parts))
    top = f"{_CGROUPS}/{mounted}".rstrip("/")
    return [top + "/".join(parts[: depth + 1]) for depth in range(first, len(parts))]


def sandbox_for(spec: Spec) -> Sandbox:
    return ContainerSandbox(spec) if spec.container else Sandbox(spec)
