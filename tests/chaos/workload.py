"""The cluster and the jobs of a chaos run, as in a cluster file. Guests borrow what two owners keep taking back."""

import sys
from pathlib import Path

JOB = Path(__file__).with_name("job.py")
NODES = [{"name": f"sim-{number}", "shard": "sim", "resources": {"gpu": 8, "cpu": 24}} for number in range(24)]
MACHINE = {"shard": "real", "resources": {"gpu": 4, "cpu": 64, "memory": "8Gi", "disk": "64Gi"}}
CLUSTER = {
    "shards": [{"name": "sim"}, {"name": "real"}],
    "queues": [
        {"name": "org", "shard": "sim", "resources": {"gpu": {"quota": 192}}},
        {"name": "sim-a", "parent": "org", "resources": {"gpu": {"quota": 96}}},
        {"name": "sim-b", "parent": "org", "resources": {"gpu": {"quota": 96, "limit": 112}}},
        {"name": "sim-guest", "shard": "sim", "resources": {"gpu": {"quota": 0}}},
        {"name": "real-owner", "shard": "real", "resources": {"gpu": {"quota": 8}}},
        {"name": "real-guest", "shard": "real", "resources": {"gpu": {"quota": 0}}},
    ],
}


def opening():
    """Guests that fill the simulated nodes, so that even a short run has reclaim."""
    guest = {"queue": "sim-guest", "resources": {"gpu": 4}, "duration": 5}
    return [{"name": f"opening-{number}", **guest} for number in range(2 * len(NODES))]


def batches(rng, jobs, real, folder):
    """Lists of jobs that are submitted together."""
    are_real = set(rng.sample(range(jobs), real))
    specs = [_real(rng, number, folder) if number in are_real else _simulated(rng, number) for number in range(jobs)]
    while specs:
        size = rng.choice([1, 1, 2, 5, 10, 20])
        yield specs[:size]
        del specs[:size]


def long_running_jobs(node, round_, folder):
    """Jobs that stay on this node until they are stopped. One of them ignores SIGTERM."""
    common = {"queue": "real-owner", "prefer": {"class": node}, "preemptible": False, "gracePeriod": "1h"}
    return [
        {"name": f"long-{round_}-{behaviour}", **common, "command": _command(folder, 0.5, behaviour, node)}
        for behaviour in ("plain", "stubborn")
    ]


def must_fail(job):
    return bool(job.get("exitCode")) or "broken" in job.get("command", ())


def _simulated(rng, number):
    queue = rng.choices(["sim-a", "sim-b", "sim-guest"], [9, 9, 2])[0]
    job = {
        "name": f"sim-{number}",
        "queue": queue,
        "resources": {"gpu": rng.choice([0.25, 0.5, 0.5, 1, 1, 1, 2, 4]), "cpu": rng.choice([1, 2, 6])},
        "duration": round(rng.uniform(1, 6) if queue == "sim-guest" else rng.uniform(0, 1.2), 2),
        "priority": rng.choice([50, 50, 50, 90]),
    }
    draw = rng.random()
    if draw < 0.05:
        replicas = rng.randint(2, 4)
        job |= {"replicas": replicas, "minReplicas": rng.choice([2, replicas])}
        job["resources"]["gpu"] = rng.choice([1, 2, 8])
    elif draw < 0.1:
        job |= {"exitCode": 3, "retries": rng.choice([0, 1, 1]), "duration": round(rng.random(), 2)}
    return job


def _real(rng, number, folder):
    is_guest = rng.random() < 0.3
    behaviour = rng.choices(["plain", "stubborn", "flaky", "broken"], [14, 3, 2, 1])[0]
    seconds = round(rng.uniform(1, 4) if is_guest else rng.uniform(0.1, 1), 2)
    job = {
        "name": f"real-{number}",
        "queue": "real-guest" if is_guest else "real-owner",
        "command": _command(folder, seconds, behaviour),
        "resources": {"gpu": rng.choice([0.5, 1, 1, 2]), "cpu": 1, "memory": "128Mi"},
        "gracePeriod": 1,
    }
    if job["resources"]["gpu"] < 1:
        job["env"] = {"SHARES_ITS_GPU": "yes"}
    if behaviour in ("flaky", "broken"):
        job["retries"] = 1
    elif rng.random() < 0.15:
        job["replicas"] = 2
    return job


def _command(folder, *arguments):
    return [sys.executable, "-IS", str(JOB), str(folder), *map(str, arguments)]
