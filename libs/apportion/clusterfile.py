"""Reading and writing cluster files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from apportion import assembly, documents
from apportion.cluster import Cluster
from apportion.errors import BadInputError

MAX_FILE_BYTES = 1 << 30


def load(*paths: str | Path) -> Cluster:
    """Read files, and their documents, as one cluster. A name ending in .json is JSON, and "-" is standard input."""
    parts: list[Cluster] = []
    for path in paths:
        with blaming(path):
            parts += map(assembly.as_cluster, documents.read(path, MAX_FILE_BYTES))
    with blaming(*paths):
        return assembly.joined(parts)


def dump(cluster: Cluster) -> str:
    """The cluster as YAML, without the fields that have their default."""
    data = cluster.model_dump(mode="json", exclude_defaults=True)
    return yaml.dump(data, Dumper=yaml.CSafeDumper, sort_keys=False, default_flow_style=None, width=120)


@contextmanager
def blaming(*paths: str | Path) -> Iterator[None]:
    """Put the names of the files before each line of a BadInputError that the block raises."""
    try:
        yield
    except (BadInputError, MemoryError) as error:
        names = ", ".join("standard input" if path == "-" else str(path) for path in paths)
        cause = str(error) if isinstance(error, BadInputError) else "needs more memory than this process may use"
        raise BadInputError("\n".join(f"{names}: {line}" for line in cause.split("\n"))) from None
