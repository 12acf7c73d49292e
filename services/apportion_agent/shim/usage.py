"""Measuring a job's CPU time and peak memory.

Two sources are combined. The sandbox is sampled while the job runs. And the shim collects every process of a job that
runs as plain processes, so the kernel's account of its children also covers what was too brief for a sample.

The peak that a cgroup records includes the file cache, which grows to the limit in any job that reads much. So it
serves only as an upper bound.
"""

import json
import os
import resource
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from apportion_agent.shim import process_tree
from apportion_agent.shim.files import read, write_atomically
from apportion_agent.shim.process_tree import counters
from apportion_agent.shim.sandbox import Sandbox
from apportion_agent.shim.spec import USAGE_FILE

_SAVE_EVERY_S = 3


class Usage:
    """The shim's own children are the engine's if the job is `in_container`, and then do not count."""

    def __init__(self, folder: str, sandbox: Sandbox, *, in_container: bool) -> None:
        self._file, self._sandbox, self._in_container = f"{folder}/{USAGE_FILE}", sandbox, in_container
        self._cpu_ms = self._peak_memory = 0
        self._save_at_s = time.monotonic() + _SAVE_EVERY_S
        self._lock = threading.Lock()

    def sample(self) -> None:
        """This may block on a process that is stuck in the kernel."""
        groups, children = self._sandbox.groups(), resource.getrusage(resource.RUSAGE_CHILDREN)
        ended_s, largest = (0, 0) if self._in_container else (sum(children[:2]), children.ru_maxrss * 1024)
        cpu_ms, memory = _cpu_ms(groups), _memory(groups)
        pids = self._sandbox.pids() if cpu_ms is None or memory is None else []
        if cpu_ms is None:
            cpu_ms = round(1000 * (ended_s + process_tree.cpu_s(pids)))
        if memory is None:
            memory = process_tree.memory(pids, exact_above=self._peak_memory)
        largest = min([largest, *_numbers(groups, "memory.peak", "memory.max_usage_in_bytes")])
        with self._lock:
            self._cpu_ms, self._peak_memory = max(self._cpu_ms, cpu_ms), max(self._peak_memory, memory, largest)
        if time.monotonic() >= self._save_at_s:
            self.save()

    def save(self) -> None:
        """A job that was never seen has no figures."""
        with self._lock, suppress(OSError):
            self._save_at_s = time.monotonic() + _SAVE_EVERY_S
            if self._peak_memory:
                write_atomically(self._file, json.dumps([self._cpu_ms, self._peak_memory]))


def _cpu_ms(groups: Sequence[str]) -> int | None:
    v1 = [nanoseconds // 1_000_000 for nanoseconds in _numbers(groups, "cpuacct.usage")]
    v2 = [stat["usage_usec"] // 1000 for it in groups if "usage_usec" in (stat := counters(f"{it}/cpu.stat"))]
    return max(v1 + v2, default=None)


def _memory(groups: Sequence[str]) -> int | None:
    for stat in (counters(f"{it}/memory.stat") for it in groups):
        for private, shared in (("anon", "shmem"), ("total_rss", "total_shmem")):
            if private in stat:
                return stat[private] + stat.get(shared, 0)
    return None


def _numbers(groups: Sequence[str], *files: str) -> list[int]:
    found = []
    for path in (os.path.join(group, file) for group in groups for file in files):
        with suppress(OSError, ValueError):
            found.append(int(read(path)))
    return found
