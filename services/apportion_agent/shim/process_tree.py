"""The processes that descend from this one, as /proc shows them."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

from apportion_agent.shim.files import read

_PARENT, _GROUP, _START_TIME = 1, 2, 19
_CPU_TICKS = slice(11, 15)


def status(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat after the process's name."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def identity(pid: int) -> str:
    """A process's pid, start time and boot id, which stay unique when pids are reused. Raises OSError if it is gone."""
    return f"{pid} {int(status(pid)[_START_TIME])} {read('/proc/sys/kernel/random/boot_id').decode().strip()}"


def pids() -> Iterable[int]:
    return map(int, filter(str.isdigit, os.listdir("/proc")))


def descendants(ancestor: int = 0) -> dict[int, int]:
    """The process group of each descendant of a process, by pid. By default they are this process's own."""
    children: dict[int, list[tuple[int, int]]] = {}
    for pid in pids():
        with suppress(OSError):
            fields = status(pid)
            children.setdefault(int(fields[_PARENT]), []).append((pid, int(fields[_GROUP])))
    found = children.pop(ancestor or os.getpid(), [])
    for pid, _ in found:
        found += children.pop(pid, [])
    return dict(found)


def signal_descendants(number: int) -> None:
    """Signal them by process group, which also reaches a child that is being forked."""
    for group in set(descendants().values()) - {os.getpgrp()}:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def entries(pid: int, folder: str) -> list[str]:
    """The names in /proc/PID/FOLDER, or none if the process is gone or access is denied."""
    with suppress(OSError):
        return os.listdir(f"/proc/{pid}/{folder}")
    return []


def counters(path: str) -> dict[str, int]:
    """The `NAME NUMBER` lines of a kernel file such as memory.stat, or none if the file is missing."""
    with suppress(OSError):
        lines = map(bytes.split, read(path).splitlines())
        return {it[0].decode().rstrip(":"): int(it[1]) for it in lines if it[1:] and it[1].isdigit()}
    return {}


def cpu_s(processes: Iterable[int]) -> float:
    """The CPU time of these processes, and of the children that they have collected."""
    ticks = 0
    for pid in processes:
        with suppress(OSError):
            ticks += sum(map(int, status(pid)[_CPU_TICKS]))
    return ticks / os.sysconf("SC_CLK_TCK")


def memory(processes: Sequence[int], *, exact_above: int) -> int:
    """The bytes that these processes use together, not counting the file cache.

    RSS is quick to read, but counts a shared page once for each process. Only if it is too high is the exact PSS read.
    """
    for file, names in (("status", ("RssAnon", "RssShmem")), ("smaps_rollup", ("Pss_Anon", "Pss_Shmem"))):
        found = (counters(f"/proc/{pid}/{file}") for pid in processes)
        if (total := 1024 * sum(each.get(name, 0) for each in found for name in names)) <= exact_above:
            break
    return total


def exceeds_memory(processes: Sequence[int], limit: int) -> bool:
    return memory(processes, exact_above=limit) > limit
