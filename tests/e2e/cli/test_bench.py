"""The benchmarks run and report. How fast is not for a test to say."""

import json

import pytest

from apportion_engine.scoring.backends import gpu_problem


def test_reclaim_times_every_case(call):
    rows = json.loads(call("bench", "reclaim", "--runs", 1, "--output", "json").out)
    assert [row["unit"] for row in rows] == ["ms", "ms", "ms", "times"]
    assert rows[3]["median"] == rows[0]["median"] / rows[1]["median"]


def test_scoring_says_which_paths_it_timed(call):
    header, *_, last = call("bench", "scoring", "--nodes", 20, "--shapes", 5).out.splitlines()
    assert header.split() == ["WORK", "CPU"] + ["GPU"] * (not gpu_problem())
    assert last.startswith("The GPU was not timed" if gpu_problem() else "Machine")


def test_packing_gives_every_policy_the_same_arrivals(call):
    result = json.loads(call("bench", "packing", "--nodes", 40, "--runs", 2, "--seed", 5, "--output", "json").out)
    defrag, binpack, spread = result["policies"]
    assert (result["source"], result["gpus"], result["seeds"]) == ("generated", 220, [5, 6])
    assert len({tuple(run["jobs"] for run in policy["runs"]) for policy in result["policies"]}) == 1
    assert 100 >= defrag["gpuPercent"] > binpack["gpuPercent"] > spread["gpuPercent"]


def trace_of(folder, gpus, share):
    (nodes := folder / "nodes.csv").write_text(f"sn,cpu_milli,memory_mib,gpu,model\nn,8000,1024,{gpus},T4\n")
    (pods := folder / "pods.csv").write_text(f"name,cpu_milli,memory_mib,num_gpu,gpu_milli\np,500,64,1,{share}\n")
    return "--trace", nodes, pods


def test_packing_repeats_a_short_trace_and_says_how_it_measured(call, tmp_path):
    _, defrag, _, _, seeds, method, machine = call("bench", "packing", *trace_of(tmp_path, 2, 400)).out.splitlines()
    assert defrag.split()[:8] == ["defrag", "80.00%", "80.00", "to", "80.00", "4", "of", "7"]
    assert seeds == "Means over seeds 0 to 2, on 1 node with 2 GPUs (pods.csv)."
    assert "130% of the GPUs" in method
    assert machine.startswith("Machine: ")


@pytest.mark.parametrize(
    ("gpus", "share", "more", "problem"),
    [
        (0, 400, [], "needs a node with a GPU"),
        (2, 0, [], "a job that asks for one"),
        (1000, 1, [], "over 1,000,000 of these jobs"),
        (2, 400, ["--nodes", 5], "does not go with --trace"),
    ],
)
def test_packing_refuses_what_it_cannot_measure(call, tmp_path, gpus, share, more, problem):
    done = call("bench", "packing", *trace_of(tmp_path, gpus, share), *more, status=2)
    assert problem in done.err


def test_the_audit_is_timed_on_a_cluster_and_on_a_week(up):
    now, week = up.json("bench", "audit", "--queues", 60, "--jobs", 600, "--allocations", 1000, "--runs", 1)
    assert now["name"].startswith("60 queues, 600 jobs")
    assert week["name"] == "a week of 1,000 allocations: 100 evictions"
