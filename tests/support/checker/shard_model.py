"""The checker's model of a cluster file with one shard, and of what runs in it.

An amount is a tuple with one integer for each of RESOURCES. GPUs and CPUs are in thousandths, and times in seconds.
"""

from collections import namedtuple
from copy import copy
from fractions import Fraction
from functools import cache
from math import inf
from operator import add, le, sub

from tests.support.checker.reservations import Reservation
from tests.support.checker.times import seconds

RESOURCES = ("gpu", "cpu", "memory", "fpga")
GPU, CPU = 0, 1
SCALES = (1000, 1000, 1, 1)
NOTHING = (0, 0, 0, 0)
GPU_HOUR = 1000 * 3_600_000

# `pool` is what a replica takes of a shared CPU pool, or None on dedicated cores. `memory` is its bytes of a GPU.
# `share` is what it takes of each of its GPUs, in thousandths that are not rounded. The charge is rounded down.
Footprint = namedtuple("Footprint", "charge pool memory share")
# `since` is when it started, with the present as 0. `serial` orders the replicas that started at the same time.
Replica = namedtuple("Replica", "job number node gpus footprint since serial")


def plus(a, b):
    return tuple(map(add, a, b))


def minus(a, b):
    return tuple(map(sub, a, b))


def within(amount, bound):
    return all(map(le, amount, bound))


def charge_of(replicas):
    return tuple(map(sum, zip(NOTHING, *(each.footprint.charge for each in replicas), strict=True)))


def percent(written):
    return int(written[:-1]) if isinstance(written, str) and written.endswith("%") else None


def amount(written, resource, whole):
    if isinstance(written, str):
        return inf if written == "unlimited" else whole * percent(written) // 100
    return round(written * SCALES[resource])


class Node:
    def __init__(self, spec):
        self.name, self.usable = spec["name"], not spec.get("cordoned")
        self.labels, self.device_memory = spec.get("labels", {}), spec.get("gpuMemory", 0)
        self.gpu_class = self.labels.get("class")
        self.size = tuple(amount(spec["resources"].get(name, 0), r, 0) for r, name in enumerate(RESOURCES))
        pool = spec.get("sharedCpu", {})
        self.pool_cores, self.overcommit = pool.get("cores", 0) * 1000, pool.get("overcommit", 1)
        self.dedicated = minus(self.size, (0, self.pool_cores, 0, 0))


class Queue:
    """`path` leads from the queue up to its root. `position` is its index in the file, which breaks ties.

    `used` is its own past usage, in thousandths of a GPU times milliseconds.
    """

    def __init__(self, spec, position, parent, capacity, min_runtime):
        self.name, self.position, self.priority = spec["name"], position, spec.get("priority", 100)
        self.children, self.path = [], [self, *(parent.path if parent else ())]
        self.min_runtime = seconds(spec.get("minRuntime", parent.min_runtime if parent else min_runtime))
        self.shrinks = spec.get("shrinkForWaiting", parent.shrinks if parent else False)
        self.used = round(spec.get("usedGpuHours", 0) * GPU_HOUR)
        terms = [spec.get("resources", {}).get(name, {"quota": "unlimited"}) for name in RESOURCES]
        self.quota, self.limit, floor = (
            tuple(amount(terms[r].get(term, default), r, capacity[r]) for r in range(len(RESOURCES)))
            for term, default in (("quota", 0), ("limit", "unlimited"), ("floor", 0))
        )
        self.floor, self.weight = tuple(map(min, floor, self.quota)), [each.get("weight", 1) for each in terms]
        self.class_terms, per_user = spec.get("gpuClasses", {}), spec.get("perUser", {})
        self.class_quota, self.class_floor, self.class_limit, self.classes_with_terms = {}, {}, {}, set()
        self.class_non_preemptible = {}
        # For each resource, or "running": the nearest queue that caps it for each user, and the cap.
        self.caps = dict(parent.caps if parent else {})
        for r, name in enumerate(RESOURCES):
            if name in per_user.get("resources", {}):
                self.caps[r] = self, amount(per_user["resources"][name], r, capacity[r])
        if "running" in per_user:
            self.caps["running"] = self, per_user["running"]


class Job:
    """`options` are the (node, footprint) pairs that a replica could have on the empty shard."""

    def __init__(self, spec, queue, nodes):
        self.name, self.queue, self.request = spec["name"], queue, spec.get("resources", {})
        self.priority, self.preemptible = spec.get("priority", 50), spec.get("preemptible", True)
        self.time_limit, self.grace = seconds(spec.get("timeLimit")), seconds(spec.get("gracePeriod", 30))
        self.checkpoint_every = seconds(spec.get("checkpointEvery", inf))
        self.replicas, self.gate = spec.get("replicas", 1), spec.get("gate")
        self.minimum = spec.get("minReplicas", self.replicas)
        self.shared, self.require = spec.get("cpuMode") == "shared", spec.get("require", {})
        self.user, self.wants_gpus = spec.get("user", "owner"), any(map(self.request.get, ("gpu", "gpuMemory")))
        usable = [node for node in nodes if node.usable]
        self.estimate = self._estimate(usable)
        self.options = [
            (node, footprint) for node in usable if self.matches(node) for footprint in self.footprints_on(node)
        ]

    def matches(self, node):
        return all(node.labels.get(key) in values for key, values in self.require.items())

    def accepts(self, gpu_class):
        return self.wants_gpus and gpu_class in self.require.get("class", [gpu_class])

    def footprints_on(self, node):
        modes = (True, False) if self.shared and node.pool_cores else (False,)
        return [footprint for pooled in modes if (footprint := self.footprint_on(node, pooled))]

    def footprint_on(self, node, pooled):
        whole = (node.size[GPU], node.pool_cores, *node.size[2:]) if pooled else node.dedicated
        return _footprint(tuple(self.request.items()), whole, node.device_memory, node.overcommit if pooled else None)

    def _estimate(self, nodes):
        """What a pending replica counts as. A relative request is taken of the smallest node."""
        estimate = [0, 0, 0, 0]
        for name, written in self.request.items():
            if name == "gpuMemory":
                smallest = min((n.device_memory for n in nodes if n.device_memory and n.size[GPU]), default=0)
                estimate[GPU] = 1000 * written // smallest if smallest else 0
            else:
                r = RESOURCES.index(name)
                sizes = [size for node in nodes if (size := node.dedicated[r] or node.size[r])]
                estimate[r] = _requested(written, r, min(sizes, default=0))
        return tuple(estimate)


def _requested(written, resource, whole):
    requested = amount(written, resource, whole)
    return requested // 1000 * 1000 if resource == GPU and requested > 1000 else requested


@cache
def _footprint(request, whole, device_memory, overcommit):
    """None if a node of this size cannot take the request at all. `overcommit` is None on dedicated cores."""
    request = dict(request)
    if any(percent(request.get(name)) and not whole[r] for r, name in enumerate(RESOURCES)):
        return None
    charge = [_requested(request.get(name, 0), r, whole[r]) for r, name in enumerate(RESOURCES)]
    share = min(charge[GPU], 1000)
    if memory := request.get("gpuMemory", 0):
        if memory > device_memory or not whole[GPU]:
            return None
        share = Fraction(1000 * memory, device_memory)
        charge[GPU] = int(share)
    if overcommit is None:
        return Footprint(tuple(charge), None, memory, share)
    of_pool, charge[CPU] = charge[CPU], charge[CPU] // overcommit
    return Footprint(tuple(charge), of_pool, memory, share) if of_pool <= whole[CPU] else None


class ShardModel:
    """`now` is the present on the clock of the reservations."""

    def __init__(self, cluster):
        (shard,) = cluster["shards"]
        self.mode = shard.get("inQuotaReclaim", "disabled")
        self.max_move_loss = seconds(shard.get("maxMoveLoss", 3600))
        self.half_life = seconds(shard.get("usageHalfLife"))
        self.now, self.reservations = 0, list(map(Reservation, cluster.get("reservations", ())))
        self.nodes = {spec["name"]: Node(spec) for spec in cluster["nodes"]}
        usable = [node.size for node in self.nodes.values() if node.usable]
        self.capacity = tuple(map(sum, zip(NOTHING, *usable, strict=True)))
        self.queues, self.roots = {}, []
        for position, spec in enumerate(cluster["queues"]):
            parent = self.queues.get(spec.get("parent"))
            queue = self.queues[spec["name"]] = Queue(spec, position, parent, self.capacity, shard.get("minRuntime", 0))
            (parent.children if parent else self.roots).append(queue)
        self.classes = sorted({name for queue in self.queues.values() for name in queue.class_terms})
        for name in self.classes:
            self._resolve_class(name)
        self.jobs, self.running, self._serial = [], [], 0
        for spec in cluster["jobs"]:
            job = self.add_job(spec)
            for number, given in enumerate(spec.get("running", ())):
                node = self.nodes[given["node"]]
                footprint = job.footprint_on(node, given.get("cpuMode") == "shared")
                since = -seconds(given.get("age", inf))
                self.running.append(self.replica(job, number, node, given["gpus"], footprint, since))

    def _resolve_class(self, name):
        """A queue that does not name the class has the quotas and floors of its children together."""
        gpus = sum(node.size[GPU] for node in self.nodes.values() if node.usable and node.gpu_class == name)
        for queue in sorted(self.queues.values(), key=lambda it: -len(it.path)):
            terms = queue.class_terms.get(name)
            queue.class_limit[name] = amount((terms or {}).get("limit", "unlimited"), GPU, gpus)
            if terms is None:
                queue.class_quota[name] = sum(child.class_quota[name] for child in queue.children)
                queue.class_floor[name] = sum(child.class_floor[name] for child in queue.children)
                continue
            queue.class_quota[name] = amount(terms.get("quota", 0), GPU, gpus)
            queue.class_floor[name] = min(amount(terms.get("floor", 0), GPU, gpus), queue.class_quota[name])
            for related in (it for it in self.queues.values() if it in queue.path or queue in it.path):
                related.classes_with_terms.add(name)
        unpromised = max(gpus - sum(it.class_quota[name] for it in self.roots), 0)
        for queue in self.queues.values():
            is_bare_leaf = not queue.children and name not in queue.classes_with_terms
            most = queue.class_quota[name] if name in queue.class_terms else unpromised if is_bare_leaf else inf
            queue.class_non_preemptible[name] = most

    def class_of(self, node):
        """None if no queue has terms for it."""
        return node.gpu_class if node.gpu_class in self.classes else None

    def classes_of(self, replicas):
        return {self.class_of(each.node) for each in replicas if each.footprint.charge[GPU]}

    def in_class(self, name):
        """A model of only that class's nodes and terms. `copy_of` gives its copy of each queue and job."""
        model, others = copy(self), len(RESOURCES) - 1
        copy_of = model.copy_of = {each: copy(each) for each in (*self.queues.values(), *self.jobs)}
        for queue in self.queues.values():
            it, weight = copy_of[queue], queue.class_terms[name].get("weight", 1) if name in queue.class_terms else None
            it.path, it.children, it.caps = [*map(copy_of.get, queue.path)], [*map(copy_of.get, queue.children)], {}
            it.quota, it.limit = ((of[name], *[inf] * others) for of in (queue.class_quota, queue.class_limit))
            it.floor = queue.class_floor[name], *[0] * others
            it.weight, it.class_terms = [queue.weight[GPU] if weight is None else weight, *[1] * others], {}
        for job in self.jobs:
            copy_of[job].queue = copy_of[job.queue]
        model.queues, model.classes = {key: copy_of[it] for key, it in self.queues.items()}, []
        model.roots, model.jobs = [*map(copy_of.get, self.roots)], [*map(copy_of.get, self.jobs)]
        model.nodes = {key: node for key, node in self.nodes.items() if node.gpu_class == name}
        model.running = [it._replace(job=copy_of[it.job]) for it in self.running if it.node.gpu_class == name]
        return model

    def add_job(self, spec):
        self.jobs.append(Job(spec, self.queues[spec["queue"]], self.nodes.values()))
        return self.jobs[-1]

    def replica(self, job, number, node, gpus, footprint, since=0):
        self._serial += 1
        return Replica(job, number, node, tuple(gpus), footprint, since, self._serial)

    def replicas_of(self, job):
        return [each for each in self.running if each.job is job]

    def increment_of(self, job):
        """How many replicas the job starts next, all or none."""
        runs = len(self.replicas_of(job))
        return 0 if runs == job.replicas or job.gate else max(job.minimum - runs, 1)
