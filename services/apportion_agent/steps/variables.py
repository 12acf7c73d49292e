"""The SLURM_ variables that depend on a job's nodes, and the environment of a script or a task."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from apportion_agent.steps.layout import Node, Share, spread


def own_environment() -> dict[str, str]:
    """As this process got it. In the C locale, Python adds LC_CTYPE to `os.environ`."""
    entries = (os.fsdecode(it).partition("=") for it in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}


def of_script(nodes: Sequence[Node], tasks: int) -> dict[str, str]:
    names = ",".join(node.name for node in nodes)
    return {
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), names),
        **dict.fromkeys(("SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"), "0"),
        "SLURM_TASKS_PER_NODE": _compressed(spread(tasks, len(nodes))),
        "SLURM_JOB_CPUS_PER_NODE": _compressed(node.cpus for node in nodes),
        "SLURM_JOB_USER": os.environ.get("USER", ""),
        "SLURM_JOB_UID": str(os.getuid()),
        "SLURM_JOB_GID": str(os.getgid()),
    }


def of_step(number: int, nodes: Sequence[Node], shares: Sequence[Share], launcher: Node) -> dict[str, str]:
    tasks, counts = sum(share.tasks for share in shares), _compressed(share.tasks for share in shares)
    return {
        **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), str(number)),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), str(tasks)),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_STEP_NUM_NODES"), str(len(shares))),
        **dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), counts),
        **dict.fromkeys(("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST"), launcher.endpoint.rpartition(":")[0]),
        "SLURM_STEP_NODELIST": ",".join(nodes[share.node].name for share in shares),
    }


def _compressed(counts: Iterable[int]) -> str:
    """Such as `2(x3),1` for 2, 2, 2 and 1."""
    runs = ((count, len(list(run))) for count, run in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
