"""`bench timed`, and its yardstick."""

import json

from apportion_bench.easy_backfill import Task, waits


def test_easy_lets_a_job_pass_if_it_ends_in_time_or_takes_a_spare_gpu():
    running, wide = Task(0, 100, 4), Task(1, 100, 7)
    in_time, spare, in_the_way = Task(2, 98, 1), Task(3, 500, 1), Task(4, 500, 1)
    assert waits([running, wide, in_time, spare, in_the_way], 8, lambda it: it.arrival) == [0, 99, 0, 0, 196]


def test_shortest_first():
    assert waits([Task(0, 10, 1), Task(1, 50, 1), Task(2, 5, 1)], 1, lambda it: it.run) == [0, 14, 8]


def test_every_policy_gets_the_same_jobs(call, tmp_path):
    rest = "-1 " * 13
    (file := tmp_path / "two.swf").write_text(f"; MaxProcs: 8\n1 0 -1 3600 8 {rest}\n2 0 -1 3600 8 {rest}\n")
    result = json.loads(call("bench", "timed", "--swf", file, "--jobs", 2, "--runs", 1, "-o", "json").out)
    assert [(it["slowdown"], it["maxWaitHours"]) for it in result["policies"]] == [(1.5, 1)] * 5
    assert "has 2 jobs; lower --jobs" in call("bench", "timed", "--swf", file, status=2).err


def test_generated_jobs(call):
    assert "1 sample of 20 jobs, on 256 GPUs (generated)" in call("bench", "timed", "--jobs", 20, "--runs", 1).out
