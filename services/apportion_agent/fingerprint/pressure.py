"""Whether the machine is too short of memory, disk or CPU to be given more work, whatever the books say."""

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

_MARGIN = 1.25  # Recovering takes this much more than the threshold, so that a node does not flap.
_SAMPLES_TO_ENTER, _SAMPLES_TO_LEAVE = 15, 3


class Sample(NamedTuple):
    """Memory and disks as (free, total). `load` is the threads that want to run, for each that the machine has."""

    memory: tuple[int, int]
    disks: Sequence[tuple[int, int]]
    load: float


class Pressure:
    """A cause keeps the words with which it began, so that the node's offer changes only when its state does."""

    def __init__(self, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        self._loads: deque[float] = deque(maxlen=_SAMPLES_TO_ENTER)
        self._causes: dict[str, str] = {}

    def judge(self, sample: Sample) -> tuple[str, ...]:
        found = {
            MEMORY: self._shortage(MEMORY, [sample.memory]),
            DISK: self._shortage(DISK, sample.disks),
            "load": self._contention(sample.load),
        }
        self._causes = {kind: self._causes.get(kind, cause) for kind, cause in found.items() if cause}
        return tuple(self._causes.values())

    def _shortage(self, resource: str, spaces: Sequence[tuple[int, int]]) -> str | None:
        for free, total in spaces:
            least = getattr(self._thresholds, resource).of(total)
            if least and free < least * (_MARGIN if resource in self._causes else 1):
                return f"short of {resource}: less than {show(resource, least)} was free"
        return None

    def _contention(self, load: float) -> str | None:
        most, loads = self._thresholds.load, self._loads
        loads.append(load)
        if "load" in self._causes and max(list(loads)[-_SAMPLES_TO_LEAVE:]) * _MARGIN < most:
            loads.clear()
        elif "load" in self._causes or (len(loads) == _SAMPLES_TO_ENTER and median(loads) >= most > 0):
            return f"CPU contention: {most:g} or more threads competed for each CPU"
        return None


def sample(cgroups: Cgroups, folders: Sequence[str], is_confined: Callable[[int], bool], most_load: float) -> Sample:
    """Confined jobs crowd only their own threads, so they are left out of a load that would otherwise be too high."""
    machine = psutil.virtual_memory()
    left, limit = cgroups.memory_left(), cgroups.memory_limit() or machine.total
    memory = machine.available if left is None else min(machine.available, left), min(machine.total, limit)
    disks = [(usage.free, usage.total) for usage in map(shutil.disk_usage, folders)]
    cpus = os.cpu_count() or 1
    runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
    if runnable * _MARGIN >= most_load * cpus > 0:
        runnable = min(
            runnable, sum(count for pid in process_tree.pids() if (count := _runnable(pid)) and not is_confined(pid))
        )
    return Sample(memory, disks, runnable / cpus)


def _runnable(pid: int) -> int:
    count = 0
    for task in process_tree.entries(pid, "task"):
        with suppress(OSError):
            count += process_tree.status(f"{pid}/task/{task}")[0] == b"R"
    return count
