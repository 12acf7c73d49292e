"""Random timelines: cluster files with arrivals and durations, and what a file cannot say about them."""

from typing import NamedTuple

from tests.support.engine.pipelines import with_a_second_shard, with_pipelines
from tests.support.engine.time_fields import with_settings
from tests.support.timed.edits import EDITS

MODES = ["disabled", "withinQuota", "strictPriority"]
LIMITS = {"exact": [1], "generous": [1, 1.5, 3], "mixed": [1, 1, 2, 0.5, None, None], "absent": [None]}
"""For each kind of timeline, the time limits of its jobs, as multiples of their durations."""

_BATCH_FEATURES = "priorities protected limits fractions cpu elastic failing"


class Timeline(NamedTuple):
    cluster: dict

    stop_delays: dict
    """By job, the seconds that a replica takes to exit once it is told to. The default is 0."""

    faults: list
    """Each is (second, kind, number). The number picks the job, allocation, node or mode that it applies to."""

    @classmethod
    def from_documents(cls, cluster, rest=None):
        rest = rest or {}
        return cls(cluster, rest.get("stopDelays", {}), rest.get("faults", []))

    def as_documents(self):
        return [self.cluster, {"stopDelays": self.stop_delays, "faults": self.faults}]


def eventful(cluster, random):
    """The cluster with more jobs arriving, and in most cases slow exits, failures or nodes that come and go."""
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
    return Timeline(cluster, {job["name"]: pick(delays) for job in cluster["jobs"]}, faults)


def with_times(timeline, random):
    """An eventful timeline with the fields that concern time. A replica without an age has no known end."""
    pick, cluster = random.choice, timeline.cluster
    for job in cluster["jobs"]:
        for replica in job.get("running", ()) if random.random() < 0.7 else ():
            replica["age"] = pick([0, 10, 60])
    _limit(cluster["jobs"], random, pick(list(LIMITS)))
    return timeline._replace(cluster=with_settings(cluster, random, span_s=600))


def with_pipelines_and_edits(timeline, random, span_s):
    """`span_s` is about how long the timeline has work."""
    cluster, kinds = timeline.cluster, [*EDITS, "resume", "finish early", "process lost", "lost", "ready"]
    with_pipelines(with_a_second_shard(cluster, random) if random.random() < 0.4 else cluster, random)
    count = random.choice([0, 6, 12, 20])
    edits = [(random.randint(0, span_s), random.choice(kinds), random.randrange(1000)) for _ in range(count)]
    back = [(second + span_s // 10, "ready", number) for second, kind, number in edits if kind == "lost"]
    return timeline._replace(faults=[*timeline.faults, *edits, *back])


def batch(random, limits=None):
    """Hours of work for a few nodes, so that large jobs wait and the others are backfilled. Victims stop in time."""
    pick, size = random.choice, random.choice([2, 4, 4, 8])
    nodes = [{"name": f"n{n}", "resources": {"gpu": size, "cpu": 16}} for n in range(pick([1, 2, 2, 3, 4]))]
    gpus, has = size * len(nodes), {it for it in _BATCH_FEATURES.split() if random.random() < 0.3}

    def either(usual, feature, others):
        return pick([usual, *others]) if feature in has else usual

    shard = {"name": "default", "holdAfter": pick([0, 0, 60, 600]), "placement": pick(["defrag", "binpack", "spread"])}
    shard |= {"inQuotaReclaim": either("disabled", "priorities", MODES), "minRuntime": either(0, "protected", [300])}
    queues = []
    for n in range(pick([1, 1, 2, 2, 3])):
        bounds = {"quota": pick([0, gpus // 2, gpus, gpus]), "limit": either("unlimited", "limits", [size, gpus - 1])}
        queues.append({"name": f"q{n}", "priority": either(100, "priorities", [50]), "resources": {"gpu": bounds}})
    leaves, jobs, last_arrival = [queue["name"] for queue in queues], [], pick([0, 600, 7200])
    if "limits" in has and queues[1:]:
        top = {"name": "top", "resources": {"gpu": {"quota": gpus // 2, "limit": pick([size, gpus - 1])}}}
        queues = [top, *(queue | {"parent": "top"} for queue in queues[:2]), *queues[2:]]
    for n in range(random.randint(5, 16)):
        gpu, replicas = pick([(either(1, "fractions", [0.5]), 1)] * 3 + [(2, 1), (size, 1), (size, len(nodes)), (1, 3)])
        job = {"name": f"j{n}", "queue": pick(leaves), "resources": {"gpu": gpu, "cpu": either(1, "cpu", [4, 8])}}
        job |= {"replicas": replicas, "minReplicas": either(replicas, "elastic", [1])}
        job |= {"priority": either(50, "priorities", [25, 75]), "preemptible": either(True, "protected", [False])}
        job |= {"arrival": random.randint(0, last_arrival), "gracePeriod": pick([0, 30, 30, 120])}
        job["duration"] = pick([30, 300, 900, 1800, 3600, 7200]) + random.randint(0, 60)
        if "failing" in has and not limits and random.random() < 0.25:
            job |= {"duration": pick([5, 100, 700]), "exitCode": 1, "retries": 6, "priority": 75}
        jobs.append(job)
    has_borrowers = not limits and pick([True, False])
    _limit(jobs, random, limits or ("generous" if has_borrowers else pick(list(LIMITS))))
    jobs += _borrowers(random, leaves, size, len(nodes)) if has_borrowers else ()
    cluster = with_settings({"shards": [shard], "queues": queues, "nodes": nodes, "jobs": jobs}, random, span_s=14_400)
    return Timeline(cluster, {job["name"]: pick([0, job["gracePeriod"]]) for job in jobs}, [])


def long_jobs(random):
    """A few jobs that each run for longer than past usage takes to shift the shares, and do not all fit at once."""
    pick, hour = random.choice, 3600
    queues = [
        {"name": name, "resources": {"gpu": {"quota": pick([0, 0, 1]), "weight": pick([1, 3])}}} for name in "abc"
    ]
    jobs = [
        {
            "name": f"j{n}",
            "queue": "abc"[n % 3],
            "resources": {"gpu": pick([1, 2, 2])},
            "duration": pick([10, 30]) * hour,
        }
        for n in range(random.randint(2, 4))
    ]
    for job in jobs:
        job |= {"checkpointEvery": pick([1, 6]) * hour} if random.random() < 0.25 else {}
    _limit(jobs, random, pick(["exact", "absent"]))
    shard = {"name": "default", "usageHalfLife": pick([6, 24]) * hour}
    nodes = [{"name": "n0", "resources": {"gpu": pick([2, 3])}}]
    return Timeline({"shards": [shard], "queues": queues, "nodes": nodes, "jobs": jobs}, {}, [])


def _borrowers(random, leaves, size, nodes):
    """A job that soon needs whole nodes, and small ones without limits that come while those are held."""
    wide = {"name": "wide", "resources": {"gpu": size}, "replicas": random.choice([1, nodes]), "arrival": 1}
    jobs = [{"name": "first", "resources": {"gpu": 1}, "timeLimit": 3600, "preemptible": False}, wide]
    for n in range(random.randint(1, 4)):
        small = {"resources": {"gpu": 1}, "replicas": random.choice([1, 1, 2]), "arrival": random.randint(100, 3000)}
        jobs.append({"name": f"b{n}", **small, "minReplicas": random.choice([1, small["replicas"]])})
    rest = ({"gracePeriod": random.choice([0, 120]), "duration": random.choice([900, 3600])} for _ in jobs)
    return [job | more | {"queue": random.choice([leaves[0], *leaves])} for job, more in zip(jobs, rest, strict=True)]


def _limit(jobs, random, limits):
    for job in jobs:
        if (factor := random.choice(LIMITS[limits])) and job.get("duration"):
            job["timeLimit"] = -(-job["duration"] * factor // 1)


def stream(random, order="submitted", has_limits=False):
    """Small jobs that keep a shard full, and one named `large`, within its quota, that needs much of it at once.

    Returns the timeline, and the second by which that job must have started. The stream goes on until then.
    """
    pick = random.choice
    nodes, size, longest, hold_after = pick([1, 2, 3]), pick([2, 4]), pick([20, 100, 600]), pick([0, 10, 60, 300])
    gpus, mode = nodes * size, pick(MODES)
    shard = {"name": "default", "inQuotaReclaim": mode, "placement": pick(["defrag", "binpack", "spread"])}
    shard |= {"holdAfter": hold_after, "minRuntime": pick([0, 0, longest])}
    queues = [{"name": "ours", "resources": {"gpu": {"quota": gpus, "limit": pick([gpus, "unlimited"])}}}]
    for n in range(pick([0, 1, 1, 2])):
        priority = pick([50, 100, 200] if mode == "disabled" else [50, 100])
        queues.append({"name": f"q{n}", "priority": priority, "resources": {"gpu": {"quota": pick([0, gpus, gpus])}}})
    protected, sizes = pick([0, 0.5, 1]), pick([[1], [1, 1, 2], [0.5, 1]])

    def small(second):
        job = {"name": f"s{len(jobs)}", "queue": pick(queues)["name"], "arrival": second, "priority": pick([25, 50])}
        job |= {"resources": {"gpu": pick(sizes)}, "preemptible": random.random() >= protected}
        return job | {"duration": random.randint(longest // 2, longest)}

    jobs = []
    while sum(job["resources"]["gpu"] for job in jobs) < gpus:
        jobs.append(small(0))
    second, load = random.randint(0, longest // 2), pick([1, 1.5])
    gang = pick(
        [{"replicas": pick([1, nodes]), "resources": {"gpu": size}}, {"replicas": gpus, "resources": {"gpu": 1}}]
    )
    jobs.append({"name": "large", "queue": "ours", "arrival": second, "preemptible": pick([True, False]), **gang})
    # It may have to wait for older jobs, for a short hold to expire, and for those that overtake it before the next.
    deadline = second + hold_after + 5 * (longest + 30)
    if has_limits:  # Under `smallestFirst`, smaller jobs also pass it for as long as it may use GPUs in all.
        jobs[-1]["timeLimit"] = jobs[-1]["duration"] = longest // 2
        deadline += gpus * longest // 2 * (order == "smallestFirst")
    while second < deadline:
        second += random.expovariate(load * gpus / (0.75 * longest))
        jobs.append(small(f"{round(1000 * second)}ms"))
    if has_limits:
        _limit([job for job in jobs if job["name"] != "large"], random, pick(["exact", "generous", "mixed"]))
    cluster = {"shards": [shard | {"order": order}], "queues": queues, "jobs": jobs}
    cluster["nodes"] = [{"name": f"n{n}", "resources": {"gpu": size}} for n in range(nodes)]
    return Timeline(cluster, {job["name"]: pick([0, 30]) for job in jobs}, []), deadline
