"""Fair shares and entitlements: each resource by itself, from the top of the tree down."""

from collections import Counter
from collections.abc import Mapping
from itertools import groupby
from operator import add
from typing import Literal, NamedTuple

from apportion.amounts import MILLI
from apportion.cluster import InQuotaReclaim
from apportion_engine.model.backlog import Demand
from apportion_engine.model.columns import GPU, UNBOUNDED, plus
from apportion_engine.model.queues import Queue, Tree
from apportion_engine.model.state import State

GiftKind = Literal["quota", "covered", "weighted", "remainder"]


class Gift(NamedTuple):
    """One step of a division. `on_offer` is what was left before its round, in which `weight` was of `all_weights`."""

    queue: Queue
    kind: GiftKind
    amount: int
    on_offer: int
    weight: int = 0
    all_weights: int = 0


def update_shares(state: State) -> None:
    """Call it outside a trial: the shares then stay fixed while the trial moves work around."""
    if state.shares_are_current:
        return
    state.backlog.sync()
    pot = state.layout.capacity
    for node in state.layout.unusable:
        for allocation in node.allocations:
            pot = plus(pot, allocation.footprint.charge)
    leaves = (queue for queue in state.tree.top_down if not queue.children)
    asked = {leaf: list(map(add, leaf.allocated, demand_of(state, leaf).possible)) for leaf in leaves}
    divide_tree(state.tree, pot, asked, state.settings.in_quota_reclaim)
    state.shares_are_current = True


def divide_tree(tree: Tree, pot: list[int], asked_in_leaves: Mapping[Queue, list[int]], mode: InQuotaReclaim) -> None:
    width = len(pot)
    asked = dict.fromkeys((tree.root, *tree.top_down), [0] * width) | dict(asked_in_leaves)
    for queue in reversed(tree.top_down):
        asked[queue.parent] = list(map(add, asked[queue.parent], asked[queue]))
        queue.want = list(map(min, asked[queue], queue.limit))
        queue.deserved, queue.fair_share = [0] * width, [0] * width

    tree.root.fair_share = pot
    for parent in (tree.root, *tree.top_down):
        if parent.children:
            tiers = _tiers(parent)
            for column in range(width):
                if asked[parent][column]:
                    _divide(parent.fair_share[column], tiers, column, mode, None)

    for queue in tree.top_down:
        queue.entitlement = list(map(min, queue.limit, map(max, queue.quota, queue.fair_share)))
        bounded = (whole if own == UNBOUNDED else own for own, whole in zip(queue.entitlement, pot, strict=True))
        queue.full_load = [amount or 1 for amount in bounded]


def working(parent: Queue, column: int, mode: InQuotaReclaim) -> list[Gift]:
    """Divide the parent's share again, and return every step of it."""
    gifts: list[Gift] = []
    _divide(parent.fair_share[column], _tiers(parent), column, mode, gifts)
    return gifts


def _tiers(parent: Queue) -> list[list[Queue]]:
    return [list(tier) for _, tier in groupby(sorted(parent.children, key=_lower_priority), _lower_priority)]


def _lower_priority(queue: Queue) -> int:
    return -queue.spec.priority


def demand_of(state: State, leaf: Queue) -> Demand:
    """The price of the replicas that wait. The backlog must be in sync. Only what has changed is priced again."""
    layout, backlog = state.layout, state.backlog
    demand = backlog.demand.get(leaf)
    if demand is None:
        waiting = Counter({need: group.replicas for need, group in backlog.by_leaf.get(leaf, {}).items()})
        demand = backlog.demand[leaf] = Demand([0] * len(state.columns.names), Counter(), waiting)
    for need, replicas in demand.unpriced.items():
        fit = layout.fit(need.shape)
        for name, amount in fit.price_by_name.items():
            demand.asked[name] += amount * replicas
        for column, amount in fit.price if fit.holds(need.least) else ():
            demand.possible[column] += amount * replicas
    demand.unpriced.clear()
    return demand


def _divide(pot: int, tiers: list[list[Queue]], column: int, mode: InQuotaReclaim, log: list[Gift] | None) -> None:
    left, mode = pot, mode if tiers[1:] else "disabled"
    for number, tier in enumerate(tiers):
        most = UNBOUNDED if mode == "disabled" or not number else max(left, 0)
        for queue in tier:
            quota = queue.quota[column]
            queue.deserved[column] = min(queue.want[column], pot if quota == UNBOUNDED else quota)
            queue.fair_share[column] = min(queue.deserved[column], max(most, queue.floor[column]))
            if log is not None:
                log.append(Gift(queue, "quota", queue.fair_share[column], most))
            left -= queue.fair_share[column]
        if mode == "strictPriority":
            floors = sum(min(q.floor[column], q.want[column]) for lower in tiers[number + 1 :] for q in lower)
            left -= _share_out(left - floors, {queue: queue.weight[column] for queue in tier}, column, log)
            left -= _share_out(left - floors, {queue: 1 for queue in tier if not queue.weight[column]}, column, log)
    if mode != "strictPriority":
        for tier in tiers:
            left -= _share_out(left, {queue: queue.weight[column] for queue in tier}, column, log)


def _share_out(surplus: int, weights: Mapping[Queue, int], column: int, log: list[Gift] | None) -> int:
    """Give the surplus to the hungry queues by weight, and return how much they took."""
    if surplus <= 0:
        return 0
    left = surplus
    lack = {queue: queue.want[column] - queue.fair_share[column] for queue in weights}
    hungry = {queue: weight for queue, weight in weights.items() if weight and lack[queue] > 0}

    def give(queue: Queue, kind: GiftKind, amount: int) -> None:
        nonlocal left
        amount = min(amount, lack[queue], left)
        queue.fair_share[column] += amount
        lack[queue] -= amount
        left -= amount
        if log is not None:
            log.append(Gift(queue, kind, amount, on_offer, weights[queue], all_weights))

    grain = MILLI if column == GPU else 1
    while left and hungry:
        on_offer, all_weights = left, sum(hungry.values())
        covered = [queue for queue, weight in hungry.items() if on_offer * weight >= lack[queue] * all_weights]
        for queue in covered:
            give(queue, "covered", left)
        if not covered:
            offers = {queue: divmod(on_offer * weight, all_weights * grain) for queue, weight in hungry.items()}
            for queue, (grains, _) in offers.items():
                give(queue, "weighted", grains * grain)
            for queue in sorted(hungry, key=lambda queue: (-offers[queue][1], queue.index)):
                give(queue, "remainder", grain)
        hungry = {queue: weight for queue, weight in hungry.items() if lack[queue]}
    return surplus - left
