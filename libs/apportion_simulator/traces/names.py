"""Valid names from a trace's text."""

import re
from collections import Counter
from collections.abc import Iterable

_MAX_CHARACTERS = 100


def as_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text[:_MAX_CHARACTERS]).strip("-") or "unnamed"


class Names:
    """Gives out each name once. The second `123` is `123.2`."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._tries = Counter[str]()

    def new(self, text: str) -> str:
        name = base = as_name(text)
        while name in self._taken:
            self._tries[base] += 1
            name = f"{base}.{self._tries[base] + 1}"
        self._taken.add(name)
        return name
