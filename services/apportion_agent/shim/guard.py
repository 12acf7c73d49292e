"""Keeping an engine that runs as root from lending its rights to a job that was submitted with an issued credential.

Such a job chooses its image, its workdir and its variables, and an engine trusts all three:

    the engine                                             so the job
    enters the workdir, and creates it, as root            starts in /, and the image's shell enters the workdir
    takes some values only on its command line, which      gets those under other names, and that shell restores them
      all can read, or in its own environment
    looks up a group's number among the image's names      is refused if a name there is such a number
    reads an image such as `oci:/path` from the node       is refused (only Podman does this)
"""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from apportion_agent.shim.files import write
from apportion_agent.shim.spec import CANNOT_RUN, DISGUISE, WRAPPER_FILE, Spec, StartError
from apportion_agent.shim.users import GROUP

_TRANSPORTS = "containers-storage", "dir", "docker-archive", "oci", "oci-archive", "ostree", "sif", "tarball"
_CANNOT_ENTER = "apportion: cannot work in $0 as $USER: it is closed to them, or not in the image or the node's mounts"
_ENTER = f'cd "$0" 2>/dev/null || {{ echo "{_CANNOT_ENTER}" >&2; exit {CANNOT_RUN}; }}; unset OLDPWD; '
_ENGINE_FAILED = 125


def describe(engine: str, image: str) -> dict[str, Any]:
    """The engine's record of the image, which is pulled if need be. If that fails, the job ends as `run` would."""
    transport, colon, _ = image.partition(":")
    if colon and transport in _TRANSPORTS:
        raise StartError.refusal(f"cannot run the image {image!r:.200}: it names the node's files, and no registry")
    inspect = [engine, "image", "inspect", image]
    found = subprocess.run(inspect, capture_output=True, check=False)
    if found.returncode and not subprocess.call([engine, "pull", image], stdout=sys.stderr):
        found = subprocess.run(inspect, stdout=subprocess.PIPE, check=False)
    if found.returncode:
        sys.exit(_ENGINE_FAILED)
    return dict(json.loads(found.stdout.strip() or "[{}]")[0])


def check_groups(ids: Sequence[int], read_file: Callable[[str], bytes]) -> None:
    """With the line `2000:x:0:` in its /etc/group, an image would turn the job's group 2000 into root's.

    Raises StartError. An engine that is too slow is the node's fault, and then the job is requeued.
    """
    if added := {str(number).encode() for number in ids[2:] if number != ids[1]}:
        try:
            lines = [line.decode(errors="replace").strip().encode() for line in read_file(GROUP).split(b"\n")]
        except TimeoutError:
            raise StartError("lost 0 its node's container engine did not answer in time") from None
        except OSError:
            raise StartError.refusal(f"cannot give it its groups: the image's {GROUP} cannot be read") from None
        for name, *rest in (line.split(b":") for line in lines):
            if name in added and rest[1:2] != [name]:
                raise StartError.refusal(f"cannot give it its groups: the image has a group named {name.decode()}")


def start(spec: Spec, record: dict[str, Any], *, sees_node: bool) -> tuple[list[str], list[str]]:
    """The engine's options, and the container's command. Where nothing needs the shell, the image can do without."""
    config, command = record.get("Config") or {}, list(spec.guarded_command or ())
    workdir = spec.guarded_workdir or config.get("WorkingDir") or "/"
    disguised = [name for name in spec.env if name.startswith(DISGUISE)]
    if not disguised and (workdir == "/" or not sees_node):
        return [f"--workdir={workdir}"], command
    restore = "".join(f'export {name.removeprefix(DISGUISE)}="${name}"; unset {name}; ' for name in disguised)
    command = [*(config.get("Entrypoint") or ()), *(command or config.get("Cmd") or ())]
    options = ["--workdir=/", "--entrypoint=/bin/sh", *(f"--env={name}" for name in disguised)]
    wrapper = ["-c", f'{_ENTER}{restore}exec "$@"', workdir]
    with suppress(OSError):  # A command of `exec` needs the same.
        write(WRAPPER_FILE, json.dumps(["/bin/sh", *wrapper]))
    return options, [*wrapper, *command]
