"""What the audit and `explain` say about the users of a queue."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from apportion.callers import Caller
from apportion_audit.audit import audit
from apportion_audit.explain.job import explain_job
from apportion_audit.explain.queue import explain_queue
from tests.support.audit.clusters import audited, job, node, queue, surveyed

BOB = Caller("submitter", "bob", ("lab",), account="bob")


def of(user, replicas, running=0, **more):
    return job("lab", replicas, running, user=user, **{"name": f"{user}-job"} | more)


def lab(*jobs, gpus=8, others=(), **terms):
    return {"queues": [queue("lab", gpus, **terms), *others], "nodes": [node("n", gpus)], "jobs": list(jobs)}


def explained(cluster, name, reader=None):
    survey = surveyed(cluster)
    survey.reader = reader or survey.reader
    return explain_job(survey, name)


def test_a_user_behind_a_teammate_is_starved(call, tmp_path):
    cluster = lab(of("ann", 300, 8), of("bob", 1))
    survey = surveyed(cluster)
    survey.at, survey.now_ms = datetime.now(UTC), 3 * 3_600_000
    report = audit(survey)
    (found,) = report.starved_users
    assert found.message.startswith("bob has waited 3h in lab with 0 of its 8 GPUs, while ann holds 8 in 1 job.")
    assert (found.job, found.waited_seconds, "perUser" in found.suggestion) == ("bob-job", 10_800, True)
    assert report.summary.startswith("1 user is starved within a queue")
    (file := tmp_path / "cluster.json").write_text(json.dumps(cluster))
    for kind, status in (("starved", 4), ("any", 4), ("violation", 0)):
        assert "Starved user: bob waits" in call("audit", "--from", file, "--fail-on", kind, status=status).out


@pytest.mark.parametrize(
    ("cluster", "starved"),
    [
        (lab(of("ann", 9, 5), of("bob", 9, 4), gpus=9), []),
        (lab(of("ann", 9, 6), of("bob", 9, 3), gpus=9), ["bob"]),
        (lab(of("ann", 7, 7), of("bob", 1)), []),  # A GPU is free.
        (lab(of("ann", 8, 8), of("bob", 1, gpu=16)), []),
        (lab(of("ann", 8, 8), of("bob", 1, gpu=6), limit=4), []),
        (lab(of("ann", 4, 4), of("bob", 1), limit=4), ["bob"]),
        (lab(of("ann", 7, 7), of("bob", 1, 1), of("bob", 1, name="more"), perUser={"running": 1}), []),
        (lab(of("ann", 8, 8), of("bob", 1, priority=90)), []),  # It preempts.
        (lab(of("ann", 4, 4, gpu=0.25), of("bob", 1, gpu=0.25), gpus=1), ["bob"]),
        (lab(of("ann", 8, 8), *(of(f"u{n}", 1) for n in range(100))), sorted(f"u{n}" for n in range(100))),
    ],
)
def test_who_counts_as_starved(cluster, starved):
    assert sorted(it.user for it in audited(cluster).starved_users) == starved


def test_gpus_that_a_job_cannot_use_do_not_starve_its_user():
    cluster = lab(
        of("ann", 8, 8), of("bob", 1, require={"class": "x"}), job("other", 4, 4, on="x"), others=[queue("other", 4)]
    )
    cluster["nodes"].append(node("x", 4, **{"class": "x"}))
    assert audited(cluster).starved_users == []


@pytest.mark.parametrize(
    ("caps", "waiting", "short", "capped"),
    [
        ({"resources": {"gpu": 2}}, [of("ann", 4, name="w")], 0, 4),
        ({"resources": {"gpu": 4}}, [of("ann", 1, gpu=4, name="w")], 0, 4),
        ({"resources": {"gpu": 5}}, [of("ann", 2, minReplicas=2, name=f"w{n}") for n in range(3)], 2, 4),
        ({"running": 1}, [of("ann", 4, name="w")], 0, 4),
        ({"running": 2}, [of("ann", 1, name=f"w{n}") for n in range(5)], 1, 4),
    ],
)
def test_what_a_cap_holds_back_is_no_violation(caps, waiting, short, capped):
    report = audited(lab(of("ann", 2, 2), job("other", 6, 6), *waiting, others=[queue("other", 0)], perUser=caps))
    assert [(it.gpus, it.reclaimable) for it in report.pairs] == [(short, short)] * bool(short)
    assert (report.unpaired, report.queues[0].starved, report.queues[0].capped) == ([], short, capped)


def test_an_idle_job_is_named_in_a_busy_queue_unless_it_has_just_started(call, tmp_path):
    idle = of("bob", 2, 2, gpuUsage=0.02, age="3h"), of("cat", 1, 1, gpuUsage=0, age="1m")
    cluster = lab(of("ann", 5, 5, gpuUsage=0.95), *idle)
    report = audited(cluster)
    assert (report.idle, [it.message for it in report.idle_jobs]) == (
        [],
        ["bob-job, of bob in lab, has 2 GPUs at a utilisation of 2% since it started 3h ago."],
    )
    assert "About 1 GPU can be recovered" in report.summary
    assert "--idle-after" in report.unknown[0]
    assert [it.user for it in audited(cluster, idle_after=timedelta(0)).idle_jobs] == ["bob", "cat"]
    (file := tmp_path / "cluster.json").write_text(json.dumps(cluster))
    call("audit", "--from", file, "--fail-on", "idle", status=4)
    call("audit", "--from", file, "--fail-on", "idle", "--idle-after", "4h")


def test_a_job_that_has_become_busy_is_not_idle():
    survey = surveyed(lab(of("ann", 2, 2, gpuUsage=0.9)))
    survey.jobs[0].mean = 0.01
    assert audit(survey).idle_jobs == []


@pytest.mark.parametrize(
    ("cluster", "reader", "is_suggested"),
    [
        (lab(of("ann", 8, 8), of("bob", 1)), None, False),
        (lab(of("bob", 8, 8, name="old"), of("ann", 1), of("bob", 1)), BOB, False),
        (lab(of("bob", 8, 8, name="old"), of("bob", 1)), BOB, True),
        (lab(of("bob", 8, 8, name="old"), of("bob", 1)), BOB._replace(account=None), False),
        (lab(of("bob", 8, 8, name="old"), of("bob", 1), maxPriority=50), BOB, False),
    ],
)
def test_a_priority_is_suggested_only_over_ones_own_jobs_and_within_the_maximum(cluster, reader, is_suggested):
    assert ("priority" in " ".join(explained(cluster, "bob-job", reader).remedies)) == is_suggested


@pytest.mark.parametrize("reader", [BOB, Caller("viewer", "eve")])
def test_only_an_admin_is_told_to_change_a_queue_or_add_nodes(reader):
    limited, full = lab(of("bob", 1, gpu=4), limit=2), lab(of("ann", 1, 1, gpu=8), of("bob", 1))
    assert [explained(it, "bob-job").needs_admin for it in (limited, full)] == [
        ["Raise the gpu limit of lab to 4: it would start on free resources."],
        ["Add nodes."],
    ]
    for cluster in (limited, full):
        found = explained(cluster, "bob-job", reader)
        assert (found.needs_admin, [it.split(".")[0] for it in found.remedies]) == (
            [],
            ["No single change to the job would start it"],
        )


def test_it_says_whose_turn_it_is():
    cluster = lab(of("ann", 6, 6, name="a"), of("cat", 2, 2, name="c"), of("ann", 1), of("cat", 1), of("bob", 1))
    assert explained(cluster, "ann-job").status.endswith("bob (0 GPUs) and cat (2 GPUs) before ann (6 GPUs).")
    assert explained(cluster, "bob-job").status.endswith("goes first: that is bob (0 GPUs).")


@pytest.mark.parametrize(
    ("caps", "gpus", "own", "admin"),
    [
        (
            {"running": 1},
            1,
            "Wait for 1 of bob's jobs to end, or cancel some of them: old.",
            "2 running jobs",
        ),
        ({"resources": {"gpu": 3}}, 3, "Wait for bob's jobs to free 2 gpu", "5 gpu"),
        ({"resources": {"gpu": 3}}, 4, "Submit it with a smaller request. Queue lab allows each user 3 gpu.", "6 gpu"),
    ],
)
def test_it_says_which_cap_binds_and_what_frees_it(caps, gpus, own, admin):
    cluster = lab(of("bob", 2, 2, name="old"), of("ann", 1, 1), of("bob", 1, gpu=gpus), perUser=caps)
    (remedy,) = explained(cluster, "bob-job", BOB).remedies
    assert remedy.startswith(own)
    assert explained(cluster, "bob-job").needs_admin == [
        f"Raise the perUser cap of lab to {admin}: it would start on free resources."
    ]


def test_a_queue_is_explained_with_its_users_and_their_caps():
    found = explain_queue(surveyed(lab(of("ann", 9, 4), of("bob", 1), perUser={"resources": {"gpu": 4}})), "lab")
    assert [(it.name, it.allocated["gpu"], it.waiting) for it in found.users] == [("ann", 4, 0), ("bob", 0, 1)]
    assert found.conclusion[-1] == "Each user may have 4 gpu."
