"""The notes on what an input lacks, which name the objects concerned."""

from collections.abc import Iterable

_MAX_NAMED = 5


def some(names: Iterable[str]) -> str:
    """A few of the names, and how many more there are."""
    every = sorted(set(names))
    more = f" and {len(every) - _MAX_NAMED:,} more" if len(every) > _MAX_NAMED else ""
    return ", ".join(name[:80] for name in every[:_MAX_NAMED]) + more


def note(unknown: list[str], names: Iterable[str], sentence: str) -> None:
    """Add the sentence, with the names in place of its {}, if there are any."""
    if named := some(names):
        unknown.append(sentence.replace("{}", named, 1))
