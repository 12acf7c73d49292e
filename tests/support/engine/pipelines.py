"""Adds arrays, dependencies, pauses and `restartAll` to a generated cluster. Each cluster gets only some of them."""

from random import Random

from tests.support.checker.gates import VERBS
from tests.support.engine.clusters import small_cluster
from tests.support.engine.people import cluster_with_people
from tests.support.engine.time_fields import aged_cluster


def cluster_with_pipelines(seed):
    random = Random(f"pipelines {seed}")
    return with_pipelines([small_cluster, aged_cluster, cluster_with_people][seed % 3](random), random)


def with_pipelines(cluster, random):
    pick, jobs = random.choice, cluster["jobs"]
    has = {feature for feature in ("arrays", "dependencies", "pauses", "past") if random.random() < 0.7}
    for job in jobs:
        replicas = job.get("replicas", 1)
        is_whole = len(job.get("running", ())) in (0, replicas) and job.get("minReplicas", replicas) == replicas
        job |= {"restartAll": True} if is_whole and replicas > 1 and random.random() < 0.7 else {}
        job |= {"paused": True} if "pauses" in has and random.random() < 0.12 else {}
        if "arrays" in has and random.random() < 0.3:
            _make_an_array(job, random, has)
    if "past" in has:
        array = {"indices": [0, 1], "ended": [0, 1]} | pick([{}, {"failed": [1]}])
        jobs.append({"name": "past", "queue": pick(jobs)["queue"]} | pick([{"succeeded": 1}, {"array": array}]))
    if "dependencies" in has:
        _add_dependencies(jobs, random)
    return cluster


def with_a_second_shard(cluster, random):
    """It is full at times too. The first shard's jobs may wait for its jobs, or be moved there."""
    pick = random.choice
    cluster["shards"].append({"name": "far", "holdAfter": pick([0, 60]), "placement": "binpack"})
    cluster["nodes"].append({"name": "far", "shard": "far", "resources": {"gpu": 2, "cpu": 16, "memory": 1 << 36}})
    cluster["queues"].append({"name": "far", "shard": "far", "resources": {"gpu": {"quota": 2}}})
    for n in range(random.randint(1, 3)):
        like = {key: it for key, it in pick(cluster["jobs"]).items() if key in ("arrival", "duration", "exitCode")}
        job = {"name": f"f{n}", "queue": "far", "resources": {"gpu": pick([1, 2])}, "priority": pick([50, 75])}
        cluster["jobs"].append(job | like)
    return cluster


def _make_an_array(job, random, has):
    pick, indices = random.choice, sorted(random.sample(range(12), random.randint(1, 4)))
    array, left = {"indices": indices, "parallel": pick([None, 1, 1, 2, 2])}, random.sample(indices, len(indices))
    members = [{"index": left.pop(), "running": running}] if (running := job.pop("running", None)) else []
    if left and "pauses" in has and random.random() < 0.3:
        members.append({"index": left.pop(), "paused": not job.get("paused")})
    if left and random.random() < 0.2:
        members.append({"index": left.pop(), "priority": 75})
    if left and "past" in has and not job.get("arrival") and random.random() < 0.3:
        array |= {"ended": left[:1]} | pick([{}, {"failed": left[:1]}])
    job["array"] = array | {"members": members}


def _add_dependencies(jobs, random):
    """In an order of their own, so that a job may wait for one further down the file, or one that arrives later."""
    names = []
    for job in sorted(jobs, key=lambda it: (it["name"] != "past", random.random() - 0.5 * _has_started(it))):
        is_free = not _has_started(job) or (job.get("running") and random.random() < 0.2)
        if is_free and names and job["name"] != "past" and random.random() < 0.4:
            for name in random.sample(names, min(len(names), random.choice([1, 1, 2, 3]))):
                job.setdefault(random.choice(["after", "after", "afterAny", *VERBS]), []).append(name)
        names += [job["name"], *(f"{job['name']}.{n}" for n in job.get("array", {}).get("indices", ())[-1:])]


def _has_started(job):
    return any(it.get("running") for it in (job, *job.get("array", {}).get("members", ())))
