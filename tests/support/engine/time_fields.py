"""Adds the fields that concern time to a generated cluster: limits, ages, the cost of stops, past usage, reservations.

As in `clusters.py`, each cluster gets only some of them.
"""

from random import Random

from tests.support.engine.clusters import small_cluster

ORDERS = ["submitted", "smallestFirst"]


def aged_cluster_of(seed):
    return aged_cluster(Random(f"aged {seed}"))


def aged_cluster(random):
    return aged(small_cluster(random), random)


def crowded_cluster(random):
    """Nearly full of work of all ages, with one job that has a wide choice of victims among it."""
    pick, nodes, jobs = random.choice, [f"n{n}" for n in range(random.choice([1, 2, 3]))], []
    queues = [{"name": name, "resources": {"gpu": {"quota": pick([0, 0, 2])}}} for name in ("a", "b")]
    queues.append({"name": "owner", "resources": {"gpu": {"quota": 12}}})
    owners, priorities = pick([["a"], ["a", "b"], ["a", "b", "owner"], ["owner"]]), pick([[50], [25, 50]])
    for node in nodes:
        left = list(range(pick([4, 4, 3])))
        while left and len(jobs) < 8:
            gpus = [left.pop() for _ in range(min(pick([1, 1, 2, 4]), len(left)))]
            job = {"name": f"r{len(jobs)}", "queue": pick(owners), "resources": {"gpu": len(gpus)}}
            job |= {"checkpointEvery": 600} if random.random() < 0.2 else {}
            running = [{"node": node, "gpus": sorted(gpus), "age": random.randint(1, pick([1000, 100_000]))}]
            jobs.append(job | {"priority": pick(priorities), "running": running})
    waiting = {"name": "w", "queue": "owner", "priority": 75, "replicas": pick([1, 1, 2])}
    jobs.append(waiting | {"resources": {"gpu": pick([1, 2, 2, 4])}})
    nodes = [{"name": name, "resources": {"gpu": 4}} for name in nodes]
    return {"shards": [{"name": "default"}], "queues": queues, "nodes": nodes, "jobs": jobs}


def aged(cluster, random):
    """For a plan. Most running replicas get an age, and some of them are near their time limits."""
    pick, has_limits = random.choice, random.random() < 0.5
    for job in cluster["jobs"]:
        age = pick([10, 100, 1000, 3600, 7200, 100_000])
        for replica in job.get("running", ()) if random.random() < 0.85 else ():
            replica["age"] = age if random.random() < 0.8 else age // 2
        if has_limits and random.random() < 0.7:
            job |= {"timeLimit": age + pick([1, 30, 60, 500, 5000]), "gracePeriod": pick([0, 30, 120])}
    return with_settings(cluster, random, span_s=7200)


def with_settings(cluster, random, span_s):
    """All but the ages and the time limits. `span_s` is about how long the cluster has work."""
    pick, shard = random.choice, cluster["shards"][0]
    features = "checkpoints moves patience order shrink usage reservations"
    has = {feature for feature in features.split() if random.random() < 0.4}

    def some_of(things, feature, share=0.5):
        return [each for each in things if feature in has and random.random() < share]

    if "moves" in has:
        shard["maxMoveLoss"] = pick([0, span_s // 20, span_s // 4, "unlimited"])
    if "patience" in has:
        shard["maxPatience"] = pick([0, span_s // 10, span_s])
    if "order" in has:
        shard["order"] = pick(["smallestFirst", *ORDERS])
    if "usage" in has:
        shard["usageHalfLife"] = pick([span_s // 2, span_s, 10 * span_s])
    for job in some_of(cluster["jobs"], "checkpoints"):
        job["checkpointEvery"] = pick([span_s // 100, span_s // 10, span_s // 2])
    for queue in some_of(cluster["queues"], "order", 0.3):
        queue["order"] = pick(ORDERS)
    for queue in some_of(cluster["queues"], "shrink", 0.8):
        queue["shrinkForWaiting"] = pick([True, True, True, False])
    for job in some_of([job for job in cluster["jobs"] if job.get("replicas", 1) > 1], "shrink", 0.7):
        job["minReplicas"] = 1
        pick(cluster["jobs"]).update(
            queue=job["queue"], priority=job.get("priority", 50)
        )  # It may shrink for this one.
    for queue in some_of(cluster["queues"], "usage", 0.7):
        queue["usedGpuHours"] = pick([0.01, 1, 3, 100])
    for queue in cluster["queues"] if "usage" in has and pick([True, False]) else ():  # Then most is surplus.
        queue |= {"priority": 100, "resources": {"gpu": {"quota": pick([0, 0, 1]), "weight": pick([1, 1, 3])}}}
    if "reservations" in has and cluster["nodes"]:
        cluster["reservations"] = reservations(cluster, random, span_s)
    return cluster


def reservations(cluster, random, span_s):
    """Up to three, for queues or for maintenance. Those that may share a node follow one another."""
    pick, drawn, free_from = random.choice, [], {node["name"]: 0 for node in cluster["nodes"]}
    for n in range(pick([1, 1, 2, 3])):
        node = pick(cluster["nodes"])
        if "labels" in node and pick([True, False]):
            names = [it["name"] for it in cluster["nodes"] if it["labels"] == node["labels"]]
            where = {"require": {key: [value] for key, value in node["labels"].items()}}
        else:
            where = {"nodes": (names := sorted({node["name"], pick([node, node, *cluster["nodes"]])["name"]}))}
        start = max(map(free_from.get, names)) + pick([0, 0, span_s // 20, span_s // 5, span_s // 2])
        until = start + pick([span_s // 20, span_s // 5, span_s])
        free_from |= dict.fromkeys(names, until)
        queues = sorted({pick(cluster["queues"])["name"] for _ in range(pick([0, 1, 1, 2]))})
        drawn.append({"name": f"res{n}", **where, "from": start, "until": until, "queues": queues})
    return drawn
