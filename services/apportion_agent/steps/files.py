"""The folder `.slurm` in a replica's scratch folder, which only the job's user can enter.

settings   from the agent     `Settings`, as JSON
script     from the agent     only on the first node
job        from the replica   `Job`, as JSON, once all nodes have joined
bin/       from the replica   `srun` and `scontrol`
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from apportion_agent.steps.layout import Node

FOLDER, SETTINGS_FILE, SCRIPT_FILE = ".slurm", "settings", "script"
_JOB_FILE = "job"


class Settings(NamedTuple):
    """`first` is the first node's ADDRESS:PORT. `own_variables` are those whose values differ from node to node."""

    replica: int
    replicas: int
    first: str
    secret: str
    name: str
    host: str
    address: str
    cpus: int
    gpus: list[str]
    own_variables: list[str]

    @classmethod
    def load(cls, folder: Path) -> Settings:
        return cls(*json.loads((folder / SETTINGS_FILE).read_bytes()))


class Job(NamedTuple):
    """`own_variables` has the values with which this replica started."""

    secret: str
    replica: int
    nodes: list[Node]
    own_variables: dict[str, str]

    @classmethod
    def load(cls, folder: Path) -> Job:
        secret, replica, nodes, own_variables = json.loads((folder / _JOB_FILE).read_bytes())
        return cls(secret, replica, [Node(*it) for it in nodes], own_variables)

    def save(self, folder: Path) -> None:
        (folder / _JOB_FILE).write_text(json.dumps(self))
