"""The folder of a real node's agent.

lock, id, lease    one agent at a time; its identity; until when its jobs may run
live/ALLOCATION/   attempts whose end the ledger has not acknowledged
ended/ALLOCATION/  the others, kept for their output
"""

import fcntl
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
from apportion_agent.shim import scratch
from apportion_agent.shim.logs import read_piece
from apportion_agent.shim.spec import END_FILE, STREAMS, overwrite

LOG_PIECE_BYTES = 256 << 10
MOST_ENDED = 10_000


class Workspace:
    """`most_bytes` bounds the output of all ended attempts together."""

    def __init__(self, root: Path, most_bytes: int) -> None:
        self.root = root
        self.lease = root / "lease"
        self._live, self._ended = root / "live", root / "ended"
        for folder in (self._live, self._ended):
            folder.mkdir(exist_ok=True)
        identity = root / "id"
        if not identity.exists() or not identity.stat().st_size:
            identity.write_text(secrets.token_hex(8))
        self.agent = identity.read_text().strip()
        self._most_bytes, self._kept_bytes = most_bytes, 0
        self._kept: dict[int, int] = {}
        for allocation in _allocations(self._ended):
            self._keep(allocation)

    @classmethod
    @contextmanager
    def claim(cls, node: str, most_bytes: int) -> Iterator[Self]:
        if node in (".", ".."):
            raise BadInputError(f"{node!r} cannot be the name of a machine; choose another with --name")
        root = home.home() / "agent" / node
        with ExitStack() as held:
            try:
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
                fcntl.flock(held.enter_context((root / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                workspace = cls(root, most_bytes)
            except BlockingIOError:
                raise BadInputError(
                    f"an agent for node {node!r} is already running on this machine; "
                    "stop it, or give this one another name with --name"
                ) from None
            except OSError as error:
                raise BadInputError(f"cannot use {root} ({error.strerror}); set APPORTION_HOME") from None
            yield workspace

    def renew(self, until_s: float) -> None:
        overwrite(str(self.lease), f"{until_s:020.3f}")

    def folder(self, allocation: int) -> Path:
        return self._live / str(allocation)

    def attempt(self, allocation: int) -> Attempt:
        return Attempt(allocation, self.folder(allocation), f"{self.agent}-{allocation}")

    def unacknowledged(self) -> list[Attempt]:
        return [self.attempt(allocation) for allocation in _allocations(self._live)]

    def retire(self, allocation: int) -> None:
        """Only the output stays. An attempt that never started gets an empty folder, so that it reads as complete."""
        live, ended = self.folder(allocation), self._ended / str(allocation)
        with suppress(OSError):  # The disk is full. The next agent reports what is left under `live` again.
            if live.exists():
                shutil.rmtree(ended, ignore_errors=True)  # A cluster with a new database uses the same numbers again.
                live.rename(ended)
            ended.mkdir(exist_ok=True)
            for file in ended.iterdir():
                if not file.name.startswith(STREAMS) and not (file.suffix == ".log" and file.stat().st_size):
                    file.unlink()
            self._keep(allocation)

    def read_log(self, query: LogsQuery) -> LogsReply:
        folder = self.folder(query.allocation)
        if folder.exists():
            ended = (folder / END_FILE).exists()
        elif (folder := self._ended / str(query.allocation)).exists():
            ended = True
        else:
            return LogsReply(data=b"", complete=False)
        skipped, data, is_last = read_piece(str(folder), query.stream, query.offset, LOG_PIECE_BYTES)
        return LogsReply(data=data, complete=ended and is_last, skipped=skipped)

    def _keep(self, allocation: int) -> None:
        """Count an ended attempt's output, and remove the oldest while there is too much."""
        self._kept_bytes -= self._kept.pop(allocation, 0)
        self._kept[allocation] = scratch.size(str(self._ended / str(allocation)))
        self._kept_bytes += self._kept[allocation]
        while len(self._kept) > MOST_ENDED or (self._kept_bytes > self._most_bytes and len(self._kept) > 1):
            oldest = next(iter(self._kept))
            self._kept_bytes -= self._kept.pop(oldest)
            shutil.rmtree(self._ended / str(oldest), ignore_errors=True)


def _allocations(folder: Path) -> list[int]:
    return sorted(int(each.name) for each in folder.iterdir() if each.name.isdecimal())
