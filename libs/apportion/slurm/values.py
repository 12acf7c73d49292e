"""Counts, amounts and lengths of time, as Slurm's options take them. Each reader raises ValueError."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

_AMOUNT = re.compile(r"(\d{1,15}(?:\.\d{1,9})?)([KMGTP]?)", re.ASCII | re.IGNORECASE)
_TIMES = r"(?P<m>N)(?::(?P<s>N))?", r"(?P<h>N):(?P<m>N):(?P<s>N)", r"(?P<d>N)-(?P<h>N)(?::(?P<m>N)(?::(?P<s>N))?)?"
_UNITS_S = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_MAX_COUNT = 10**9


class Gres(NamedTuple):
    """One generic resource, as in `gpu:a100:2`."""

    name: str
    model: str | None
    number: int


def amount(text: str, bare_unit: str = "") -> int | None:
    """None if it is no amount. Slurm's multiples are powers of 1,024, also in a count of CPUs or nodes."""
    if not (found := _AMOUNT.fullmatch(text)):
        return None
    return int(float(found[1]) * 1024 ** " KMGTP".index((found[2] or bare_unit or " ").upper()))


def count(text: str, least: int = 1) -> int:
    number = None if "." in text else amount(text.strip())
    if number is None or not least <= number <= _MAX_COUNT:
        raise ValueError(f"expected a whole number from {least} to {_MAX_COUNT:,}")
    return number


def count_or_zero(text: str) -> int:
    return count(text, 0)


def least_of_range(text: str) -> int:
    """Of a number of nodes, such as `2` or `2-4`."""
    least, is_range, most = text.partition("-")
    if is_range and count(most.partition(":")[0]) < count(least):
        raise ValueError("the range runs backwards")
    return count(least)


def size(text: str) -> int:
    """Bytes. A bare number is in MiB, and `4G`, `4GB` and `4GiB` are the same."""
    if (found := amount(re.sub(r"(?i)(?<=[KMGTP])i?B?$", "", text.strip()), "M")) is None:
        raise ValueError("expected an amount such as 4000, which is in MiB, 500M or 16G")
    return found


def seconds(text: str) -> int:
    """0 is no limit. A bare number is in minutes, and so is the first of two, as in `10:30`."""
    if text.strip().lower() in ("-1", "infinite", "unlimited"):
        return 0
    for form in _TIMES:
        if found := re.fullmatch(form.replace("N", "[0-9]{1,9}"), text.strip()):
            return sum(int(number) * _UNITS_S[unit] for unit, number in found.groupdict("0").items())
    raise ValueError("expected MINUTES, MM:SS, HH:MM:SS, DAYS-HH, DAYS-HH:MM or DAYS-HH:MM:SS")


def generic_resources(text: str) -> list[Gres]:
    """From a list such as `gpu:a100:2,fpga`. Without a number, it is one."""
    found = []
    for entry in filter(None, map(str.strip, text.split(","))):
        name, *rest = re.sub(r"^gres[:/]", "", entry).split(":")
        number = amount(rest[-1]) if rest and "." not in rest[-1] else None
        models = rest if number is None else rest[:-1]
        if len(models) > 1 or not all(re.fullmatch(r"\w[\w.+-]*", it) for it in (name, *models)):
            raise ValueError("expected NAME[:TYPE][:COUNT], such as gpu:2 or gpu:a100:2")
        if number is None and models and re.fullmatch(r"[\d.]+", models[0]):
            raise ValueError("its count is no whole number")
        if name.lower() != "none":
            found.append(Gres(name.lower(), models[0] if models else None, 1 if number is None else number))
    return found


def gpus(text: str) -> Gres:
    """From `2` or `a100:2`."""
    if "," in text:
        raise ValueError("a job's GPUs are all of one type")
    return generic_resources(f"gpu:{text.strip().removeprefix('gpu:')}")[0]


def exported(text: str, environment: Mapping[str, str]) -> dict[str, str]:
    """What `--export` passes on: all, none, or the variables that it names, and those that it sets."""
    kept: dict[str, str] = {}
    assigned = {}
    for entry in filter(None, map(str.strip, re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text))):
        name, equals, value = entry.partition("=")
        if equals:
            assigned[name] = re.sub(r"""(?s)^(["'])(.*)\1$""", r"\2", value)
        elif name.upper() == "ALL":
            kept.update(environment)
        elif name in environment:
            kept[name] = environment[name]
    return kept | assigned
