"""Shard settings that are given on the command line, as in `plan --set placement=spread`."""

from apportion.cluster import DEFAULT_SHARD, Cluster, Shard
from apportion.clusterfile import blaming
from apportion.errors import BadInputError
from apportion.model import build, fold


def with_settings(cluster: Cluster, settings: dict[str, str], option: str) -> Cluster:
    """The cluster with these settings in every shard. An error's message starts with `option`."""
    if not settings:
        return cluster
    with blaming(option):
        if "name" in map(fold, settings):
            raise BadInputError("a shard's name is not a setting")
        example = build(Shard, name=DEFAULT_SHARD, **settings)
    changes = {field: getattr(example, field) for field in example.model_fields_set - {"name"}}
    shards = [shard.model_copy(update=changes) for shard in cluster.shards]
    implicit = [] if any(shard.name == DEFAULT_SHARD for shard in shards) else [example]
    return cluster.model_copy(update={"shards": implicit + shards})
