"""Cgroups, v1 or v2: the limits that the agent itself runs under, and where it may create groups for jobs.

A host may have some controllers under v1 and others under v2, so each controller is looked up by itself. For a job,
`layout` only lists the folders and files, such as {"/sys/fs/cgroup/apportion-ab12-7": {"memory.max": "1073741824"}}.
The shim creates them.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from apportion.amounts import MILLI
from apportion_agent.shim.process_tree import counters

_log = logging.getLogger(__name__)
_CONTROLLERS = "cpuset", "cpu", "memory", "pids"
PERIOD_US, _MIN_QUOTA_US = 100_000, 1000


class Limits(NamedTuple):
    """The limits of one job. CPU is in thousandths of a thread, and 0 mechanism no limit."""

    cpu_weight: int
    cpu_cap: int
    memory: int
    tasks: int

    @property
    def quota_us(self) -> int:
        return max(self.cpu_cap * PERIOD_US // MILLI, _MIN_QUOTA_US)

    @property
    def shares(self) -> int:
        return min(max(self.cpu_weight * 1024 // MILLI, 2), 1 << 18)


class _Hierarchy(NamedTuple):
    """Where one controller is mounted. `path` lists the groups from the mount point down to the agent's own."""

    version: int
    path: list[Path]


class Cgroups:
    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        self._hierarchies = dict(_hierarchies(proc))
        self._parents: dict[str, Path] = {}

    def cpu_limit(self) -> int | None:
        """In thousandths of a thread."""
        quotas = [
            _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
            for group in self._path("cpu")
        ]
        return min((int(it[0]) * MILLI // int(it[1]) for it in quotas if it and it[0].isdecimal()), default=None)

    def memory_limit(self) -> int | None:
        return min((limit for _, limit in self._memory_limits()), default=None)

    def memory_available(self) -> int | None:
        """The free memory under the tightest limit. The file cache counts as free, since the kernel can drop it."""
        left = []
        for group, limit in self._memory_limits():
            stat = counters(str(group / "memory.stat"))
            cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
            left += [limit - int(word) + cached for word in used]
        return min(left, default=None)

    def probe(self, name: str) -> Self:
        """Find the controllers that can be used for jobs, by creating and removing a group of this name under each."""
        for controller, hierarchy in self._hierarchies.items():
            try:
                parent = hierarchy.path[-1] if hierarchy.version == 1 else _prepare_parent(hierarchy.path, controller)
                (parent / name).mkdir(exist_ok=True)
                (parent / name).rmdir()
                self._parents[controller] = parent
            except OSError as error:
                _log.info("cannot use the cgroup controller %s (%s)", controller, error)
        return self

    def mechanism(self, controller: str) -> str | None:
        return f"cgroup v{self._hierarchies[controller].version}" if controller in self._parents else None

    def layout(self, name: str, limits: Limits) -> dict[str, dict[str, str]]:
        """The folders of a job's group, and what to write to their files. The shim fills in its threads."""
        folders: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for controller, parent in self._parents.items():
            if self._hierarchies[controller].version == 1:
                files = _files_v1(controller, limits, parent)
            else:
                files = _files_v2(controller, limits)
            folders[str(parent / name)] |= {file: str(value) for file, value in files.items()}
        return folders

    def _path(self, controller: str) -> list[Path]:
        return self._hierarchies[controller].path if controller in self._hierarchies else []

    def _memory_limits(self) -> Iterator[tuple[Path, int]]:
        for group in self._path("memory"):
            words = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
            yield from ((group, int(word)) for word in words if word.isdecimal())


def _files_v1(controller: str, limits: Limits, parent: Path) -> dict[str, object]:
    if controller == "cpuset":
        return {"cpuset.mems": (parent / "cpuset.mems").read_text().strip(), "cpuset.cpus": ""}
    if controller == "cpu":
        quota = limits.quota_us if limits.cpu_cap else -1
        return {"cpu.shares": limits.shares, "cpu.cfs_period_us": PERIOD_US, "cpu.cfs_quota_us": quota}
    if controller == "memory":
        return dict.fromkeys(("memory.limit_in_bytes", "memory.memsw.limit_in_bytes"), limits.memory or -1)
    return {"pids.max": limits.tasks}


def _files_v2(controller: str, limits: Limits) -> dict[str, object]:
    if controller == "cpuset":
        return {"cpuset.cpus": ""}
    if controller == "cpu":
        weight = min(max(round(limits.cpu_weight * 100 / MILLI), 1), 10_000)
        return {"cpu.weight": weight, "cpu.max": f"{limits.quota_us if limits.cpu_cap else 'max'} {PERIOD_US}"}
    if controller == "memory":
        return {"memory.max": limits.memory or "max", "memory.swap.max": 0, "memory.oom.group": 1}
    return {"pids.max": limits.tasks}


def _prepare_parent(path: list[Path], controller: str) -> Path:
    """Enable a v2 controller in the highest group that the agent may manage, and return that group.

    The highest is used so that jobs lie outside the agent's systemd service. Only the root group may have both
    processes and enabled controllers, so the processes of any other group are first moved into a child.
    """
    parent = next((group for group in path if os.access(group / "cgroup.subtree_control", os.W_OK)), path[-1])
    if (parent / "cgroup.type").exists():
        for pid in _words(parent / "cgroup.procs"):
            (parent / "agent").mkdir(exist_ok=True)
            with suppress(ProcessLookupError):
                (parent / "agent" / "cgroup.procs").write_text(pid)
    (parent / "cgroup.subtree_control").write_text(f"+{controller}")
    return parent


def _hierarchies(proc: Path) -> Iterator[tuple[str, _Hierarchy]]:
    own: dict[str, Path] = {}
    for line in _lines(proc / "cgroup"):
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), Path(path))
    for line in _lines(proc / "mountinfo"):
        mount, _, source = line.partition(" - ")
        (root, top), (kind, *_, options) = map(Path, mount.split()[3:5]), source.split()
        version = {"cgroup": 1, "cgroup2": 2}.get(kind)
        offered = options.split(",") if version == 1 else _words(top / "cgroup.controllers") if version else []
        for controller in (each for each in _CONTROLLERS if each in offered):
            group = own.get(controller if version == 1 else "", root)
            parts = group.relative_to(root).parts if group.is_relative_to(root) and ".." not in group.parts else ()
            yield (
                controller,
                _Hierarchy(version or 0, [top.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]),
            )


def _lines(file: Path) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(file.read_bytes()).splitlines()
    return []


def _words(file: Path) -> list[str]:
    return [word for line in _lines(file) for word in line.split()]
