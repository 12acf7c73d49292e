"""The indices of an array, which are written as in Slurm: `0-49`, `1,3,5` or `0-100:10`."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import chain, groupby

MAX_MEMBERS = 100_000
MAX_INDEX = 999_999_999
_MAX_CHARACTERS = 11 * MAX_MEMBERS
_PART = re.compile(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18})(?:\s*:\s*([0-9]{1,18}))?)?")
_FORMS = "write a range such as 0-49, a list such as 1,3,5, or a range with a step such as 0-100:10"


def parse_indices(text: str) -> list[int]:
    """In rising order, each once. Raises ValueError, and counts the indices before it lists them."""
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"is longer than {_MAX_CHARACTERS:,} characters; an array has at most {MAX_MEMBERS:,} jobs")
    ranges = [_range(part) for part in map(str.strip, text.split(",")) if part]
    if not ranges:
        raise ValueError(f"has no index; {_FORMS}")
    if (count := sum(map(len, ranges))) > MAX_MEMBERS:
        raise ValueError(f"has {count:,} indices; the maximum is {MAX_MEMBERS:,}")
    return sorted(set[int]().union(*ranges))


def write_indices(indices: Iterable[int]) -> str:
    """The shortest of two forms, for indices in rising order. Equal sets give equal text."""
    listed = list(indices)
    if len(listed) > 3 and (step := listed[1] - listed[0]) > 1:
        stepped = range(listed[0], listed[-1] + 1, step)
        if len(stepped) == len(listed) and list(stepped) == listed:
            return f"{listed[0]}-{listed[-1]}:{step}"
    runs = ([index for _, index in run] for _, run in groupby(enumerate(listed), lambda it: it[1] - it[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def normalise_indices(given: object) -> str:
    """From text, a number, or a list of those. Raises ValueError."""
    parts = given if isinstance(given, list | tuple) else [given]
    if isinstance(given, range) and given.step > 0 and given:
        parts = [f"{given[0]}-{given[-1]}:{given.step}"]
    if any(isinstance(it, bool) or not isinstance(it, str | int | None) for it in parts):
        raise ValueError(f"expected whole numbers; {_FORMS}")
    text = ",".join(str(it) for it in parts if it is not None)
    if _PART.fullmatch(text) and 3 < len(one := _range(text)) <= MAX_MEMBERS:  # This is quick however long it is.
        return f"{one[0]}-{one[-1]}{f':{one.step}' * (one.step > 1)}"
    return write_indices(parse_indices(text))


class Indices(Collection[int]):
    """Those of a normalised text. They are listed only once they are needed, so a command can count them first."""

    def __init__(self, text: str) -> None:
        self._ranges = list(map(_range, text.split(",")))
        self._count = sum(map(len, self._ranges))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._ranges)

    def __contains__(self, index: object) -> bool:
        return index in (self._ranges[0] if len(self._ranges) == 1 else self._all)

    @property
    def first(self) -> int:
        return self._ranges[0][0]

    @property
    def last(self) -> int:
        return self._ranges[-1][-1]

    @cached_property
    def _all(self) -> set[int]:
        return set(self)


def as_in_slurm(option: str) -> str:
    """For `--array`, where a lone number is an index. In a file it could be meant as a count, and is refused."""
    return f"{option}-{option}" if option.strip().isdecimal() else option


def member_name(array: str, index: int) -> str:
    return f"{array}.{index}"


def member_names(array: str, indices: Iterable[int]) -> list[str]:
    return [f"{array}.{index}" for index in indices]


def split_name(name: str) -> tuple[str, int] | None:
    """The array and the index of a member that has this name, if one could."""
    found = re.fullmatch(r"(.+)\.(0|[1-9][0-9]{0,8})", name)
    return (found[1], int(found[2])) if found else None


def _range(part: str) -> range:
    if "%" in part:
        raise ValueError(f"cannot read {part!r:.60}; write array: 0-49%8 without brackets, or give parallel by itself")
    if not (found := _PART.fullmatch(part)):
        raise ValueError(f"cannot read {part!r:.60}; {_FORMS}")
    first, last, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
    if last < first:
        raise ValueError(f"the range {part} runs backwards; write {last}-{first}")
    if not step:
        raise ValueError(f"the range {part} has a step of 0")
    if last > MAX_INDEX:
        raise ValueError(f"the index {last:,} is too large; the maximum is {MAX_INDEX:,}")
    return range(first, last + 1, step)
