"""The benchmarks run and report. How fast is not for a test to say."""

import json

from apportion_engine.scoring import gpu_problem


def test_reclaim_times_every_case(call):
    rows = json.loads(call("bench", "reclaim", "--runs", 1, "--output", "json").out)
    assert [row["unit"] for row in rows] == ["ms", "ms", "ms", "times"]
    assert rows[3]["median"] == rows[0]["median"] / rows[1]["median"]


def test_scoring_says_which_paths_it_timed(call):
    header, *_, last = call("bench", "scoring", "--nodes", 20, "--shapes", 5).out.splitlines()
    assert header.split() == ["WORK", "CPU"] + ["GPU"] * (not gpu_problem())
    assert last.startswith("The GPU was not timed" if gpu_problem() else "one job")


def test_the_audit_is_timed_on_a_cluster_and_on_a_week(up):
    now, week = up.json("bench", "audit", "--queues", 60, "--jobs", 600, "--allocations", 1000, "--runs", 1)
    assert now["name"].startswith("60 queues, 600 jobs")
    assert week["name"] == "a week of 1,000 allocations: 100 evictions"
