"""A job in a container. The shim's child is the engine's client, which passes on output, signals and the status."""

import os
import signal
from contextlib import suppress

from apportion_agent.shim import process_tree
from apportion_agent.shim.sandbox import Enclosure, members_of, was_out_of_memory
from apportion_agent.shim.spec import Spec, read

_ENGINE_TIMEOUT_S = 20


class Container(Enclosure):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._engine, self._name = spec.container
        self._cgroup = ""
        self._was_out_of_memory = False

    def enter(self, threads: str) -> None:
        pass

    def look(self) -> None:
        """Find the cgroup that the engine has made, once the image is there and the container runs."""
        if not self._cgroup and (pid := self._ask("inspect", "--format", "{{.State.Pid}}", self._name)):
            with suppress(OSError):
                paths = dict(line.split(":", 2)[1:] for line in read(f"/proc/{pid}/cgroup").decode().splitlines())
                self._cgroup = f"/sys/fs/cgroup{'/memory' + paths['memory'] if 'memory' in paths else paths.get('')}"

    def pin(self, threads: str) -> bool:
        return bool(self._cgroup) and self._ask("update", "--cpuset-cpus", threads, self._name) is not None

    def members(self) -> list[int]:
        return members_of([self._cgroup] if self._cgroup else [])

    def has_passed_its_memory(self) -> bool:
        return self._was_out_of_memory or (bool(self._cgroup) and was_out_of_memory(self._cgroup, self._spec.memory[0]))

    def terminate(self, leader: int) -> None:
        if leader:
            os.kill(leader, signal.SIGTERM)

    def kill(self) -> None:
        self.close()
        process_tree.signal_descendants(signal.SIGKILL)

    def close(self) -> bool:
        """An engine that does not answer may still be running the container."""
        state = self._ask("inspect", "--format", "{{.State.OOMKilled}} {{.State.Running}}", self._name) or ""
        self._was_out_of_memory |= state.startswith("true")
        if state.endswith("true"):
            self._ask("kill", self._name)
        if state and self._ask("rm", "--force", "--volumes", self._name):
            return True
        return self._ask("ps", "--all", "--quiet", "--filter", f"name=^{self._name}$") == ""

    def _ask(self, *arguments: str) -> str | None:
        import subprocess

        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(
                [self._engine, "container", *arguments],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                text=True,
                timeout=_ENGINE_TIMEOUT_S,
            ).strip()
        return None


def enclosure_of(spec: Spec) -> Enclosure:
    return Container(spec) if spec.container else Enclosure(spec)
