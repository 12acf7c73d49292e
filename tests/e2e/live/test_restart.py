"""What a cluster remembers when all of it is killed."""

from tests.support.waiting import wait_until

NODES = [{"name": f"n{n}", "resources": {"gpu": 4, "cpu": 32}} for n in range(3)]
QUEUES = [
    {"name": "org", "resources": {"gpu": {"quota": 12}}},
    {"name": "a", "parent": "org", "resources": {"gpu": {"quota": 8}}},
    {"name": "b", "parent": "org", "priority": 7, "resources": {"gpu": {"quota": 4, "limit": 12}}},
]


def job(name, queue, gpu, **fields):
    return {"name": name, "queue": queue, "resources": {"gpu": gpu}, **fields}


def test_queues_jobs_history_and_events_survive_and_simulated_jobs_stay_put(up):
    def until(**states):
        wait_until(lambda: states.items() <= {it["name"]: it["state"] for it in up.json("get", "jobs")}.items(), 60)

    def everything():
        return [up.json(*line.split()) for line in ("get queues", "get nodes", "get jobs", "history")]

    up.start("--no-agent", "--scoring", "cpu")
    up.simulate(NODES)
    up.apply({"queues": QUEUES, "jobs": [job("done", "a", 1, duration=0), job("bad", "a", 1, duration=0, exitCode=3)]})
    until(done="succeeded", bad="failed")
    up.apply({"jobs": [job("share", "b", 0.25), job("kept", "b", 3), job("lent", "b", 4, replicas=2)]})
    until(share="running", kept="running", lent="running")
    up.apply({"jobs": [job("owner", "a", 4, replicas=2)]})
    until(owner="running", lent="pending")
    before = everything()
    events = wait_until(
        lambda: sum(it["type"].endswith("started") for it in up.json("events")) == 8 and up.json("events")
    )

    up.kill()
    up.start("--no-agent", "--scoring", "cpu")
    wait_until(lambda: everything() == before)
    assert up.json("events") == events

    up.cli("cancel", "owner")
    until(owner="cancelled", lent="running", share="running", kept="running")
    assert [len(up.json("history", "--job", name)) for name in ("share", "kept")] == [1, 1]
