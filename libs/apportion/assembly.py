"""Validating plain data as a cluster, and joining several clusters into one."""

from functools import partial

from pydantic import ValidationError

from apportion.amounts import GPU, MILLI, ZERO
from apportion.cluster import Cluster
from apportion.errors import BadInputError
from apportion.model import Place, describe, dotted, fold

MAX_SHARDS, MAX_GPUS = 10_000, 10_000_000
_SLICE_LENGTH = 1000


def joined(parts: list[Cluster]) -> Cluster:
    """This also checks the limits on a whole input. `Cluster` does not, because a live cluster may exceed them."""
    sections = ((key, [item for part in parts for item in getattr(part, key)]) for key in Cluster.model_fields)
    cluster = parts[0] if len(parts) == 1 else _validated(dict(sections))
    gpus = sum(node.resources.get(GPU, ZERO).value for node in cluster.nodes) // MILLI
    for what, count, limit in (("shards", len(cluster.shards), MAX_SHARDS), ("GPUs", gpus, MAX_GPUS)):
        if count > limit:
            raise BadInputError(f"has {count:,} {what}; the maximum is {limit:,}")
    return cluster


def as_cluster(document: object) -> Cluster:
    """Long lists are validated in slices, because pydantic would need gigabytes to report a million errors."""
    if not isinstance(document, dict):
        return _validated(document)
    sections = {key: value for key, value in document.items() if isinstance(value, list)}
    if all(len(entries) <= _SLICE_LENGTH for entries in sections.values()):
        return _validated(document)
    _validated(document | dict.fromkeys(sections, ()))
    checked: dict[str, list[object]] = {key: [] for key in sections}
    for key, entries in sections.items():
        for start in range(0, len(entries), _SLICE_LENGTH):
            part = _validated({key: entries[start : start + _SLICE_LENGTH]}, len(checked[key]))
            checked[key] += getattr(part, fold(key))
    return _validated(checked)


def _validated(document: object, skipped: int = 0) -> Cluster:
    try:
        return Cluster.model_validate(document)
    except ValidationError as error:
        raise BadInputError(describe(error, partial(_describe_place, document, skipped))) from None


def _describe_place(document: object, skipped: int, place: Place) -> str:
    """Such as `jobs[3] (train): resources`, since a name is easier to find in a file than an index."""
    if not (isinstance(document, dict) and len(place) > 1 and isinstance(place[1], int)):
        return dotted(place)
    section = next(items for key, items in document.items() if fold(key) == place[0] and items)
    item, entry = [item for item in section if item is not None][place[1]], (place[0], place[1] + skipped)
    if isinstance(item, dict) and isinstance(item.get("name"), str) and place[2:] != ("name",):
        return f"{dotted(entry)} ({item['name'][:60]}): {dotted(place[2:])}".removesuffix(": ")
    return dotted((*entry, *place[2:]))
