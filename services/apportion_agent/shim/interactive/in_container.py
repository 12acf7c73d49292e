"""Running a command of `exec` in the job's container. The engine gives it the job's user, limits and variables."""

import json
import os
import stat
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from apportion_agent.shim import process_tree
from apportion_agent.shim.container import ENGINE_TIMEOUT_S
from apportion_agent.shim.files import read
from apportion_agent.shim.spec import DETACH_KEYS, WRAPPER_FILE, Spec, StartError
from apportion_agent.shim.users import GROUP

_WAIT_FOR_START_S = 10
_POLL_S = 0.2
_START_TIME = 19


class ContainerCommand:
    """Raises StartError unless the container runs, and is safe to enter."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._marker = f"APPORTION_EXEC={os.urandom(8).hex()}"
        init_pid, inspected = self._wait_until_running()
        if spec.guarded_command is not None and inspected["HostConfig"].get("GroupAdd"):
            require_fixed_groups(f"/proc/{init_pid}/root")

    def command_line(self, command: Sequence[str], env: Mapping[str, str], *, tty: bool, stdin: bool) -> list[str]:
        """The command starts behind the same shell as the job's own, if guard.py gave that one."""
        engine, name = self._spec.container
        options = [f"--env={self._marker}", *(f"--env={variable}={value}" for variable, value in env.items())]
        options += ["--tty", DETACH_KEYS] * tty + ["--interactive"] * stdin
        wrapper = []
        with suppress(FileNotFoundError):
            wrapper = json.loads(read(f"{self._spec.workdir}/{WRAPPER_FILE}"))
        return [engine, "exec", *options, name, *wrapper, *command]

    def first_process(self) -> int | None:
        """An engine leaves the command running when its client goes, so it is found by a variable that it was given."""
        found = []
        for pid in process_tree.pids():
            with suppress(OSError):
                if self._marker.encode() in read(f"/proc/{pid}/environ").split(b"\0"):
                    found.append((int(process_tree.status(pid)[_START_TIME]), pid))
        return min(found)[1] if found else None

    def _wait_until_running(self) -> tuple[int, dict[str, dict[str, object]]]:
        engine, name = self._spec.container
        give_up_s = time.monotonic() + _WAIT_FOR_START_S
        while time.monotonic() < give_up_s:
            with suppress(OSError, ValueError, LookupError, subprocess.SubprocessError):
                inspect = [engine, "container", "inspect", name]
                answer = subprocess.run(
                    inspect, stdin=subprocess.DEVNULL, capture_output=True, timeout=ENGINE_TIMEOUT_S, check=True
                )
                record = json.loads(answer.stdout)[0]
                if record["State"]["Running"]:
                    return record["State"]["Pid"], record
            time.sleep(_POLL_S)
        raise StartError.refusal("the job's container has not started yet; its image may still be downloading")


def require_fixed_groups(root: str) -> None:
    """The engine looks the job's groups up anew for each command, so what `guard.check_groups` saw must still hold."""
    if os.geteuid():  # Such an agent runs jobs as itself, and guards nothing from them.
        return
    for path in (f"{root}/.", f"{root}{os.path.dirname(GROUP)}", f"{root}{GROUP}"):
        try:
            found = os.lstat(path)
        except FileNotFoundError:
            return
        if found.st_uid or stat.S_ISLNK(found.st_mode) or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise StartError.refusal(f"cannot give it its groups: others than root can replace the image's {GROUP}")
