"""Adds users, `perUser` and `gpuClasses` to a generated cluster. Each cluster gets only some of them."""

from tests.support.engine.clusters import small_cluster

USERS = ["ann", "bob", "cy"]


def with_people(cluster, random):
    """What already runs may be above the new bounds, as it is when an admin has just set them."""
    pick, has = random.choice, random.choice([{"users"}, {"users", "caps"}, {"classes"}, {"users", "caps", "classes"}])
    if "users" in has:
        for job in cluster["jobs"]:
            job |= {"user": pick(USERS), "priority": pick([50, 50, job.get("priority", 50)])}
    for queue in cluster["queues"] if "caps" in has else ():
        caps = [
            {"resources": {pick(["gpu", "gpu", "cpu"]): pick([1, 2, 4, 8, "50%"])}},
            {"running": pick([0, 1, 2, 3])},
        ]
        if chosen := [each for each in caps if random.random() < 0.35]:
            queue["perUser"] = chosen[0] | chosen[-1]
    return with_classes(cluster, random) if "classes" in has else cluster


def with_classes(cluster, random):
    pick, named = random.choice, random.choice(["a", "ab", "ab"])
    for number, node in enumerate(cluster["nodes"]):
        node.setdefault("labels", {"class": "ab"[number % 2]})
    class_of = {node["name"]: node["labels"]["class"] for node in cluster["nodes"]}
    gpus = {it: sum(n["resources"]["gpu"] for n in cluster["nodes"] if class_of[n["name"]] == it) for it in named}
    drops_gpu, has_limits = random.random() < 0.3, random.random() < 0.4
    for queue in cluster["queues"]:
        if drops_gpu:
            queue.get("resources", {}).pop("gpu", None)
        for name in (it for it in named if random.random() < 0.65):
            amounts = [0, 1, 2, gpus[name] // 2, gpus[name] // 2, gpus[name], "50%"]
            terms = {"quota": pick(amounts), "weight": pick([0, 1, 1, 1, 3])}
            terms |= {"limit": pick(amounts[1:])} if has_limits and random.random() < 0.5 else {}
            terms |= {"floor": terms["quota"]} if random.random() < 0.15 else {}
            queue.setdefault("gpuClasses", {})[name] = terms
    for job in cluster["jobs"]:
        runs_on = sorted({class_of[each["node"]] for each in job.get("running", ())})
        if "require" not in job and random.random() < 0.6:
            job["require"] = {"class": runs_on or [pick("ab")]}
    return cluster


def contested_classes(random):
    """Two or three classes that are full, mostly of one queue's work each, while other queues wait for them."""
    pick = random.choice
    nodes = [{"name": f"n{n}", "labels": {"class": it}} for n, it in enumerate(pick(["ab", "ab", "aab", "abc"]))]
    queues = [{"name": f"q{n}", "priority": pick([100, 100, 50]), "resources": {}} for n in range(pick([2, 3, 3]))]
    leaves, jobs = [queue["name"] for queue in queues], []
    if random.random() < 0.3:
        queues = [
            {"name": "top", "priority": 100, "resources": {}},
            *(queue | {"parent": "top"} for queue in queues[:2]),
            *queues[2:],
        ]
    for queue in queues:
        queue["resources"]["gpu"] = {"quota": pick([0, 2, 4, 4, 8]), "weight": pick([1, 1, 3])}
    for node in nodes:
        node["resources"], owners, left = {"gpu": 4}, [pick(leaves)] * 3 + leaves, list(range(pick([4, 4, 4, 3])))
        while left:
            gpus = sorted(left.pop() for _ in range(min(pick([1, 2, 2]), len(left))))
            twin = next((it for it in jobs if it["resources"]["gpu"] == len(gpus) and random.random() < 0.1), None)
            if not twin:
                jobs.append(twin := {"name": f"r{len(jobs)}", "queue": pick(owners), "resources": {"gpu": len(gpus)}})
            twin.setdefault("running", []).append({"node": node["name"], "gpus": gpus})
            twin |= {"replicas": len(twin["running"]), "minReplicas": pick([1, len(twin["running"])])}
    for n in range(random.randint(2, 4)):
        waiting = {"name": f"w{n}", "queue": pick(leaves), "priority": pick([50, 50, 75]), "replicas": pick([1, 1, 2])}
        jobs.append(waiting | {"resources": {"gpu": pick([1, 1, 2])}})
    shard = {"name": "default", "inQuotaReclaim": pick(["disabled", "disabled", "withinQuota", "strictPriority"])}
    return with_classes({"shards": [shard], "queues": queues, "nodes": nodes, "jobs": jobs}, random)


def cluster_with_people(random):
    return with_people(small_cluster(random), random) if random.random() < 0.5 else contested_classes(random)
