"""`explain queue` and `explain job`."""

import json

import pytest

from apportion_audit.explain.job import explain_job
from apportion_audit.explain.queue import explain_queue
from tests.support.audit.clusters import job, node, queue, surveyed

FULL = [node("n", 8)]


def steps(name, queues, gpus=11, **more):
    leaves = [it["name"] for it in queues if it["name"] not in {each.get("parent") for each in queues}]
    cluster = {"queues": queues, "nodes": [node("n", gpus)], "jobs": [job(leaf, 10) for leaf in leaves]} | more
    return [division.steps for division in explain_queue(surveyed(cluster), name).divisions]


def test_a_share_by_weight_with_a_remainder():
    assert steps("b", [queue("a", 2), queue("b", 2, weight=4)]) == [
        [
            "The demand of b is 10. Its quota is 2, so it deserves 2.",
            "The quotas give these queues 4, which leaves a surplus of 7.",
            "Queues of its priority that need more divide 7 by weight. b has 80% of their weight, which is worth 5.6, "
            "rounded down to 5.",
            "What rounding leaves over goes to the largest remainders. b gets 1.",
            "So b has a fair share of 8.",
        ]
    ]


@pytest.mark.parametrize(
    ("queues", "mode", "sentence"),
    [
        ([queue("a", 2, weight=0), queue("b", 2)], "disabled", "none of the surplus, because its weight is 0."),
        ([queue("a", 2), queue("b", 2, priority=200)], "disabled", "higher priorities take it all."),
        ([queue("a", 8), queue("b", 8)], "disabled", "so their shares overlap."),
        ([queue("a", 2, limit=3)], "disabled", "The demand of a is 3, capped by its limit."),
        ([queue("a", 8), queue("b", 8, priority=200)], "withinQuota", "come first and leave 3, so it gets 3."),
    ],
)
def test_each_reason_for_a_small_share_is_named(queues, mode, sentence):
    (found,) = steps("a", queues, shards=[{"name": "default", "inQuotaReclaim": mode}])
    assert sentence in " ".join(found)


def test_a_nested_queue_is_derived_level_by_level():
    top, below = steps("a", [queue("p", 4), queue("x", 7), queue("a", 1, parent="p"), queue("b", 1, parent="p")])
    assert (top[-1], below[-1]) == ("So p has a fair share of 4.", "So a has a fair share of 2.")


def test_a_kai_queue_is_derived_by_the_same_engine(call, hostile):
    name = "w" * 250
    without, given = (
        json.loads(call("explain", "queue", name, "--from", hostile, *size, "-o", "json").out)
        for size in ([], ["--gpus", 40])
    )
    assert (without["fairShare"], given["fairShare"], given["unknown"]) == (4, 8, [])
    assert "--gpus" in without["unknown"][0]


@pytest.mark.parametrize(
    ("queues", "waiting", "remedies"),
    [
        ([queue("a", 8), queue("b", 0)], job("a", 1), ["No action needed: it can start now, by evicting b-job"]),
        ([queue("a", 8), queue("b", 0, minRuntime="1h")], job("a", 1), ["Wait 50m for "]),
        ([queue("a", 0, weight=0), queue("b", 0)], job("a", 1), ["Raise the gpu quota of a to 1"]),
        ([queue("a", 4, limit=1), queue("b", 0)], job("a", 1, gpu=2), ["Raise the gpu limit of a to 2"]),
        ([queue("a", 4, priority=200), queue("b", 8)], job("a", 1), ["Set the shard's inQuotaReclaim to withinQuota"]),
        ([queue("b", 8)], job("b", 1, name="a-job"), ["Set shrinkForWaiting on b", "Submit it with priority 51"]),
        ([queue("a", 8), queue("b", 0)], job("a", 1, require={"class": "x"}), ["Submit it without `require`"]),
        ([queue("a", 8), queue("b", 0)], job("a", 9, minReplicas=9), ["Submit it with minReplicas 1"]),
        (
            [queue("a", 0), queue("b", 0)],
            job("a", 1, preemptible=False),
            ["Raise the gpu quota", "Submit it as preemptible"],
        ),
        ([queue("a", 8), queue("b", 8)], job("a", 1), ["No single change", "Add nodes."]),
    ],
)
def test_only_changes_that_would_start_the_job_are_named(queues, waiting, remedies):
    cluster = {"queues": queues, "nodes": FULL, "jobs": [job("b", 8, 8, age="10m"), waiting]}
    found = explain_job(surveyed(cluster), "a-job").remedies
    assert [it[: len(start)] for it, start in zip(found, remedies, strict=True)] == remedies


@pytest.mark.parametrize(
    ("limit", "gpus", "advice"),
    [
        ("unlimited", 1, "wait for other jobs to end"),
        ("unlimited", 64, "would not fit even the empty shard"),
        (1, 2, "room within its queue's limit"),
    ],
)
def test_waiting_is_the_advice_only_if_it_can_be_enough(limit, gpus, advice):
    queues = [queue("a", 1, limit), queue("b", 8)]
    jobs = [job("b", 8, 8, preemptible=False), job("a", 1, gpu=gpus)]
    found = explain_job(surveyed({"queues": queues, "nodes": FULL, "jobs": jobs}), "a-job")
    (remedy,) = set(found.remedies) - set(found.needs_admin)
    assert advice in remedy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["queue", "team_a"], "did you mean 'team-a'"),
        (["job", "batch-jbo"], "did you mean 'batch-job'"),
        (["queue", "batch", "--resource", "fpga"], "has only gpu, cpu, memory"),
        (["queue", "batch", "--gpus", "8"], "nodes are known"),
    ],
)
def test_mistakes_are_named(call, example, arguments, message):
    assert message in call("explain", *arguments, "--from", example, status=2).err


def test_a_pending_reason_is_laid_out_as_its_cause_and_then_a_line_for_each_detail(call, example):
    lines = call("explain", "job", "team-a-job", "--from", example).out.splitlines()
    assert lines[:4] == [
        "Job team-a-job, in queue team-a",
        "",
        "It runs 4 of its 20 replicas, and the next is pending: all GPUs are busy.",
        "  It asks for 1 gpu.",
    ]
    assert lines[-3:-1] == ["", "What you can do:"]


@pytest.mark.parametrize(
    ("mode", "terms", "sentence"),
    [
        ("disabled", (8,), "only a higher priority can evict it. It may be moved to another node, within maxMoveLoss."),
        ("disabled", (8, 4), "It can be reclaimed, because a is over its limit."),
        (
            "strictPriority",
            (4,),
            "reclaimed by subtrees of the same or a higher priority, because a is over its quota.",
        ),
    ],
)
def test_what_could_stop_a_running_job(mode, terms, sentence):
    shards = [{"name": "default", "inQuotaReclaim": mode}]
    cluster = {"shards": shards, "queues": [queue("a", *terms)], "nodes": FULL, "jobs": [job("a", 8, 8)]}
    assert explain_job(surveyed(cluster), "a-job").status.endswith(sentence)


def test_a_job_that_fits_only_until_those_ahead_of_it_start():
    cluster = {"queues": [queue("a", 1)], "nodes": [node("n", 1)], "jobs": [job("a", 1), job("a", 1, name="late")]}
    first, late = (explain_job(surveyed(cluster), name) for name in ("a-job", "late"))
    assert first.remedies[0].startswith("No action needed")
    assert ("all GPUs are busy" in late.status, "jobs ahead of it" in late.status) == (True, True)
    assert late.remedies[0].startswith("Submit it with priority 51")


def test_a_job_that_fits_only_another_shard_is_sent_there():
    nodes = [*FULL, node("big", 16, shard="east")]
    cluster = {"shards": [{"name": "east"}], "queues": [queue("a", 16)], "nodes": nodes, "jobs": [job("a", 1, gpu=16)]}
    assert explain_job(surveyed(cluster), "a-job").remedies == [
        "Submit it to a queue of shard east, whose nodes it fits."
    ]
