"""The parent of one attempt's processes, which outlives the agent: `python -I -S shim.py FOLDER LEASE GRACE_MS`.

It runs the command in FOLDER/command with its own environment, stdout and stderr, and takes orders on stdin, one byte
each. As a subreaper it inherits every orphan of the job, so once it has no children the job is gone. Only then does it
write FOLDER/end: the event, the exit code and a message.

LEASE is a file with a time on CLOCK_BOOTTIME. If the agent lets that time pass, the shim stops the job by itself.

Every job waits for this file to load, so it imports little, and nothing from outside the standard library.
"""

# ruff: noqa: PTH105, PTH123, PTH208

import ctypes
import os
import select
import signal
import sys
import time

STOP, ABANDON = b"s", b"a"
COMMAND_FILE, LEADER_FILE, END_FILE = "command", "leader", "end"
ABANDON_GRACE_S = 5
FENCE_GRACE_S = 30  # Well inside the time between the end of the lease and the requeueing of the job.

_PR_SET_CHILD_SUBREAPER = 36
_LEASE_CHECK_S = 1
_KILL_AGAIN_S = 0.02
_PARENT, _GROUP, _START_TIME = 1, 2, 19


def write_atomically(path: str, text: str) -> None:
    with open(f"{path}.new", "w", encoding="utf-8") as file:
        file.write(text)
    os.replace(f"{path}.new", path)


def identity(pid: int) -> str:
    """What tells a process from any other that had or will have its pid. Raises OSError if it is gone."""
    return f"{pid} {int(_status(pid)[_START_TIME])} {_read('/proc/sys/kernel/random/boot_id').decode().strip()}"


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _status(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the process's name."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _signal_descendants(number: int) -> None:
    """Signal them by process group, which also reaches a child that is being forked."""
    children: dict[int, list[tuple[int, int]]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            status = _status(pid)
        except OSError:
            continue
        children.setdefault(int(status[_PARENT]), []).append((pid, int(status[_GROUP])))
    family = children.pop(os.getpid(), [])
    for pid, _ in family:
        family += children.pop(pid, [])
    for group in {group for _, group in family}:
        try:
            os.killpg(group, number)
        except (ProcessLookupError, PermissionError):
            continue


def _now_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class _Job:
    def __init__(self, leader: int, grace_s: float) -> None:
        self.exit_code = 0
        self.lost_because = ""
        self.kill_at_s = float("inf")
        self._leader = leader
        self._grace_s = grace_s
        self._ending = False

    def stop(self, lost_because: str = "", longest_grace_s: float = float("inf")) -> None:
        """The first cause is the one reported. A later one can only shorten the grace."""
        self.kill_at_s = min(self.kill_at_s, _now_s() + min(self._grace_s, longest_grace_s))
        if not self._ending:
            self._ending, self.lost_because = True, lost_because
            _signal_descendants(signal.SIGTERM)

    def reap(self) -> bool:
        """False once every process is gone."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self._leader:
                code = os.waitstatus_to_exitcode(status)
                self.exit_code, self._leader = (code if code >= 0 else 128 - code), 0
                # During a stop the others keep their grace: a shell dies at once while its child writes a checkpoint.
                if not self._ending:
                    self._ending, self.kill_at_s = True, _now_s()


def _lease_holds(lease: str) -> bool:
    try:
        return _now_s() < float(_read(lease))
    except (OSError, ValueError):
        return False


def _supervise(job: _Job, lease: str, signals: int) -> None:
    while job.reap():
        if not _lease_holds(lease):
            job.stop("its node was out of touch with the cluster for too long", FENCE_GRACE_S)
        wait_s = min(job.kill_at_s - _now_s(), _LEASE_CHECK_S)
        if wait_s <= 0:
            _signal_descendants(signal.SIGKILL)
            wait_s = _KILL_AGAIN_S
        readable = select.select([signals, sys.stdin.fileno()], [], [], wait_s)[0]
        heard = b"".join(os.read(source, 4096) for source in readable)
        if not job.reap():  # A job that has just ended by itself keeps its own outcome.
            return
        if STOP in heard:
            job.stop()
        if ABANDON in heard or signal.SIGTERM in heard:
            job.stop("its node's agent was stopped", ABANDON_GRACE_S)


def _spawn(command: list[bytes]) -> int:
    # The interpreter may have added a locale to os.environ, and ignores signals that the job should not.
    environment = dict(entry.split(b"=", 1) for entry in _read("/proc/self/environ").split(b"\0") if entry)
    return os.posix_spawnp(
        command[0],
        command,
        environment,
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        setsid=True,
        setsigmask=(),
        setsigdef=signal.valid_signals(),
    )


def _run(folder: str, lease: str, grace_s: float) -> str:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and os.access(f"/proc/self/fd/{descriptor}", os.F_OK):
            os.set_inheritable(descriptor, False)
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)

    command = _read(f"{folder}/{COMMAND_FILE}").split(b"\0")
    try:
        leader = _spawn(command)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "the program's name is empty"
        message = f"cannot run {command[0].decode()!r:.200}: {cause}"
        os.write(2, f"apportion: {message}\n".encode())
        return f"exited {127 if isinstance(error, FileNotFoundError | ValueError) else 126} {message}"
    write_atomically(f"{folder}/{LEADER_FILE}", identity(leader))
    job = _Job(leader, grace_s)
    _supervise(job, lease, signals)
    return f"{'lost' if job.lost_because else 'exited'} {job.exit_code} {job.lost_because}"


if __name__ == "__main__":
    write_atomically(f"{sys.argv[1]}/{END_FILE}", _run(sys.argv[1], sys.argv[2], int(sys.argv[3]) / 1000))
    os._exit(0)
