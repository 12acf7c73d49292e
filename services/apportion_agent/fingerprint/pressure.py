"""Whether the machine is too short of memory, disk or CPU to take more jobs, however much is still unallocated.

Pressure ends at a better level than it begins, so that a node does not flap. With a disk threshold of 1Gi, it begins
below 1Gi free and ends at 1.25Gi.
"""

import os
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from apportion.amounts import DISK, MEMORY, show
from apportion_agent.fingerprint.cgroups import Cgroups
from apportion_agent.settings import Thresholds
from apportion_agent.shim import process_tree

_RECOVERY_MARGIN = 1.25
_SAMPLES_TO_ENTER, _SAMPLES_TO_LEAVE = 15, 3


class Sample(NamedTuple):
    """Memory and disks as (free, total). `load` is the number of runnable threads for each CPU."""

    memory: tuple[int, int]
    disks: Sequence[tuple[int, int]]
    load: float


class Pressure:
    """A cause keeps its first message while it lasts, so that the node's offer changes only when its state does."""

    def __init__(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        self._loads: deque[float] = deque(maxlen=_SAMPLES_TO_ENTER)
        self._causes: dict[str, str] = {}

    def update(self, sample: Sample) -> tuple[str, ...]:
        """Returns the present causes of pressure."""
        found = {
            MEMORY: self._shortage(MEMORY, [sample.memory]),
            DISK: self._shortage(DISK, sample.disks),
            "load": self._contention(sample.load),
        }
        self._causes = {kind: self._causes.get(kind, cause) for kind, cause in found.items() if cause}
        return tuple(self._causes.values())

    def _shortage(self, resource: str, spaces: Sequence[tuple[int, int]]) -> str | None:
        for free, total in spaces:
            threshold = getattr(self._thresholds, resource).of(total)
            if threshold and free < threshold * (_RECOVERY_MARGIN if resource in self._causes else 1):
                return f"short of {resource}: less than {show(resource, threshold)} was free"
        return None

    def _contention(self, load: float) -> str | None:
        threshold, loads = self._thresholds.load, self._loads
        loads.append(load)
        if "load" in self._causes and max(list(loads)[-_SAMPLES_TO_LEAVE:]) * _RECOVERY_MARGIN < threshold:
            loads.clear()
        elif "load" in self._causes or (len(loads) == _SAMPLES_TO_ENTER and median(loads) >= threshold > 0):
            return f"CPU contention: {threshold:g} or more threads competed for each CPU"
        return None


def sample(cgroups: Cgroups, folders: Sequence[str], is_pinned: Callable[[int], bool], max_load: float) -> Sample:
    """Pinned jobs crowd only their own threads, so they do not count as load.

    Telling them apart means reading all of /proc, so it is done only when the total load is near `max_load`.
    """
    machine = psutil.virtual_memory()
    left, limit = cgroups.memory_available(), cgroups.memory_limit() or machine.total
    memory = machine.available if left is None else min(machine.available, left), min(machine.total, limit)
    disks = [(usage.free, usage.total) for usage in map(shutil.disk_usage, folders)]
    cpus = os.cpu_count() or 1
    runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
    if runnable * _RECOVERY_MARGIN >= max_load * cpus > 0:
        runnable = min(
            runnable, sum(count for pid in process_tree.pids() if (count := _runnable(pid)) and not is_pinned(pid))
        )
    return Sample(memory, disks, runnable / cpus)


def _runnable(pid: int) -> int:
    count = 0
    for task in process_tree.entries(pid, "task"):
        with suppress(OSError):
            count += process_tree.status(f"{pid}/task/{task}")[0] == b"R"
    return count
