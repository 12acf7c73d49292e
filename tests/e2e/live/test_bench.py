"""The benchmarks of the live services run, and count correctly. No test judges their speed."""

import json
import shlex
import time

from apportion_bench.synthetic import workload
from apportion_engine import plan


def test_two_shards_with_the_same_work_decide_alike_beside_a_peer(up):
    peer = {"peer": "other", "bound_per_s": 2.5, "latency_ms": {"p50": 1}}
    command = shlex.join(["printf", "noise\\n%s\\n", json.dumps(peer)])
    started_s = time.monotonic()
    result = up.json("bench", "throughput", "--nodes", 8, "--shards", 2, "--through", "apply", "--peer", command)
    command_s = time.monotonic() - started_s
    assert (result["nodes"], result["jobs"], result["alike"], result["peer"]) == (16, 96, True, peer)
    assert 48 < result["placed"] <= 96
    placed_offline = sum(job.state == "running" for job in plan(workload(8, seed=0), "cpu").jobs)
    assert result["placed"] == 2 * placed_offline
    assert 0 < result["seconds"] < command_s - 3  # The final wait of 3 s for more placements is not timed.
    assert result["placedPerSecond"] > 2 * placed_offline / command_s


def test_a_probe_is_placed_behind_a_backlog(up):
    options = "--nodes 8 --jobs 2000 --queues 20 --obstacle limits --probes 2"
    result = up.json("bench", "backlog", *options.split())
    assert (result["waiting"] > 2000, result["latency"]["probes"]) == (True, 2)


def test_a_cluster_places_again_after_each_restart(up):
    result = up.json("bench", "scale", "--nodes", 4, "--copies", 2, "--jobs", 300, "--queues", 3)
    assert [each["of"] for each in result["restarts"]] == ["placement", "the ledger", "all four"]
    assert result["peakBytes"].keys() == {"ledger", "registry", "placement", "preemption", "agent"}


def test_a_standby_takes_over_from_a_killed_ledger(up):
    (takeover,) = up.json("bench", "failover", "--service", "ledger", "--fault", "kill", "--runs", 1)["takeovers"]
    assert (takeover["service"], takeover["fault"], takeover["targetSeconds"]) == ("ledger", "kill", 5)
    assert takeover["seconds"] == [takeover["medianSeconds"]] == [takeover["worstSeconds"]]


def test_the_audit_is_timed_on_a_cluster_and_on_a_week(up):
    now, week = up.json("bench", "audit", "--queues", 60, "--jobs", 600, "--allocations", 1000, "--runs", 1)
    assert now["name"].startswith("60 queues, 600 jobs")
    assert week["name"] == "a week of 1,000 allocations: 100 evictions"
