"""Reading and writing cluster files."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import yaml
from pydantic import ValidationError

from apportion.cluster import Cluster
from apportion.documents import read_json, read_yaml
from apportion.errors import BadInputError
from apportion.model import Place, describe, dotted, fold

MAX_FILE_BYTES = 128 << 20


def load(*paths: str | Path) -> Cluster:
    """Read files, and their documents, as one cluster. A name ending in .json is JSON, and "-" is standard input."""
    parts: list[Cluster] = []
    for path in paths:
        with blaming(path):
            parts += [_validate(document) for document in _documents(path) if document is not None]
    if len(parts) == 1:
        return parts[0]
    with blaming(*paths):
        return _validate({key: [item for part in parts for item in getattr(part, key)] for key in Cluster.model_fields})


def dump(cluster: Cluster) -> str:
    """The cluster as YAML, without the fields that have their default."""
    data = cluster.model_dump(mode="json", exclude_defaults=True)
    return yaml.dump(data, Dumper=yaml.CSafeDumper, sort_keys=False, default_flow_style=None, width=120)


@contextmanager
def blaming(*paths: str | Path) -> Iterator[None]:
    """Put the names of the files before each line of a BadInputError."""
    try:
        yield
    except BadInputError as error:
        names = ", ".join("standard input" if path == "-" else str(path) for path in paths)
        raise BadInputError("\n".join(f"{names}: {line}" for line in str(error).split("\n"))) from None


def _documents(path: str | Path) -> list[object]:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInputError(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise BadInputError(f"is larger than {MAX_FILE_BYTES >> 20} MiB; split it")
    return [read_json(content)] if Path(path).suffix.lower() == ".json" else read_yaml(content)


def _validate(document: object) -> Cluster:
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
