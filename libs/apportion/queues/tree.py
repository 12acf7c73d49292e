"""The rules that tie queues, shards and jobs together. `plan` and the ledger both check them."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from apportion.cluster import DEFAULT_SHARD, Queue
from apportion.errors import BadInputError, did_you_mean
from apportion.views import QueueView

MAX_DEPTH = 1000


def shards_of_queues(queues: Mapping[str, Queue], shards: Collection[str]) -> dict[str, str]:
    """The shard of each queue. Raises BadInputError unless the queues form a forest inside known shards."""
    shard_of: dict[str, str] = {}
    depth: dict[str | None, int] = {None: 0}
    for queue in top_down(queues):
        shard = shard_of[queue.parent] if queue.parent else queue.shard or DEFAULT_SHARD
        if queue.shard not in (None, shard):
            raise BadInputError(
                f"queue {queue.name!r}: shard is {queue.shard!r}, but its parent {queue.parent!r} is in {shard!r}; "
                "a child is in its parent's shard"
            )
        require_shard(f"queue {queue.name!r}", shard, shards)
        shard_of[queue.name], depth[queue.name] = shard, depth[queue.parent] + 1
        if depth[queue.name] > MAX_DEPTH:
            raise BadInputError(f"queue {queue.name!r}: the tree is more than {MAX_DEPTH} levels deep")
    return shard_of


def top_down(queues: Mapping[str, Queue]) -> Iterator[Queue]:
    """Each after its parent. Raises BadInputError unless they form a forest."""
    seen: set[str] = set()
    for start in queues:
        for queue in reversed(_path_to_known(queues, start, seen)):
            seen.add(queue.name)
            yield queue


def lineage(queues: Mapping[str, Queue | QueueView], name: str | None) -> Iterator[str]:
    """The queue, which may have been deleted, and its ancestors."""
    while name:
        yield name
        name = queues[name].parent if name in queues else None


def _path_to_known(queues: Mapping[str, Queue], start: str, known: Collection[str]) -> list[Queue]:
    """`start` and its ancestors, up to a root or to the first that is in `known`."""
    path: dict[str, Queue] = {}
    name: str | None = start
    while name is not None and name not in known:
        if name in path:
            names = list(path)
            cycle = " -> ".join([*names[names.index(name) :], name])
            raise BadInputError(f"queue {name!r}: its parents form a cycle: {cycle}; remove one 'parent'")
        queue = path[name] = queues[name]
        name = queue.parent
        if name is not None and name not in queues:
            raise BadInputError(f"queue {queue.name!r}: unknown parent {name!r}{did_you_mean(name, queues)}")
    return list(path.values())


def require_shard(owner: str, shard: str, shards: Collection[str]) -> None:
    if shard not in shards:
        hint = did_you_mean(shard, shards) or "; list it under 'shards'"
        raise BadInputError(f"{owner}: unknown shard {shard!r}{hint}")


def a_child_of_each_parent(queues: Iterable[Queue]) -> dict[str, str]:
    """For `require_leaf`, which suggests that child."""
    return {queue.parent: queue.name for queue in queues if queue.parent}


def require_leaf(job: str, queue: str, queues: Collection[str], child_of: Mapping[str, str]) -> None:
    if queue not in queues:
        hint = did_you_mean(queue, queues) or "; define it under 'queues' in a cluster file"
        raise BadInputError(f"job {job!r}: unknown queue {queue!r}{hint}")
    if queue in child_of:
        raise BadInputError(
            f"job {job!r}: queue {queue!r} is a parent, and only leaves take jobs; "
            f"use a queue below it, such as {child_of[queue]!r}"
        )
