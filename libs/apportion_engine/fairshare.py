"""Fair shares and entitlements: each resource by itself, from the top of the tree down."""

from collections.abc import Mapping
from itertools import groupby
from operator import add

from apportion.amounts import MILLI
from apportion.cluster import InQuotaReclaim
from apportion_engine.columns import GPU, UNBOUNDED, plus
from apportion_engine.queues import Queue
from apportion_engine.state import State


def update_shares(state: State) -> None:
    """Call it outside a trial: the shares then stay fixed while the trial moves work around."""
    if state.shares_are_current:
        return
    state.backlog.sync()
    pot = state.layout.capacity
    for node in state.layout.unusable:
        for allocation in node.allocations:
            pot = plus(pot, allocation.footprint.charge)
    tree, width = state.tree, len(pot)

    asked = {queue: [0] * width for queue in (tree.root, *tree.top_down)}
    for queue in reversed(tree.top_down):
        if not queue.children:
            asked[queue] = list(map(add, queue.allocated, _demand(state, queue)))
        asked[queue.parent] = list(map(add, asked[queue.parent], asked[queue]))
        queue.want = list(map(min, asked[queue], queue.limit))
        queue.deserved, queue.fair_share = [0] * width, [0] * width

    tree.root.fair_share = pot
    for parent in (tree.root, *tree.top_down):
        by_priority = sorted(parent.children, key=_lower_priority)
        tiers = [list(tier) for _, tier in groupby(by_priority, _lower_priority)]
        mode = state.settings.in_quota_reclaim if len(tiers) > 1 else "disabled"
        for column in range(width):
            if tiers and asked[parent][column]:
                _divide(parent.fair_share[column], tiers, column, mode)

    for queue in tree.top_down:
        queue.entitlement = list(map(min, queue.limit, map(max, queue.quota, queue.fair_share)))
        bounded = (whole if own == UNBOUNDED else own for own, whole in zip(queue.entitlement, pot, strict=True))
        queue.full_load = [amount or 1 for amount in bounded]
    state.shares_are_current = True


def _lower_priority(queue: Queue) -> int:
    return -queue.spec.priority


def _demand(state: State, leaf: Queue) -> list[int]:
    """The price of the replicas that wait, leaving out the jobs that would not fit even an empty shard."""
    if leaf not in state.backlog.demand:
        demand = [0] * len(state.columns.names)
        for need, group in state.backlog.by_leaf.get(leaf, {}).items():
            fit = state.layout.fit(need.shape)
            if fit.holds(need.least):
                demand = plus(demand, fit.price, group.replicas)
        state.backlog.demand[leaf] = demand
    return state.backlog.demand[leaf]


def _divide(pot: int, tiers: list[list[Queue]], column: int, mode: InQuotaReclaim) -> None:
    left = pot
    for number, tier in enumerate(tiers):
        most = UNBOUNDED if mode == "disabled" or not number else max(left, 0)
        for queue in tier:
            quota = queue.quota[column]
            queue.deserved[column] = min(queue.want[column], pot if quota == UNBOUNDED else quota)
            queue.fair_share[column] = min(queue.deserved[column], max(most, queue.floor[column]))
            left -= queue.fair_share[column]
        if mode == "strictPriority":
            floors = sum(min(q.floor[column], q.want[column]) for lower in tiers[number + 1 :] for q in lower)
            left -= _share_out(left - floors, {queue: queue.weight[column] for queue in tier}, column)
            left -= _share_out(left - floors, {queue: 1 for queue in tier if not queue.weight[column]}, column)
    if mode != "strictPriority":
        for tier in tiers:
            left -= _share_out(left, {queue: queue.weight[column] for queue in tier}, column)


def _share_out(surplus: int, weights: Mapping[Queue, int], column: int) -> int:
    """Give the surplus to the hungry queues by weight, and return how much they took."""
    if surplus <= 0:
        return 0
    left = surplus
    lack = {queue: queue.want[column] - queue.fair_share[column] for queue in weights}
    hungry = {queue: weight for queue, weight in weights.items() if weight and lack[queue] > 0}

    def give(queue: Queue, amount: int) -> None:
        nonlocal left
        amount = min(amount, lack[queue], left)
        queue.fair_share[column] += amount
        lack[queue] -= amount
        left -= amount

    grain = MILLI if column == GPU else 1
    while left and hungry:
        on_offer, all_weights = left, sum(hungry.values())
        covered = [queue for queue, weight in hungry.items() if on_offer * weight >= lack[queue] * all_weights]
        for queue in covered:
            give(queue, left)
        if not covered:
            offers = {queue: divmod(on_offer * weight, all_weights * grain) for queue, weight in hungry.items()}
            for queue, (grains, _) in offers.items():
                give(queue, grains * grain)
            for queue in sorted(hungry, key=lambda queue: (-offers[queue][1], queue.index)):
                give(queue, grain)
        hungry = {queue: weight for queue, weight in hungry.items() if lack[queue]}
    return surplus - left
