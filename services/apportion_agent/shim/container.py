"""The sandbox of a job with an image. The shim's child is `docker run`, which relays output, signals and exit code."""

import os
import signal
from contextlib import suppress

from apportion_agent.shim import process_tree
from apportion_agent.shim.files import read
from apportion_agent.shim.sandbox import Sandbox, pids_in, was_out_of_memory
from apportion_agent.shim.spec import Spec

_ENGINE_TIMEOUT_S = 20


class ContainerSandbox(Sandbox):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._engine, self._name = spec.container
        self._cgroup = ""
        self._was_out_of_memory = False

    def enter(self, threads: str) -> None:
        pass

    def refresh(self) -> None:
        """Find the container's cgroup, which exists only once the image is pulled and the container has started."""
        if not self._cgroup and (pid := self._run("inspect", "--format", "{{.State.Pid}}", self._name)):
            with suppress(OSError):
                paths = dict(line.split(":", 2)[1:] for line in read(f"/proc/{pid}/cgroup").decode().splitlines())
                self._cgroup = f"/sys/fs/cgroup{'/memory' + paths['memory'] if 'memory' in paths else paths.get('')}"

    def pin(self, threads: str) -> bool:
        return bool(self._cgroup) and self._run("update", "--cpuset-cpus", threads, self._name) is not None

    def pids(self) -> list[int]:
        return pids_in([self._cgroup] if self._cgroup else [])

    def exceeded_memory(self) -> bool:
        return self._was_out_of_memory or (bool(self._cgroup) and was_out_of_memory(self._cgroup, self._spec.memory[0]))

    def terminate(self, main_pid: int) -> None:
        if main_pid:
            os.kill(main_pid, signal.SIGTERM)

    def kill(self) -> None:
        self.close()
        process_tree.signal_descendants(signal.SIGKILL)

    def close(self) -> bool:
        """Returns False if the engine does not answer, since it may still be running the container."""
        state = self._run("inspect", "--format", "{{.State.OOMKilled}} {{.State.Running}}", self._name) or ""
        self._was_out_of_memory |= state.startswith("true")
        if state.endswith("true"):
            self._run("kill", self._name)
        if state and self._run("rm", "--force", "--volumes", self._name):
            return True
        return self._run("ps", "--all", "--quiet", "--filter", f"name=^{self._name}$") == ""

    def _run(self, *arguments: str) -> str | None:
        """The output of an engine's command, or None if it fails."""
        import subprocess  # Here, so that jobs without a container do not wait for it to load.

        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(
                [self._engine, "container", *arguments],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                text=True,
                timeout=_ENGINE_TIMEOUT_S,
            ).strip()
        return None


def sandbox_for(spec: Spec) -> Sandbox:
    return ContainerSandbox(spec) if spec.container else Sandbox(spec)
