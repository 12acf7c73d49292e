"""What running replicas leave of the nodes and of the queues' limits and quotas, and every way to place more."""

from collections import defaultdict
from math import inf

from tests.support.checker.reservations import is_closed
from tests.support.checker.shard_model import CPU, GPU, NOTHING, Replica


class Occupancy:
    """`free`, `pool` and `devices` are what each node has left. The rest is what each queue is charged."""

    def __init__(self, model, replicas, ignores_reservations=False):
        self._model, self._has_reservations = model, bool(model.reservations) and not ignores_reservations
        nodes = model.nodes.values()
        self.free = {node: list(node.dedicated) for node in nodes}
        self.pool = {node: node.pool_cores * node.overcommit for node in nodes}
        self.devices = {node: [1000] * (node.size[GPU] // 1000) for node in nodes}
        self.device_bytes = defaultdict(int)
        self.usage = {queue: list(NOTHING) for queue in model.queues.values()}
        self.non_preemptible = {queue: list(NOTHING) for queue in model.queues.values()}
        # What the replicas of a queue take of GPUs beyond their charges: all of them, and the non-preemptible ones.
        self.uncharged, self.uncharged_non_preemptible = defaultdict(int), defaultdict(int)
        # By queue and class: GPUs as charged, and without rounding, of all replicas and of the non-preemptible ones.
        self.in_class, self.exact_in_class = defaultdict(int), defaultdict(int)
        self.of_user, self._replicas_of = (
            defaultdict(int),
            defaultdict(int),
        )  # By queue, user, and resource or "running".
        self.only_class = None  # If set, nothing is placed elsewhere.
        self.keeps_class = {}  # For the jobs that are being moved: the classes that they ran in.
        self.tries_left = inf  # When it is spent, `can_place` gives up and answers no.
        for replica in replicas:
            self.add(replica)

    def add(self, replica):
        self._charge(replica, 1)

    def remove(self, replica):
        self._charge(replica, -1)

    def _charge(self, replica, sign):
        job, _, node, gpus, (charge, pool, memory, share), _, _ = replica
        for resource, amount in enumerate(charge):
            if amount:
                if resource != CPU or pool is None:
                    self.free[node][resource] -= sign * amount
                for queue in job.queue.path:
                    self.usage[queue][resource] += sign * amount
                    if not job.preemptible:
                        self.non_preemptible[queue][resource] += sign * amount
        for queue in job.queue.path if share % 1 else ():
            self.uncharged[queue] += sign * (share % 1)
            self.uncharged_non_preemptible[queue] += 0 if job.preemptible else sign * (share % 1)
        self._replicas_of[job] += sign
        for queue in job.queue.path:
            if self._model.classes:
                self.in_class[queue, node.gpu_class] += sign * charge[GPU]
                for by_quota in (False, True)[: 2 - job.preemptible]:
                    self.exact_in_class[queue, node.gpu_class, by_quota] += sign * (charge[GPU] + share % 1)
            if queue.caps or queue is job.queue:
                self.of_user[queue, job.user, "running"] += sign * (self._replicas_of[job] == (sign > 0))
                for resource, amount in enumerate(charge):
                    self.of_user[queue, job.user, resource] += sign * amount
        self.pool[node] -= sign * (pool or 0)
        for device in gpus:
            self.devices[node][device] -= sign * share
            self.device_bytes[node, device] += sign * memory

    def options(self, job):
        """Those of the job's options that no reservation closes to it now."""
        options = [it for it in job.options if it[0].gpu_class == self.only_class] if self.only_class else job.options
        if classes := self.keeps_class.get(job):
            options = [it for it in options if {self._model.class_of(it[0])} == classes]
        if not self._has_reservations:
            return options
        return [option for option in options if not is_closed(self._model, job, option[0])]

    def fits(self, replica):
        node, footprint = replica.node, replica.footprint
        return self.has_amounts(node, footprint) and self.has_devices(node, footprint, replica.gpus)

    def has_amounts(self, node, footprint):
        free = self.free[node]
        for resource, amount in enumerate(footprint.charge):
            if amount > max(free[resource], 0) and (resource != CPU or footprint.pool is None):
                return False
        return (footprint.pool or 0) <= max(self.pool[node], 0)

    def has_devices(self, node, footprint, gpus):
        gpu, devices = footprint.charge[GPU], self.devices[node]
        return len(set(gpus)) == len(gpus) == -(-gpu // 1000) and all(
            devices[device] >= footprint.share
            and self.device_bytes[node, device] + footprint.memory <= node.device_memory
            for device in gpus
        )

    def exact_usage(self, queue, resource, by_quota):
        """What counts against its limit, or against its quota for non-preemptible jobs, without any rounding."""
        usage = (self.non_preemptible if by_quota else self.usage)[queue][resource]
        return usage + (
            (self.uncharged_non_preemptible if by_quota else self.uncharged)[queue] if resource == GPU else 0
        )

    def admits(self, job, node, footprint):
        for what, (queue, most) in job.queue.caps.items():
            more = not self._replicas_of[job] if what == "running" else footprint.charge[what]
            if more and self.of_user[queue, job.user, what] + more > most:
                return False
        gpus, name = exact_amounts(footprint)[GPU], node.gpu_class
        for queue in job.queue.path if gpus and name in self._model.classes else ():
            if self.exact_in_class[queue, name, False] + gpus > queue.class_limit[name]:
                return False
            if (
                not job.preemptible
                and self.exact_in_class[queue, name, True] + gpus > queue.class_non_preemptible[name]
            ):
                return False
        for resource, amount in enumerate(exact_amounts(footprint)):
            for queue in job.queue.path if amount else ():
                if self.exact_usage(queue, resource, False) + amount > queue.limit[resource]:
                    return False
                if not job.preemptible and self.exact_usage(queue, resource, True) + amount > queue.quota[resource]:
                    return False
        return True

    def device_choices(self, node, footprint):
        """GPUs that have the same amount left are interchangeable, so only one of them is offered."""
        gpu = footprint.charge[GPU]
        if 0 < gpu < 1000:
            by_left = {left: n for n, left in enumerate(self.devices[node]) if left >= footprint.share}
            return [(device,) for device in by_left.values()]
        idle = [device for device, left in enumerate(self.devices[node]) if left == 1000]
        return [tuple(idle[: gpu // 1000])] if len(idle) * 1000 >= gpu else []

    def can_place(self, jobs, accept=None, placed=(), first=0):
        """Whether one replica for each entry of `jobs` fits at once, in some way that `accept` returns true for.

        Replicas of one job are interchangeable, so each starts from the option, `first`, that the one before it took.
        """
        if not jobs:
            return accept is None or accept(placed)
        job, rest = jobs[0], jobs[1:]
        self.tries_left -= 1
        for index, (node, footprint) in enumerate(self.options(job)):
            if index < first or not self.has_amounts(node, footprint) or not self.admits(job, node, footprint):
                continue
            for gpus in self.device_choices(node, footprint):
                replica = Replica(job, None, node, gpus, footprint, 0, None)
                self.add(replica)
                found = self.can_place(rest, accept, (*placed, replica), index if rest[:1] == [job] else 0)
                self.remove(replica)
                if found or self.tries_left < 0:
                    return bool(found)
        return False

    def count(self, job, enough):
        """How many replicas fit on the nodes, up to `enough`. It ignores the limits and quotas of queues."""
        placed = []
        for node, footprint in self.options(job):
            while (
                len(placed) < enough
                and self.has_amounts(node, footprint)
                and (choices := self.device_choices(node, footprint))
            ):
                placed.append(Replica(job, None, node, choices[0], footprint, 0, None))
                self.add(placed[-1])
        for replica in placed:
            self.remove(replica)
        return len(placed)


def exact_amounts(footprint):
    gpu, *others = footprint.charge
    return gpu + footprint.share % 1, *others


def could_ever_run(model):
    empty = Occupancy(model, (), ignores_reservations=True)
    return {job for job in model.jobs if empty.count(job, job.minimum) == job.minimum}
