"""The command line that runs a job's image through Docker or Podman."""

import os
import re
from pathlib import Path

from apportion_agent.fingerprint.cgroups import PERIOD_US, Limits
from apportion_agent.fingerprint.container_engine import ContainerEngine
from apportion_agent.shim.scratch import MOUNT_POINTS

SCRATCH = MOUNT_POINTS[0]
_SECRET = re.compile(r"(?i)(?!DOCKER|PODMAN|CONTAINER|LD_)(\w+_)?(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS|CERT|PEM|JSON)")
_MIN_MEMORY = 6 << 20  # Docker refuses less.


def isolation_options(
    engine: ContainerEngine, name: str, limits: Limits, threads: str, gpus: list[str], account: list[int]
) -> list[str]:
    """The user, limits and devices. The container shares the node's network, so that a gang's replicas can meet."""
    user, group, *groups = account or (os.geteuid(), os.getegid())
    options = [f"--name={name}", "--init", "--network=host", "--log-driver=none", f"--user={user}:{group}"]
    options += [f"--group-add={each}" for each in groups if each != group]
    options += ["--security-opt=no-new-privileges", f"--pids-limit={limits.tasks}", f"--cpu-shares={limits.shares}"]
    if engine.name == "podman" and os.geteuid():
        options.append("--userns=keep-id")
    options.append(f"--cpuset-cpus={threads}")
    if limits.cpu_cap:
        options += [f"--cpu-period={PERIOD_US}", f"--cpu-quota={limits.quota_us}"]
    if limits.memory:
        options += [f"--{it}={max(limits.memory, _MIN_MEMORY)}" for it in ("memory", "memory-swap", "shm-size")]
    if engine.name == "podman":
        options += [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus]
    elif gpus:
        options.append(f'--gpus="device={",".join(gpus)}"')
    return options


def env_options(env: dict[str, str], env_file: Path) -> list[str]:
    """Write `env_file`, and return the options that give the container its variables.

    Any user can read a command line, so values go in the file if they can. One that is too long or has several lines
    is inherited from the engine's process if `inherited_secrets` allows it, and otherwise goes on the command line.
    """
    others = {name: value for name, value in env.items() if not _fits_env_file(value)}
    env_file.write_text("".join(f"{name}={value}\n" for name, value in env.items() if name not in others), "utf-8")
    inherited = inherited_secrets(env)
    return [
        f"--env-file={env_file}",
        *(f"--env={name}" if name in inherited else f"--env={name}={value}" for name, value in others.items()),
    ]


def folder_options(engine: ContainerEngine, scratch: str, workdir: str | None) -> list[str]:
    volumes = [*(f"{scratch}:{target}" for target in MOUNT_POINTS), *(f"{mount}:{mount}" for mount in engine.mounts)]
    return [*(f"--volume={volume}" for volume in volumes), *([f"--workdir={workdir}"] if workdir else [])]


def inherited_secrets(env: dict[str, str]) -> dict[str, str]:
    """The secrets that do not fit in an env file, such as private keys. They go in the environment of the engine.

    The engine may run as root, so a name that could change its behaviour, such as LD_PRELOAD, is never among them.
    """
    return {name: value for name, value in env.items() if not _fits_env_file(value) and _SECRET.fullmatch(name)}


def _fits_env_file(value: str) -> bool:
    return "\n" not in value and "\r" not in value and len(value) <= 10_000
