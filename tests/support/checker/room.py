"""What some replicas leave of the nodes and of the queues' bounds, and every way to seat more of them."""

from collections import defaultdict

from tests.support.checker.world import CPU, GPU, NOTHING, Replica


class Room:
    def __init__(self, world, replicas):
        nodes = world.nodes.values()
        self.free = {node: list(node.dedicated) for node in nodes}
        self.pool = {node: node.pool_cores * node.overcommit for node in nodes}
        self.devices = {node: [1000] * (node.size[GPU] // 1000) for node in nodes}
        self.device_bytes = defaultdict(int)
        self.held = {queue: list(NOTHING) for queue in world.queues.values()}
        self.protected = {queue: list(NOTHING) for queue in world.queues.values()}
        for replica in replicas:
            self.enter(replica)

    def enter(self, replica, sign=1):
        job, _, node, gpus, (charge, pool, memory), _, _ = replica
        for resource, asked in enumerate(charge):
            if asked:
                if resource != CPU or pool is None:
                    self.free[node][resource] -= sign * asked
                for queue in job.queue.path:
                    self.held[queue][resource] += sign * asked
                    if not job.preemptible:
                        self.protected[queue][resource] += sign * asked
        self.pool[node] -= sign * (pool or 0)
        for device in gpus:
            self.devices[node][device] -= sign * min(charge[GPU], 1000)
            self.device_bytes[node, device] += sign * memory

    def has_amounts(self, node, cost):
        free = self.free[node]
        for resource, asked in enumerate(cost.charge):
            if asked > max(free[resource], 0) and (resource != CPU or cost.pool is None):
                return False
        return (cost.pool or 0) <= self.pool[node]

    def has_devices(self, node, cost, gpus):
        gpu, devices = cost.charge[GPU], self.devices[node]
        return len(set(gpus)) == len(gpus) == -(-gpu // 1000) and all(
            devices[device] >= min(gpu, 1000) and self.device_bytes[node, device] + cost.memory <= node.device_memory
            for device in gpus
        )

    def admits(self, job, charge):
        for resource, asked in enumerate(charge):
            for queue in job.queue.path if asked else ():
                if self.held[queue][resource] + asked > queue.limit[resource]:
                    return False
                if not job.preemptible and self.protected[queue][resource] + asked > queue.quota[resource]:
                    return False
        return True

    def device_choices(self, node, cost):
        """Devices with as much left are alike, so one of each is enough."""
        gpu = cost.charge[GPU]
        if 0 < gpu < 1000:
            return [
                (device,) for device in {left: n for n, left in enumerate(self.devices[node]) if left >= gpu}.values()
            ]
        idle = [device for device, left in enumerate(self.devices[node]) if left == 1000]
        return [tuple(idle[: gpu // 1000])] if len(idle) * 1000 >= gpu else []

    def can_seat(self, jobs, accept=None, bounded=True, seated=(), first=0):
        """Whether one replica for each entry of `jobs` fits at once, in some way that `accept` takes."""
        if not jobs:
            return accept is None or accept(seated)
        job, rest = jobs[0], jobs[1:]
        for index, (node, cost) in enumerate(job.options):
            if index < first or not self.has_amounts(node, cost) or (bounded and not self.admits(job, cost.charge)):
                continue
            for gpus in self.device_choices(node, cost):
                replica = Replica(job, None, node, gpus, cost, 0, None)
                self.enter(replica)
                found = self.can_seat(rest, accept, bounded, (*seated, replica), index if rest[:1] == [job] else 0)
                self.enter(replica, -1)
                if found:
                    return True
        return False

    def count(self, job, most):
        """How many replicas the nodes have room for, whatever the queues' bounds."""
        seated = []
        for node, cost in job.options:
            while len(seated) < most and self.has_amounts(node, cost) and (choices := self.device_choices(node, cost)):
                seated.append(Replica(job, None, node, choices[0], cost, 0, None))
                self.enter(seated[-1])
        for replica in seated:
            self.enter(replica, -1)
        return len(seated)


def could_ever_run(world):
    empty = Room(world, ())
    return {job for job in world.jobs if empty.count(job, job.minimum) == job.minimum}
