"""One stream of a job's output, of which the latest part is kept.

It lies in the files STREAM and STREAM.OFFSET, each named for the place of its first byte in all that was written.
"""

import os
from collections import deque
from contextlib import suppress
from io import FileIO

_SEGMENTS = 8


class Log:
    def __init__(self, folder: str, stream: str, most_bytes: int) -> None:
        self._path = f"{folder}/{stream}"
        self._segment_bytes = max(most_bytes // _SEGMENTS, 1)
        self._segments: deque[FileIO] = deque()
        self._offset = self._room = 0

    def write(self, data: bytes) -> None:
        """What a full disk does not take is dropped, so that the job never waits for its log."""
        end = self._offset + len(data)
        try:
            while data:
                if not self._room:
                    self._begin_segment()
                written = self._segments[-1].write(data[: self._room])
                data, self._offset, self._room = data[written:], self._offset + written, self._room - written
        except OSError:
            self._offset, self._room = end, 0
            with suppress(OSError):  # An empty file tells readers how much is missing.
                self._begin_segment()

    def _begin_segment(self) -> None:
        if self._segments:
            self._segments[-1].close()
            if not os.path.getsize(self._segments[-1].name):
                os.unlink(self._segments.pop().name)
        if len(self._segments) == _SEGMENTS:
            os.unlink(self._segments.popleft().name)
        self._segments.append(FileIO(f"{self._path}.{self._offset}" if self._offset else self._path, "a"))
        self._room = self._segment_bytes


def read_piece(folder: str, stream: str, offset: int, most_bytes: int) -> tuple[int, bytes, bool]:
    """How many bytes from the offset on are no longer kept, the next that are, and whether those are the last."""
    names = (name.partition(".") for name in os.listdir(folder))
    segments = sorted((int(start or 0), f"{name}{dot}{start}") for name, dot, start in names if name == stream)
    for start, name in segments:
        with suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size and offset < start + size:
                file.seek(max(offset - start, 0))
                data = file.read(most_bytes)
                return max(start - offset, 0), data, name == segments[-1][1] and file.tell() >= size
    return max([offset, *(start for start, _ in segments)]) - offset, b"", True
