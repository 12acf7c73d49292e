"""The agent's side of one attempt: its folder, and the shim that runs it.

The agent never addresses a shim by pid. The shim holds two named pipes open: it reads orders from one, and the other
reaches its end of file at the moment the shim is gone. Both work as well for an agent that did not start it.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import psutil

from apportion_agent import shim
from apportion_runtime.node_messages import Launch, Report

MARK_VARIABLE = "APPORTION_ATTEMPT"
_ORDERS_PIPE, _ALIVE_PIPE = "orders", "alive"


class Attempt:
    """`mark` is in the environment of the attempt's processes, and of no others."""

    def __init__(self, allocation: int, folder: Path, mark: str) -> None:
        self.allocation = allocation
        self._folder = folder
        self._mark = mark
        self._shim: subprocess.Popen[bytes] | None = None
        self._lost_because = "the process that watched over it was killed, or its machine restarted"

    def spawn(self, launch: Launch, environment: dict[str, str], lease: Path) -> None:
        """If this fails, the attempt is one whose shim is gone."""
        try:
            self._folder.mkdir()
            (self._folder / shim.COMMAND_FILE).write_bytes("\0".join(launch.command).encode())
            with ExitStack() as opened:
                for pipe in (_ORDERS_PIPE, _ALIVE_PIPE):
                    os.mkfifo(self._folder / pipe)
                orders, alive, stdout, stderr = (
                    opened.enter_context((self._folder / name).open(mode, buffering=0))
                    for name, mode in ((_ORDERS_PIPE, "r+b"), (_ALIVE_PIPE, "r+b"), ("stdout", "ab"), ("stderr", "ab"))
                )
                self._shim = subprocess.Popen(
                    [sys.executable, "-I", "-S", shim.__file__, self._folder, lease, str(launch.grace_ms)],
                    stdin=orders,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=[alive.fileno()],
                    env=environment | {MARK_VARIABLE: self._mark},
                    start_new_session=True,
                )
        except OSError as error:
            self._lost_because = f"its node could not start it ({error.strerror})"

    def watch(self) -> int | None:
        """A descriptor that becomes readable when the shim is gone, or None if it is gone already."""
        try:
            descriptor = os.open(self._folder / _ALIVE_PIPE, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        try:
            os.read(descriptor, 1)
        except BlockingIOError:
            return descriptor
        os.close(descriptor)
        return None

    def order(self, order: bytes) -> None:
        with (self._folder / _ORDERS_PIPE).open("r+b", buffering=0) as pipe:
            pipe.write(order)

    def end(self) -> Report | None:
        """How it ended, once the shim is gone. None while processes that the shim left behind are being killed."""
        if self._shim:
            self._shim.wait()
        with suppress(FileNotFoundError, ValueError):  # A power cut can leave the file empty.
            event, exit_code, message = (self._folder / shim.END_FILE).read_text("utf-8").split(" ", 2)
            return msgspec.convert([self.allocation, event, int(exit_code), message or None], Report)
        leftovers = self._leftovers()
        for process in leftovers:
            with suppress(psutil.Error):
                process.kill()
        return None if leftovers else Report(self.allocation, "lost", message=self._lost_because)

    def _leftovers(self) -> list[psutil.Process]:
        """The job's first process, those with its mark, and all that share a session with one of them."""
        leader = ""
        with suppress(FileNotFoundError):
            leader = (self._folder / shim.LEADER_FILE).read_text()
        alive, sessions = [], set()
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                process, session = psutil.Process(pid), os.getsid(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    alive.append((process, session))
                if shim.identity(pid) == leader or process.environ().get(MARK_VARIABLE) == self._mark:
                    sessions.add(session)
        return [process for process, session in alive if session in sessions]
