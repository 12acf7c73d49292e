"""Lengths of time as people write them: "30s", "1h30m", a bare number of seconds, or Slurm's "1-12:00:00".

A point in time is written as in RFC 3339, or as a length from now.
"""

import re
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Literal

from apportion.amounts import short_text

_UNITS_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_MAX_DAYS = 36_500
_NUMBER = r"\d{1,20}(?:\.\d{1,20})?"
_BARE_NUMBER, _UNITLESS = re.compile(_NUMBER), re.compile(rf"{_NUMBER}|\d+:\d+")
_PART = re.compile(rf"({_NUMBER})\s*(ms|[dhms])\s*", re.ASCII)
_SLURM_FORMS = [
    re.compile(form.replace("N", r"\d{1,20}"), re.ASCII)
    for form in ("(?:(?P<h>N):)?(?P<m>N):(?P<s>N)", "(?P<d>N)-(?P<h>N)(?::(?P<m>N)(?::(?P<s>N))?)?")
]
_TIME = re.compile(
    r"(\d{4})-(\d\d?)-(\d\d?)(?:(?:t|\s+)(\d\d?):(\d\d)(?::(\d\d)(?:\.(?P<fraction>\d*))?)?"
    r"\s*(?P<zone>z|utc|(?P<sign>[-+])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d))?)?)?",
    re.ASCII,
)
_LIKE_A_TIME = re.compile(r"\d+:\d+(?::\d+)?|\d{4,}-.*|\d{8,}(?:\.\d*)?")  # 08:00, 2027-01, or a Unix time.
_TIME_HINT = "write a time like 2027-01-20T08:00:00Z, or a length from now like 6h"
_DATE_HINT = "write a day like 2027-01-20, or a time like 2027-01-20T08:00+01:00"


class Unitless(timedelta):
    """A length of time whose writer may have meant a larger unit: "2" is two seconds, and "2:00" two minutes."""

    written: str

    def __reduce__(self) -> tuple[object, ...]:
        """Without this, a copy of a job would lose `written`."""
        return parse_duration, (self.written,)


def parse_duration(written: object) -> timedelta:
    """Raises ValueError with a hint."""
    if isinstance(written, Unitless):
        return written
    if isinstance(written, timedelta):
        if timedelta(0) <= written <= timedelta(days=_MAX_DAYS):
            return timedelta(milliseconds=milliseconds(written))
        written = f"{milliseconds(written)}ms"
    text = short_text(written).lower()
    total_ms = round(sum(Decimal(number) * _UNITS_MS[unit] for number, unit in _parts(text)))
    if total_ms > _MAX_DAYS * _UNITS_MS["d"]:
        raise ValueError(f"{text!r} is too long; the maximum is {_MAX_DAYS}d")
    if not _UNITLESS.fullmatch(text):
        return timedelta(milliseconds=total_ms)
    duration = Unitless(milliseconds=total_ms)
    duration.written = text
    return duration


def parse_duration_or_unlimited(written: object) -> timedelta | Literal["unlimited"]:
    if isinstance(written, str) and written.strip().lower() == "unlimited":
        return "unlimited"
    try:
        return parse_duration(written)
    except ValueError as error:
        raise ValueError(f"{error}, or write unlimited") from None


def _parts(text: str) -> list[tuple[str, str]]:
    """Each number with its unit."""
    if _BARE_NUMBER.fullmatch(text):
        return [(text, "s")]
    if text and not _PART.sub("", text):
        return _PART.findall(text)
    for form in _SLURM_FORMS:
        if match := form.fullmatch(text):
            return [(number, unit) for unit, number in match.groupdict().items() if number]
    raise ValueError(f"cannot read {text!r} as a length of time; write it like 30s, 10m, 1h30m, 7d or 1:30:00")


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


def optional_milliseconds(duration: timedelta | None) -> int | None:
    return None if duration is None else milliseconds(duration)


def parse_time(written: object) -> datetime | timedelta:
    """A time in UTC, to the millisecond, or a length from now. Raises ValueError with a hint."""
    if isinstance(written, timedelta):
        return timedelta(milliseconds=milliseconds(parse_duration(written)))
    given = written.isoformat() if isinstance(written, date) else short_text(written)
    if match := _TIME.fullmatch(given.lower()):
        time = _time(given, match, _TIME_HINT)
        if not match["zone"]:
            lacks = "time zone" if match[4] else "time of day and no zone"
            raise ValueError(
                f"{given!r} is ambiguous, since it has no {lacks}; write {write_time(time)} for UTC, "
                "or an offset such as +01:00 in place of the Z"
            )
        return time
    if _LIKE_A_TIME.fullmatch(given):
        raise ValueError(f"{given!r} could be a time or a length; {_TIME_HINT}")
    try:
        return timedelta(0) if given.lower() == "now" else parse_time(parse_duration(given))
    except ValueError:
        raise ValueError(f"cannot read {given!r} as a time; {_TIME_HINT}") from None


def parse_date(written: object) -> datetime:
    """The start of a day, or a time. It is in UTC unless it names a zone. Raises ValueError with a hint."""
    given = written.isoformat() if isinstance(written, date) else short_text(written)
    if not (match := _TIME.fullmatch(given.lower())):
        raise ValueError(f"cannot read {given!r} as a date; {_DATE_HINT}")
    return _time(given, match, _DATE_HINT)


def _time(given: str, match: re.Match[str], hint: str) -> datetime:
    year, month, day, hour, minute, second = (int(it or 0) for it in match.groups()[:6])
    try:
        offset = timedelta(hours=int(match["hours"] or 0), minutes=int(match["minutes"] or 0))
        zone = timezone(-offset if match["sign"] == "-" else offset)
        micros = int((match["fraction"] or "")[:3].ljust(3, "0")) * 1000
        return datetime(year, month, day, hour, minute, second, micros, zone).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(f"{given!r} is not a time that exists; {hint}") from None


def write_time(time: datetime | timedelta) -> str:
    if isinstance(time, timedelta):
        return write_duration(time)
    in_utc = time.astimezone(UTC).isoformat(timespec="milliseconds" if time.microsecond else "seconds")
    return in_utc.replace("+00:00", "Z")
