"""`apportion simulate` on another scheduler's jobs."""

import json
import re
from pathlib import Path

import pytest

from apportion.cluster import Cluster
from apportion_simulator.traces.trace import Size, Trace, TracedJob
from apportion_simulator.traces.workload import Options, workload
from tests.support.paths import ROOT

# On one node of 4 GPUs, 2 waits for 1 for an hour and a minute, where it really waited three hours.
SACCT = """JobID|JobName|Account|Submit|Start|Elapsed|Timelimit|State|AllocTRES
1|first|vision|2026-01-05T08:00:00|2026-01-05T08:00:00|02:01:00|02:00:00|TIMEOUT|cpu=8,gres/gpu=4,node=1
1.batch|batch|vision|2026-01-05T08:00:00|2026-01-05T08:00:00|02:01:00||CANCELLED|cpu=8,gres/gpu=4,node=1
2|<script>|\x1b[2J|nlp|2026-01-05T09:00:00|2026-01-05T12:00:00|01:00:00|UNLIMITED|FAILED|cpu=8,gres/gpu=4,node=1
"""
NODES = [{"name": f"n{index}", "class": "A100", "resources": {"gpu": 4, "cpu": 32}} for index in range(4)]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sacct.txt").write_text(SACCT)


@pytest.fixture
def simulate(call):
    return lambda *arguments: json.loads(call("simulate", *arguments, "--no-html", "-o", "json").out)


def test_the_json_has_the_real_waits_beside_the_simulated_ones(simulate):
    found = simulate("sacct.txt", "--nodes", "1x4")
    (run,) = found["runs"]
    jobs = [[job[key] for key in ("name", "queue", "state", "waitSeconds", "realWaitSeconds")] for job in run["jobs"]]
    assert jobs == [["1", "vision", "succeeded", 0, 0], ["2", "nlp", "succeeded", 3660, 10_800]]
    assert [run["shards"][0][key] for key in ("meanWaitSeconds", "realMeanWaitSeconds")] == [1830, 5400]
    assert found["trace"]["skipped"] == {"step": 1}
    assert set(found["trace"]) <= set(re.findall(r"`(\w+)`", (ROOT / "docs" / "simulate.md").read_text()))


def test_a_trace_s_jobs_have_their_users_and_meet_the_terms_of_their_queue(simulate):
    def line(number, user, limit):
        return f"{number}|{user}|2026-01-05T08:00:00|2026-01-05T08:00:00|01:00:00|{limit}|gres/gpu=1"

    lines = [line(1, "ann", "2:00:00"), line(2, "ann", "2:00:00"), line(3, "b@lab", ""), line(4, "", "9-00:00:00")]
    Path("sacct.txt").write_text("\n".join(["JobID|User|Submit|Start|Elapsed|Timelimit|AllocTRES", *lines]))
    Path("c.yaml").write_text("queues: [{name: q, maxTimeLimit: 1d}]")
    found = simulate("c.yaml", "sacct.txt", "--nodes", "1x1")
    starts = [(it["user"], it["startedAt"]) for it in found["runs"][0]["jobs"]]
    assert (starts, found["trace"]["skipped"]) == ([("ann", 0), ("ann", 7200), ("b-lab", 3600)], {"aboveTimeLimit": 1})

    Path("jobs.swf").write_text("; MaxProcs: 1\n1 0 0 60 1 -1 -1 1 60 -1 1 7 3 -1 -1 -1 -1 -1\n")
    assert simulate("jobs.swf")["runs"][0]["jobs"][0]["user"] == "user-7"


def test_a_replay_that_is_cut_off_counts_the_real_waits_up_to_the_same_time(simulate):
    (shard,) = simulate("sacct.txt", "--nodes", "1x4", "--until", "90m")["runs"][0]["shards"]
    assert shard["maxWaitSeconds"] == shard["realMaxWaitSeconds"] == 1800


def test_the_table_and_the_page_show_them_too_and_a_name_stays_text(call):
    output, page = call("simulate", "sacct.txt", "--nodes", "1x4"), Path("simulation.html").read_text()
    assert re.search(r"nlp +- +real +3h +3h +3h\n +simulated +1 +1 +1h1m ", output.out)
    assert re.search(r"2 +<script>\|\\x1b\[2J +nlp +3h +1h1m", output.out)
    assert "Skipped: 1 job step." in output.err
    assert all(text in page for text in ("Skipped: 1 job step.", "&lt;script&gt;|\\x1b[2J", "Real wait", ">real<"))
    assert "<script" not in page


def test_jobs_are_evicted_only_if_the_admin_says_so(simulate):
    Path("c.yaml").write_text(
        "nodes: [{name: n, resources: {gpu: 4}}]\n"
        "queues: [{name: vision, resources: {gpu: {quota: 0}}}, {name: nlp, resources: {gpu: {quota: 4}}}]"
    )
    assert simulate("c.yaml", "sacct.txt")["trace"]["skipped"]["aboveQuota"] == 1
    runs = simulate("c.yaml", "sacct.txt", "--preemptible")["runs"]
    assert [[it["job"] for it in run["evictions"]] for run in runs] == [["1"]] * 3


def test_swf_needs_nothing_else(simulate):
    rest = "-1 " * 13
    Path("jobs.swf").write_text(f"; MaxProcs: 10\n1 50 0 100 10 {rest}\n2 60 7 100 3 {rest}\n3 70 0 1 11 {rest}")
    found = simulate("jobs.swf")
    assert [(job["startedAt"], job["realWaitSeconds"]) for job in found["runs"][0]["jobs"]] == [(0, 0), (100, 7)]
    assert found["trace"]["skipped"] == {"tooLarge": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "used up to 4 GPUs at once, which --nodes 1x4 would hold"),
        (["--nodes", "8"], "such as 16x8"),
        (["--nodes", "999999x8"], "the maximum is"),
        (["--nodes", "1x2"], "no job to replay. Skipped: 1 job step; 2 jobs too large"),
        (["--nodes", "1x4", "--queue-by", "qos"], "lacks sacct's column QOS"),
    ],
)
def test_what_is_missing_is_said(call, options, message):
    assert message in call("simulate", "sacct.txt", *options, status=2).err


def joined(jobs, queues=(), **options):
    traced = [TracedJob("1", "", 0, 0, 60, 30, Size(1))._replace(**job) for job in jobs]
    cluster = Cluster.model_validate({"nodes": NODES, "queues": list(queues)})
    return workload(cluster, Trace("sacct", traced), Options(**options))


@pytest.mark.parametrize(
    ("size", "replicas", "resources", "require"),
    [
        (Size(8, 16, 1 << 30, 2), 2, {"gpu": 4, "cpu": 8}, {}),
        (Size(8, 16, 0, 1), 2, {"gpu": 4, "cpu": 8}, {}),
        (Size(5, 10, 0, 2), 5, {"gpu": 1, "cpu": 2}, {}),
        (Size(0, 64, 0, 1), 2, {"cpu": 32}, {}),
        (Size(1, 1, 0, 1, "a100"), 1, {"gpu": 1, "cpu": 1}, {"class": ["A100"]}),
        (Size(1, 1, 0, 1, "v100"), 1, {"gpu": 1, "cpu": 1}, {}),
        (Size(6), 6, {"gpu": 1}, {}),
    ],
)
def test_a_job_is_divided_to_fit_the_nodes(size, replicas, resources, require):
    (job,) = joined([{"size": size}]).cluster.jobs
    assert (job.replicas, job.model_dump()["resources"], job.require) == (replicas, resources, require)


def test_each_account_gets_a_leaf_and_each_run_a_name():
    queues = [{"name": "Lab"}, {"name": "Vision", "parent": "Lab"}]
    found = joined([{"owner": owner} for owner in ("vision", "lab", "a b", "a/b", "", "\x1b")], queues)
    assert [job.queue for job in found.cluster.jobs] == ["Vision", "Lab.own", "a-b", "a-b.2", "all", "unnamed"]
    assert [job.name for job in found.cluster.jobs][:3] == ["1", "1.2", "1.3"]
    assert [job.queue for job in joined([{"owner": "x"}], queues).cluster.jobs] == ["Vision"]


@pytest.mark.parametrize(("limits", "seconds"), [("trace", [60, 90, None]), ("exact", [60] * 3), ("none", [None] * 3)])
def test_time_limits(limits, seconds):
    jobs = joined([{"limit": 30}, {"limit": 90}, {"limit": None}], time_limits=limits).cluster.jobs
    assert [job.time_limit and job.time_limit.total_seconds() for job in jobs] == seconds
