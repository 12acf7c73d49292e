"""The file that `--html` names."""

from collections.abc import Sequence
from pathlib import Path

from apportion.errors import BadInputError


def check_destination(html: Path, inputs: Sequence[str]) -> None:
    """Call it before the work, which may be long."""
    if html.is_dir() or not html.parent.is_dir():
        raise BadInputError(f"--html: {str(html)!r} is not a file in a folder that exists")
    if html.exists() and any(Path(file).exists() and html.samefile(file) for file in inputs):
        raise BadInputError(f"--html: {html} is one of the files to read; choose another name")
