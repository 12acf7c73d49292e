"""Running a job's image through Docker or Podman."""

import logging
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from apportion.errors import BadInputError
from apportion.resources import CONTAINER_ENGINES
from apportion_agent.fingerprint.cgroups import PERIOD_US, Limits
from apportion_agent.settings import Settings
from apportion_agent.shim.scratch import IN_CONTAINERS

SCRATCH = IN_CONTAINERS[0]
_log = logging.getLogger(__name__)
_ANSWER_WITHIN_S = 20
_SECRET = re.compile(r"(?i)(?!DOCKER|PODMAN|CONTAINER|LD_)(\w+_)?(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS|CERT|PEM|JSON)")
_LEAST_MEMORY = 6 << 20  # Docker refuses less.


class Engine(NamedTuple):
    name: str
    program: str
    mounts: list[str]

    def confinement(self, name: str, limits: Limits, threads: str, gpus: list[str], account: list[int]) -> list[str]:
        """The start of a command line. The container shares the node's network, so that a gang can meet."""
        user, group, *groups = account or (os.geteuid(), os.getegid())
        options = [f"--name={name}", "--init", "--network=host", "--log-driver=none", f"--user={user}:{group}"]
        options += [f"--group-add={each}" for each in groups if each != group]
        options += ["--security-opt=no-new-privileges", f"--pids-limit={limits.tasks}", f"--cpu-shares={limits.shares}"]
        if self.name == "podman" and os.geteuid():
            options.append("--userns=keep-id")
        options.append(f"--cpuset-cpus={threads}")
        if limits.cpu_cap:
            options += [f"--cpu-period={PERIOD_US}", f"--cpu-quota={limits.quota_us}"]
        if limits.memory:
            options += [f"--{it}={max(limits.memory, _LEAST_MEMORY)}" for it in ("memory", "memory-swap", "shm-size")]
        if self.name == "podman":
            options += [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus]
        elif gpus:
            options.append(f'--gpus="device={",".join(gpus)}"')
        return [self.program, "run", *options]

    def contents(self, scratch: str, workdir: str | None, env: dict[str, str], env_file: Path) -> list[str]:
        """Variables go in a file, out of the list of processes, unless they are too long or too odd for one."""
        odd, passed = {name: value for name, value in env.items() if _is_odd(value)}, through_the_engine(env)
        env_file.write_text("".join(f"{name}={value}\n" for name, value in env.items() if name not in odd), "utf-8")
        volumes = [*(f"{scratch}:{place}" for place in IN_CONTAINERS), *(f"{mount}:{mount}" for mount in self.mounts)]
        return [
            f"--env-file={env_file}",
            *(f"--env={name}" if name in passed else f"--env={name}={value}" for name, value in odd.items()),
            *(f"--volume={volume}" for volume in volumes),
            *([f"--workdir={workdir}"] if workdir else []),
        ]


def through_the_engine(env: dict[str, str]) -> dict[str, str]:
    """Secrets that no file can hold, such as a private key, for the environment of the engine's command.

    That may run as root, so it gets only names that steer neither it nor what it starts.
    """
    return {name: value for name, value in env.items() if _is_odd(value) and _SECRET.fullmatch(name)}


def _is_odd(value: str) -> bool:
    return "\n" in value or "\r" in value or len(value) > 10_000


def find_engine(settings: Settings) -> Engine | None:
    """The first that answers. Raises BadInputError if the admin has named one that does not."""
    wanted = settings.container_engine
    for name in CONTAINER_ENGINES:
        if wanted in (name, "auto") and (program := shutil.which(name)):
            with suppress(OSError, subprocess.SubprocessError):
                subprocess.run([program, "ps", "--quiet"], capture_output=True, timeout=_ANSWER_WITHIN_S, check=True)
                if odd := [it for it in (settings.work_dir, *settings.mounts) if ":" in it or not Path(it).exists()]:
                    raise BadInputError(f"cannot mount {odd[0]!r} in containers: it must exist, and hold no ':'")
                return Engine(name, program, settings.mounts)
            _log.info("%s is installed, but `%s ps` fails", name, name)
    if wanted in CONTAINER_ENGINES:
        raise BadInputError(f"`{wanted} ps` does not work for this user; mend that, or name no container engine")
    return None
