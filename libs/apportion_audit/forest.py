"""The queues of one shard as a tree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from apportion_audit.survey import Account


class Forest:
    """`children[None]` are the top queues. `order` is depth first."""

    def __init__(self, shard: str, accounts: Iterable[Account]) -> None:
        self.shard = shard
        self.by_name = {account.name: account for account in accounts}
        self.children: defaultdict[str | None, list[Account]] = defaultdict(list)
        for account in self.by_name.values():
            self.children[account.parent].append(account)
        self.order: list[Account] = []
        self.depth: dict[str | None, int] = {None: -1}
        stack = self.children[None][::-1]
        while stack:
            self.order.append(account := stack.pop())
            self.depth[account.name] = self.depth[account.parent] + 1
            stack += reversed(self.children[account.name])

    def ancestors(self, account: Account) -> Iterator[Account]:
        while account.parent is not None:
            yield (account := self.by_name[account.parent])

    def deepest(self, amounts: Mapping[str, float]) -> dict[str, float]:
        """Of each queue's amount, the part that those below it do not account for. Zeros are left out."""
        below, own = defaultdict[str | None, float](int), dict[str, float]()
        for account in reversed(self.order):
            amount, covered = amounts.get(account.name, 0), below[account.name]
            below[account.parent] += max(amount, covered)
            if amount > covered:
                own[account.name] = amount - covered
        return dict(sorted(own.items(), key=lambda item: (-item[1], item[0])))


def forests(accounts: Iterable[Account]) -> list[Forest]:
    by_shard = defaultdict(list)
    for account in accounts:
        by_shard[account.shard].append(account)
    return [Forest(shard, there) for shard, there in by_shard.items()]
