"""Times, lengths of time and amounts as sacct prints them. Each reader raises ValueError."""

import re
from datetime import datetime
from functools import lru_cache

from apportion.slurm import values
from apportion_simulator.traces.trace import MAX_SECONDS, Size

_NO_VALUE = frozenset(("", "unknown", "none", "n/a", "unlimited", "partition_limit", "invalid"))
_LENGTH = re.compile(r"(?:(\d{1,9})-)?(?:(\d{1,9}):)?(\d{1,9}):(\d\d?)(?:\.\d+)?", re.ASCII)
_TYPED_GPU = "gres/gpu:"


def moment(text: str) -> float | None:
    """Seconds since the Unix epoch. A time without a zone is in this machine's, as sacct prints it."""
    if text.lower() in _NO_VALUE:
        return None
    try:
        seconds = int(text) if text.isdecimal() else datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"where {text[:40]!r} is no time like 2026-01-31T08:00:00") from None
    return _in_range(seconds, text) if seconds > 0 else None


def length(text: str, bare_unit_s: int) -> float | None:
    """Seconds, from [DD-[HH:]]MM:SS or from the bare number of a field such as ElapsedRaw."""
    if text.lower() in _NO_VALUE:
        return None
    if text.isdecimal():
        return _in_range(int(text[:20]) * bare_unit_s, text)
    if not (found := _LENGTH.fullmatch(text)):
        raise ValueError(f"where {text[:40]!r} is no length of time like 1-12:00:00")
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return _in_range(((days * 24 + hours) * 60 + minutes) * 60 + seconds, text)


def _in_range(seconds: float, text: str) -> float:
    if seconds > MAX_SECONDS:
        raise ValueError(f"where {text[:40]!r} is out of range")
    return seconds


def amount(text: str, bare_unit: str = "") -> int:
    if (found := values.amount(text, bare_unit)) is None:
        raise ValueError(f"where {text[:40]!r} is no amount")
    return found


def requested_memory(text: str, cpus: int, nodes: int) -> int:
    """ReqMem. Older releases give it for each CPU or node, as in 4000Mc and 16Gn."""
    times = {"c": cpus, "n": nodes}.get(text[-1:], 1)
    return amount(text.rstrip("cn?") or "0", "M") * times


@lru_cache(maxsize=8192)
def trackable_resources(text: str) -> Size:
    """From a list such as `cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=64G,node=1`, where the two GPUs are listed twice."""
    pairs = [entry.partition("=") for entry in text.lower().split(",") if entry not in _NO_VALUE]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError(f"where {text[:40]!r} is no list like cpu=8,gres/gpu=2")
    given = {name: value for name, _, value in pairs}
    typed = {name.removeprefix(_TYPED_GPU): amount(given[name]) for name in given if name.startswith(_TYPED_GPU)}
    return Size(
        gpus=amount(given["gres/gpu"]) if "gres/gpu" in given else sum(typed.values()),
        cpus=amount(given.get("cpu", "0")),
        memory=amount(given.get("mem", "0"), "M"),
        nodes=amount(given.get("node", "0")),
        gpu_type=next(iter(typed)) if len(typed) == 1 else None,
    )
