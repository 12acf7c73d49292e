"""The socket through which the agent enters a job, or attaches to the job's own terminal or pipes.

A job with `stdin` or `tty` exists for its client. Its command starts only once one is attached, so that no output is
missed and the terminal has its size. The job is stopped when it has had no client for `unattended_s`, since a forgotten
shell would hold its GPUs for ever. One without a terminal is stopped as soon as its client is lost, because some of its
input or output may have been lost too.
"""

import os
import select
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from apportion_agent.shim import process_tree
from apportion_agent.shim.files import read
from apportion_agent.shim.interactive.console import ATTACH, END_INPUT, ENTER, GO, Console, report_exit, socket_path
from apportion_agent.shim.spawn import MainProcess
from apportion_agent.shim.spec import Spec

if TYPE_CHECKING:
    import socket

NAMESPACE_DESCRIPTOR = 3  # Where enter.py finds the job's mounts.
HUNG_UP = 128 + signal.SIGHUP
_PARENT, _TERMINAL = 1, 4


class Door:
    """The shim's loop waits for `sources`, and calls `serve` with each that is readable."""

    def __init__(self, folder: str, spec: Spec, now_s: Callable[[], float]) -> None:
        self._folder, self._spec, self._now_s = folder, spec, now_s
        self.console: Console | None = None
        self.entries = 0
        self._listener: socket.socket | None = None
        self._callers: dict[int, socket.socket] = {}
        self._client: socket.socket | None = None
        self._alone_since_s, self._has_lost_pipes = now_s(), False

    def make_console(self) -> Console | None:
        """Raises OSError."""
        if self._spec.tty or self._spec.stdin:
            self.console = Console(tty=self._spec.tty, stdin=self._spec.stdin)
        return self.console

    def open(self, process: MainProcess) -> None:
        """If the disk is full there is no socket, and the job runs without."""
        self._process = process
        if not self.console:
            process.release()
        import socket  # Here, so that the job does not wait for it to load.

        folder = os.open(self._folder, os.O_PATH)
        with suppress(OSError):
            self._listener = socket.create_server(socket_path(folder), family=socket.AF_UNIX)
            self._listener.setblocking(False)
        os.close(folder)

    @property
    def sources(self) -> list[int]:
        return [self._listener.fileno(), *self._callers] if self._listener else []

    def serve(self, source: int) -> None:
        if self._listener and source == self._listener.fileno():
            with suppress(OSError):
                caller = self._listener.accept()[0]
                self._callers[caller.fileno()] = caller
        elif source in self._callers and select.select([source], [], [], 0)[0]:  # Its number may have been reused.
            caller, keeps = self._callers[source], False
            with suppress(OSError):
                keeps = self._obey(caller, caller.recv(1))
            if not keeps:
                self._drop(caller)

    def why_stop(self) -> str | None:
        if self._has_lost_pipes:
            return "its client was lost, and with it perhaps some of its input or output"
        if self.console and not self._client and self._now_s() - self._alone_since_s > self._spec.unattended_s:
            return f"no client was attached to it for {self._spec.unattended_s:g} s"
        return None

    def hang_up_idle_shells(self, pids: Callable[[], Iterable[int]]) -> None:
        """For a job that is being stopped. A shell at its prompt ignores SIGTERM, and would use up the grace period.

        One that runs a command is left alone, since it would pass SIGHUP on to a program that is saving its work.
        """
        if not self._spec.tty and not self.entries:
            return
        fields = {}
        for pid in pids():
            with suppress(OSError):
                fields[pid] = process_tree.status(pid)
        for pid in fields.keys() - {int(each[_PARENT]) for each in fields.values()}:
            with suppress(OSError):
                ignored = int(read(f"/proc/{pid}/status").partition(b"\nSigIgn:")[2].split()[0], 16)
                if int(fields[pid][_TERMINAL]) and ignored >> (signal.SIGTERM - 1) & 1:
                    os.kill(pid, signal.SIGHUP)

    def close(self, exit_code: int = 0, reason: str = "") -> None:
        if self._client:
            report_exit(self._client, exit_code, reason)
        for each in (self._listener, *self._callers.values()):
            if each:
                each.close()

    def _obey(self, caller: "socket.socket", order: bytes) -> bool:
        """Returns whether the shim keeps the connection."""
        if order == ENTER:
            self._start_entering(caller)
        elif order == ATTACH and self.console and not self._has_lost_pipes:
            self.console.hand_over(caller)
            if self._client:
                self._drop(self._client)
            self._client = caller
            return True
        elif order == GO:
            self._process.release()
        elif order == END_INPUT and self.console:
            self.console.end_input()
        return caller is self._client and bool(order)

    def _start_entering(self, caller: "socket.socket") -> None:
        """A new program, since a process with threads cannot safely fork. As the shim's child, it ends with the job."""
        command, namespace = [*self._spec.enter_command, self._folder], self._process.namespace
        descriptors = [(caller.fileno(), 0), *([(namespace, NAMESPACE_DESCRIPTOR)] if namespace else [])]
        actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in descriptors]
        os.posix_spawn(
            command[0], command + ["mounts"] * bool(namespace), os.environ, file_actions=actions, setsid=True
        )
        self.entries += 1

    def _drop(self, caller: "socket.socket") -> None:
        del self._callers[caller.fileno()]
        caller.close()
        if caller is self._client:
            self._client, self._alone_since_s = None, self._now_s()
            self._has_lost_pipes = not self._spec.tty and not self._process.is_held
