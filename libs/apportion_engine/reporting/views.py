"""A state as `plan`, `get` and the audit show it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from apportion.amounts import CPU, GPU, MILLI, plain
from apportion.views import GPU_HOUR, GpuClassView, NodeView, Numbers, PoolView, QueueView, ReplicaView, UserView
from apportion_engine.model import columns
from apportion_engine.model.columns import POOL, UNBOUNDED, Footprint
from apportion_engine.model.entities import Allocation, Node
from apportion_engine.model.queues import Queue, Shares
from apportion_engine.model.requests import resolve_request
from apportion_engine.model.state import State
from apportion_engine.records.values import PART_SHIFT, nearest_thousandths
from apportion_engine.session import Session


class QueueGpus(NamedTuple):
    """A queue's GPUs, in thousandths. `requested` is what runs and what waits, even if that could never fit.

    It leaves out what waits beyond the caps of `perUser`.
    """

    queue: Queue
    quota: int | None  # None is unlimited.
    limit: int | None
    allocated: int
    requested: int
    fair_share: int


def current_shares(state: State, gpu_class: str | None = None) -> Shares:
    return Session(state, 0).shares_in(gpu_class)


def numbers(amounts: Iterable[tuple[str, int]]) -> Numbers:
    return {name: plain(name, amount) for name, amount in amounts}


def replica_view(allocation: Allocation) -> ReplicaView:
    pooled = allocation.footprint.is_pooled
    return ReplicaView(
        node=allocation.node.name, gpus=list(allocation.gpus), cpu_mode="shared" if pooled else "dedicated"
    )


def node_view(shard: str, node: Node) -> NodeView:
    spec, allocated, nominated, pool = node.spec, Counter[str](), Counter[str](), None
    launched = [each for each in node.allocations | node.stopping if not each.is_nominated]
    for allocation in node.allocations | node.stopping:
        (nominated if allocation.is_nominated else allocated).update(dict(allocation.footprint.resources.amounts))
    if extra_parts := sum(each.footprint.extra_parts for each in launched):
        allocated[GPU] += nearest_thousandths(extra_parts)
    if cores := spec.hardware.pool_cores:
        booked = sum(each.footprint.resources.pool or 0 for each in launched)
        pool = PoolView(cores=plain(CPU, cores), overcommit=spec.hardware.overcommit / MILLI, booked=plain(CPU, booked))
    return NodeView(
        name=node.name,
        shard=shard,
        state=spec.state,
        simulated=spec.simulated,
        labels=spec.labels,
        resources=numbers(spec.hardware.resources),
        allocated=numbers((name, allocated[name]) for name in sorted({*dict(spec.hardware.resources), *allocated})),
        replicas=len(launched),
        reserved=numbers(sorted(nominated.items())),
        shared_cpu=pool,
    )


def free_gpus(node: Node) -> int:
    """In thousandths. Three thirds of a GPU leave nothing, although they are charged as 0.999."""
    return min(node.free[columns.GPU], sum(node.devices) >> PART_SHIFT)


def on_missing_gpus(node: Node) -> dict[int, list[Allocation]]:
    """The allocations on each GPU that the node no longer has, not even as a failed one."""
    first_missing, by_gpu = _gpus_installed(node), defaultdict(list)
    for allocation in node.allocations:
        if (last := max(allocation.gpus, default=-1)) >= first_missing:
            by_gpu[last].append(allocation)
    return dict(sorted(by_gpu.items()))


def footprint_in_a_file(state: State, allocation: Allocation) -> Footprint | None:
    """What a replica takes if a cluster file lists it as running, or None if a file cannot list it.

    A file gives only its request, which is resolved again. That differs from what the replica has if its node has
    changed since it started: `gpu: 50%` is 4 of 8 GPUs, and 3 once one of the others has failed.
    """
    node, footprint = allocation.node, _resolved_again(state, allocation)
    if footprint is None or max(allocation.gpus, default=-1) >= _gpus_installed(node):
        return None
    if footprint.devices > len(allocation.gpus):
        return None
    if footprint.per_device > allocation.footprint.per_device:
        sharing = (each for each in node.allocations if each.gpus == allocation.gpus)
        growth = ((_resolved_again(state, it) or it.footprint).per_device - it.footprint.per_device for it in sharing)
        return footprint if sum(growth) <= node.devices[allocation.gpus[0]] else None
    return footprint


def _resolved_again(state: State, allocation: Allocation) -> Footprint | None:
    hardware, request = allocation.node.spec.hardware, allocation.job.shape.request
    resources = resolve_request(hardware, request, allocation.footprint.is_pooled)
    resources = resources or resolve_request(hardware, request, pooled=False)
    return state.columns.footprint(resources) if resources else None


def _gpus_installed(node: Node) -> int:
    hardware = node.spec.hardware
    return dict(hardware.resources).get(GPU, 0) // MILLI + len(hardware.failed_gpus)


def queue_gpus(state: State, gpu_class: str | None = None) -> list[QueueGpus]:
    """In file order. In a class, `queue` is the class's copy, and a job that accepts several classes waits in each."""
    shares, backlog, gpu = current_shares(state, gpu_class), state.backlog, columns.GPU
    waiting = dict.fromkeys((state.tree.root, *state.tree.top_down), 0)
    for leaf in backlog.by_leaf:
        demand = backlog.demand(leaf, state.layout)
        within_caps = demand.within_caps(leaf)
        if gpu_class:
            waiting[leaf] = demand.in_class(gpu_class, within_caps)[gpu]
        else:
            beyond_caps = demand.feasible[gpu] - within_caps[gpu]
            waiting[leaf] = demand.requested[GPU] - beyond_caps + nearest_thousandths(demand.extra_parts)
    for queue in reversed(state.tree.top_down):
        waiting[queue.parent] += waiting[queue]
    return [
        QueueGpus(
            queue,
            None if queue.quota[gpu] == UNBOUNDED else queue.quota[gpu],
            None if queue.limit[gpu] == UNBOUNDED else queue.limit[gpu],
            queue.gpus_in_use,
            queue.gpus_in_use + waiting[real],
            shares[real].fair_share[gpu],
        )
        for real, queue in ((it, it.in_class(gpu_class)) for it in state.tree.by_name.values())
    ]


def queue_views(shard: str, state: State) -> list[QueueView]:
    shares, backlog, names = current_shares(state), state.backlog, state.columns.names
    waiting = {queue: Counter[str]() for queue in (state.tree.root, *state.tree.top_down)}
    for queue in reversed(state.tree.top_down):
        if queue in backlog.by_leaf:
            demand = backlog.demand(queue, state.layout)
            waiting[queue] += demand.requested + Counter({GPU: nearest_thousandths(demand.extra_parts)})
        waiting[queue.parent].update(waiting[queue])

    def named(vector: list[int]) -> dict[str, int]:
        return {names[column]: amount for column, amount in enumerate(vector) if column != POOL and amount < UNBOUNDED}

    views, of_shard, by_class = [], queue_gpus(state), {name: queue_gpus(state, name) for name in state.classes.trees}
    for queue in state.tree.by_name.values():
        allocated = named(queue.allocated) | {GPU: queue.gpus_in_use}
        requested = waiting[queue] + Counter(allocated)
        shown = [name for name in {**allocated, **requested} if name in requested or name in (GPU, *queue.spec.bounds)]
        fair_share = named(shares[queue].fair_share)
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
                used_gpu_hours=round(queue.past_usage / GPU_HOUR, 3) if state.settings.usage_half_life_ms else None,
                capped_gpus=plain(GPU, max(requested[GPU] - of_shard[queue.index].requested, 0)),
                gpu_classes={name: _class_view(rows[queue.index]) for name, rows in by_class.items()},
                users=[] if queue.children else [user_view(state, queue, user) for user in sorted(queue.users)],
            )
        )
    return views


def _class_view(gpus: QueueGpus) -> GpuClassView:
    return GpuClassView(
        quota=None if gpus.quota is None else plain(GPU, gpus.quota),
        limit=None if gpus.limit is None else plain(GPU, gpus.limit),
        allocated=plain(GPU, gpus.allocated),
        requested=plain(GPU, gpus.requested),
        fair_share=plain(GPU, gpus.fair_share),
    )


def user_view(state: State, leaf: Queue, user: str) -> UserView:
    load, used = leaf.users[user], round(state.past_usage.of_user(leaf.name, user) / GPU_HOUR, 3)
    allocated = ((name, load.allocated.get(column, 0)) for column, name in enumerate(state.columns.names))
    return UserView(
        name=user,
        allocated=numbers((name, amount) for name, amount in allocated if amount or name == GPU),
        running=load.running,
        waiting=load.waiting,
        used_gpu_hours=used if state.settings.usage_half_life_ms else None,
    )
