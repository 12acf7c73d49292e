"""The command line that runs a job's image through Docker or Podman."""

import os
import re
import resource
from pathlib import Path

from apportion_agent.fingerprint.cgroups import PERIOD_US, Limits
from apportion_agent.fingerprint.container_engine import ContainerEngine
from apportion_agent.shim.scratch import MOUNT_POINTS
from apportion_agent.shim.spec import DETACH_KEYS, DISGUISE

SCRATCH = MOUNT_POINTS[0]
_SECRET = re.compile(r"(?i)(?!DOCKER|PODMAN|CONTAINER|LD_)(\w+_)?(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS|CERT|PEM|JSON)")
_MIN_MEMORY = 6 << 20  # Docker refuses less.


def user_ids(engine: ContainerEngine, account: list[int]) -> list[int]:
    """The ids inside the container. Under rootless Docker, the agent's user is root there."""
    return [0, 0] if engine.is_rootless and not engine.is_podman else account or [os.geteuid(), os.getegid()]


def isolation_options(engine: ContainerEngine, name: str) -> list[str]:
    """The container shares the node's network, so that a gang's replicas can meet."""
    options = [f"--name={name}", "--init", "--network=host", "--log-driver=none", "--security-opt=no-new-privileges"]
    if engine.is_podman and engine.is_rootless:
        options.append("--userns=keep-id")
    return options


def console_options(*, stdin: bool, tty: bool) -> list[str]:
    return ["--tty", DETACH_KEYS] * tty + ["--interactive"] * stdin


def usable_controllers(engine: ContainerEngine, *, has_gpus: bool, floats: bool) -> list[str]:
    """A container whose cpuset could not follow its threads gets none, and is pinned by an affinity mask instead.

    Only root can write to the cgroups of a root daemon, and an update by that daemon would take the GPUs away.
    """
    is_stuck = has_gpus and floats and os.geteuid() and not engine.is_rootless
    return [each for each in engine.controllers if not (is_stuck and each == "cpuset")]


def limit_options(controllers: list[str], limits: Limits, threads: str) -> list[str]:
    """An engine refuses to start a container with a limit for which it has no controller."""
    memory = max(limits.memory, _MIN_MEMORY)
    cap = [f"--cpu-period={PERIOD_US}", f"--cpu-quota={limits.quota_us}"] if limits.cpu_cap else []
    options = {
        "cpuset": [f"--cpuset-cpus={threads}"],
        "cpu": [f"--cpu-shares={limits.shares}", *cap],
        "memory": [f"--memory={memory}", f"--memory-swap={memory}"] if limits.memory else [],
        "pids": [f"--pids-limit={limits.tasks}"],
    }
    shm = [f"--shm-size={memory}"] if limits.memory else []
    return [*(option for controller in controllers for option in options[controller]), *shm]


def memlock_option(engine: ContainerEngine, wanted: int) -> str:
    """-1 means no limit. A rootless engine cannot give more than its user has, and would refuse the container."""
    most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    limit = most if engine.is_rootless and most >= 0 and not 0 <= wanted <= most else wanted
    return f"--ulimit=memlock={limit}:{limit}"


def gpu_options(engine: ContainerEngine, gpus: list[str], files: list[str]) -> list[str]:
    """Docker is also told the GPUs' device files. Otherwise the container loses them whenever systemd reloads."""
    if engine.is_podman:
        return [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus]
    return [f'--gpus="device={",".join(gpus)}"', *device_options(files)] if gpus else []


def gpu_variables(engine: ContainerEngine, gpus: list[str]) -> dict[str, str]:
    """CUDA images ask for all GPUs, and get them where NVIDIA's runtime is the default. `void` makes it add none."""
    return {"NVIDIA_VISIBLE_DEVICES": ",".join(gpus) if gpus and not engine.is_podman else "void"}


def device_options(files: list[str]) -> list[str]:
    return [f"--device={file}" for file in files]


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


def folder_options(mounts: list[str], scratch: str, workdir: str | None) -> list[str]:
    volumes = [*(f"{scratch}:{target}" for target in MOUNT_POINTS), *(f"{mount}:{mount}" for mount in mounts)]
    return [*(f"--volume={volume}" for volume in volumes), *([f"--workdir={workdir}"] if workdir else [])]


def disguise(env: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Split the variables into those that fit in an env file, and the others, under names that no engine heeds."""
    fitting = {name: value for name, value in env.items() if _fits_env_file(value)}
    return fitting, {DISGUISE + name: value for name, value in env.items() if name not in fitting}


def inherited_secrets(env: dict[str, str]) -> dict[str, str]:
    """The secrets that do not fit in an env file, such as private keys. They go in the environment of the engine.

    The engine may run as root, so a name that could change its behaviour, such as LD_PRELOAD, is never among them.
    """
    return {name: value for name, value in env.items() if not _fits_env_file(value) and _SECRET.fullmatch(name)}


def _fits_env_file(value: str) -> bool:
    return "\n" not in value and "\r" not in value and len(value) <= 10_000
