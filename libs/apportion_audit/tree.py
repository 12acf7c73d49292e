"""The queues of one shard as a tree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from apportion_audit.survey import QueueInfo


class QueueTree:
    """`children[None]` are the top-level queues. `order` lists all queues depth first.

    With a `gpu_class`, the queues' figures are those in that class.
    """

    def __init__(self, shard: str, queues: Iterable[QueueInfo], gpu_class: str | None = None) -> None:
        self.shard, self.gpu_class = shard, gpu_class
        self.by_name = {queue.name: queue for queue in queues}
        self.children: defaultdict[str | None, list[QueueInfo]] = defaultdict(list)
        for queue in self.by_name.values():
            self.children[queue.parent].append(queue)
        self.order: list[QueueInfo] = []
        self.depth: dict[str | None, int] = {None: -1}
        stack = self.children[None][::-1]
        while stack:
            self.order.append(queue := stack.pop())
            self.depth[queue.name] = self.depth[queue.parent] + 1
            stack += reversed(self.children[queue.name])

    def ancestors(self, queue: QueueInfo) -> Iterator[QueueInfo]:
        while queue.parent is not None:
            yield (queue := self.by_name[queue.parent])

    def own_parts(self, amounts: Mapping[str, float]) -> dict[str, float]:
        """The part of each queue's amount that the queues below it do not account for, the largest first.

        A parent with 7 whose only child has 5 gets 2, so that no GPU is reported twice. Zeros are left out.
        """
        below, own = defaultdict[str | None, float](int), dict[str, float]()
        for queue in reversed(self.order):
            amount, covered = amounts.get(queue.name, 0), below[queue.name]
            below[queue.parent] += max(amount, covered)
            if amount > covered:
                own[queue.name] = amount - covered
        return dict(sorted(own.items(), key=lambda item: (-item[1], item[0])))


def shard_trees(queues: Iterable[QueueInfo], gpu_class: str | None = None) -> list[QueueTree]:
    by_shard = defaultdict(list)
    for queue in queues:
        by_shard[queue.shard].append(queue)
    return [QueueTree(shard, there, gpu_class) for shard, there in by_shard.items()]
