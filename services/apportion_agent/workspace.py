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
from apportion_agent import shim

LOG_PIECE_BYTES = 256 << 10


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.lease = root / "lease"
        self._live, self._ended = root / "live", root / "ended"
        for folder in (self._live, self._ended):
            folder.mkdir(exist_ok=True)
        identity = root / "id"
        if not identity.exists() or not identity.stat().st_size:
            identity.write_text(secrets.token_hex(8))
        self.agent = identity.read_text().strip()

    @classmethod
    @contextmanager
    def claim(cls, node: str) -> Iterator[Self]:
        if node in (".", ".."):
            raise BadInputError(f"{node!r} cannot be the name of a machine; choose another with --name")
        root = home.home() / "agent" / node
        with ExitStack() as held:
            try:
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
                fcntl.flock(held.enter_context((root / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                workspace = cls(root)
            except BlockingIOError:
                raise BadInputError(
                    f"an agent for node {node!r} is already running on this machine; "
                    "stop it, or give this one another name with --name"
                ) from None
            except OSError as error:
                raise BadInputError(f"cannot use {root} ({error.strerror}); set APPORTION_HOME") from None
            yield workspace

    def folder(self, allocation: int) -> Path:
        return self._live / str(allocation)

    def unacknowledged(self) -> list[int]:
        return sorted(int(folder.name) for folder in self._live.iterdir() if folder.name.isdecimal())

    def retire(self, allocation: int) -> None:
        """An attempt that never started gets an empty folder, so that its output reads as complete."""
        live, ended = self.folder(allocation), self._ended / str(allocation)
        if live.exists():
            shutil.rmtree(ended, ignore_errors=True)  # A cluster with a new database uses the same numbers again.
            live.rename(ended)
        else:
            ended.mkdir(exist_ok=True)

    def read_log(self, query: LogsQuery) -> LogsReply:
        folder = self.folder(query.allocation)
        if folder.exists():
            ended = (folder / shim.END_FILE).exists()
        else:
            folder = self._ended / str(query.allocation)
            ended = folder.exists()
        data, size = b"", 0
        with suppress(FileNotFoundError), (folder / query.stream).open("rb") as file:
            size = (folder / query.stream).stat().st_size
            file.seek(min(query.offset, size))
            data = file.read(min(LOG_PIECE_BYTES, size - file.tell()))
        return LogsReply(data=data, complete=ended and query.offset + len(data) >= size)
