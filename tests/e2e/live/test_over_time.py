"""Backfill, reservations and past usage on a running cluster, as its admin sees them, through a crash and a restore."""

import json

from tests.support.waiting import wait_until

NODES = [{"name": name, "labels": {"rack": name}, "resources": {"gpu": 4}} for name in ("a", "b")]
SETTINGS = {
    "shards": [{"name": "default", "holdAfter": "1s", "usageHalfLife": "2m"}],
    "queues": [{"name": "vision"}, {"name": "speech"}],
}


def job(name, gpu, rack, queue="vision", **fields):
    return {"name": name, "queue": queue, "resources": {"gpu": gpu}, "require": {"rack": rack}, **fields}


def jobs(up):
    return {it["name"]: it for it in up.json("get", "jobs")}


def until(up, **states):
    wait_until(lambda: states.items() <= {name: it["state"] for name, it in jobs(up).items()}.items(), 60)


def used(up):
    return up.json("get", "queues", "vision")[0]["usedGpuHours"]


def test_a_hold_a_reservation_and_past_usage_outlast_a_crash_and_a_restore(up):
    up.start("--no-agent", "--scoring", "cpu")
    deadline = {"name": "deadline", "nodes": ["b"], "from": "1d", "until": "2d", "queues": ["speech"]}
    up.apply(SETTINGS | {"nodes": NODES, "reservations": [deadline]})
    up.simulate(NODES)
    up.apply({"jobs": [job("first", 2, "a", timeLimit="1h"), job("guest", 4, "b")]})
    until(up, first="running", guest="running")
    up.apply({"jobs": [job("large", 4, "a"), job("short", 1, "a", timeLimit="10m")]})
    wait_until(lambda: any(it["type"].endswith("held") for it in up.json("events", "--job", "large")), 60)
    start, hours = jobs(up)["large"]["expectedStart"], wait_until(lambda: used(up), 60)
    listed = up.json("get", "reservations")
    assert start
    assert "STARTS" in up.cli("get", "jobs").stdout
    assert "deadline (upcoming)" in up.cli("get", "nodes").stdout

    up.cli("backup", backup := up.folder / "file.backup")
    up.cli("delete", "reservation", "deadline")
    assert up.json("get", "reservations") == []
    up.kill()
    up.cli("restore", backup, "--replace")
    up.start("--no-agent", "--scoring", "cpu")
    assert (jobs(up)["large"]["expectedStart"], up.json("get", "reservations")) == (start, listed)
    assert used(up) >= hours

    up.apply({"jobs": [job("fits", 1, "a", timeLimit="10m")]})
    until(up, fits="running", large="pending")
    planned = json.loads(up.cli("plan", "-", "-o", "json", input=up.cli("snapshot").stdout).stdout)
    assert planned["queues"][0]["usedGpuHours"] >= hours

    up.apply({"reservations": [deadline | {"from": "1s"}], "jobs": [job("theirs", 4, "b", "speech")]})
    until(up, guest="pending", theirs="running")
    assert [it["rule"] for it in up.json("history", "--job", "guest")] == ["reservation"]
    assert "deadline" in jobs(up)["guest"]["reason"]


def test_a_bad_reservation_gets_the_same_error_live_and_offline(cluster):
    known = {"nodes": [{"name": "n1"}, {"name": "n2"}], "queues": [{"name": "q"}], "jobs": [job("j", 1, "a", "q")]}
    first = {"name": "one", "nodes": ["n1"], "from": "1d", "until": "2d"}
    overlapping = {"from": "2100-01-01T00:00:00Z", "until": "2100-01-02T00:00:00Z"}
    for given, cause in (
        ([first | {"from": "2100-01-01"}], "ambiguous"),
        ([first | {"nodes": ["N1"]}], "unknown node 'N1'; did you mean 'n1'?"),
        ([first | {"queues": ["Q"]}], "unknown queue 'Q'; did you mean 'q'?"),
        ([first | overlapping, first | overlapping | {"name": "two"}], "'two': overlaps 'one' on n1"),
    ):
        file = cluster.file(known | {"reservations": given})
        commands = "apply", "apply --dry-run", "plan", "simulate", "audit --from", "explain queue q --from"
        ends = [cluster.cli(*it.split(), file, check=False) for it in commands]
        (status, error), *others = {(it.returncode, it.stderr.splitlines()[-1]) for it in ends}
        assert (status, cause in error, others) == (2, True, []), error
    assert cluster.json("get", "reservations") == []
