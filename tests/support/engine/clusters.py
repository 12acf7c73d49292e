"""Random cluster files. Most are nearly full and have pending jobs, so that the scheduler has victims to look for.

A small cluster has up to 4 nodes, which the checker can search exhaustively. A large one is as large as it is asked to
be. Only seeds depend on the order of the draws, so add a field wherever it fits, and freeze a regression as a file.
`time_fields.py` adds the fields that concern time.
"""

from math import inf
from random import Random

from tests.support.checker.occupancy import Occupancy
from tests.support.checker.shard_model import ShardModel

MIB, GIB = 1 << 20, 1 << 30
_GPUS_OF_RUNNING = [0, 1, 1, 1, 1, 1, 2, 2, 4]
_GPUS_OF_PENDING = [0, 1, 1, 1, 2, 2, 2, 2, 4]
# Jobs that no generated cluster could ever run.
JOBS_THAT_NEVER_FIT = [
    {"resources": {"gpu": 16}},
    {"resources": {"gpu": 1}, "replicas": 64},
    {"resources": {"gpu": 0.3, "cpu": 1}, "replicas": 500, "minReplicas": 400},
    {"resources": {"gpu": 1, "memory": 4096 * GIB}},
    {"resources": {"gpuMemory": 500 * GIB}},
    {"resources": {"gpu": 2}, "require": {"class": ["none"]}},
]


def cluster_of(seed):
    return small_cluster(Random(seed))


def small_cluster(random):
    return _Generator(random).small_cluster()


def cluster_of_uneven_shares(random):
    """Most jobs ask for GPU memory, in sizes that fill a GPU exactly and are no whole thousandths of it."""
    return _UnevenShares(random).small_cluster()


def large_cluster(random, nodes, pending):
    """Unlike nodes with about 4 GPUs each, filled with running jobs, and `pending` jobs of nearly as many keys."""
    return _Generator(random).large_cluster(nodes, pending)


def without_ages(cluster):
    """Stopping a replica then loses nothing, so chains of moves are tried on more allocations."""
    for replica in (each for job in cluster["jobs"] for each in job.get("running", ())):
        replica.pop("age", None)
    return cluster


class _Generator:
    """Each cluster has only some of the features, since one that had them all would seldom stress any."""

    def __init__(self, random):
        self.random, self.pick = random, random.choice
        features = "fractions gangs relative pools labels limits cpu ages protected cordons custom oversold"
        self.has = {feature for feature in features.split() if self.chance(0.35)}

    def chance(self, probability, feature=None):
        return (feature is None or feature in self.has) and self.random.random() < probability

    def shard(self):
        return {
            "name": "default",
            "inQuotaReclaim": self.pick(["disabled", "withinQuota", "strictPriority"]),
            "placement": self.pick(["binpack", "binpack", "defrag", "spread"]),
            "minRuntime": 60 if self.chance(0.4, "ages") else 0,
        }

    def small_cluster(self):
        shard = self.shard()
        nodes = [self.node(f"n{n}") for n in range(0 if self.chance(0.005) else self.pick([1, 2, 2, 3, 3, 4]))]
        queues = self.queues(sum(node["resources"]["gpu"] for node in nodes))
        leaves = _leaves(queues)
        cluster = {"shards": [shard], "queues": queues, "nodes": nodes, "jobs": []}
        model = ShardModel(cluster)
        occupancy, owners = Occupancy(model, ()), [*leaves, *[self.pick(leaves)] * 3]
        count = self.random.randint(1 + len(nodes), 3 + 2 * len(nodes))
        jobs = [self.job(f"r{n}", self.pick(owners), _GPUS_OF_RUNNING) for n in range(count)]
        jobs = [job for job in jobs if self.start(model, occupancy, job) or self.chance(0.15)]
        jobs += [self.job(f"w{n}", self.pick(leaves), _GPUS_OF_PENDING) for n in range(self.random.randint(1, 3))]
        if self.chance(0.1):
            jobs.append({"name": "never", "queue": self.pick(leaves), **self.pick(JOBS_THAT_NEVER_FIT)})
        self.random.shuffle(jobs)
        return cluster | {"jobs": jobs}

    def large_cluster(self, node_count, pending):
        nodes, queues = [self.node(f"n{n}") for n in range(node_count)], []
        gpus = sum(node["resources"]["gpu"] for node in nodes)
        while len(leaves := _leaves(queues)) < 3:
            queues = self.queues(gpus)
        cluster = {"shards": [self.shard()], "queues": queues, "nodes": nodes, "jobs": []}
        model = ShardModel(cluster)
        occupancy, owners = Occupancy(model, ()), [*leaves, *[self.pick(leaves)] * 3]
        jobs = [self.job(f"r{n}", self.pick(owners), _GPUS_OF_RUNNING) for n in range(3 * gpus // 2)]
        jobs = [job for job in jobs if self.start(model, occupancy, job)]
        for n in range(pending):
            jobs.append(job := self.job(f"w{n}", self.pick(leaves), _GPUS_OF_PENDING[1:]))
            job["resources"].setdefault("memory", (1 + n) * MIB)  # This gives it a scheduling key of its own.
        self.random.shuffle(jobs)
        return cluster | {"jobs": jobs}

    def node(self, name):
        gpus = self.pick([0, 1, 2, 2, 2, 4, 4, 4, 4, 8])
        resources = {"gpu": gpus, "cpu": self.pick([8, 16, 32]), "memory": self.pick([32, 64]) * GIB}
        node = {"name": name, "resources": resources, "gpuMemory": self.pick([16, 40]) * GIB}
        if self.chance(0.6, "custom"):
            resources["fpga"] = self.pick([1, 2])
        if self.chance(0.6, "pools"):
            node["sharedCpu"] = {"cores": self.pick([4, 8]), "overcommit": self.pick([1, 2, 3])}
        if "labels" in self.has:
            node["labels"] = {"class": self.pick("ab")}
        return node | {"cordoned": self.chance(0.25, "cordons")}

    def queues(self, gpus):
        queues, nested, priorities = [], self.chance(0.4), self.pick([[100], [50, 100], [50, 100, 200]])
        quotas = [0, 0.5, 1, 2, gpus // 3, gpus // 2, gpus // 2, gpus]
        if "oversold" in self.has:
            priorities, quotas = [25, 50, 100, 200], [0, 1, gpus // 2, gpus // 2, gpus, gpus, gpus]
        for n in range(self.random.randint(3, 7) if nested else self.pick([1, 2, 2, 3, 3, 4])):
            queue = {"name": f"q{n}", "priority": self.pick(priorities), "resources": {}}
            if nested and n and self.chance(0.65):
                queue["parent"] = self.pick(queues)["name"]
            if self.chance(0.95):
                queue["resources"]["gpu"] = self.terms(quotas)
            if self.chance(0.5, "cpu"):
                queue["resources"]["cpu"] = self.terms([0, 4, 8, 16, 64])
            if self.chance(0.2, "relative"):
                queue["resources"]["memory"] = self.terms([0, 16 * GIB, 64 * GIB])
            if self.chance(0.3, "ages"):
                queue["minRuntime"] = self.pick([0, 60, 600])
            queues.append(queue)
        return queues

    def terms(self, amounts):
        terms = {"quota": self.pick(amounts), "weight": self.pick([0, 1, 1, 1, 2, 5])}
        if self.chance(0.25):
            terms["floor"] = min(self.pick(amounts), terms["quota"])
        if self.chance(0.1):
            terms["quota"] = self.pick(["unlimited", "25%", "50%"])
        if self.chance(0.5, "limits"):
            terms["limit"] = self.pick([*amounts[2:], "75%"])
        return terms

    def job(self, name, queue, gpus):
        request = {"gpu": self.pick(gpus)}
        job = {"name": name, "queue": queue, "priority": self.pick([25, 50, 50, 75]), "resources": request}
        if self.chance(0.5, "fractions"):
            request["gpu"] = self.pick([0.25, 0.3, 0.5, 0.5, 0.7])
        if self.chance(0.9, "cpu") or self.chance(0.7, "pools") or not request["gpu"]:
            request["cpu"] = self.pick([0.5, 1, 2, 4, 4, 8])
        if self.chance(0.2, "relative"):
            request[self.pick(["gpu", "cpu", "memory"])] = self.pick(["10%", "25%", "50%", "100%"])
        elif self.chance(0.25, "relative"):
            request |= {"gpu": 0, "gpuMemory": self.pick([5, 8, 10, 20]) * GIB}
        elif self.chance(0.15):
            request["memory"] = self.pick([8, 16, 32]) * GIB
        if self.chance(0.2, "custom"):
            request["fpga"] = 1
        if self.chance(0.5, "gangs") or self.chance(0.1):
            job["replicas"] = self.pick([2, 2, 3, 4])
            job["minReplicas"] = self.pick([1, 2, job["replicas"]])
        if self.chance(0.6, "pools"):
            job["cpuMode"] = "shared"
        if self.chance(0.3, "labels"):
            job[self.pick(["require", "prefer"])] = {"class": [self.pick("ab")]}
        return job | {"preemptible": not self.chance(0.3, "protected")}

    def start(self, model, occupancy, spec):
        """Start some of the job wherever it fits. Now and then that is only part of a gang, or exceeds a limit."""
        job, started, bounded = model.add_job(spec), [], self.chance(0.9)
        for number in range(self.pick([job.minimum, job.replicas, job.replicas])):
            places = [
                (node, gpus, footprint)
                for node in model.nodes.values()
                for footprint in job.footprints_on(node)
                if job.matches(node)
                and occupancy.has_amounts(node, footprint)
                and (not bounded or occupancy.admits(job, node, footprint))
                for gpus in occupancy.device_choices(node, footprint)
            ]
            if places:
                started.append(model.replica(job, number, *self.pick(places)))
                occupancy.add(started[-1])
        if len(started) < job.minimum and self.chance(0.9):
            while started:
                occupancy.remove(started.pop())
        spec["running"] = [
            running_entry(each._replace(since=-inf))
            | ({"age": self.pick([10, 60, 3600])} if self.chance(0.6, "ages") else {})
            for each in started
        ]
        return bool(started)


class _UnevenShares(_Generator):
    def node(self, name):
        return super().node(name) | {"gpuMemory": self.pick([24, 24, 48, 56]) * GIB}

    def job(self, name, queue, gpus):
        job = super().job(name, queue, gpus)
        if self.chance(0.7):
            job["resources"] |= {"gpu": 0, "gpuMemory": self.pick([4, 8, 8, 16, 16]) * GIB + self.chance(0.1)}
        return job


def _leaves(queues):
    return [q["name"] for q in queues if all(other.get("parent") != q["name"] for other in queues)]


def running_entry(replica):
    """The replica as an entry of a job's `running`."""
    mode = "dedicated" if replica.footprint.pool is None else "shared"
    age = {} if replica.since == -inf else {"age": -replica.since}
    return {"node": replica.node.name, "gpus": list(replica.gpus), "cpuMode": mode} | age
