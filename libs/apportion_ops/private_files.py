"""Writing files that contain secrets."""

import os
import tempfile
from pathlib import Path


def write_private(file: Path, text: str) -> None:
    """Replace the file atomically with one that only its owner can read."""
    with tempfile.NamedTemporaryFile("w", dir=file.parent, prefix=f".{file.name}.", delete=False) as draft:
        draft.write(f"{text}\n")
        draft.flush()
        os.fsync(draft.fileno())
    Path(draft.name).replace(file)
