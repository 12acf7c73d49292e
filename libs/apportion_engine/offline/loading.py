"""The states of a cluster file's shards, with its running replicas in place. The present moment is time 0."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from apportion import reservations
from apportion.amounts import GPU, GPU_MEMORY, HUNDRED_PERCENT, MILLI, ZERO
from apportion.cluster import DEFAULT_SHARD, Cluster, Job, RunningReplica, Shard
from apportion.durations import milliseconds
from apportion.errors import BadInputError, did_you_mean
from apportion.pipelines.arrays import Expanded, expanded
from apportion.queues import terms, tree
from apportion.resources import MAX_RESOURCES
from apportion.views import GPU_HOUR
from apportion_engine.model.columns import GPU as GPU_COLUMN
from apportion_engine.model.columns import POOL, Footprint
from apportion_engine.model.devices import device_choices
from apportion_engine.model.entities import LONG_AGO_MS, Node
from apportion_engine.model.requests import resolve_request
from apportion_engine.model.state import State
from apportion_engine.offline.file_gates import close_gates
from apportion_engine.records import translate
from apportion_engine.records.changes import Placed, ReservationsSet, UsageSet
from apportion_engine.records.values import AllocatedResources

MAX_UNBOUNDED_REPLICAS, MORE_FOR_EACH_JOB = 2_000_000, 10


def require_few_resources(shard: str, names: Iterable[str]) -> None:
    if (count := len(set(names))) > MAX_RESOURCES:
        raise BadInputError(
            f"shard {shard!r}: its nodes and queues name {count} resources; the maximum is {MAX_RESOURCES}"
        )


def require_few_replicas(cluster: Cluster) -> None:
    """Refuse a file whose replicas would exhaust memory.

    A waiting replica takes none, and the nodes limit how many can run, unless they ask for next to nothing.
    """
    most = MAX_UNBOUNDED_REPLICAS + MORE_FOR_EACH_JOB * len(cluster.jobs)
    if sum(job.replicas for job in cluster.jobs) <= most:
        return
    offered = Counter[str]()
    for node in cluster.nodes:
        offered.update({name: amount.value for name, amount in node.resources.items()})
        offered[GPU_MEMORY] += (node.gpu_memory or ZERO).value * node.resources.get(GPU, ZERO).value // MILLI

    def is_bounded(job: Job) -> bool:
        return any(
            amount.value * most > (len(cluster.nodes) * HUNDRED_PERCENT if amount.percent else offered[name])
            for name, amount in job.resources.items()
        )

    if sum(job.succeeded if is_bounded(job) else job.replicas for job in cluster.jobs) > most:
        raise BadInputError(
            f"more than {most:,} replicas have succeeded, or ask for so little that all would run at once; "
            "give their jobs resources, or fewer replicas"
        )


def load(cluster: Cluster, ids: Iterator[int], unix_ms: int = 0) -> dict[str, State]:
    """A job's id is its index in the file, once that is `expanded`. Every node counts as simulated.

    The queues' terms are applied. `unix_ms` is the present moment on the calendar, for reservations that give a date.
    """
    cluster = expanded(cluster)
    states = load_without_gates(cluster, ids, unix_ms)
    close_gates(cluster, states.values())
    return states


def load_without_gates(cluster: Expanded, ids: Iterator[int], unix_ms: int) -> dict[str, State]:
    shards = {DEFAULT_SHARD: Shard(name=DEFAULT_SHARD)} | {shard.name: shard for shard in cluster.shards}
    shard_of = tree.shards_of_queues({queue.name: queue for queue in cluster.queues}, shards)
    require_few_replicas(cluster)
    queues_of, nodes_of = defaultdict(list), defaultdict(list)
    for queue in cluster.queues:
        queues_of[shard_of[queue.name]].append(queue)
    for node in cluster.nodes:
        tree.require_shard(f"node {node.name!r}", node.shard, shards)
        nodes_of[node.shard].append(node)
    states = {name: State() for name in shards}
    for name, state in states.items():
        queues, nodes = queues_of[name], nodes_of[name]
        require_few_resources(
            name, (resource for each in (queues, nodes) for one in each for resource in one.resources)
        )
        state.apply(translate.configured(shards[name], queues))
        for node in nodes:
            state.apply(translate.node_set(node, "ready", simulated=True))

    current = tuple(translate.reservation(each, unix_ms) for each in reservations.of_cluster(cluster, unix_ms))
    for name, state in states.items():
        used = {it.name: round(it.used_gpu_hours * GPU_HOUR) for it in queues_of[name] if it.used_gpu_hours}
        state.apply(UsageSet(used, 0))
        state.apply(ReservationsSet(current, 0))
    parents = tree.a_child_of_each_parent(cluster.queues)
    running: list[tuple[int, int, int, Job]] = []
    for index, job in enumerate(terms.applied_to(cluster).jobs):
        tree.require_leaf(job.name, job.queue, shard_of, parents)
        states[shard_of[job.queue]].apply(translate.job_added(job, index))
        running += [(next(ids), index, replica, job) for replica in range(len(job.running))]
    # Replicas that name their devices go first, so that the others take what is left.
    for allocation, index, replica, job in sorted(running, key=lambda each: not each[3].running[each[2]].gpus):
        try:
            state = states[shard_of[job.queue]]
            state.apply(_placed(state, allocation, index, replica, job.running[replica]))
        except ValueError as error:
            raise BadInputError(f"job {job.name!r}: running[{replica}]: {error}") from None
    return states


def _placed(state: State, allocation: int, job_id: int, replica: int, given: RunningReplica) -> Placed:
    node = state.nodes.get(given.node)
    if node is None:
        raise ValueError(f"the job's shard has no node {given.node!r}{did_you_mean(given.node, state.nodes)}")
    resources = _resources(state, node, job_id, given)
    since_ms = LONG_AGO_MS if given.age is None else -milliseconds(given.age)
    only_gpus = Footprint(resources, ((GPU_COLUMN, dict(resources.amounts).get(GPU, 0)),))
    gpus = _devices(node, only_gpus, given.gpus)
    return Placed(allocation, job_id, replica, node.name, gpus, resources, since_ms)


def _resources(state: State, node: Node, job_id: int, given: RunningReplica) -> AllocatedResources:
    request = state.jobs[job_id].shape.request
    pooled, dedicated = (resolve_request(node.spec.hardware, request, in_pool) for in_pool in (True, False))
    if given.cpu_mode == "shared" and not pooled:
        raise ValueError(f"cpuMode is shared, but the job is not shared or {node.name!r} has no pool wide enough")
    pool_fits = pooled is not None and (pooled.pool or 0) <= node.free[POOL]
    resources = pooled if given.cpu_mode == "shared" or (pool_fits and not given.cpu_mode) else dedicated
    if resources is None:
        raise ValueError(f"node {node.name!r} lacks the GPU memory, or a resource, that the job asks for")
    return resources


def _devices(node: Node, footprint: Footprint, named: list[int] | None) -> tuple[int, ...]:
    count, share = footprint.devices, footprint.per_device
    if not named:
        if (tightest := next(device_choices(node.devices, footprint), None)) is None:
            raise ValueError(f"node {node.name!r} has too few free GPUs for the replicas that are said to run there")
        return tightest
    if len(named) != count or len(set(named)) != count:
        raise ValueError(f"gpus lists {named}, but a replica uses {count} different {'GPU' if count == 1 else 'GPUs'}")
    for device in named:
        if device >= len(node.devices):
            raise ValueError(f"node {node.name!r} has no GPU {device}; it has {len(node.devices)}, counted from 0")
        if node.devices[device] < share:
            raise ValueError(
                f"GPU {device} of node {node.name!r} is overbooked by the replicas that are said to run there"
            )
    return tuple(sorted(named))
