"""The mean utilisation of an attempt's GPUs, which is kept in its folder for the next agent."""

import json
from contextlib import suppress
from pathlib import Path

from apportion_agent.shim.files import write_atomically

_FILE = "gpu-mean"
_SAVE_EVERY = 10


class GpuMean:
    """The readings come at even intervals, so they weigh the same. A time without any does not count."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / _FILE
        self._sum, self._count = 0.0, 0
        with suppress(OSError, ValueError):
            self._sum, self._count = json.loads(self._file.read_text())

    @property
    def value(self) -> float | None:
        return round(self._sum / self._count, 4) if self._count else None

    def add(self, reading: float) -> None:
        self._sum, self._count = self._sum + reading, self._count + 1
        if not self._count % _SAVE_EVERY:
            self.save()

    def save(self) -> None:
        if self._count:
            with suppress(OSError):  # The disk is full.
                write_atomically(str(self._file), json.dumps([self._sum, self._count]))
