"""Random cluster files with time in them, and their replay under a referee."""

from collections import namedtuple
from functools import partial
from random import Random

from msgspec.structs import replace

from apportion.cluster import Cluster
from apportion.model import build
from apportion_engine import NEVER
from apportion_simulator.replay import replays
from tests.support.checker.judge import require
from tests.support.engine.clusters import cluster_of
from tests.support.timed.referee import Referee

MODES = ["disabled", "withinQuota", "strictPriority"]
MOST_MOMENTS = 5000

# `stop_delays` has the seconds that each job takes to exit. A fault is (second, kind, a number that picks its object).
Scenario = namedtuple("Scenario", "cluster stop_delays faults")


def eventful(seed):
    """A nearly full cluster, more jobs arriving, and in most cases slow exits, failures or nodes that come and go."""
    cluster, random = cluster_of(seed), Random(f"timed {seed}")
    pick, has = random.choice, {kind for kind in ("slow", "stuck", "failing", "faults") if random.random() < 0.5}
    cluster["shards"][0]["holdAfter"] = pick([0, 10, 60, 60])
    leaves = [job["queue"] for job in cluster["jobs"]]
    later = [
        pick(cluster["jobs"])
        | {"name": f"a{n}", "queue": pick(leaves), "running": [], "arrival": random.randint(1, 200)}
        for n in range(random.randint(1, 8))
    ]
    delays = [0, *[1, 10, 30, 45] * ("slow" in has), *[100, 400] * ("stuck" in has)]
    cluster["jobs"] += later
    for job in cluster["jobs"]:
        job["gracePeriod"] = pick([0, 30, 30, 120])
        if random.random() < 0.8:
            job["duration"] = pick([0, 5, 20, 60, 100, 100, 300, 700])
            if "failing" in has and random.random() < 0.3:
                job |= {"exitCode": 1, "retries": pick([0, 1, 3, 6])}
    kinds = ["lost", "lost", "silent", "cordoned", "ready", "ready", "process lost", "cancel", "finish first", "mode"]
    faults = [(random.randint(0, 200), pick(kinds), random.randrange(1000)) for _ in range(8 * ("faults" in has))]
    return Scenario(cluster, {job["name"]: pick(delays) for job in cluster["jobs"]}, faults)


def stream(seed):
    """Small jobs that keep a shard full, and one named `large`, within its quota, that needs much of it at once.

    Returns the scenario, and the second by which that job must have started. The stream goes on until then.
    """
    random = Random(f"stream {seed}")
    pick = random.choice
    nodes, size, longest, hold_after = pick([1, 2, 3]), pick([2, 4]), pick([20, 100, 600]), pick([0, 10, 60, 300])
    gpus, mode = nodes * size, pick(MODES)
    shard = {"name": "default", "inQuotaReclaim": mode, "placement": pick(["defrag", "binpack", "spread"])}
    shard |= {"holdAfter": hold_after, "minRuntime": pick([0, 0, longest])}
    queues = [{"name": "ours", "resources": {"gpu": {"quota": gpus, "limit": pick([gpus, "unlimited"])}}}]
    for n in range(pick([0, 1, 1, 2])):
        priority = pick([50, 100, 200] if mode == "disabled" else [50, 100])
        queues.append({"name": f"q{n}", "priority": priority, "resources": {"gpu": {"quota": pick([0, gpus, gpus])}}})
    protected, asks = pick([0, 0.5, 1]), pick([[1], [1, 1, 2], [0.5, 1]])

    def small(second):
        job = {"name": f"s{len(jobs)}", "queue": pick(queues)["name"], "arrival": second, "priority": pick([25, 50])}
        job |= {"resources": {"gpu": pick(asks)}, "preemptible": random.random() >= protected}
        return job | {"duration": random.randint(longest // 2, longest)}

    jobs = []
    while sum(job["resources"]["gpu"] for job in jobs) < gpus:
        jobs.append(small(0))
    second, crowd = random.randint(0, longest // 2), pick([1, 1.5])
    gang = pick(
        [{"replicas": pick([1, nodes]), "resources": {"gpu": size}}, {"replicas": gpus, "resources": {"gpu": 1}}]
    )
    jobs.append({"name": "large", "queue": "ours", "arrival": second, "preemptible": pick([True, False]), **gang})
    # Older jobs start and end, a short hold may lapse, the work of that time ends, and so does what overtakes it then.
    deadline = second + hold_after + 5 * (longest + 30)
    while second < deadline:
        second += random.expovariate(crowd * gpus / (0.75 * longest))
        jobs.append(small(f"{round(1000 * second)}ms"))
    cluster = {"shards": [shard], "queues": queues, "jobs": jobs}
    cluster["nodes"] = [{"name": f"n{n}", "resources": {"gpu": size}} for n in range(nodes)]
    return Scenario(cluster, {job["name"]: pick([0, 30]) for job in jobs}, []), deadline


class Match:
    """A scenario being replayed."""

    def __init__(self, scenario):
        self.cluster, delays = scenario.cluster, scenario.stop_delays
        self.replay = replays(build(Cluster, **self.cluster), lambda it: 1000 * delays.get(it.job.name, 0))["default"]
        self.referee = Referee(self.cluster, self.replay.state, lambda: self.replay.now_ms)
        for second, kind, number in scenario.faults:
            self.replay.at(1000 * second, partial(self._inject, kind, number))

    def moments(self):
        state = self.replay.state
        for count, now_ms in enumerate(self.replay.moments(self.referee, NEVER)):
            require(count < MOST_MOMENTS, "loop", "the replay does not end")
            names = state.columns.names
            self.referee.at_rest({q.name: dict(zip(names, q.allocated, strict=True)) for q in state.tree.top_down})
            yield now_ms

    def play(self):
        for _ in self.moments():
            pass
        return self

    def _inject(self, kind, number):
        replay, state = self.replay, self.replay.state

        def one_of(things):
            return list(things)[number % len(things) :][:1] if things else []

        self.referee.counts[f"fault: {kind}"] += 1
        if kind == "mode":
            self._edit("shards", "default", inQuotaReclaim=MODES[number % 3])
            replay.configure(replace(state.settings, in_quota_reclaim=MODES[number % 3]))
        elif kind == "cancel":
            for job in one_of(state.jobs.values()):
                replay.cancel(job)
        elif kind == "process lost":
            for allocation in one_of([each for each in state.allocations.values() if not each.is_nominated]):
                replay.lost(allocation, "its agent lost it")
        elif kind == "finish first":
            self.referee.excuse()
            for allocation in one_of([each for each in state.allocations.values() if each.stop]):
                replay.exited(allocation, 0, was_told=False)
        else:
            for node in one_of(state.nodes.values()):
                self._set_node(node, kind)

    def _set_node(self, node, presence):
        self.referee.excuse()
        self._edit("nodes", node.name, cordoned=presence != "ready")
        if presence == "lost":
            self.referee.evacuating = node.name
            self.replay.lose_node(node, f"node {node.name} is lost")
            self.referee.evacuating = None
        self.replay.set_node(replace(node.spec, state=presence))

    def _edit(self, section, name, **fields):
        edited = [each | fields if each["name"] == name else each for each in self.cluster[section]]
        self.cluster = self.cluster | {section: edited}
        self.referee.reconfigure(self.cluster)
