"""Shard settings that are given on the command line, as in `plan --set placement=spread`."""

from apportion.cluster import DEFAULT_SHARD, Cluster, Shard
from apportion.clusterfile import blaming
from apportion.errors import BadInputError
from apportion.model import build, fold

OFF = "off"
"""The value of a setting that is unset."""

_MAY_BE_OFF = {fold(name) for name, field in Shard.model_fields.items() if field.default is None}


def with_settings(cluster: Cluster, settings: dict[str, str], option: str) -> Cluster:
    """The cluster with these settings in every shard. An error's message starts with `option`."""
    if not settings:
        return cluster
    with blaming(option):
        if "name" in map(fold, settings):
            raise BadInputError("a shard's name is not a setting")
        off = {fold(key) for key, value in settings.items() if fold(value) in (OFF, "none")} & _MAY_BE_OFF
        example = build(Shard, name=DEFAULT_SHARD, **{key: it for key, it in settings.items() if fold(key) not in off})
    changes = {field: getattr(example, field) for field in example.model_fields_set - {"name"}}
    changes |= {field: None for field in Shard.model_fields if fold(field) in off}
    shards = [shard.model_copy(update=changes) for shard in cluster.shards]
    implicit = [] if any(shard.name == DEFAULT_SHARD for shard in shards) else [example]
    return cluster.model_copy(update={"shards": implicit + shards})
