"""Appending a job's output to the files that it names, beside the node's own log.

The shim never touches such a file. Each has a *writer*, a process that becomes the job's user before it looks at the
path, and that is fed through a pipe. So a link or a root-squashed mount gives the job nothing that its user lacks, and
a file system that hangs stops only the writer. The shim then stops reading the job's output, so the job waits as if it
wrote the file itself, and its limits and signals still work.

    job --pipe--> shim --> the node's log
                    '--pipe--> writer --> the file

A writer is no descendant of the shim, so it is not killed with the job, and can write the job's last words.
"""

import fcntl
import os
import select
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from apportion_agent.shim.logs import Log
from apportion_agent.shim.person import UMASK, Person, become
from apportion_agent.shim.spec import Spec, StartError

PATIENCE_S = 10
_OPENED = b"\n"
_CHUNK_BYTES = 1 << 16
_LINE_WAIT_S = 0.5


class OutputFile:
    """The shim's end of one writer. Make it before the shim becomes a subreaper, handles signals or has threads."""

    def __init__(self, spec: Spec, path: str, streams: Sequence[str], mark: str, is_shared: bool) -> None:
        self.path, self.streams = path, streams
        self._backlog = b""
        self._was_reported = self._is_closed = False
        source, self._pipe = os.pipe()
        self._gate, gate = os.pipe()  # Tells the job's main process whether the file is open.
        self._news, news = os.pipe()  # The writer's pid, `_OPENED`, its first failure, and an end of file.
        if not (pid := os.fork()):
            try:
                if not os.fork():
                    os.write(news, b"%10d" % os.getpid())
                    _be_writer(spec, path, mark, is_shared, (source, gate, news))
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        for descriptor in (source, gate, news):
            os.close(descriptor)
        self._pid = int(os.read(self._news, 10) or 0)
        self._heard, self._has_ended = b"", False
        os.set_blocking(self._pipe, False)

    def fileno(self) -> int:
        return self._pipe

    @property
    def is_behind(self) -> bool:
        return bool(self._backlog)

    def wait_until_open(self) -> None:
        """The job's main process calls this before it runs the command. Raises StartError."""
        answer = os.read(self._gate, select.PIPE_BUF)
        if answer != _OPENED:
            raise StartError(answer.decode(errors="replace") or "lost 0 the process that writes its output was killed")

    def write(self, data: bytes = b"") -> None:
        """Pass on as much as the writer takes at once, and keep the rest for the next call."""
        if self._is_closed:
            return
        self._backlog += data
        try:
            self._backlog = self._backlog[os.write(self._pipe, self._backlog) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._backlog = b""

    def problem(self) -> str | None:
        """What the job's owner should know, once."""
        self._listen(0)
        if self._was_reported or not self._heard:
            return None
        if cause := self._heard[1:].decode(errors="replace") or "its writer was killed" * self._has_ended:
            self._was_reported = True
            return f"some output is missing from {self.path!r}: {cause}"
        return None

    def close(self) -> str | None:
        """Wait until all is written, unless the file system does not answer. Returns a problem."""
        problem = self.problem()
        while self._backlog and self._heard and select.select([], [self], [], PATIENCE_S)[1]:
            self.write()
        os.close(self._pipe)
        self._is_closed = True
        while self._heard and not self._backlog and self._listen(PATIENCE_S):
            pass
        if self._pid and not self._has_ended:
            with suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
            if self._heard:
                return f"the end of the output is missing from {self.path!r}: no answer within {PATIENCE_S} s"
        return problem or (self.problem() if self._heard[1:] else None)

    def _listen(self, wait_s: float) -> bool:
        """Returns whether the writer has said something, or has ended."""
        if self._has_ended or not select.select([self._news], [], [], wait_s)[0]:
            return False
        news = os.read(self._news, select.PIPE_BUF)
        self._heard, self._has_ended = self._heard + news, not news
        return True


class CopiedLog(Log):
    """The node's log of a stream, which also goes to a file if the job names one."""

    def __init__(self, folder: str, stream: str, max_bytes: int, files: Sequence[OutputFile]) -> None:
        super().__init__(folder, stream, max_bytes)
        self.file = next((file for file in files if stream in file.streams), None)

    @property
    def is_behind(self) -> bool:
        return bool(self.file and self.file.is_behind)

    def write(self, data: bytes) -> None:
        super().write(data)
        if self.file:
            self.file.write(data)


def _be_writer(spec: Spec, path: str, mark: str, is_shared: bool, pipes: tuple[int, int, int]) -> NoReturn:
    _keep_only(pipes)
    source, gate, news = pipes
    try:
        file = _open(spec, path)
    except StartError as error:
        os.write(gate, str(error).encode())
        os._exit(1)
    writer = _Appender(file, news, is_shared)
    os.write(news, _OPENED)
    if mark and (size := os.fstat(file).st_size):
        writer.append(b"\n" * (not _ends_a_line(path, size)) + mark.encode() + b"\n")
    os.write(gate, _OPENED)
    writer.copy(source)
    os._exit(0)


def _keep_only(descriptors: Sequence[int]) -> None:
    """The job's user must get none of the shim's files, and the agent must still notice when the shim exits."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(nothing, standard)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in descriptors:
            with suppress(OSError):
                os.close(descriptor)


def _open(spec: Spec, path: str) -> int:
    ids, flags = spec.account, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY
    if spec.person:
        ids = Person.take_over(spec).ids
        os.umask(UMASK)
    become(ids)
    try:
        with suppress(FileNotFoundError):
            return os.open(path, flags, 0o666)
        if path.startswith(f"{spec.workdir.rstrip('/')}/"):
            os.stat(spec.workdir)  # A workdir that this node lacks is an error, and must not be made by the way.
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags, 0o666)
    except OSError as error:
        raise StartError.refusal(f"cannot write its output to {path!r:.300}{_who(spec)}: {error.strerror}") from None


def _who(spec: Spec) -> str:
    """A container's variables are those of its engine."""
    if spec.person or (spec.account and not spec.container):
        return f" as the user {spec.person or spec.env.get('USER')!s:.60}"
    return f" as uid {spec.account[0]}" if spec.account else ""


def _ends_a_line(path: str, size: int) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return os.pread(file.fileno(), 1, size - 1) == b"\n"
    return True


class _Appender:
    def __init__(self, file: int, news: int, is_shared: bool) -> None:
        self._file, self._news, self._is_shared = file, news, is_shared
        self._has_failed = False

    def copy(self, source: int) -> None:
        """Write whole lines, so that those of replicas that share the file are not mixed. A prompt waits a moment."""
        rest, due_s = b"", 0.0
        while True:
            if rest and (len(rest) >= _CHUNK_BYTES or not _is_readable(source, due_s - time.monotonic())):
                self.append(rest)
                rest = b""
            if not (data := os.read(source, _CHUNK_BYTES)):
                break
            if not rest or b"\n" in data:
                due_s = time.monotonic() + _LINE_WAIT_S
            lines, newline, rest = (rest + data).rpartition(b"\n")
            self.append(lines + newline)
        self.append(rest)
        try:
            os.close(self._file)  # NFS may report a full disk only now.
        except OSError as error:
            self._report(error)

    def append(self, data: bytes) -> None:
        """NFS has no atomic append, but a client looks up the size when it gets a lock, and flushes to release it."""
        if not data:
            return
        self._lock(fcntl.LOCK_EX)
        try:
            while data:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            self._report(error)
        self._lock(fcntl.LOCK_UN)

    def _lock(self, operation: int) -> None:
        if self._is_shared:
            with suppress(OSError):  # Some file systems are mounted without locks.
                fcntl.lockf(self._file, operation)

    def _report(self, error: OSError) -> None:
        if not self._has_failed:
            self._has_failed = True
            os.write(self._news, str(error.strerror).encode())


def _is_readable(descriptor: int, wait_s: float) -> bool:
    return bool(select.select([descriptor], [], [], max(wait_s, 0))[0])
