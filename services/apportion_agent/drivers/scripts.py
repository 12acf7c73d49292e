"""The spec of a replica whose job has a `script`. `apportion_agent.steps` explains what then runs."""

import json
import os
import secrets
import socket
import sys
from functools import cache
from importlib.resources import files

from apportion.amounts import MILLI
from apportion_agent.shim.spec import CANNOT_RUN, Spec
from apportion_agent.steps.files import FOLDER, SCRIPT_FILE, SETTINGS_FILE, Settings
from apportion_protocol.node_messages import Launch, ProcessSpec

_LOOPBACK = "127.0.0.1"
_NO_PYTHON = "apportion: a script needs Python 3.9 or later. Its user can run neither that of the agent nor such a one"
_NO_PYTHON += " at /usr/bin/python3"
_START = f"""import sys
if sys.version_info < (3, 9): sys.exit("{_NO_PYTHON}")
sys.path.append(sys.argv[1]); from apportion_agent.steps.node import main; main(sys.argv[1], sys.argv[2:])"""
_FIND_PYTHON = f"""
for python in "$0" /usr/bin/python3; do test -x "$python" && exec "$python" -I -S -c '{_START}' "$@"; done
echo "{_NO_PYTHON}" >&2; exit {CANNOT_RUN}
"""
_OF_THE_NODE = "HOME", "SHELL", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_CPUS_ON_NODE", "SLURMD_NODENAME"


def open_rendezvous(address: str) -> str:
    """SECRET.ADDRESS:PORT. It is not one of PyTorch's usual ports, since scripts choose those themselves."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return f"{secrets.token_hex(16)}.{address}:{probe.getsockname()[1]}"


def with_script(spec: Spec, launch: Launch, process: ProcessSpec, node: str, address: str, gpus: list[str]) -> Spec:
    """The first word of the job's command is only the script's name. The others are its arguments."""
    secret, _, first = (spec.rendezvous or f".{_LOOPBACK}:0").partition(".")
    cpus, own_names = max(process.cpu // MILLI, 1), (socket.gethostname(), socket.gethostname().partition(".")[0])
    env = {"SLURM_JOB_NAME": launch.job} | spec.env | _variables(spec, launch, node, cpus, gpus)
    env["PATH"] = f"{spec.scratch}/{FOLDER}/bin:{env['PATH']}"
    settings = Settings(
        replica=launch.replica,
        replicas=launch.replicas,
        first=first,
        secret=secret,
        name=node,
        host=node if node in own_names else address,
        address=address if spec.rendezvous else _LOOPBACK,
        cpus=cpus,
        gpus=gpus,
        own_variables=[it for it in (*env, "SHELL") if it.startswith("APPORTION_") or it in _OF_THE_NODE],
    )
    written = _modules() | {SETTINGS_FILE: json.dumps(settings), SCRIPT_FILE: process.script or ""}
    python = os.path.realpath(sys.executable)
    return spec._replace(
        command=["/bin/sh", "-c", _FIND_PYTHON, python, f"{spec.scratch}/{FOLDER}", *launch.command[1:]],
        env=env,
        files=[(f"{FOLDER}/{path}", text) for path, text in written.items()],
    )


def _variables(spec: Spec, launch: Launch, node: str, cpus: int, gpus: list[str]) -> dict[str, str]:
    """Those that repeat the script's options are in the job's `env`, and those that need all its nodes come later."""
    found: dict[str, object] = {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), launch.job_id),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), launch.replicas),
        "SLURM_JOB_PARTITION": launch.queue,
        "SLURM_CLUSTER_NAME": "apportion",
        "SLURM_CPUS_ON_NODE": cpus,
        "SLURM_TMPDIR": spec.scratch,
        "SLURMD_NODENAME": node,
    }
    if gpus:
        found |= {"SLURM_GPUS_ON_NODE": len(gpus), "SLURM_JOB_GPUS": ",".join(map(str, launch.gpus or gpus))}
    if array := launch.array:
        places = {"TASK_ID": array.index, "TASK_COUNT": array.count, "TASK_MIN": array.first, "TASK_MAX": array.last}
        found |= {f"SLURM_ARRAY_{name}": value for name, value in (places | {"JOB_ID": array.id}).items()}
    return {name: str(value) for name, value in found.items()}


@cache
def _modules() -> dict[str, str]:
    steps = [it.name for it in files("apportion_agent.steps").iterdir() if it.name.endswith(".py")]
    return {
        f"{package.replace('.', '/')}/{name}": files(package).joinpath(name).read_text("utf-8")
        for package, names in (("apportion_agent.steps", steps), ("apportion.slurm", ("options.py", "values.py")))
        for name in names
    }
