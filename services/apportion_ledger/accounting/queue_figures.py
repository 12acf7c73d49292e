"""The figures of a queue that are derived from its GPUs, in thousandths, as the glossary defines them."""

from apportion_engine import views
from apportion_ledger.reads.memory import Cost

COST = Cost(queue=40, node=2, pending_group=3)
"""Of `views.queue_gpus` for all shards."""


def starved(it: views.QueueGpus) -> int:
    guarantee = it.fair_share if it.quota is None else it.quota
    deserved = min(guarantee, it.requested, it.requested if it.limit is None else it.limit)
    return max(deserved - it.allocated, 0)


def borrowed(it: views.QueueGpus) -> int:
    return 0 if it.quota is None else max(it.allocated - it.quota, 0)
