"""The paths in a job's `output` and `errorOutput`, and the patterns in them, such as `logs/%j-%r.out`."""

import posixpath
import re
from dataclasses import dataclass

_PATTERN = re.compile(r"%([0-9]*)(.?)", re.DOTALL)
_MAX_WIDTH = 10  # As in Slurm.
_FIELDS = {"j": "job", "a": "index", "r": "replica", "i": "job_id", "A": "array_id", "N": "node", "u": "user"}
_KNOWN = (
    "the patterns are %j (job), %a (array index), %r (replica), %i (job id), %A (array id), %N (node), %u (user), "
    "and %% for a percent sign"
)


@dataclass(frozen=True, slots=True)
class PathValues:
    """What the patterns stand for in one attempt. Outside an array, `index` is 0 and `array_id` is the job's id."""

    job: str
    index: int
    replica: int
    job_id: int
    array_id: int
    node: str
    user: str


def check_path(path: str) -> str:
    """Raises ValueError."""
    for found in _PATTERN.finditer(path):
        if found[0] != "%%" and found[2] not in _FIELDS:
            raise ValueError(f"unknown pattern {found[0][:20]!r}; {_KNOWN}")
        if len(found[1]) > 3 or int(found[1] or 0) > _MAX_WIDTH:
            raise ValueError(f"{found[0][:20]!r} pads to more than {_MAX_WIDTH} digits")
    if not path:
        raise ValueError("is blank; leave it out for no file")
    if path.startswith("~"):
        raise ValueError("'~' is not expanded; write the full path, in which %u stands for the user")
    if posixpath.basename(path) in ("", ".", ".."):
        raise ValueError("names a folder; add the name of a file, such as %j.out")
    return path


def patterns_in(path: str) -> set[str]:
    """Their letters."""
    return {letter for _, letter in _PATTERN.findall(path)}


def literal(text: str) -> str:
    """Write text so that nothing in it is a pattern."""
    return text.replace("%", "%%")


def resolve(path: str, workdir: str | None, values: PathValues) -> str:
    """The full path for one attempt. A width pads numbers with zeros, and leaves names as they are."""

    def value(found: re.Match[str]) -> str:
        given = "%" if found[0] == "%%" else getattr(values, _FIELDS[found[2]])
        return given if isinstance(given, str) else str(given).zfill(int(found[1] or 0))

    return posixpath.join(workdir or "/", _PATTERN.sub(value, path))
