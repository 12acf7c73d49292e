"""Lengths of time as people write them: "30s", "1h30m", or a bare number of seconds."""

import re
from datetime import timedelta
from fractions import Fraction

from apportion.amounts import short_text

_UNITS_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_MAX_DAYS = 36_500
_NUMBER = r"\d{1,20}(?:\.\d{1,20})?"
_PART = re.compile(rf"({_NUMBER})\s*(ms|[dhms])\s*", re.ASCII)


def parse_duration(written: object) -> timedelta:
    """Raises ValueError with a hint."""
    if isinstance(written, timedelta):
        written = f"{milliseconds(written)}ms"
    text = short_text(written).lower()
    if re.fullmatch(_NUMBER, text):
        text += "s"
    if not text or _PART.sub("", text):
        raise ValueError(f"cannot read {text!r} as a length of time; write it like 30s, 10m, 1h30m or 7d")
    total_ms = round(sum(Fraction(number) * _UNITS_MS[unit] for number, unit in _PART.findall(text)))
    if total_ms > _MAX_DAYS * _UNITS_MS["d"]:
        raise ValueError(f"{text!r} is too long; the maximum is {_MAX_DAYS}d")
    return timedelta(milliseconds=total_ms)


def write_duration(duration: timedelta, max_parts: int = len(_UNITS_MS)) -> str:
    """Exact unless `max_parts` cuts off the smaller units."""
    left_ms, parts = milliseconds(duration), []
    for unit, size_ms in _UNITS_MS.items():
        count, left_ms = divmod(left_ms, size_ms)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts[:max_parts]) or "0s"


def milliseconds(duration: timedelta) -> int:
    return duration // timedelta(milliseconds=1)
