"""Rotating one stream of a job's output, and reading it back.

The stream is written in up to eight segment files, and the oldest is deleted when a ninth is needed. A segment is named
after the offset of its first byte: `stdout`, `stdout.8388608`, `stdout.16777216`. So a reader's offset stays valid
across rotations, and the reader can tell how much it has missed.
"""

import os
from collections import deque
from contextlib import suppress
from io import FileIO

_SEGMENTS = 8
_BLOCK_BYTES = 1 << 16


class Log:
    def __init__(self, folder: str, stream: str, max_bytes: int) -> None:
        self._path = f"{folder}/{stream}"
        self._segment_bytes = max(max_bytes // _SEGMENTS, 1)
        self._segments: deque[FileIO] = deque()
        self._offset = self._bytes_left = 0

    def write(self, data: bytes) -> None:
        """If the disk is full the data is dropped, so that the job never blocks on its log."""
        end = self._offset + len(data)
        try:
            while data:
                if not self._bytes_left:
                    self._begin_segment()
                written = self._segments[-1].write(data[: self._bytes_left])
                data, self._offset, self._bytes_left = (
                    data[written:],
                    self._offset + written,
                    self._bytes_left - written,
                )
        except OSError:
            self._offset, self._bytes_left = end, 0
            with suppress(OSError):  # The name of an empty segment tells readers how much is missing.
                self._begin_segment()

    def _begin_segment(self) -> None:
        if self._segments:
            self._segments[-1].close()
            if not os.path.getsize(self._segments[-1].name):
                os.unlink(self._segments.pop().name)
        if len(self._segments) == _SEGMENTS:
            os.unlink(self._segments.popleft().name)
        self._segments.append(FileIO(f"{self._path}.{self._offset}" if self._offset else self._path, "a"))
        self._bytes_left = self._segment_bytes


def read_chunk(folder: str, stream: str, offset: int, max_bytes: int) -> tuple[int, bytes, bool]:
    """Returns the number of bytes at `offset` that are lost, the data after them, and whether that is the last."""
    segments = _segments(folder, stream)
    for start, name in segments:
        with suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size and offset < start + size:
                file.seek(max(offset - start, 0))
                data = file.read(max_bytes)
                return max(start - offset, 0), data, name == segments[-1][1] and file.tell() >= size
    return max([offset, *(start for start, _ in segments)]) - offset, b"", True


def start_of_tail(folder: str, stream: str, lines: int) -> int:
    """The offset of the last so many lines, or 0 if fewer are kept. It reads only those, backwards."""
    newlines = None  # How many must still be passed. One that ends the stream begins no line.
    for start, name in reversed(_segments(folder, stream)):
        with suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as file:
            for end in range(os.fstat(file.fileno()).st_size, 0, -_BLOCK_BYTES):
                if not lines:
                    return start + end
                block = os.pread(file.fileno(), min(end, _BLOCK_BYTES), max(end - _BLOCK_BYTES, 0))
                newlines = newlines or lines + block.endswith(b"\n")
                if (found := block.count(b"\n")) >= newlines:
                    return start + end - len(block) + len(block.rsplit(b"\n", newlines)[0]) + 1
                newlines -= found
    return 0


def _segments(folder: str, stream: str) -> list[tuple[int, str]]:
    names = (name.partition(".") for name in os.listdir(folder))
    return sorted((int(start or 0), f"{name}{dot}{start}") for name, dot, start in names if name == stream)
