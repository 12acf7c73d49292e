"""The busy benchmarks generate what they say, and count correctly. No test judges their speed."""

import json
from collections import Counter
from itertools import count, islice

import pytest

from apportion.cluster import Cluster
from apportion.errors import ApportionError
from apportion_bench.busy import workloads
from apportion_bench.busy.command import time_command, written
from apportion_bench.busy.live import Waits
from apportion_bench.busy.workloads import BusyCluster, Size
from apportion_engine import Scheduler, load, plan


def gpus_of(job):
    return job["resources"]["gpu"] * job["replicas"]


def test_a_seed_gives_one_cluster():
    first, again, other = (BusyCluster(20, 5, seed, varied=True).file(50, 600) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("varied", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_busy_cluster_is_valid_and_full(seed, varied):
    busy = BusyCluster(100, 25, seed, varied=varied)
    outcome = plan(Cluster.model_validate(busy.file(waiting=0)), "cpu")
    assert not outcome.evictions
    assert all(len(job.running) == job.replicas for job in outcome.jobs)
    assert all(used <= node.resources[name] for node in outcome.nodes for name, used in node.allocated.items())
    assert sum(node.allocated["gpu"] for node in outcome.nodes) >= 0.97 * 800
    assert len({node.resources["memory"] for node in outcome.nodes}) == (100 if varied else 1)

    teams = [queue for queue in outcome.queues if queue.parent]
    assert Counter(team.parent for team in teams) == {"department-0": 10, "department-1": 10, "department-2": 5}
    assert {team.quota["gpu"] for team in teams} == {32}
    assert any(team.allocated.get("gpu", 0) > 64 for team in teams)
    for team in teams:
        assert sum(gpus_of(job) for job in busy.running if job["queue"] == team.name and not job["preemptible"]) <= 32


def test_a_backlog_has_every_kind_of_job():
    plain, varied = (BusyCluster(8, 4, 0, varied=it).waiting(2000) for it in (False, True))
    assert {job["resources"]["gpu"] for job in plain} == {0.25, 0.5, 1, 2, 4, 8}
    assert {job["replicas"] for job in plain} == {1, 2, 4, 8, 16}
    assert {job["priority"] for job in plain} == {25, 50, 75}
    assert {job["preemptible"] for job in plain} == {False, True}
    assert {"minReplicas", "require"} <= {key for job in plain for key in job}
    assert len({job["resources"]["memory"] for job in plain}) <= 18
    amounts = [memory for job in varied if not (memory := job["resources"]["memory"]).endswith("%")]
    assert 1700 < len(set(amounts)) <= len(amounts) < 1900


def test_arrivals_bring_as_much_work_as_the_cluster_does():
    arrivals = list(islice(BusyCluster(20, 5, 0).arrivals(), 20_000))
    gpu_seconds = sum(gpus_of(job) * job["duration"] for _, job in arrivals)
    assert gpu_seconds / arrivals[-1][0] == pytest.approx(160, rel=0.1)


def test_a_resubmitted_job_runs_for_the_rest_of_its_duration():
    job = {"name": "old", "duration": 100, "running": [{"node": "node-0", "gpus": [0], "age": 70}]}
    assert workloads.resubmitted(job) == {"name": "old", "duration": 30}


def test_distinct_shapes_wait_behind_a_job_on_every_gpu():
    jobs = workloads.on_every_gpu(3) + workloads.distinct_shapes(500, seed=0)
    (state,) = load(Cluster.model_validate(workloads.one_queue(3, jobs)), count(1)).values()
    assert len(state.allocations) == 24
    assert len({job.record.request for job in state.jobs.values() if not job.active}) == 500


def test_a_size_keeps_a_few_nodes_and_queues():
    assert (Size(100).nodes(), Size(10).queues(), Size(10).of(6000)) == (2000, 50, 600)
    assert (Size(1).nodes(200), Size(1).queues(50)) == (8, 4)


def test_waits_are_summed_up_in_milliseconds():
    waits = Waits.of([number / 1000 for number in range(101)])
    assert (waits.probes, waits.p50_ms, waits.p99_ms, waits.worst_ms) == pytest.approx((101, 50, 99, 100))


def results(call, case, size):
    printed = json.loads(call("bench", "busy", case, "--size", size, "--seed", 1, "--output", "json").out)
    assert (list(printed["cases"]), printed["sizePercent"], printed["seed"]) == ([case], size, 1)
    assert printed["cases"][case]["method"]
    return printed["cases"][case]["results"]


def test_plan_counts_the_evictions_and_the_rounds(call):
    equal, unlike = results(call, "plan", 3)
    offline = plan(Cluster.model_validate(BusyCluster(60, 15, seed=1).file(300)), "cpu")
    assert equal["evictions"] == len(offline.evictions)
    for it in (equal, unlike):
        assert (it["nodes"], it["waiting"]) == (60, 300)
        assert 0 < it["started"] < 300
        assert it["rounds"] >= 4


def test_shapes_starts_every_job_and_states_its_method(call):
    title, distinct, percentages, method, _, setting = call("bench", "busy", "shapes", "--size", 1).out.splitlines()
    assert title == "shapes:"
    assert all("100 of 100 waiting jobs start, with 0 evictions" in line for line in (distinct, percentages))
    assert "reading the JSON file" in method
    assert setting.startswith("Data: generated at 1% of the full size, seed 0. Machine")


def test_only_a_node_that_joins_starts_jobs(call):
    placed = {it["change"]: (it["times"], it["placed"]) for it in results(call, "nodes", 2)}
    assert placed.pop("a node joins") == (10, 80)
    assert placed == dict.fromkeys(["no change", "a cordon", "an uncordon", "a new label", "a node leaves"], (10, 0))


def test_simulate_replays_an_hour(call):
    (speed,) = results(call, "simulate", 1)
    assert (speed["nodes"], speed["simulatedSeconds"]) == (8, 3600)
    assert 0 < speed["succeeded"] < speed["jobs"]
    assert speed["simulatedPerCpuSecond"] == pytest.approx(3600 / speed["cpuSeconds"])


def test_a_case_that_does_no_work_fails(call, monkeypatch):
    monkeypatch.setattr(Scheduler, "placement_round", lambda *_: [])
    monkeypatch.setattr(Scheduler, "preemption_round", lambda *_: [])
    error = call("bench", "busy", "nodes", "--size", 1, status=1).err
    assert "error: case nodes: the round after 'a node joins' placed 0 jobs, where 8 fit" in error


def test_a_command_that_fails_gives_its_error():
    file = {"jobs": [{"name": "lost", "queue": "nowhere"}]}
    with written(file) as path, pytest.raises(ApportionError, match=r"`apportion plan` ended with status 2.*nowhere"):
        time_command("plan", path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plans"], "'plans' is not one of 'plan', 'shapes'"),
        (["--size", 0], "1<=x<=100"),
        (["--size", 0.1], "'0.1' is not a valid integer"),
        (["--probes", 1], "2<=x<=10000"),
    ],
)
def test_bad_options_are_refused(call, arguments, message):
    assert message in call("bench", "busy", *arguments, status=2).err
