"""Patterns of job names, in which `*` stands for any text and `?` for one character. No name has either."""

import re
from collections.abc import Callable, Iterable
from fnmatch import translate

MAX_PATTERNS = 100


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text


def split(given: Iterable[str]) -> tuple[list[str], list[str]]:
    """The names, and the patterns."""
    texts = list(given)
    return [it for it in texts if not is_pattern(it)], [it for it in texts if is_pattern(it)]


def require_few(given: list[str]) -> list[str]:
    """Each pattern is tried on every job. Raises ValueError."""
    if (count := sum(map(is_pattern, given))) > MAX_PATTERNS:
        raise ValueError(f"has {count:,} patterns; the maximum is {MAX_PATTERNS}")
    return given


def matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    """A test of whether a name matches any of them."""
    return re.compile("|".join(map(translate, patterns))).match


def as_sql(pattern: str) -> str:
    """For LIKE."""
    return pattern.replace("_", r"\_").replace("*", "%").replace("?", "_")
