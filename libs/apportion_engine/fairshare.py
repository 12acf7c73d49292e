"""Fair shares. Each resource is divided by itself, from the top of the queue tree down.

Siblings divide their parent's fair share, and the top queues divide the shard:

1. Each gets its demand, up to its quota.
2. The rest is the surplus. It goes to the siblings of the highest priority, by weight, and what one of them does not
   need goes to the others, and then to the next priority. GPUs are dealt whole, the odd ones by largest remainder.

For example, two queues with a quota of 3 and weights of 1 and 2 both want all of 16 GPUs. Each gets 3, the surplus of
10 splits into 3 and 7, and so their fair shares are 6 and 10.

With `usageHalfLife`, past use changes the weights (`Tree.weigh_past_usage`). Each GPU class is divided in the same
way, by its own terms (`model/gpu_classes.py`).

Under `inQuotaReclaim`, a lower priority gets only as much of its quota as the higher ones leave, but always its floor.
With `strictPriority`, a higher priority even gets its surplus before a lower one gets its quota.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from operator import add, sub
from typing import Literal, NamedTuple

from apportion.amounts import MILLI
from apportion.cluster import InQuotaReclaim
from apportion_engine.model.columns import GPU, UNBOUNDED, Columns, plus
from apportion_engine.model.queues import Division, Queue, Share, Shares, Tree
from apportion_engine.model.state import State
from apportion_engine.records.values import QueueSpec

GrantKind = Literal["quota", "covered", "weighted", "remainder"]
"""Its quota; all that it still lacks; its part by weight; or one of the GPUs that rounding left over."""


class Grant(NamedTuple):
    """One step of a division, for `explain`. `available` was left to divide, and `weight` is out of `all_weights`."""

    queue: Queue
    kind: GrantKind
    amount: int
    available: int
    weight: int = 0
    all_weights: int = 0


def compute_shares(state: State) -> Shares:
    """Use `Session.shares`, which calls this only when the state has changed."""
    layout, backlog, root = state.layout, state.backlog, state.tree.root
    division = state.last_division = state.last_division or Division({}, {})
    changed = state.changed_leaves.take(division)
    leaves = (it for it in (state.tree.top_down if changed is None else changed) if not it.children)
    waiting = {leaf: backlog.demand(leaf, layout).within_bounds(leaf, state.classes) for leaf in leaves}
    shares = _shares_in(state, None, division, waiting)
    if not state.classes:
        return shares
    by_class = {}
    for name in state.classes.trees:
        in_class = {leaf: backlog.demand(leaf, layout).in_class(name, it) for leaf, it in waiting.items()}
        its_own = division.by_class.setdefault(name, Division({}, {}))
        by_class[name] = _by_real_queue(state, name, _shares_in(state, name, its_own, in_class))
    return shares | {root: replace(shares[root], by_class=by_class)}


def _shares_in(state: State, gpu_class: str | None, division: Division, waiting: Mapping[Queue, list[int]]) -> Shares:
    """`waiting` has the leaves that have changed since this division."""
    tree, mode = state.classes.trees[gpu_class] if gpu_class else state.tree, state.settings.in_quota_reclaim
    leaves = ((leaf.in_class(gpu_class), amounts) for leaf, amounts in waiting.items())
    requested = {leaf: list(map(add, leaf.allocated, amounts)) for leaf, amounts in leaves}
    _divide_tree(division, tree, capacity := _to_share(state, gpu_class), requested, mode)
    if not state.settings.usage_half_life_ms:
        return division.shares
    plain = division.plain = division.plain or Division({}, {}, counts_past_usage=False)
    _divide_tree(plain, tree, capacity, requested, mode)
    return division.shares | {tree.root: replace(division.shares[tree.root], without_past_usage=plain.shares)}


def _to_share(state: State, gpu_class: str | None) -> list[int]:
    layout = state.layout
    capacity = state.classes.capacity[gpu_class] if gpu_class else layout.capacity
    apart = layout.reserved.nodes(state.reservations.begun).union(layout.unusable)
    for node in (it for it in apart if gpu_class in (None, it.gpu_class)):
        if node.spec.state == "ready":  # It is reserved, and not there to be shared.
            capacity = plus(capacity, state.offered_by(node), -1)
        for allocation in node.allocations:  # What runs there counts as usage, so it counts as capacity too.
            capacity = plus(capacity, allocation.footprint.charge)
    return capacity


def _by_real_queue(state: State, gpu_class: str, shares: Shares) -> Shares:
    root = state.tree.root
    real = {queue: shares[queue.by_class[gpu_class]] for queue in (root, *state.tree.top_down)}
    if plain := real[root].without_past_usage:
        real[root] = replace(real[root], without_past_usage=_by_real_queue(state, gpu_class, plain))
    return real


def divide_gpus(queues: list[QueueSpec], gpus: int, requested: Mapping[str, int]) -> tuple[Tree, Shares]:
    """The shares of a shard of which only totals are known: its GPUs, and what each leaf requests of them."""
    columns = Columns()
    tree, nothing = Tree(columns), [0] * len(columns.names)
    tree.configure(queues, 0)
    tree.resolve(capacity := plus(nothing, ((GPU, gpus),)))
    by_leaf = {tree.by_name[name]: plus(nothing, ((GPU, amount),)) for name, amount in requested.items()}
    _divide_tree(division := Division({}, {}), tree, capacity, by_leaf, "disabled")
    return tree, division.shares


def trace_division(shares: Shares, parent: Queue, column: int, mode: InQuotaReclaim) -> list[Grant]:
    """Divide one resource of the parent's share again, with the same result, and return every step."""
    grants: list[Grant] = []
    _Divider(shares, column, grants).divide(shares[parent].fair_share[column], _priority_tiers(parent), mode)
    return grants


def _divide_tree(
    division: Division, tree: Tree, capacity: list[int], by_leaf: Mapping[Queue, list[int]], mode: InQuotaReclaim
) -> None:
    """Update the division for what these leaves now request.

    A parent's share is divided again only if it has changed, or what is requested below it has.
    """
    requested, nothing, stale = division.requested, [0] * len(capacity), set[Queue]()
    if not requested:
        requested.update(dict.fromkeys((tree.root, *tree.top_down), nothing))
    for leaf, amounts in by_leaf.items():
        if any(more := list(map(sub, amounts, requested[leaf]))):
            for queue in (*leaf.path, tree.root):
                requested[queue] = list(map(add, requested[queue], more))
                stale.add(queue.parent)
    old = division.shares
    if not old or old[tree.root].fair_share != capacity:
        old, stale = {}, {tree.root}
    if not stale:
        return
    shares = division.shares = old.copy() or {tree.root: Share([], [], capacity, [], [])}
    parents = [tree.root]
    for parent in parents:
        _divide_among_children(division, parent, capacity, mode)
        for queue in parent.children:
            before, share = old.get(queue), shares[queue]
            if queue.children and (queue in stale or before is None or before.fair_share != share.fair_share):
                parents.append(queue)
            if before == share:
                shares[queue] = old[queue]


def _divide_among_children(division: Division, parent: Queue, capacity: list[int], mode: InQuotaReclaim) -> None:
    shares, requested = division.shares, division.requested
    width, tiers = len(capacity), _priority_tiers(parent)
    for queue in parent.children:
        shares[queue] = Share(list(map(min, requested[queue], queue.limit)), [0] * width, [0] * width, [], [])
    for column, amount in enumerate(requested[parent]):
        if amount:
            _Divider(shares, column, None, division.counts_past_usage).divide(
                shares[parent].fair_share[column], tiers, mode
            )
    for queue in parent.children:
        share = shares[queue]
        share.entitlement = list(map(min, queue.limit, map(max, queue.quota, share.fair_share)))
        share.full_load = [(capacity[at] if own == UNBOUNDED else own) or 1 for at, own in enumerate(share.entitlement)]


def _priority_tiers(parent: Queue) -> list[list[Queue]]:
    """Its children, grouped by priority, the highest first."""
    return [list(tier) for _, tier in groupby(sorted(parent.children, key=_negated_priority), _negated_priority)]


def _negated_priority(queue: Queue) -> int:
    return -queue.spec.priority


class _Divider(NamedTuple):
    """Divides one resource among siblings, and writes the result into their shares."""

    shares: Shares
    column: int
    trace: list[Grant] | None
    counts_past_usage: bool = True

    def _weights(self, tier: list[Queue]) -> dict[Queue, int]:
        return {it: it.surplus_weight(self.column) if self.counts_past_usage else it.weight[self.column] for it in tier}

    def divide(self, whole: int, tiers: list[list[Queue]], mode: InQuotaReclaim) -> None:
        shares, column, trace, _ = self
        left, mode = whole, mode if tiers[1:] else "disabled"
        for number, tier in enumerate(tiers):
            available = UNBOUNDED if mode == "disabled" or not number else max(left, 0)
            for queue in tier:
                share, quota = shares[queue], queue.quota[column]
                share.deserved[column] = min(share.demand[column], whole if quota == UNBOUNDED else quota)
                share.fair_share[column] = min(share.deserved[column], max(available, queue.floor[column]))
                if trace is not None:
                    trace.append(Grant(queue, "quota", share.fair_share[column], available))
                left -= share.fair_share[column]
            if mode == "strictPriority":
                lower = (queue for lower_tier in tiers[number + 1 :] for queue in lower_tier)
                floors = sum(min(queue.floor[column], shares[queue].demand[column]) for queue in lower)
                left -= self._share_surplus(left - floors, self._weights(tier))
                left -= self._share_surplus(left - floors, {queue: 1 for queue in tier if not queue.weight[column]})
        if mode != "strictPriority":
            for tier in tiers:
                left -= self._share_surplus(left, self._weights(tier))

    def _share_surplus(self, surplus: int, weights: Mapping[Queue, int]) -> int:
        """Give the surplus, by weight, to the queues that want more. Returns how much they took."""
        if surplus <= 0:
            return 0
        (shares, column, trace, _), left = self, surplus
        lack = {queue: shares[queue].demand[column] - shares[queue].fair_share[column] for queue in weights}
        wanting = {queue: weight for queue, weight in weights.items() if weight and lack[queue] > 0}

        def grant(queue: Queue, kind: GrantKind, amount: int) -> None:
            nonlocal left
            amount = min(amount, lack[queue], left)
            shares[queue].fair_share[column] += amount
            lack[queue] -= amount
            left -= amount
            if trace is not None:
                trace.append(Grant(queue, kind, amount, available, weights[queue], all_weights))

        unit = MILLI if column == GPU else 1
        while left and wanting:
            available, all_weights = left, sum(wanting.values())
            covered = [queue for queue, weight in wanting.items() if available * weight >= lack[queue] * all_weights]
            for queue in covered:
                grant(queue, "covered", left)
            if not covered:
                parts = {queue: divmod(available * weight, all_weights * unit) for queue, weight in wanting.items()}
                for queue, (units, _) in parts.items():
                    grant(queue, "weighted", units * unit)
                for queue in sorted(wanting, key=lambda queue: (-parts[queue][1], queue.index)):
                    grant(queue, "remainder", unit)
            wanting = {queue: weight for queue, weight in wanting.items() if lack[queue]}
        return surplus - left
