"""Reading output from the files that a job names, which works if this machine shares a file system with its nodes."""

import errno
import mmap
import os
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path

from apportion.client import Client
from apportion.errors import UnavailableError
from apportion.jobs.output_marks import MARK, end_of_mark
from apportion.messages import Stream
from apportion.views import AllocationView
from apportion_cli.output.attempts import Attempts
from apportion_cli.output.node_logs import Sink, start_of_last
from apportion_reports.terminal import note

_CHUNK_BYTES = 1 << 20


class Files:
    """A file has the output of all the attempts that share it, so it is shown once, in place of all of them."""

    def __init__(self, client: Client, attempts: Attempts, sink: Sink, tail: int | None) -> None:
        self._client, self._attempts, self._sink, self._tail = client, attempts, sink, tail
        self._looked_up = 0
        self._paths: dict[int, dict[str, Stream]] = {}
        self._sharers: defaultdict[str, list[int]] = defaultdict(list)
        self._refused: set[str] = set()
        self._shown: set[str] = set()
        self.chosen: set[int] = set()  # The attempts whose output comes from here.

    async def choose(self, attempt: AllocationView, begun: Collection[int], *, only_ended: bool) -> str | None:
        """Take the attempt's output from its file if that is possible, and return its path.

        It is not if that would repeat the output of an attempt that has `begun` to be shown.
        """
        await self._look_up()
        path = next((path for path, stream in self._paths.get(attempt.id, {}).items() if stream == "stdout"), None)
        if path and attempt.id not in self.chosen and path not in self._refused:
            sharers = self._sharers[path]
            may_grow = only_ended and any(self._attempts.known[it].state != "ended" for it in sharers)
            if may_grow or any(it in begun for it in sharers) or _obstacle(path):
                self._refused.add(path)
            else:
                self.chosen.update(sharers)
        return path if attempt.id in self.chosen else None

    def whereabouts(self, attempt: AllocationView) -> str:
        """The end of a message about missing output, for an attempt that `choose` did not take."""
        if not (paths := self._paths.get(attempt.id)):
            return ""
        cause = _obstacle(next(iter(paths)))
        problem = f", which cannot be read on this machine: {cause}" if cause else ""
        return f"; it was also written to {' and '.join(paths)}{problem}"

    def show(self, attempt: AllocationView) -> None:
        for path, stream in self._paths[attempt.id].items():
            if path not in self._shown:
                self._shown.add(path)
                if cause := _obstacle(path):
                    note(f"cannot read {path}: {cause}")
                else:
                    self._copy(path, attempt, stream)

    async def _look_up(self) -> None:
        known = self._attempts.known
        if self._looked_up < len(known):
            new, self._looked_up = list(islice(known.values(), self._looked_up, None)), len(known)
            with suppress(UnavailableError):  # The ledger of an earlier release does not answer.
                for it in await self._client.output_files(new):
                    paths = self._paths[it.allocation] = {it.stdout: "stdout"} if it.stdout else {}
                    if it.stderr:
                        paths.setdefault(it.stderr, "stderr")
                    for path in paths:
                        self._sharers[path].append(it.allocation)

    def _copy(self, path: str, attempt: AllocationView, stream: Stream) -> None:
        """It starts at the mark of the first attempt that is wanted, if that has one. Marks go to standard error."""
        with _mapped(path) as data:
            start = 0
            if (mark := data.find(f"{end_of_mark(min(self._sharers[path]))}\n".encode())) >= 0:
                start = data.find(b"\n", mark) + 1
            if self._tail is not None:
                start = start_of_last(self._tail, data, start)
            while start < len(data):
                end = data.rfind(b"\n", start, start + _CHUNK_BYTES) + 1 or start + _CHUNK_BYTES
                for is_mark, part in zip(cycle((False, True)), MARK.split(data[start:end])):
                    if is_mark:
                        note(part.decode(errors="replace").strip())
                    elif part:
                        self._sink(attempt, stream, part)
                start = end


def _obstacle(path: str) -> str | None:
    try:
        with _mapped(path):
            return None
    except OSError as error:
        return error.strerror


@contextmanager
def _mapped(path: str) -> Iterator[mmap.mmap | bytearray]:
    """Raises OSError. The job chose the path, so it may be a device or a pipe, which is never opened."""
    if not stat.S_ISREG(Path(path).stat().st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
    with Path(path).open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            yield bytearray()
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data
