"""The names of a job's ports."""

import re
from typing import Annotated

from pydantic import AfterValidator

MAX_PORTS = 16
_NAME = re.compile(r"[a-z][a-z0-9_-]{0,62}")


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name := name.strip().lower()):
        raise ValueError(
            f"expected a port's name, such as web (got {name!r:.60}). The node chooses its number. "
            "A name starts with a letter, and has only letters, digits, '-' and '_'"
        )
    return name


PortName = Annotated[str, AfterValidator(_checked)]


def port_variable(name: str) -> str:
    """The variable from which a job learns the port's number."""
    return f"APPORTION_PORT_{name.upper().replace('-', '_')}"


def require_distinct(names: list[str]) -> list[str]:
    variables = list(map(port_variable, names))
    if twice := next((it for it in variables if variables.count(it) > 1), None):
        raise ValueError(f"two ports would both be {twice}; give each a name of its own")
    return names
