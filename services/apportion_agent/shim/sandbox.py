"""Limiting, finding and killing a job's processes, with whichever cgroup controllers the node has."""

import ctypes
import os
import resource
import signal
from collections.abc import Iterable
from contextlib import suppress

from apportion_agent.shim import process_tree, users
from apportion_agent.shim.files import read, write
from apportion_agent.shim.spec import Spec

_OOM_SCORE_ADJ = "500"  # If the machine runs out of memory, the kernel kills jobs before the agent or the system.
_MAX_THREADS = 8192
_CLONE_NEWNS, _MS_NOSUID_NODEV, _MS_BIND, _MS_REC_SLAVE = 0x20000, 0x6, 0x1000, 0x84000
_THROTTLED_PERIODS = 300  # A period is 0.1 s, so this is 30 s of throttling in all.
_OPTIONAL_FILES = "memory.memsw.limit_in_bytes", "memory.swap.max"  # These need a kernel that accounts for swap.


class Sandbox:
    """Without the cpuset controller it uses an affinity mask, and without the memory controller it polls."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def open(self, threads: str) -> None:
        for folder, settings in self._spec.cgroups.items():
            os.makedirs(folder, exist_ok=True)
            for name, value in settings.items():
                if name not in _OPTIONAL_FILES or os.path.exists(f"{folder}/{name}"):
                    write(f"{folder}/{name}", threads if name == "cpuset.cpus" else value)

    def enter(self, threads: str) -> None:
        """The job's main process calls this after the fork, before it runs the command."""
        for folder in self._spec.cgroups:
            write(f"{folder}/cgroup.procs", "0")
        with suppress(OSError):
            write("/proc/self/oom_score_adj", _OOM_SCORE_ADJ)
        # With a cpuset the mask is opened fully, or it would keep the job off threads that it is given later.
        os.sched_setaffinity(
            0, range(_MAX_THREADS) if self._folder_with("cpuset.cpus") else map(int, threads.split(","))
        )
        if self._spec.memlock is not None:
            _allow_locking(self._spec.memlock)
        if self._spec.private_shm or self._spec.users:
            _mount_private_files(self._spec)

    def pin(self, threads: str) -> bool:
        """Move the job to these threads. Returns False if that must be tried again later."""
        if folder := self._folder_with("cpuset.cpus"):
            with suppress(OSError):
                write(f"{folder}/cpuset.cpus", threads)
        else:
            set_affinity(self.pids(), threads)
        return True

    def pids(self) -> list[int]:
        return pids_in(self._spec.cgroups) if self._spec.cgroups else list(process_tree.descendants())

    def groups(self) -> list[str]:
        """The folders of the cgroups that count what the job uses."""
        return list(self._spec.cgroups)

    def refresh(self) -> None:
        """Called every second while the job runs."""

    def exceeded_memory(self) -> bool:
        limit = self._spec.memory[0]
        if folder := self._folder_with("memory.max") or self._folder_with("memory.limit_in_bytes"):
            return was_out_of_memory(folder, limit)
        return bool(limit) and process_tree.exceeds_memory(self.pids(), limit)

    def is_throttled(self) -> bool:
        folder = self._folder_with("cpu.max") or self._folder_with("cpu.cfs_quota_us")
        return bool(folder) and process_tree.counters(f"{folder}/cpu.stat").get("nr_throttled", 0) > _THROTTLED_PERIODS

    def terminate(self, main_pid: int) -> None:
        process_tree.signal_descendants(signal.SIGTERM)

    def kill(self) -> None:
        self._kill_cgroups()
        process_tree.signal_descendants(signal.SIGKILL)

    def close(self) -> bool:
        """Remove the sandbox. Returns False while a process is left. The agent calls this if the shim was killed."""
        self._kill_cgroups()
        for folder in self._spec.cgroups:
            for subfolder, _, _ in os.walk(folder, topdown=False):
                with suppress(OSError):
                    os.rmdir(subfolder)
        return not pids_in(self._spec.cgroups)

    def _folder_with(self, file: str) -> str | None:
        return next((folder for folder, settings in self._spec.cgroups.items() if file in settings), None)

    def _kill_cgroups(self) -> None:
        if folder := self._folder_with("pids.max"):  # Forbid forks, or the job could outrun the killing.
            with suppress(OSError):
                write(f"{folder}/pids.max", "0")
        for pid in pids_in(self._spec.cgroups):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def _allow_locking(limit: int) -> None:
    """InfiniBand locks the memory that it sends from. An agent that may not raise the limit gives all that it has."""
    try:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    except ValueError:
        most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))


def _mount_private_files(spec: Spec) -> None:
    """If the agent may mount, give the job a /dev/shm that is freed with it, and an entry for its user.

    The job still sees the host's new mounts.
    """
    libc = ctypes.CDLL(None)
    if libc.unshare(_CLONE_NEWNS) or libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC_SLAVE), None):
        return
    if spec.users:
        for target, source in users.write_files(spec, spec.users, read).items():
            libc.mount(os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(_MS_BIND), None)
    if spec.private_shm:
        libc.mount(b"shm", b"/dev/shm", b"tmpfs", ctypes.c_ulong(_MS_NOSUID_NODEV), b"size=100%")


def set_affinity(pids: Iterable[int], threads: str) -> None:
    for task in (task for pid in pids for task in process_tree.entries(pid, "task")):
        with suppress(OSError):
            os.sched_setaffinity(int(task), map(int, threads.split(",")))


def pids_in(folders: Iterable[str]) -> list[int]:
    found: set[int] = set()
    for folder in folders:
        with suppress(OSError):
            found.update(map(int, read(f"{folder}/cgroup.procs").split()))
    return sorted(found - {0})


def was_out_of_memory(folder: str, limit: int) -> bool:
    """Whether the cgroup hit its own limit. Its count of OOM kills also rises when the whole machine runs out."""
    if events := process_tree.counters(f"{folder}/memory.events"):
        return bool(events.get("oom") and events.get("oom_kill"))
    killed = process_tree.counters(f"{folder}/memory.oom_control").get("oom_kill")
    near_limit = limit - max(limit // 10, 1 << 20)
    return bool(killed) and int(read(f"{folder}/memory.max_usage_in_bytes")) > near_limit
