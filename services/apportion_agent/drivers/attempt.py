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

from apportion_agent.shim import scratch
from apportion_agent.shim.container import enclosure_of
from apportion_agent.shim.process_tree import identity
from apportion_agent.shim.spec import END_FILE, LEADER_FILE, REPIN, THREADS_FILE, Spec, write_atomically
from apportion_protocol.node_messages import Report

MARK_VARIABLE = "APPORTION_ATTEMPT"
_ORDERS_PIPE, _ALIVE_PIPE, _ERRORS_FILE = "orders", "alive", "shim.log"
_SHIM = "import sys; sys.path.append(sys.argv[1]); from apportion_agent.shim.main import main; main(*sys.argv[2:])"


class Attempt:
    """`mark` is in the environment of the attempt's processes, and of no others."""

    def __init__(self, allocation: int, folder: Path, mark: str) -> None:
        self.allocation, self.folder, self.mark = allocation, folder, mark
        self.lost_because = "the process that watched over it was killed, or its machine restarted"
        self.spec: Spec | None = None
        with suppress(OSError, ValueError):
            self.spec = Spec.load(str(folder))
        self._shim: subprocess.Popen[bytes] | None = None
        self._threads = ""

    @property
    def rendezvous(self) -> str | None:
        return self.spec.rendezvous if self.spec else None

    def spawn(self, spec: Spec, threads: str, environment: dict[str, str], lease: Path) -> None:
        """If this raises OSError, the attempt is one whose shim is gone."""
        spec.save(str(self.folder))
        self.spec, self._threads = spec, threads
        write_atomically(str(self.folder / THREADS_FILE), threads)
        Path(spec.scratch).mkdir(mode=0o700)
        if spec.account:
            os.chown(spec.scratch, *spec.account[:2])
        with ExitStack() as opened:
            for pipe in (_ORDERS_PIPE, _ALIVE_PIPE):
                os.mkfifo(self.folder / pipe)
            orders, alive, errors = (
                opened.enter_context((self.folder / name).open(mode, buffering=0))
                for name, mode in ((_ORDERS_PIPE, "r+b"), (_ALIVE_PIPE, "r+b"), (_ERRORS_FILE, "ab"))
            )
            self._shim = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", "-c", _SHIM, Path(__file__).parents[2], self.folder, lease],
                stdin=orders,
                stdout=errors,
                stderr=errors,
                pass_fds=[alive.fileno()],
                cwd="/",
                env=environment | {MARK_VARIABLE: self.mark},
                start_new_session=True,
            )

    def watch(self) -> int | None:
        """A descriptor that becomes readable when the shim is gone, or None if it is gone already."""
        try:
            descriptor = os.open(self.folder / _ALIVE_PIPE, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        try:
            os.read(descriptor, 1)
        except BlockingIOError:
            return descriptor
        os.close(descriptor)
        return None

    def order(self, order: bytes) -> None:
        with (self.folder / _ORDERS_PIPE).open("r+b", buffering=0) as pipe:
            pipe.write(order)

    def pin(self, threads: str) -> None:
        if threads != self._threads:
            with suppress(OSError):  # The disk is full. The next change tries again.
                write_atomically(str(self.folder / THREADS_FILE), threads)
                self.order(REPIN)
                self._threads = threads

    def recorded_end(self) -> Report | None:
        """Call it once the shim is gone."""
        if self._shim:
            self._shim.wait()
        with suppress(FileNotFoundError, ValueError):  # A power cut can leave the file empty.
            event, exit_code, message = (self.folder / END_FILE).read_text("utf-8").split(" ", 2)
            if event == "finished":
                return Report(self.allocation, "exited", 0, by_itself=True)
            status = None if event == "lost" else int(exit_code)
            return msgspec.convert([self.allocation, event, status, message.strip()[:1000] or None], Report)
        return None

    def clear_away(self) -> Report | None:
        """Kill and remove what a shim has left that recorded no end. None until all that is gone. It blocks."""
        leftovers = self._leftovers()
        for process in leftovers:
            with suppress(psutil.Error):
                process.kill()
        if (self.spec and not enclosure_of(self.spec).close()) or leftovers:
            return None
        if self.spec:
            scratch.remove(self.spec.scratch)
        return Report(self.allocation, "lost", message=self.lost_because)

    def _leftovers(self) -> list[psutil.Process]:
        """The job's first process, those with its mark, and all that share a session with one of them."""
        leader = ""
        with suppress(FileNotFoundError):
            leader = (self.folder / LEADER_FILE).read_text()
        alive, sessions = [], set()
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                process, session = psutil.Process(pid), os.getsid(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    alive.append((process, session))
                if identity(pid) == leader or process.environ().get(MARK_VARIABLE) == self.mark:
                    sessions.add(session)
        return [process for process, session in alive if session in sessions]
