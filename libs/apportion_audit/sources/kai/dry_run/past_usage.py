"""KAI's time-based fair share as a shard's `usageHalfLife` and its queues' `usedGpuHours`.

KAI gives each queue's past use as a share of all GPUs. It becomes the hours that Apportion would remember of a queue
that had always used that share: a quarter of 16 GPUs, with a half-life of 10 hours, is 4 * 10 / ln 2 = 58 GPU hours.
"""

from collections import Counter
from collections.abc import Mapping
from datetime import timedelta
from math import log

from apportion.amounts import GPU, MILLI, ZERO
from apportion.cluster import Cluster
from apportion.queues import tree
from apportion_audit.sources.kai.settings import Settings


def with_past_usage(cluster: Cluster, settings: Mapping[str, Settings], shares: Mapping[str, float]) -> Cluster:
    """`shares` is `queue_gpu_usage`, in which a parent includes its children. Without it, nothing is mapped."""
    shard_of = tree.shards_of_queues({it.name: it for it in cluster.queues}, settings)
    known = {name: shares[name] for name in shard_of if 0 < shares.get(name, 0) <= 1}
    half_lives = {
        shard: settings[shard].half_life for shard in map(shard_of.__getitem__, known) if settings[shard].k_value > 0
    }
    gpus, own = Counter[str](), dict(known)
    for node in cluster.nodes:
        gpus[node.shard] += node.resources.get(GPU, ZERO).value // MILLI
    for queue in cluster.queues:
        if queue.parent in own:
            own[queue.parent] -= known.get(queue.name, 0)
    hours = {
        name: max(share, 0) * gpus[shard] * (half_lives[shard] / timedelta(hours=1)) / log(2)
        for name, share in own.items()
        if (shard := shard_of[name]) in half_lives
    }
    shards = [it.model_copy(update={"usage_half_life": half_lives.get(it.name)}) for it in cluster.shards]
    queues = [it.model_copy(update={"used_gpu_hours": hours.get(it.name)}) for it in cluster.queues]
    return cluster.model_copy(update={"shards": shards, "queues": queues})
