"""Seeded clusters for the busy benchmarks, as the entries of a cluster file. Every node has 8 GPUs."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count, islice, takewhile
from random import Random
from typing import Any, NamedTuple

from apportion.amounts import MILLI

Entry = dict[str, Any]
File = dict[str, list[Entry]]

GPUS_PER_NODE = 8
ONLY_QUEUE = "all"
_CORES, _MIB, _GIB, _NODE_KIB = 96, 1 << 10, 1 << 20, 1 << 30  # Memory is counted in KiB.
_CLASSES = "h100", "a100", "a100"
_NODES_PER_RACK, _TEAMS_PER_DEPARTMENT = 20, 10
_FEWEST_NODES, _FEWEST_QUEUES = 8, 4

# How many jobs in a thousand have each number of replicas, and each number of GPUs for a replica.
_MIX: dict[int, dict[float, int]] = {
    1: {0.25: 100, 0.5: 150, 1: 380, 2: 130, 4: 90, 8: 50},
    2: {8: 15},
    4: {1: 30, 2: 20, 4: 15, 8: 12},
    8: {8: 6},
    16: {8: 2},
}
_JOB_SIZES = {(replicas, gpus): weight for replicas, by_gpus in _MIX.items() for gpus, weight in by_gpus.items()}
_MEAN_GPUS = sum(math.prod(size) * weight for size, weight in _JOB_SIZES.items()) / sum(_JOB_SIZES.values())
_CORES_PER_GPU, _GIB_PER_GPU = (4, 8, 12), (32, 64, 120)
_PRIORITIES = 25, 50, 50, 50, 75
_ELASTIC, _NOT_PREEMPTIBLE, _WITH_REQUIRE, _WITH_PERCENTAGE = 0.25, 0.15, 0.2, 0.1
_MEAN_DURATION_S = 3600
_NODES_TRIED_PER_REPLICA, _FULL_AFTER_REFUSALS = 20, 200


class Size(NamedTuple):
    """A percentage of the full size. The least numbers of nodes and queues leave something to compete for."""

    percent: int

    def of(self, full: int) -> int:
        return max(full * self.percent // 100, 1)

    def nodes(self, full: int = 2000) -> int:
        return max(self.of(full), _FEWEST_NODES)

    def queues(self, full: int = 500) -> int:
        return max(self.of(full), _FEWEST_QUEUES)


def node(number: int, *, unlike: bool) -> Entry:
    """Each has a label of its own. Unlike nodes also differ in their memory, as real machines of one model do."""
    name, rack = f"node-{number}", f"rack-{number // _NODES_PER_RACK}"
    return {
        "name": name,
        "labels": {"class": _CLASSES[number % len(_CLASSES)], "rack": rack, "host": name},
        "resources": {"gpu": GPUS_PER_NODE, "cpu": _CORES, "memory": f"{_node_kib(number, unlike)}Ki", "disk": "1Ti"},
    }


def gpu_queue(name: str, quota: int) -> Entry:
    return {"name": name, "resources": {"gpu": {"quota": quota}}}


def one_queue(nodes: int, jobs: list[Entry]) -> File:
    """Unlike nodes. With one queue and one priority, no job may evict another."""
    return {
        "queues": [gpu_queue(ONLY_QUEUE, nodes * GPUS_PER_NODE)],
        "nodes": [node(number, unlike=True) for number in range(nodes)],
        "jobs": jobs,
    }


def on_every_gpu(nodes: int) -> list[Entry]:
    """A running job for each GPU. They leave CPU and memory free."""
    return [
        _one_gpu(f"running-{number}-{device}", "64Gi") | {"running": [{"node": f"node-{number}", "gpus": [device]}]}
        for number in range(nodes)
        for device in range(GPUS_PER_NODE)
    ]


def distinct_shapes(jobs: int, seed: int) -> list[Entry]:
    """Jobs with commands, no two of which ask for the same memory. Any eight fit one node."""
    amounts = Random(seed).sample(range(4 * _GIB, 120 * _GIB), jobs)
    return [_one_gpu(f"job-{number}", f"{kib}Ki") | {"command": ["true"]} for number, kib in enumerate(amounts)]


def percentage_shapes(jobs: int, seed: int) -> list[Entry]:
    """Jobs that ask for 1% to 12% of a node's memory. Any eight fit one node."""
    random = Random(seed)
    return [_one_gpu(f"job-{number}", f"{random.randint(1, 12)}%") for number in range(jobs)]


def _one_gpu(name: str, memory: str) -> Entry:
    return {"name": name, "queue": ONLY_QUEUE, "resources": {"gpu": 1, "cpu": 4, "memory": memory}}


def _node_kib(number: int, unlike: bool) -> int:
    return _NODE_KIB - number * _MIB * unlike


class _Draw(NamedTuple):
    """A job, and what each of its replicas needs. It asks for memory either in KiB or as a percentage."""

    entry: Entry
    gpus: float
    millicores: int
    kib: int
    percent: int

    @property
    def share(self) -> int:
        """The thousandths that it takes of each of its GPUs."""
        return round(min(self.gpus, 1) * MILLI)


@dataclass
class _Host:
    """What is still free on a node."""

    entry: Entry
    total_kib: int
    kib: int
    millicores: int
    shares: list[int]

    def devices_for(self, job: _Draw) -> list[int]:
        """The fullest GPUs that a replica fits, or none if it cannot run here."""
        wanted, labels = math.ceil(job.gpus), self.entry["labels"]
        if job.millicores > self.millicores or self._kib_of(job) > self.kib:
            return []
        if any(labels[key] != value for key, value in job.entry.get("require", {}).items()):
            return []
        usable = [device for device, free in enumerate(self.shares) if free >= job.share]
        return sorted(sorted(usable, key=self.shares.__getitem__)[:wanted]) if len(usable) >= wanted else []

    def start(self, job: _Draw, devices: list[int]) -> None:
        self.millicores -= job.millicores
        self.kib -= self._kib_of(job)
        for device in devices:
            self.shares[device] -= job.share

    def _kib_of(self, job: _Draw) -> int:
        return job.kib + math.ceil(self.total_kib * job.percent / 100)


class BusyCluster:
    """A cluster that has been full for a long time, and the jobs that keep coming to it.

    The teams have equal quotas, which add up to all the GPUs but `unassigned_gpus`. Their demand is far from equal, so
    many have borrowed. If it is `varied`, the nodes are unlike, some jobs ask for a percentage of memory, and nearly
    all the others for an amount of their own.
    """

    def __init__(self, nodes: int, teams: int, seed: int, *, varied: bool = False, unassigned_gpus: int = 0) -> None:
        self._random, self._varied, self._numbers = Random(seed), varied, count()
        self._quota = (nodes * GPUS_PER_NODE - unassigned_gpus) // teams
        self._teams = [f"team-{number}" for number in range(teams)]
        self._demand = list(accumulate(self._random.lognormvariate(0, 1) for _ in self._teams))
        self.nodes = [node(number, unlike=varied) for number in range(nodes)]
        self.queues = list(self._tree())
        self.running = list(self._fill())

    def file(self, waiting: int, arrivals_for_s: float = 0) -> File:
        backlog = self.waiting(waiting)
        coming = takewhile(lambda arrival: arrival[0] < arrivals_for_s, self.arrivals())
        jobs = [*self.running, *backlog, *(job | {"arrival": round(at_s, 3)} for at_s, job in coming)]
        return {"queues": self.queues, "nodes": self.nodes, "jobs": jobs}

    def waiting(self, jobs: int) -> list[Entry]:
        return [self._draw().entry for _ in range(jobs)]

    def arrivals(self) -> Iterator[tuple[float, Entry]]:
        """Jobs without end, each with its time in seconds. They bring as much work as the full cluster finishes."""
        at_s, per_s = 0.0, len(self.nodes) * GPUS_PER_NODE / _MEAN_GPUS / _MEAN_DURATION_S
        while True:
            at_s += self._random.expovariate(per_s)
            yield at_s, self._draw().entry

    def _tree(self) -> Iterator[Entry]:
        teams = iter(self._teams)
        for number in range(math.ceil(len(self._teams) / _TEAMS_PER_DEPARTMENT)):
            department, members = f"department-{number}", list(islice(teams, _TEAMS_PER_DEPARTMENT))
            yield gpu_queue(department, self._quota * len(members))
            yield from (gpu_queue(team, self._quota) | {"parent": department} for team in members)

    def _seconds(self) -> int:
        return math.ceil(self._random.expovariate(1 / _MEAN_DURATION_S))

    def _draw(self) -> _Draw:
        random, percent = self._random, 0
        ((replicas, gpus),) = random.choices(list(_JOB_SIZES), list(_JOB_SIZES.values()))
        millicores = round(gpus * random.choice(_CORES_PER_GPU) * MILLI)
        kib = round(gpus * random.choice(_GIB_PER_GPU) * _GIB)
        if self._varied and random.random() < _WITH_PERCENTAGE:
            kib, percent = 0, max(100 * kib // _NODE_KIB, 1)
        elif self._varied:
            kib -= random.randrange(kib // 8)
        entry: Entry = {
            "name": f"job-{next(self._numbers)}",
            "queue": random.choices(self._teams, cum_weights=self._demand)[0],
            "priority": random.choice(_PRIORITIES),
            "preemptible": random.random() >= _NOT_PREEMPTIBLE,
            "replicas": replicas,
            "resources": {"gpu": gpus, "cpu": f"{millicores}m", "memory": f"{percent}%" if percent else f"{kib}Ki"},
            "duration": self._seconds(),
        }
        if replicas > 1 and random.random() < _ELASTIC:
            entry["minReplicas"] = replicas // 2
        if random.random() < _WITH_REQUIRE:
            entry["require"] = {"class": random.choice(sorted(set(_CLASSES)))}
        return _Draw(entry, gpus, millicores, kib, percent)

    def _fill(self) -> Iterator[Entry]:
        """Start jobs on random nodes, which scatters each team and each gang, until a long run of them is refused."""
        sizes = (_node_kib(number, self._varied) for number in count())
        hosts = [
            _Host(entry, kib, kib, _CORES * MILLI, [MILLI] * GPUS_PER_NODE)
            for entry, kib in zip(self.nodes, sizes, strict=False)
        ]
        not_preemptible, refusals = Counter[str](), 0
        while hosts and refusals < _FULL_AFTER_REFUSALS:
            job = self._draw()
            team, replicas = job.entry["queue"], job.entry["replicas"]
            protected = 0 if job.entry["preemptible"] else round(job.gpus * replicas * MILLI)
            tried = self._random.sample(hosts, min(_NODES_TRIED_PER_REPLICA * replicas, len(hosts)))
            found = list(islice(((host, gpus) for host in tried if (gpus := host.devices_for(job))), replicas))
            if len(found) < replicas or not_preemptible[team] + protected > self._quota * MILLI:
                refusals += 1
                continue
            not_preemptible[team] += protected
            refusals, age = 0, self._seconds()
            for host, gpus in found:
                host.start(job, gpus)
                if not any(host.shares):
                    hosts = [each for each in hosts if each is not host]
            running = [{"node": host.entry["name"], "gpus": gpus, "age": age} for host, gpus in found]
            yield job.entry | {"running": running, "duration": age + job.entry["duration"]}


def resubmitted(job: Entry) -> Entry:
    """A running job as a new one, for a live cluster. It has only the rest of its duration to run."""
    new = {key: value for key, value in job.items() if key != "running"}
    return new | {"duration": job["duration"] - job["running"][0]["age"]} if "duration" in job else new
