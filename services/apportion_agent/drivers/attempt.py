"""The agent's side of one attempt: its folder, and the shim that runs it.

The agent never addresses a shim by pid, since pids are reused. The shim keeps two named pipes open. It reads control
bytes from one, and the other reaches its end of file when the shim exits. Both also work for an agent that did not
start the shim. shim/spec.py lists the folder's files.
"""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import msgspec
import psutil

from apportion.durations import write_duration
from apportion_agent.drivers.gpu_mean import GpuMean
from apportion_agent.fingerprint.gpus import utilisation_of
from apportion_agent.shim import scratch
from apportion_agent.shim.container import sandbox_for
from apportion_agent.shim.files import overwrite, write_atomically
from apportion_agent.shim.process_tree import identity
from apportion_agent.shim.spec import (
    ABANDON,
    ALIVE_PIPE,
    CONTROL_PIPE,
    END_FILE,
    ERRORS_FILE,
    MAIN_PROCESS_FILE,
    RELIMIT,
    REPIN,
    THREADS_FILE,
    TIME_LIMIT_FILE,
    USAGE_FILE,
    Spec,
)
from apportion_protocol.node_messages import Measure, Report

_log = logging.getLogger(__name__)
ATTEMPT_VARIABLE = "APPORTION_ATTEMPT"
_START = "import sys; sys.path.append(sys.argv[1]); from apportion_agent.shim.{} import main; main(*sys.argv[2:])"
_IMPORT_PATH = Path(__file__).parents[2]  # The shim starts without site-packages, which is quicker.


def shim_program(module: str) -> list[str]:
    """The command that runs the function `main` of one of the shim's modules."""
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", _START.format(module), str(_IMPORT_PATH)]


def time_limit_of(limit_ms: int) -> tuple[float, str]:
    """As `Spec.time_limit` has it."""
    return limit_ms / 1000, f"it reached its time limit of {write_duration(timedelta(milliseconds=limit_ms))}"


class Attempt:
    """`unique_id` is put in the environment of the attempt's processes, so that they can be found without the shim."""

    def __init__(self, allocation: int, folder: Path, unique_id: str) -> None:
        self.allocation, self.folder, self.unique_id = allocation, folder, unique_id
        self.lost_reason = "its supervising process was killed, or its node restarted"
        self.spec: Spec | None = None
        with suppress(OSError, ValueError):
            self.spec = Spec.load(str(folder))
        self.gpu_mean = GpuMean(folder)
        self._shim: subprocess.Popen[bytes] | None = None
        self._threads = ""
        self._abandoned_because: str | None = None

    @property
    def rendezvous(self) -> str | None:
        return self.spec.rendezvous if self.spec else None

    def is_running(self) -> bool:
        if (descriptor := self.open_exit_descriptor()) is not None:
            os.close(descriptor)
        return descriptor is not None

    def spawn(self, spec: Spec, threads: str, environment: dict[str, str], lease_file: Path) -> None:
        """Start the shim. If this raises OSError, treat the attempt like one whose shim was killed."""
        spec.save(str(self.folder))
        self.spec, self._threads = spec, threads
        write_atomically(str(self.folder / THREADS_FILE), threads)
        overwrite(str(self.folder / TIME_LIMIT_FILE), "")  # This takes its space before the job can fill the disk.
        scratch.create(spec)
        with ExitStack() as opened:
            for pipe in (CONTROL_PIPE, ALIVE_PIPE):
                os.mkfifo(self.folder / pipe)
            control, alive, errors = (
                opened.enter_context((self.folder / name).open(mode, buffering=0))
                for name, mode in ((CONTROL_PIPE, "r+b"), (ALIVE_PIPE, "r+b"), (ERRORS_FILE, "ab"))
            )
            self._shim = subprocess.Popen(
                [*shim_program("main"), self.folder, lease_file],
                stdin=control,
                stdout=errors,
                stderr=errors,
                pass_fds=[alive.fileno()],
                cwd="/",
                env=environment | {ATTEMPT_VARIABLE: self.unique_id},
                start_new_session=True,
            )

    def open_exit_descriptor(self) -> int | None:
        """A descriptor that becomes readable when the shim exits, or None if it has exited already."""
        try:
            descriptor = os.open(self.folder / ALIVE_PIPE, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        try:
            os.read(descriptor, 1)
        except BlockingIOError:
            return descriptor
        os.close(descriptor)
        return None

    def send(self, control_byte: bytes) -> None:
        with (self.folder / CONTROL_PIPE).open("r+b", buffering=0) as pipe:
            pipe.write(control_byte)

    def abandon(self, reason: str) -> None:
        """Stop the job within a few seconds, and have it requeued."""
        if not self._abandoned_because:
            self.send(ABANDON)
            self._abandoned_because = reason

    def pin(self, threads: str) -> None:
        if threads != self._threads and not self._would_lose_gpus():
            with suppress(OSError):  # The disk is full. The next change tries again.
                write_atomically(str(self.folder / THREADS_FILE), threads)
                self.send(REPIN)
                self._threads = threads

    def set_time_limit(self, limit_ms: int) -> None:
        """It is safe to repeat, so a restarted agent need not know what its predecessor has told the shim."""
        limit = time_limit_of(limit_ms)
        if self.spec and self.spec.obeys_relimit:
            overwrite(str(self.folder / TIME_LIMIT_FILE), json.dumps(limit))
            self.send(RELIMIT)
        elif self.spec and self.spec.time_limit[0] != limit[0]:
            _log.warning("allocation %d keeps its old time limit, as an earlier release started it", self.allocation)

    def note_gpus(self, devices: Sequence[float | None]) -> None:
        spec = self.spec
        if (
            spec
            and spec.gpus
            and spec.gpu_share
            and (busy := utilisation_of(spec.gpus, spec.gpu_share, devices)) is not None
        ):
            self.gpu_mean.add(busy)

    def measure(self) -> Measure | None:
        """The shim of an earlier release measures nothing."""
        cpu_ms = peak_memory = None
        with suppress(OSError, ValueError):
            cpu_ms, peak_memory = json.loads((self.folder / USAGE_FILE).read_text())
        measure = Measure(self.allocation, cpu_ms, peak_memory, self.gpu_mean.value)
        return None if measure == Measure(self.allocation) else measure

    def recorded_end(self) -> Report | None:
        """The outcome that the shim wrote, or None if it was killed first. Call this once the shim has exited."""
        if self._shim:
            self._shim.wait()
        with suppress(FileNotFoundError, ValueError):  # A power cut can leave the file empty.
            event, exit_code, message = (self.folder / END_FILE).read_text("utf-8").split(" ", 2)
            if event == "finished":
                return Report(self.allocation, "exited", 0, by_itself=True)
            status = None if event == "lost" else int(exit_code)
            if event == "lost" and self._abandoned_because:
                message = self._abandoned_because
            return msgspec.convert([self.allocation, event, status, message.strip()[:1000] or None], Report)
        return None

    def clean_up(self) -> Report | None:
        """Kill and remove what a killed shim left behind. This blocks, and returns None while anything is left."""
        leftovers = self._leftovers()
        for process in leftovers:
            with suppress(psutil.Error):
                process.kill()
        if (self.spec and not sandbox_for(self.spec).close()) or leftovers:
            return None
        if self.spec:
            scratch.remove(self.spec)
        return Report(self.allocation, "lost", message=self.lost_reason)

    def _would_lose_gpus(self) -> bool:
        """The shim of an earlier release moves a container with `docker update`, which takes its GPUs away."""
        spec = self.spec
        return bool(
            spec and spec.container and spec.gpus is None and any(it.startswith("--gpus=") for it in spec.command)
        )

    def _leftovers(self) -> list[psutil.Process]:
        """The job's main process, those that have its `unique_id`, and all that share a session with one of them."""
        main_process = ""
        with suppress(FileNotFoundError):
            main_process = (self.folder / MAIN_PROCESS_FILE).read_text()
        alive, sessions = [], set()
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                process, session = psutil.Process(pid), os.getsid(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    alive.append((process, session))
                if identity(pid) == main_process or process.environ().get(ATTEMPT_VARIABLE) == self.unique_id:
                    sessions.add(session)
        return [process for process, session in alive if session in sessions]
