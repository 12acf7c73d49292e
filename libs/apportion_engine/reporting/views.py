"""A state as `plan` and `get` show it."""

from collections import Counter
from collections.abc import Iterable

from apportion.amounts import CPU, GPU, MILLI, plain
from apportion.views import NodeView, Numbers, PoolView, QueueView, ReplicaView
from apportion_engine.model import columns
from apportion_engine.model.columns import POOL, UNBOUNDED
from apportion_engine.model.jobs import Allocation
from apportion_engine.model.nodes import Node
from apportion_engine.model.queues import Queue
from apportion_engine.model.state import State
from apportion_engine.policy.fairshare import demand_of, update_shares


def numbers(amounts: Iterable[tuple[str, int]]) -> Numbers:
    return {name: plain(name, amount) for name, amount in amounts}


def replica_view(allocation: Allocation) -> ReplicaView:
    pooled = allocation.footprint.holding.pool is not None
    return ReplicaView(
        node=allocation.node.name, gpus=list(allocation.gpus), cpu_mode="shared" if pooled else "dedicated"
    )


def node_view(shard: str, node: Node) -> NodeView:
    spec, held, reserved, pool = node.spec, Counter[str](), Counter[str](), None
    occupying = [each for each in node.allocations | node.stopping if not each.reserved]
    for allocation in node.allocations | node.stopping:
        (reserved if allocation.reserved else held).update(dict(allocation.footprint.holding.amounts))
    if cores := spec.hardware.pool_cores:
        booked = sum(each.footprint.holding.pool or 0 for each in occupying)
        pool = PoolView(cores=plain(CPU, cores), overcommit=spec.hardware.overcommit / MILLI, booked=plain(CPU, booked))
    return NodeView(
        name=node.name,
        shard=shard,
        state=spec.state,
        simulated=spec.simulated,
        labels=spec.labels,
        resources=numbers(spec.hardware.resources),
        allocated=numbers((name, held[name]) for name in sorted({*dict(spec.hardware.resources), *held})),
        replicas=len(occupying),
        reserved=numbers(sorted(reserved.items())),
        shared_cpu=pool,
    )


def requested_gpus(state: State) -> dict[Queue, int]:
    """What each queue holds and what waits in it, even if that could never fit."""
    state.backlog.sync()
    waiting = dict.fromkeys((state.tree.root, *state.tree.top_down), 0)
    for leaf in state.backlog.by_leaf:
        waiting[leaf] = demand_of(state, leaf).asked[GPU]
    for queue in reversed(state.tree.top_down):
        waiting[queue.parent] += waiting[queue]
    return {queue: queue.allocated[columns.GPU] + waiting[queue] for queue in state.tree.top_down}


def queue_views(shard: str, state: State) -> list[QueueView]:
    update_shares(state)
    names = state.columns.names
    waiting = {queue: Counter[str]() for queue in (state.tree.root, *state.tree.top_down)}
    for queue in reversed(state.tree.top_down):
        if queue in state.backlog.by_leaf:
            waiting[queue] += demand_of(state, queue).asked
        waiting[queue.parent].update(waiting[queue])

    def named(vector: list[int]) -> dict[str, int]:
        return {names[column]: amount for column, amount in enumerate(vector) if column != POOL and amount < UNBOUNDED}

    views = []
    for queue in state.tree.by_name.values():
        allocated, requested = named(queue.allocated), waiting[queue] + Counter(named(queue.allocated))
        shown = [name for name in {**allocated, **requested} if name in requested or name in (GPU, *queue.spec.terms)]
        fair_share = named(queue.fair_share)
        views.append(
            QueueView(
                name=queue.name,
                parent=queue.spec.parent,
                shard=shard,
                priority=queue.spec.priority,
                quota=numbers(named(queue.quota).items()),
                limit=numbers(named(queue.limit).items()),
                allocated=numbers((name, allocated.get(name, 0)) for name in shown),
                requested=numbers((name, requested[name]) for name in shown),
                fair_share=numbers((name, fair_share.get(name, 0)) for name in shown),
            )
        )
    return views
