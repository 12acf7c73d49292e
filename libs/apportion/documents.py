"""YAML and JSON as plain data, read strictly enough for a configuration file.

YAML is built from the parser's events, for three reasons. Scalars stay text until a model says what they are, so that a
queue named `no` or `010` keeps its name. A key given twice is refused. Depth and aliases are bounded as they arrive.

A syntax error gives its line and column, but does not quote the text there, which may be a secret.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from apportion.errors import BadInputError

MAX_NESTING = 100
MAX_VALUES = 50_000_000
FREE_ALIASED_VALUES, ALIASED_PER_WRITTEN_VALUE = 5_000_000, 100
_CHARACTERS_PER_VALUE, _VALUES_PER_MAPPING = 32, 10  # Weights that make a count of values track memory.
_TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
COLOUR_HINT = "it contains a terminal's colour codes, so save it again with colour switched off"
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_STANDARD_TAG = "tag:yaml.org,2002:"
_MERGE_KEY = "<<"
_JSON_HINTS = {
    r"```": "remove the ``` lines around it",
    r"//|/\*|#": "JSON has no comments",
    r"(?<=,)\s*[]}]": "remove the comma before it",
    r"['\u2018\u201c]": "JSON has only plain double quotes",
    r"\xa0": "replace its no-break spaces (U+00A0) with plain ones",
    r"\x1b": COLOUR_HINT,
    r"\Z": "the text ends there",
}
_JOINED_HINT = ", or put a line of --- between files that were joined"
_YAML_HINTS = {
    b"\n\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}".encode(): "replace its no-break spaces (U+00A0) with plain ones",
    b"```": "remove the ``` lines around it",
}


def read(path: str | Path, max_bytes: int) -> list[object]:
    """A file's documents, without empty ones. A name ending in .json is JSON."""
    content = read_bytes(path, max_bytes)
    found = [read_json(content)] if Path(path).suffix.lower() == ".json" else read_yaml(content)
    return [document for document in found if document is not None]


def read_bytes(path: str | Path, max_bytes: int) -> bytes:
    """The path "-" is standard input."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            if os.fstat(file.fileno()).st_size <= max_bytes and len(content := file.read(max_bytes + 1)) <= max_bytes:
                return content
    except OSError as error:
        raise BadInputError(f"cannot be read: {error.strerror}") from None
    raise BadInputError(f"is larger than {max_bytes >> 20:,} MiB, the maximum for such a file")


def require_few_values(content: bytes | bytearray, marks: bytes = b",[{") -> None:
    """Estimate the number of values before parsing, since each can take twenty times the memory of its text."""
    if len(content) > MAX_VALUES and sum(map(content.count, marks)) > MAX_VALUES:
        raise BadInputError(f"has more than {MAX_VALUES:,} values")


class _FloatWithText(float):
    """A float that remembers how it was written, so that 1.10 in a command does not become 1.1."""

    __slots__ = ("_text",)
    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __str__(self) -> str:
        return self._text


def read_json(content: bytes) -> object:
    require_few_values(content)
    try:
        document = json.loads(
            content, object_pairs_hook=_unique_keys, parse_float=_FloatWithText, parse_constant=_FloatWithText
        )
    except json.JSONDecodeError as error:
        raise BadInputError(
            f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}{_json_hints(error)}"
        ) from None
    except RecursionError:
        raise BadInputError(_TOO_DEEP) from None
    except UnicodeDecodeError as error:
        raise BadInputError(f"byte {error.start}: not UTF-8 text: {error.reason}") from None
    except ValueError:
        raise BadInputError(f"a number in this JSON has more than {sys.get_int_max_str_digits():,} digits") from None
    level: list[Any] = [[document]]
    for _ in range(MAX_NESTING + 1):
        level = [it for each in level for it in _members(each) if type(it) is dict or type(it) is list]
    if level:
        raise BadInputError(_TOO_DEEP)
    return document


def _members(container: Any) -> Any:
    return container.values() if type(container) is dict else container


def _json_hints(error: json.JSONDecodeError) -> str:
    start = len(error.doc[: error.pos].rstrip(" \t\r\n"))
    hints = [
        hint
        for sign, hint in _JSON_HINTS.items()
        if any(re.compile(sign).match(error.doc, at) for at in (start, error.pos))
    ]
    hints += ["a JSON file can have only one document"] * (error.msg == "Extra data")
    unclosed = sum(map(error.doc.count, "[{")) - sum(map(error.doc.count, "]}"))
    hints += [f"its brackets are {_TOO_DEEP}"] * (unclosed > MAX_NESTING)
    return "".join(f"; {hint}" for hint in hints)


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                owner = f" in {mapping['name']!r:.60}" if "name" in mapping else ""
                raise BadInputError(f"the key {key!r:.60} is given twice{owner}; keep one")
            seen.add(key)
    return mapping


def read_yaml(content: bytes) -> list[object]:
    """Every document of the stream."""
    require_few_values(content, b",[{\n")
    try:
        return _Builder(yaml.parse(content, yaml.CSafeLoader)).documents()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        if "nesting depth" in str(error.problem):  # libyaml's own limit, which it can reach while it looks ahead.
            raise BadInputError(place + _TOO_DEEP) from None
        hints = "".join(f"; {hint}" for sign, hint in _YAML_HINTS.items() if sign in content)
        raise BadInputError(f"{place}not valid YAML: {error.problem}{hints}") from None
    except yaml.reader.ReaderError as error:
        cause = f"not UTF-8 text: {error.reason}"
        if "control character" in error.reason:
            code = error.character
            cause = COLOUR_HINT if code == 0x1B else f"not plain text: it contains the control character U+{code:04X}"
        raise BadInputError(f"byte {error.position}: {cause}") from None


class _Anchor(NamedTuple):
    value: object
    size: int
    height: int


class _Builder:
    """Builds plain data from YAML events.

    An alias is only a reference here, but validation copies it at each use. So it counts towards the limits at the full
    size and depth of its anchor, which stops a small file from expanding to gigabytes.
    """

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, _Anchor] = {}
        self._written = self._size = self._aliased_size = self._deepest = 0

    def documents(self) -> list[object]:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        return [self._value(next(self._events), 0) for _ in starts]

    def _value(self, event: Any, depth: int) -> object:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if not event.anchor:
            return self._build(event, depth)
        size, deepest, self._deepest = self._size, self._deepest, depth
        value = self._build(event, depth)
        self._anchors[event.anchor] = _Anchor(value, self._size - size, self._deepest - depth)
        self._deepest = max(deepest, self._deepest)
        return value

    def _build(self, event: Any, depth: int) -> object:
        if event.tag and not event.tag.startswith(_STANDARD_TAG):
            raise _error_at(event, "tags are not read; put text that starts with '!' in quotes")
        self._written += 1
        if isinstance(event, yaml.ScalarEvent):
            self._size += 1 + len(event.value) // _CHARACTERS_PER_VALUE
            is_null = event.value in _NULLS and not event.style and event.tag != f"{_STANDARD_TAG}str"
            return None if is_null else event.value
        self._check_depth(event, depth + 1)
        if isinstance(event, yaml.SequenceStartEvent):
            self._size += 1
            return [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        self._size += _VALUES_PER_MAPPING
        return self._mapping(depth + 1)

    def _check_depth(self, event: Any, depth: int) -> None:
        if depth > self._deepest:
            if depth > MAX_NESTING:
                raise _error_at(event, _TOO_DEEP)
            self._deepest = depth

    def _alias(self, event: Any, depth: int) -> object:
        if event.anchor not in self._anchors:
            raise _error_at(
                event, "this alias has no complete anchor before it; put text that starts with '*' in quotes"
            )
        value, size, height = self._anchors[event.anchor]
        self._check_depth(event, depth + height)
        self._size += size
        self._aliased_size += size
        if self._aliased_size > FREE_ALIASED_VALUES + ALIASED_PER_WRITTEN_VALUE * self._written:
            raise _error_at(
                event,
                f"aliases expand to more than {FREE_ALIASED_VALUES:,} values, "
                f"plus {ALIASED_PER_WRITTEN_VALUE} for each that is written out",
            )
        return value

    def _mapping(self, depth: int) -> dict[str, object]:
        mapping: dict[str, object] = {}
        for event in self._until(yaml.MappingEndEvent):
            key = self._value(event, depth)
            if not isinstance(key, str):
                raise _error_at(event, "a key must be plain text")
            if key in mapping:
                raise _error_at(event, f"the key {key!r:.60} is given twice; keep one{_JOINED_HINT * (depth == 1)}")
            value = mapping[key] = self._value(after := next(self._events), depth)
            if value is None and _lacks_colon(key, event, after):
                raise _error_at(
                    event, "expected 'key: value', with the space; put text that contains a comma in quotes"
                )
            if key == _MERGE_KEY and not all(isinstance(base, dict) for base in _as_list(value)):
                raise _error_at(event, "'<<' merges only mappings")
        if _MERGE_KEY not in mapping:
            return mapping
        merged: dict[str, object] = {}
        for base in reversed(_as_list(mapping.pop(_MERGE_KEY))):
            merged |= base
        return merged | mapping

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _lacks_colon(key: str, event: Any, after: Any) -> bool:
    """YAML reads {rack:r1}, {rack=r1} and the h100 in {class: a100, h100} as keys with no value. They are typos."""
    if getattr(after, "value", None) != "" or getattr(event, "style", ""):
        return False
    return bool(after.start_mark.index == event.end_mark.index or re.search("[:=]", key))


def _error_at(event: Any, cause: str) -> BadInputError:
    return BadInputError(f"line {event.start_mark.line + 1}, column {event.start_mark.column + 1}: {cause}")
