"""The folder in which a real node's agent keeps its state: APPORTION_HOME/agent/NODE.

    lock                keeps a second agent out
    id                  the agent's identity, which outlasts restarts
    lease               until when jobs may run, on CLOCK_BOOTTIME. The shims read it.
    lease.kill          by when they must be gone, if that time passes
    gpus                the GPU that each number stands for, as JSON
    live/ALLOCATION/    an attempt whose end the ledger has not acknowledged; shim/spec.py lists its files
    ended/ALLOCATION/   the output of an attempt whose end it has acknowledged

An upgraded agent takes over this folder while jobs run, so these names must not change.
"""

import fcntl
import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from apportion import home
from apportion.errors import BadInputError
from apportion.messages import LogsQuery, LogsReply
from apportion_agent.drivers.attempt import Attempt
from apportion_agent.fingerprint.gpus import Gpus, Numbering
from apportion_agent.shim import scratch
from apportion_agent.shim.files import overwrite, write_atomically
from apportion_agent.shim.logs import read_chunk, start_of_tail
from apportion_agent.shim.spec import END_FILE, KILL_SUFFIX, STREAMS

LOG_CHUNK_BYTES = 256 << 10
MAX_ENDED = 10_000


class DataDir:
    """`max_log_bytes` limits the output of all ended attempts together."""

    def __init__(self, root: Path, max_log_bytes: int) -> None:
        self.root = root
        self.lease_file = root / "lease"
        self._numbering_file = root / "gpus"
        self._numbering: Numbering | None = None
        self._live, self._ended = root / "live", root / "ended"
        for folder in (self._live, self._ended):
            folder.mkdir(exist_ok=True)
        identity = root / "id"
        if not identity.exists() or not identity.stat().st_size:
            identity.write_text(secrets.token_hex(8))
        self.agent_id = identity.read_text().strip()
        self._max_log_bytes, self._log_bytes = max_log_bytes, 0
        self._log_sizes: dict[int, int] = {}
        for allocation in _allocations(self._ended):
            self._add_and_prune(allocation)

    @classmethod
    @contextmanager
    def lock(cls, node: str, max_log_bytes: int) -> Iterator[Self]:
        if node in (".", ".."):
            raise BadInputError(f"{node!r} cannot be the name of a node; choose another with --name")
        root = home.home() / "agent" / node
        with ExitStack() as stack:
            try:
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
                root.chmod(0o700)  # Only this keeps the jobs from each other's output and variables.
                fcntl.flock(stack.enter_context((root / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                data_dir = cls(root, max_log_bytes)
            except BlockingIOError:
                raise BadInputError(
                    f"an agent for node {node!r} is already running on this machine; "
                    "stop it, or give this one another name with --name"
                ) from None
            except OSError as error:
                raise BadInputError(f"cannot use {root} ({error.strerror}); set APPORTION_HOME") from None
            yield data_dir

    def renew(self, until_s: float, kill_by_s: float) -> None:
        overwrite(f"{self.lease_file}{KILL_SUFFIX}", f"{kill_by_s:020.3f}")
        overwrite(str(self.lease_file), f"{until_s:020.3f}")

    def keep_gpu_numbers(self, gpus: Gpus) -> None:
        """While jobs have whole GPUs, the numbers stay as they were, even if NVML lists other GPUs than it did.

        Attempts that a restart of the machine has ended do not count, or a replaced GPU would stay failed for good.
        """
        file = self._numbering_file
        with suppress(OSError, ValueError):
            if any(it.spec and it.spec.gpus != [] and it.is_running() for it in self.live_attempts()):
                gpus.keep_numbers(json.loads(file.read_text()) if file.exists() else None)

    def save_gpu_numbers(self, numbering: Numbering) -> None:
        if numbering != self._numbering:
            with suppress(OSError):  # The disk is full. The next call tries again.
                write_atomically(str(self._numbering_file), json.dumps(numbering))
                self._numbering = numbering

    def folder(self, allocation: int) -> Path:
        return self._live / str(allocation)

    def attempt(self, allocation: int) -> Attempt:
        return Attempt(allocation, self.folder(allocation), f"{self.agent_id}-{allocation}")

    def live_attempts(self) -> list[Attempt]:
        return [self.attempt(allocation) for allocation in _allocations(self._live)]

    def archive(self, allocation: int) -> None:
        """Keep only the output. An attempt that never started gets an empty folder, so its log reads as complete."""
        live, ended = self.folder(allocation), self._ended / str(allocation)
        with suppress(OSError):  # The disk is full. The next agent will report what stays in `live` again.
            if live.exists():
                shutil.rmtree(ended, ignore_errors=True)  # A cluster with a new database reuses allocation ids.
                live.rename(ended)
            ended.mkdir(exist_ok=True)
            for file in ended.iterdir():
                if not file.name.startswith(STREAMS) and not (file.suffix == ".log" and file.stat().st_size):
                    file.unlink()
            self._add_and_prune(allocation)

    def read_log(self, query: LogsQuery) -> LogsReply:
        folder = self.folder(query.allocation)
        if folder.exists():
            ended = (folder / END_FILE).exists()
        elif (folder := self._ended / str(query.allocation)).exists():
            ended = True
        else:
            return LogsReply(data=b"", complete=False)
        offset = max(query.offset, 0 if query.tail is None else start_of_tail(str(folder), query.stream, query.tail))
        skipped, data, is_last = read_chunk(str(folder), query.stream, offset, LOG_CHUNK_BYTES)
        return LogsReply(data=data, complete=ended and is_last, skipped=offset - query.offset + skipped)

    def _add_and_prune(self, allocation: int) -> None:
        """Count an ended attempt's output, and remove the oldest while there is too much."""
        self._log_bytes -= self._log_sizes.pop(allocation, 0)
        self._log_sizes[allocation] = scratch.size(str(self._ended / str(allocation)))
        self._log_bytes += self._log_sizes[allocation]
        while len(self._log_sizes) > MAX_ENDED or (self._log_bytes > self._max_log_bytes and len(self._log_sizes) > 1):
            oldest = next(iter(self._log_sizes))
            self._log_bytes -= self._log_sizes.pop(oldest)
            shutil.rmtree(self._ended / str(oldest), ignore_errors=True)


def _allocations(folder: Path) -> list[int]:
    return sorted(int(each.name) for each in folder.iterdir() if each.name.isdecimal())
