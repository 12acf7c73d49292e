"""Writing files that contain secrets."""

import os
import tempfile
from pathlib import Path


def write_private(file: Path, text: str | bytes) -> None:
    """Replace the file atomically with one that only its owner can read. Text gets a last newline, and bytes do not."""
    with tempfile.NamedTemporaryFile("wb", dir=file.parent, prefix=f".{file.name}.", delete=False) as draft:
        draft.write(text if isinstance(text, bytes) else os.fsencode(f"{text}\n"))
        draft.flush()
        os.fsync(draft.fileno())
    Path(draft.name).replace(file)
