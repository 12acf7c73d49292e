"""A queue's terms, as files, `plan` and `simulate` meet them."""

import json

import pytest

from apportion import mistakes
from apportion.cluster import Cluster, Job
from apportion.messages import Apply, Submit
from apportion.queues import terms

NODE = {"name": "n", "class": "h100", "resources": {"gpu": 1}}


def cluster(lab, leaf=None, jobs=()):
    queues = [{"name": "q", "parent": "lab"} | (leaf or {}), {"name": "r", "parent": "lab"}, {"name": "lab"} | lab]
    listed = [{"name": f"j{at}", "queue": "q", "resources": {"gpu": 1}} | it for at, it in enumerate(jobs)]
    return {"queues": queues, "nodes": [NODE], "jobs": listed}


@pytest.fixture
def run(call, tmp_path):
    def run(command, document, *options, status=0):
        (file := tmp_path / "cluster.json").write_text(json.dumps(document))
        return call(command, file, *options, status=status)

    return run


@pytest.mark.parametrize(
    ("lab", "leaf", "job", "gets"),
    [
        ({}, {}, {}, (50, None)),
        ({"maxPriority": 0}, {}, {}, (0, None)),
        ({"maxPriority": 10}, {"maxPriority": 90}, {}, (50, None)),
        ({"maxPriority": 10}, {"maxPriority": 90}, {"priority": 90}, (90, None)),
        ({"maxTimeLimit": "4h"}, {}, {}, (50, 4)),
        ({"maxTimeLimit": "4h"}, {"defaultTimeLimit": "1h"}, {}, (50, 1)),
        ({"defaultTimeLimit": "8h"}, {"maxTimeLimit": "2h"}, {}, (50, 2)),
        ({"defaultTimeLimit": "8h"}, {}, {"timeLimit": "9h"}, (50, 9)),
        ({"maxPriority": 1, "maxTimeLimit": "1h"}, {}, {"priority": 9, "running": [{"node": "n"}]}, (9, None)),
        ({"maxPriority": 1, "maxTimeLimit": "1h"}, {}, {"accepted": True}, (50, None)),
    ],
)
def test_what_a_job_gets(lab, leaf, job, gets):
    [settled] = terms.applied_to(Cluster.model_validate(cluster(lab, leaf, [job]))).jobs
    assert (settled.priority, settled.time_limit and settled.time_limit.total_seconds() / 3600) == gets


@pytest.mark.parametrize("command", ["plan", "simulate"])
@pytest.mark.parametrize(
    ("lab", "leaf", "job", "cause"),
    [
        ({"maxPriority": 10}, {}, {"priority": 50}, "job 'j0': its priority 50 is above 10"),
        ({"maxTimeLimit": "1h"}, {}, {"timeLimit": "61m", "arrival": "1d"}, "its timeLimit 1h1m is above 1h"),
        ({"maxTimeLimit": "1h"}, {"defaultTimeLimit": "2h"}, {}, "queue 'q': its defaultTimeLimit 2h is above 1h"),
        ({"maxTimeLimit": 0}, {}, {}, "queue 'lab': a maxTimeLimit of 0"),
        ({}, {"defaultTimeLimit": "0s"}, {}, "queue 'q': a defaultTimeLimit of 0"),
    ],
)
def test_what_is_refused(run, command, lab, leaf, job, cause):
    assert cause in run(command, cluster(lab, leaf, [job]), *["--no-html"] * (command == "simulate"), status=2).err


def test_a_message_tells_a_priority_of_50_from_none():
    jobs = [Job(name="a", queue="q"), Job(name="b", queue="q", priority=50), Job(name="c", queue="q", priority=None)]
    for kind in Submit, Apply:
        received = kind.model_validate_json(kind(jobs=jobs).to_json())
        assert list(map(terms.given_priority, received.jobs)) == [None, 50, None]


def test_a_replay_refuses_jobs_past_waiting_as_they_arrive_and_applies_the_default_limit(run):
    jobs = [
        *[{"user": "ann"}, {"user": "ann", "queue": "r"}, {"user": "ann"}, {"user": "bob"}],
        *[{"user": "ann", "arrival": "1m"}, {"user": "ann", "arrival": "2m"}],
    ]
    document = cluster({"perUser": {"waiting": 2}, "defaultTimeLimit": "1h"}, jobs=jobs)
    options = "--no-html", "--compare", "none"
    [replay] = json.loads(run("simulate", document, *options, "-o", "json").out)["runs"]
    assert [it["state"] for it in replay["jobs"]] == ["failed", "failed", "refused", "failed", "failed", "refused"]
    assert replay["jobs"][2]["reason"] == "ann may have 2 jobs waiting in queue 'lab' (its perUser.waiting)"
    users = [(it["name"], it["jobs"], it["refused"], it["gpuHours"]) for it in replay["shards"][0]["users"]]
    assert users == [("ann", 5, 2, 3), ("bob", 1, 0, 1)]
    text = run("simulate", document, *options).out
    assert "REFUSED" in text
    assert "The first is j2, since ann may have 2 jobs" in text
    assert [line.split()[:2] for line in text.splitlines() if line.startswith(("ann", "bob"))] == [
        ["ann", "5"],
        ["bob", "1"],
    ]
    assert "User by user" in run("simulate", document, "-o", "html").out
    assert "job 'j2' and 2 more: `apply` would refuse it, since ann may have 2" in run("plan", document).err


@pytest.mark.parametrize(
    ("lab", "warning"),
    [
        ({"gpuClasses": {"h100": {"quota": 1}}, "perUser": {"resources": {"gpu": 8}}, "maxTimeLimit": "2d"}, None),
        ({"gpuClasses": {"H100": {"quota": 1}}}, "no node has the class 'H100', so its gpuClasses entry has no effect"),
        ({"gpuClasses": {"b200": {"quota": 1}}}, "no node has the class 'b200'"),
        ({"perUser": {"resources": {"mem": 8}}}, "did you mean 'memory'?"),
        ({"perUser": {"resources": {"memory": 64000}}}, "the memory of perUser 64000 is in bytes"),
        ({"maxTimeLimit": 1440}, "maxTimeLimit 1440 is 24m; did you mean 1d?"),
    ],
)
def test_warnings(lab, warning):
    found = mistakes.in_cluster(Cluster.model_validate(cluster(lab)))
    assert [warning in it for it in found] == [True] * bool(warning), found
