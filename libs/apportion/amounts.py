"""Amounts of resources: from what people write to integers, and back.

An amount is an integer in the resource's smallest unit: thousandths for `cpu` and `gpu`, bytes, bits a second, or whole
units of a custom resource. Every Kubernetes quantity is read, and rounded up as Kubernetes does.
"""

import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from math import ceil, floor
from typing import NamedTuple

GPU, CPU, MEMORY, DISK, NETWORK, GPU_MEMORY = "gpu", "cpu", "memory", "disk", "network", "gpuMemory"
KNOWN_RESOURCES = (GPU, CPU, MEMORY, DISK, NETWORK, GPU_MEMORY)
MILLI = 1000
HUNDRED_PERCENT = 100 * MILLI
MAX_AMOUNT = 2**53  # The largest integer that every JSON reader represents exactly.

_MAX_CHARACTERS = 100
_IN_THOUSANDTHS = (CPU, GPU)
_IN_BYTES = (MEMORY, DISK, GPU_MEMORY)
_DECIMAL = {prefix: 1000**power for power, prefix in enumerate("kMGTP", 1)}
_BINARY = {f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTP", 1)}
_MULTIPLES = {"": 1, **_DECIMAL, **_BINARY, "K": 1000, "E": 1000**6, "Ei": 1024**6}
_FRACTIONS = {"m": Fraction(1, 1000), "u": Fraction(1, 1000**2), "n": Fraction(1, 1000**3)}
_PREFIXES = {prefix.lower(): factor for prefix, factor in _MULTIPLES.items()}
_NUMBER_AND_UNIT = re.compile(
    r"([+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE][+-]?\d{1,3})?)\s*([\w%/]*)", re.ASCII
)
_EXAMPLES = {
    CPU: "4, 0.5, 500m or 25%",
    GPU: "2, 0.25 or 250m",
    NETWORK: "500Mbit, 10Gbit or 25%",
    **dict.fromkeys(_IN_BYTES, "512Mi, 4G, 4GiB or 25%"),
}


class Amount(NamedTuple):
    """`value` is in the resource's smallest unit or, if `percent`, in thousandths of a percent."""

    value: int
    percent: bool = False

    def of(self, whole: int) -> int:
        """The integer that this amount stands for, where 100% is `whole`. Rounds down."""
        return whole * self.value // HUNDRED_PERCENT if self.percent else self.value


ZERO = Amount(0)
UNLIMITED = Amount(-1)


def parse_amount(resource: str, written: object) -> Amount:
    """Read a number or a text such as "4Gi". Raises ValueError with a hint."""
    if isinstance(written, Amount):
        return written
    if isinstance(written, bool) or not isinstance(written, int | float | str):
        raise ValueError(f"expected an amount such as {examples(resource)}")
    if isinstance(written, float) and not written.is_integer():
        written = f"{written:.15g}"  # Drops the noise of binary arithmetic, as in 0.1 * 3.
    return _parse(resource, short_text(written))


def short_text(written: object) -> str:
    """The value as text. Raises ValueError if that is far too long for a number and its unit."""
    text = str(float(written) if isinstance(written, float) else written).strip()
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"is longer than {_MAX_CHARACTERS} characters")
    return text


@lru_cache(maxsize=8192)
def _parse(resource: str, text: str) -> Amount:
    if text.lower() == "unlimited":
        return UNLIMITED
    match = _NUMBER_AND_UNIT.fullmatch(text)
    if not match:
        raise ValueError(f"cannot read {text!r}; write an amount such as {examples(resource)}")
    number, unit = Fraction(match[1]), match[2]
    if number == -1 and not unit:
        return UNLIMITED
    if number < 0:
        raise ValueError(f"{text!r} is negative; only -1 is allowed, for unlimited")
    exact = number * (MILLI if unit == "%" else _factor(resource, match[1], unit))
    if exact > MAX_AMOUNT:
        raise ValueError(f"{text!r} is too large to store; the maximum is {show(resource, MAX_AMOUNT)}")
    if exact.denominator != 1:
        if unit == "%" or resource == GPU:
            raise ValueError(f"{text!r} is finer than a thousandth; round it")
        if resource not in KNOWN_RESOURCES:
            raise ValueError(f"{text!r} is not a whole number of units; round it")
        if resource in _IN_BYTES and exact < 1:
            hint = "" if unit else f"; write {text}Gi or {text}G"
            raise ValueError(f"{text!r} is less than one byte{hint}")
        # GPU memory is rounded down, so that five of 4.8Gi fit in 24Gi.
        return Amount(floor(exact) if resource == GPU_MEMORY else ceil(exact))
    return Amount(int(exact), unit == "%")


def _factor(resource: str, number: str, unit: str) -> int | Fraction:
    factor: int | Fraction | None
    if resource in _IN_BYTES:
        # kubectl prints 1.2Gi as 1288490188800m. A small number before the m is Docker's way to write mebibytes.
        if unit == "m" and 0 < Fraction(number) < MILLI << 20:
            raise ValueError(f"'{number}m' would be thousandths of a byte; write {number}Mi or {number}M")
        factor = _FRACTIONS.get(unit) or _PREFIXES.get(unit.lower().removesuffix("b"))
    elif resource == NETWORK:
        if re.search(r"B(ps|/s)?$", unit):
            raise ValueError(f"'{number}{unit}' reads as bytes, but network is in bits a second, such as 10Gbit")
        factor = _PREFIXES.get(re.sub(r"(bits?(/s)?|bps|b/s|b)$", "", unit.lower()))
    else:
        factor = _FRACTIONS.get(unit) or _MULTIPLES.get(unit)
    if factor is None:
        raise ValueError(f"unknown unit {unit!r}; write an amount such as {examples(resource)}")
    return factor * MILLI if resource in _IN_THOUSANDTHS else factor


def examples(resource: str) -> str:
    return _EXAMPLES.get(resource, "2 or 50%")


def plain(resource: str, value: int) -> int | float:
    """The bare number that JSON output shows: threads, devices, bytes, bits a second or units."""
    if resource not in _IN_THOUSANDTHS:
        return value
    return value / MILLI if value % MILLI else value // MILLI


def from_plain(resource: str, number: float) -> int:
    return round(number * MILLI) if resource in _IN_THOUSANDTHS else round(number)


@lru_cache(maxsize=8192)
def write_amount(resource: str, amount: Amount) -> int | float | str:
    """The short, exact form of an amount, which `parse_amount` reads back."""
    if amount == UNLIMITED:
        return "unlimited"
    if amount.percent:
        return f"{Decimal(amount.value) / MILLI:f}%"
    if resource in _IN_THOUSANDTHS:
        return plain(resource, amount.value) if amount.value < 10**15 else f"{amount.value}m"
    exact = [(factor, unit) for unit, factor in _units(resource).items() if amount.value % factor == 0]
    if not amount.value or not exact:
        return amount.value
    factor, unit = max(exact)
    return f"{amount.value // factor}{unit}"


@lru_cache(maxsize=8192)
def show(resource: str, value: int) -> str:
    """An amount for people to read. Large ones are rounded to two decimals."""
    written = str(write_amount(resource, Amount(value)))
    units = _BINARY if resource in _IN_BYTES else _units(resource)
    below = [(factor, unit) for unit, factor in units.items() if factor <= value]
    if not below or re.fullmatch(r"\d{1,3}\D*", written):
        return written
    factor, unit = max(below)
    return f"{round(value / factor, 2):g}{unit}"


def _units(resource: str) -> dict[str, int]:
    if resource == NETWORK:
        return {f"{prefix}bit": factor for prefix, factor in _DECIMAL.items()}
    return _DECIMAL | _BINARY if resource in _IN_BYTES else {}
