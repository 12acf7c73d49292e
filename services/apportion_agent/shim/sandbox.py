"""What holds a job's processes: cgroups, as far as the node has them."""

import ctypes
import os
import signal
from collections.abc import Iterable
from contextlib import suppress

from apportion_agent.shim import process_tree
from apportion_agent.shim.spec import Spec, read, write

_OOM_FIRST = "500"  # If the machine itself runs out, the kernel takes jobs before the agent or the system.
_MOST_THREADS = 8192
_CLONE_NEWNS, _MS_NOSUID_NODEV, _MS_REC_SLAVE = 0x20000, 0x6, 0x84000
_THROTTLED_PERIODS = 300  # Of a tenth of a second each.
_NOT_EVERYWHERE = "memory.memsw.limit_in_bytes", "memory.swap.max"


class Enclosure:
    """Without a cgroup for it, the threads are an affinity mask, and memory is polled."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def open(self, threads: str) -> None:
        for folder, settings in self._spec.cgroups.items():
            os.makedirs(folder, exist_ok=True)
            for name, value in settings.items():
                if name not in _NOT_EVERYWHERE or os.path.exists(f"{folder}/{name}"):
                    write(f"{folder}/{name}", threads if name == "cpuset.cpus" else value)

    def enter(self, threads: str) -> None:
        """The job's first process calls it, before it runs the command."""
        for folder in self._spec.cgroups:
            write(f"{folder}/cgroup.procs", "0")
        with suppress(OSError):
            write("/proc/self/oom_score_adj", _OOM_FIRST)
        # With a cpuset, a narrower mask would keep it from the threads that it is given later.
        os.sched_setaffinity(
            0, range(_MOST_THREADS) if self._folder_with("cpuset.cpus") else map(int, threads.split(","))
        )
        if self._spec.private_shm:
            _mount_own_shm()

    def pin(self, threads: str) -> bool:
        """False if it should be tried again."""
        if folder := self._folder_with("cpuset.cpus"):
            with suppress(OSError):
                write(f"{folder}/cpuset.cpus", threads)
            return True
        for task in (task for pid in self.members() for task in process_tree.entries(pid, "task")):
            with suppress(OSError):
                os.sched_setaffinity(int(task), map(int, threads.split(",")))
        return True

    def members(self) -> list[int]:
        return members_of(self._spec.cgroups) if self._spec.cgroups else list(process_tree.descendants())

    def look(self) -> None:
        """Called every second while the job runs."""

    def has_passed_its_memory(self) -> bool:
        most = self._spec.memory[0]
        if folder := self._folder_with("memory.max") or self._folder_with("memory.limit_in_bytes"):
            return was_out_of_memory(folder, most)
        return bool(most) and process_tree.holds_more_than(self.members(), most)

    def is_throttled(self) -> bool:
        folder = self._folder_with("cpu.max") or self._folder_with("cpu.cfs_quota_us")
        return bool(folder) and process_tree.counters(f"{folder}/cpu.stat").get("nr_throttled", 0) > _THROTTLED_PERIODS

    def terminate(self, leader: int) -> None:
        process_tree.signal_descendants(signal.SIGTERM)

    def kill(self) -> None:
        self._kill_cgroups()
        process_tree.signal_descendants(signal.SIGKILL)

    def close(self) -> bool:
        """False while something is left. The agent calls it too, for a shim that was killed."""
        self._kill_cgroups()
        for folder in self._spec.cgroups:
            for below, _, _ in os.walk(folder, topdown=False):
                with suppress(OSError):
                    os.rmdir(below)
        return not members_of(self._spec.cgroups)

    def _folder_with(self, file: str) -> str | None:
        return next((folder for folder, settings in self._spec.cgroups.items() if file in settings), None)

    def _kill_cgroups(self) -> None:
        if folder := self._folder_with("pids.max"):  # Or what is killed could be replaced as quickly.
            with suppress(OSError):
                write(f"{folder}/pids.max", "0")
        for pid in members_of(self._spec.cgroups):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def _mount_own_shm() -> None:
    """So that shared memory goes with the job, if the agent may mount. The machine's later mounts still show."""
    libc = ctypes.CDLL(None)
    if not libc.unshare(_CLONE_NEWNS) and not libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC_SLAVE), None):
        libc.mount(b"shm", b"/dev/shm", b"tmpfs", ctypes.c_ulong(_MS_NOSUID_NODEV), b"size=100%")


def members_of(folders: Iterable[str]) -> list[int]:
    found: set[int] = set()
    for folder in folders:
        with suppress(OSError):
            found.update(map(int, read(f"{folder}/cgroup.procs").split()))
    return sorted(found - {0})


def was_out_of_memory(folder: str, most_bytes: int) -> bool:
    """The kills that a cgroup counts include those for the whole machine's want of memory."""
    if events := process_tree.counters(f"{folder}/memory.events"):
        return bool(events.get("oom") and events.get("oom_kill"))
    killed = process_tree.counters(f"{folder}/memory.oom_control").get("oom_kill")
    return bool(killed) and int(read(f"{folder}/memory.max_usage_in_bytes")) > most_bytes - max(
        most_bytes // 10, 1 << 20
    )
