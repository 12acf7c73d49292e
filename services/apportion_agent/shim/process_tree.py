"""The processes that descend from this one, as /proc shows them."""

import os
from collections.abc import Iterable
from contextlib import suppress

from apportion_agent.shim.spec import read

_PARENT, _GROUP, _START_TIME = 1, 2, 19


def status(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat after the process's name."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def identity(pid: int) -> str:
    """What tells a process from any other that had or will have its pid. Raises OSError if it is gone."""
    return f"{pid} {int(status(pid)[_START_TIME])} {read('/proc/sys/kernel/random/boot_id').decode().strip()}"


def pids() -> Iterable[int]:
    return map(int, filter(str.isdigit, os.listdir("/proc")))


def descendants() -> dict[int, int]:
    """Each with its process group."""
    children: dict[int, list[tuple[int, int]]] = {}
    for pid in pids():
        with suppress(OSError):
            fields = status(pid)
            children.setdefault(int(fields[_PARENT]), []).append((pid, int(fields[_GROUP])))
    family = children.pop(os.getpid(), [])
    for pid, _ in family:
        family += children.pop(pid, [])
    return dict(family)


def signal_descendants(number: int) -> None:
    """Signal them by process group, which also reaches a child that is being forked."""
    for group in set(descendants().values()) - {os.getpgrp()}:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def entries(pid: int, folder: str) -> list[str]:
    """A folder of /proc/PID, which is empty if the process is gone or is not ours to look at."""
    with suppress(OSError):
        return os.listdir(f"/proc/{pid}/{folder}")
    return []


def counters(path: str) -> dict[str, int]:
    """The lines of a kernel's file that hold a name and a number. A file that is not there has none."""
    with suppress(OSError):
        lines = map(bytes.split, read(path).splitlines())
        return {it[0].decode().rstrip(":"): int(it[1]) for it in lines if it[1:] and it[1].isdigit()}
    return {}


def holds_more_than(members: Iterable[int], most_bytes: int) -> bool:
    """Memory that the kernel cannot drop. Only the second, slower count divides pages among those that share them."""
    members = list(members)
    for file, names in (("status", ("RssAnon", "RssShmem")), ("smaps_rollup", ("Pss_Anon", "Pss_Shmem"))):
        found = (counters(f"/proc/{pid}/{file}") for pid in members)
        if 1024 * sum(each.get(name, 0) for each in found for name in names) <= most_bytes:
            return False
    return True
