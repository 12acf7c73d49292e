"""Sweeps, pipelines and changes to jobs, from the command line, with real processes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from apportion.cluster import Job
from tests.support.waiting import wait_until

RUN = "run", "-q", "q", "--cpu", "10m", "--memory", "64Mi", "--disk", "1Mi"


def names(cluster, *arguments):
    return [it["name"] for it in cluster.json("get", "jobs", *arguments)]


def test_a_sweep_in_which_one_run_fails_and_is_run_again(cluster, tmp_path):
    script = f"i=$APPORTION_ARRAY_INDEX; echo run $i; echo $i >> {tmp_path}/ran; [ $i != 7 ] || ! mkdir {tmp_path}/once"
    cluster.cli(*RUN, "--name", "sweep", "--array", "0-11%4", "-d", "--", "sh", "-c", script)
    done = cluster.cli("wait", "sweep", check=False)
    assert done.returncode == 1
    assert "array sweep: 11 succeeded, 1 failed\n" in done.stderr
    assert "1 of its 12 jobs failed: sweep.7" in done.stderr
    [_, row] = cluster.cli("get", "jobs", "sw*").stdout.splitlines()
    assert row.startswith("sweep [0-11%4]")
    assert len(cluster.cli("get", "jobs", "sweep").stdout.splitlines()) == 14
    assert names(cluster, "sweep", "--state", "failed") == ["sweep.7"]

    assert cluster.cli("rerun", "sweep").stdout == "job sweep.7 resubmitted\n"
    assert [it["state"] for it in cluster.json("wait", "sweep")] == ["succeeded"] * 12
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == sorted([*range(12), 7])
    assert cluster.cli("logs", "sweep.7").stdout == "run 7\nrun 7\n"


def test_a_pipeline_goes_on_without_its_client(cluster, tmp_path):
    def step(name, *options, then="true"):
        cluster.cli(*RUN, "--name", name, *options, "-d", "--", "sh", "-c", f"echo {name} >> {tmp_path}/order; {then}")

    step("prepare", "--paused")
    step("train", "--after", "prepare", then="false")
    step("evaluate", "--after", "train")
    step("alert", "--after-failure", "evaluate")
    assert "waiting for job prepare to succeed" in cluster.cli("explain", "job", "train").stdout
    cluster.cli("resume", "prepare")
    done = cluster.cli("wait", "alert", "evaluate", check=False)
    assert done.returncode == 1
    assert "job evaluate was cancelled: it waited for job train to succeed, which has failed" in done.stderr
    assert (tmp_path / "order").read_text().split() == ["prepare", "train", "alert"]


def test_a_name_is_used_again_only_on_request(cluster):
    line = *RUN, "--name", "again"
    assert cluster.cli(*line, "--", "echo", "one").stdout == "one\n"
    assert "nothing new runs" in cluster.cli(*line, "--", "echo", "one").stderr
    assert "--replace" in cluster.cli(*line, "--", "echo", "two", check=False).stderr
    assert cluster.cli(*line, "--replace", "--", "echo", "two").stdout == "two\n"
    assert cluster.cli("logs", "again").stdout == "one\ntwo\n"
    assert [it["run"] for it in cluster.json("history", "--job", "again")] == [1, 2]


def test_a_gang_with_restart_all_runs_a_rank_again_that_had_succeeded(cluster, tmp_path):
    script = f"echo $RANK >> {tmp_path}/ran; [ $RANK = 0 ] || ! mkdir {tmp_path}/once"
    cluster.cli(*RUN, "--replicas", "2", "--retries", "1", "--restart-all", "--", "sh", "-c", script)
    assert sorted((tmp_path / "ran").read_text().split()) == ["0", "0", "1", "1"]


def test_many_jobs_are_listed_and_changed_at_once(cluster):
    jobs = [
        {"name": f"many-{at}", "queue": f"sim-{'ab'[at % 2]}", "user": ("ann", "bob", None)[at % 3]} for at in range(6)
    ]
    cluster.apply({"jobs": jobs})
    assert names(cluster, "many-*", "--mine", "--active") == ["many-2", "many-5"]
    assert cluster.cli("update", "many-?", "--priority", "9").stdout.count("priority: 50 -> 9") == 6
    assert (
        cluster.cli("cancel", "--queue", "sim-b", "--user", "ann,bob").stdout
        == "job many-1 cancelled\njob many-3 cancelled\n"
    )
    wait_until(lambda: names(cluster, "many-*", "--active") == ["many-0", "many-2", "many-4", "many-5"])
    cluster.cli("cancel", "many-*")
    assert len(json.loads(cluster.cli("wait", "many-*", "-o", "json", check=False).stdout)) == 6
    cluster.cli("delete", "job", "many-*")
    assert names(cluster, "many-*") == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ((*RUN, "--array", "9-0", "true"), "runs backwards"),
        ((*RUN, "--array", "0-999999999", "true"), "the maximum is 100,000"),
        ((*RUN, "--array", "0-9%0", "true"), "parallel"),
        ((*RUN, "--after", "nobody", "true"), "unknown job 'nobody'"),
        ((*RUN, "--name", "self", "--after", "self", "true"), "would wait for itself"),
        ((*RUN, "--replace", "true"), "--replace needs --name"),
        (("cancel",), "no job was named"),
        (("cancel", "--queue", "sim-c"), "unknown queue 'sim-c'"),
        (("update", "any"), "nothing to update"),
        (("wait", "none-*"), "no job matches 'none-*'"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(cluster, call, monkeypatch, line, cause):
    monkeypatch.setenv("APPORTION_HOME", str(cluster.home))
    before = call("actions").out
    assert cause in call(*line, status=2).err
    assert call("actions").out == before


async def test_completion_offers_an_array_and_then_its_members(cluster, client):
    def offered(typed):
        words = {"_APPORTION_COMPLETE": "bash_complete", "COMP_WORDS": f"apportion cancel {typed}", "COMP_CWORD": "2"}
        done = subprocess.run(
            [Path(sys.executable).with_name("apportion")],
            env=cluster.environment | words,
            capture_output=True,
            text=True,
        )
        return [line.partition(",")[2] for line in done.stdout.split()]

    await client.submit([Job(name="tab", queue="sim-a", array="0-2999", paused=True), Job(name="table", queue="sim-a")])
    assert offered("ta") == ["tab", "table"]
    assert offered("tab.299") == ["tab.299", *(f"tab.299{digit}" for digit in range(10))]
    assert (await client.job("tab")).array.pending == 3000
