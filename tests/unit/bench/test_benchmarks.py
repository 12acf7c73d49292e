"""The benchmarks that need no servers run, and report correctly. No test judges their speed."""

import json

import pytest

from apportion.errors import BadInputError
from apportion_bench.peer import run_peer
from apportion_engine import gpu_problem


def test_reclaim_reports_the_time_of_each_case(call, monkeypatch):
    warm_up, large, small, blocked = (0, 9), (10, 10.5), (20, 20.0625), (30, 30.25)
    monkeypatch.setattr("apportion_bench.reclaim.perf_counter", iter([*warm_up, *large, *small, *blocked]).__next__)
    rows = json.loads(call("bench", "reclaim", "--runs", 1, "--output", "json").out)
    assert [(row["median"], row["unit"]) for row in rows] == [(500, "ms"), (62.5, "ms"), (250, "ms"), (8, "times")]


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


@pytest.mark.parametrize(("command", "cause"), [("false", "status 1"), ("echo {}", "required"), ("'", "quotation")])
def test_a_peer_that_reports_nothing_is_an_error(command, cause):
    with pytest.raises(BadInputError, match=cause):
        run_peer(command)
