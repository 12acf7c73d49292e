"""YAML and JSON as plain data, read strictly enough for a configuration file, and such data as a cluster.

YAML is built from the parser's events, for three reasons. Scalars stay text until a model says what they are, so that a
queue named `no` or `010` keeps its name. A key given twice is refused. Depth and aliases are bounded as they arrive.
"""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from apportion.cluster import Cluster
from apportion.errors import BadInputError
from apportion.model import Place, describe, dotted, fold

MAX_NESTING = 32
MAX_ALIASED_VALUES = 5_000_000
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_MERGE_KEY = "<<"
_JOINED_HINT = ", or put a line of --- between files that were joined"
_YAML_HINTS = {
    b"\n\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}".encode(): "replace its no-break spaces (U+00A0) with plain ones",
    b"```": "remove the ``` lines around it",
}


def read(path: str | Path, most_bytes: int) -> list[object]:
    """A file's documents, without empty ones. A name ending in .json is JSON."""
    content = read_bytes(path, most_bytes)
    found = [read_json(content)] if Path(path).suffix.lower() == ".json" else read_yaml(content)
    return [document for document in found if document is not None]


def read_bytes(path: str | Path, most: int) -> bytes:
    """The path "-" is standard input."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            content = file.read(most + 1)
    except OSError as error:
        raise BadInputError(f"cannot be read: {error.strerror}") from None
    if len(content) > most:
        raise BadInputError(f"is larger than {most >> 20} MiB; split it")
    return content


def read_json(content: bytes) -> object:
    try:
        return json.loads(content, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
        found = f"found {rest!r}" if rest else "the text ends there"
        found += "; a JSON file holds one document" * (error.msg == "Extra data")
        raise BadInputError(
            f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}; {found}"
        ) from None
    except RecursionError:
        raise BadInputError(f"nested more than {MAX_NESTING} levels deep") from None
    except ValueError as error:
        raise BadInputError(f"not valid JSON: {error}") from None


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
    try:
        return _Builder(yaml.parse(content, yaml.CSafeLoader)).documents()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        hints = "".join(f"; {hint}" for sign, hint in _YAML_HINTS.items() if sign in content)
        raise BadInputError(f"{place}not valid YAML: {error.problem}{hints}") from None
    except yaml.reader.ReaderError as error:
        raise BadInputError(f"byte {error.position}: not UTF-8 text: {error.reason}") from None


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[object, int]] = {}
        self._values = 0
        self._aliased_values = 0

    def documents(self) -> list[object]:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        return [self._value(next(self._events), 0) for _ in starts]

    def _value(self, event: Any, depth: int) -> object:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if depth > MAX_NESTING:
            raise _refusal(event, f"nested more than {MAX_NESTING} levels deep")
        values_before = self._values
        self._values += 1
        value: object
        if isinstance(event, yaml.ScalarEvent):
            value = None if not event.style and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - values_before
        return value

    def _alias(self, event: Any) -> object:
        if event.anchor not in self._anchors:
            raise _refusal(event, f"the alias *{event.anchor} has no complete anchor before it")
        value, size = self._anchors[event.anchor]
        self._values += size
        self._aliased_values += size
        if self._aliased_values > MAX_ALIASED_VALUES:
            raise _refusal(event, f"aliases expand to more than {MAX_ALIASED_VALUES:,} values")
        return value

    def _mapping(self, depth: int) -> dict[str, object]:
        mapping: dict[str, object] = {}
        for event in self._until(yaml.MappingEndEvent):
            key = self._value(event, depth)
            if not isinstance(key, str):
                raise _refusal(event, "a key must be plain text")
            if key in mapping:
                raise _refusal(event, f"the key {key!r:.60} is given twice; keep one{_JOINED_HINT * (depth == 1)}")
            mapping[key] = self._value(next(self._events), depth)
            if key == _MERGE_KEY and not all(isinstance(base, dict) for base in _listed(mapping[key])):
                raise _refusal(event, "'<<' merges only mappings")
        for base in _listed(mapping.pop(_MERGE_KEY, [])):
            mapping = base | mapping
        return mapping

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _refusal(event: Any, cause: str) -> BadInputError:
    return BadInputError(f"line {event.start_mark.line + 1}: {cause}")


def joined(parts: list[Cluster]) -> Cluster:
    if len(parts) == 1:
        return parts[0]
    return as_cluster({key: [item for part in parts for item in getattr(part, key)] for key in Cluster.model_fields})


def as_cluster(document: object) -> Cluster:
    try:
        return Cluster.model_validate(document)
    except ValidationError as error:
        raise BadInputError(describe(error, partial(_name_place, document))) from None


def _name_place(document: object, place: Place) -> str:
    """`jobs[3] (train): resources`, since a name is easier to find in a file than an index."""
    if isinstance(document, dict) and len(place) > 1 and isinstance(place[1], int):
        section = next(items for key, items in document.items() if fold(key) == place[0] and items)
        item = [item for item in section if item is not None][place[1]]
        if isinstance(item, dict) and isinstance(item.get("name"), str) and place[2:] != ("name",):
            return f"{dotted(place[:2])} ({item['name'][:60]}): {dotted(place[2:])}".removesuffix(": ")
    return dotted(place)
