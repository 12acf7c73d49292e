"""Wording shared by the sentences about what an input could not tell."""

from collections.abc import Iterable

_MOST_NAMED = 5


def some(names: Iterable[str]) -> str:
    """A few of the names, and how many more there are."""
    every = sorted(set(names))
    more = f" and {len(every) - _MOST_NAMED:,} more" if len(every) > _MOST_NAMED else ""
    return ", ".join(name[:80] for name in every[:_MOST_NAMED]) + more


def note(unknown: list[str], names: Iterable[str], sentence: str) -> None:
    """Add the sentence, with the names in place of its {}, if there are any."""
    if named := some(names):
        unknown.append(sentence.replace("{}", named, 1))
