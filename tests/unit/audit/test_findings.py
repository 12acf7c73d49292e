"""Each kind of finding, on the smallest cluster that shows it."""

import pytest

from apportion_audit import audit as auditing
from apportion_audit.explain.job import explain_job
from apportion_audit.findings import dry_run
from apportion_reports.audit import text
from tests.support.audit.clusters import ADMINS_EXAMPLE, audited, job, node, queue, surveyed

TWO = [queue("a", 8), queue("b", 0)]
FULL = [node("n", 8)]
BLOCKED = {
    "minRuntime": (
        {
            "shards": [{"name": "default", "minRuntime": "1h"}],
            "jobs": [job("a", 8), job("b", 5, 5, age="2h"), job("b", 3, 3, age="10m", name="young")],
        },
        5,
    ),
    "notPreemptible": ({"jobs": [job("a", 8), job("b", 6, 6), job("b", 2, 2, name="fixed", preemptible=False)]}, 6),
    "constraints": (
        {
            "nodes": [node("n", 4), node("fast", 4, labels={"class": "fast"})],
            "jobs": [job("a", 8, require={"class": "fast"}), job("b", 4, 4), job("b", 4, 4, on="fast", name="b2")],
        },
        4,
    ),
    "tooLarge": ({"jobs": [job("a", 1, gpu=16), job("b", 8, 8)]}, 0),
    "bounds": (
        {
            "jobs": [
                job("a", 1, gpu=8, preemptible=False),
                job("a", 1, 1, gpu=0.5, name="x", preemptible=False),
                job("b", 7, 7),
            ]
        },
        0,
    ),
    "fairShare": ({"queues": [queue("a", 4), queue("b", 4)], "jobs": [job("a", 1, gpu=8), job("b", 8, 8)]}, 0),
    "fragmentation": (
        {
            "queues": [queue("a", 4), queue("b", 0), queue("c", 2)],
            "nodes": [node("n", 4), node("m", 4)],
            "jobs": [
                *(job("a", 1, gpu=4), job("b", 3, 3), job("b", 3, 3, on="m", name="b2")),
                *(job("c", 1, 1, on=on, name=on, preemptible=False) for on in "nm"),
            ],
        },
        0,
    ),
    "outranked": (
        {
            "shards": [{"name": "default", "inQuotaReclaim": "strictPriority"}],
            "queues": [queue("a", 8), queue("b", 0, priority=200)],
            "jobs": [job("a", 8), job("b", 8, 8)],
        },
        0,
    ),
    "otherWork": (
        {
            "queues": [*TWO, queue("c", 0)],
            "nodes": [node("n", 8, resources={"gpu": 8, "cpu": 4})],
            "jobs": [
                job("a", 1, resources={"gpu": 8, "cpu": 1}),
                job("b", 8, 8),
                job("c", 1, 1, resources={"cpu": 4}, preemptible=False),
            ],
        },
        0,
    ),
    "otherRoom": ({"nodes": [node("n", 10)], "jobs": [job("a", 8), job("b", 8, 8)]}, 6),
}


@pytest.fixture(params=["whole", "pair by pair"])
def both_kinds_of_dry_run(request, monkeypatch):
    monkeypatch.setattr(auditing, "can_run_whole", lambda *_: request.param == "whole")


@pytest.mark.parametrize("kind", BLOCKED)
def test_what_blocks_the_rest_of_a_pair(both_kinds_of_dry_run, kind):
    cluster, reclaimable = BLOCKED[kind]
    (pair,) = audited({"queues": TWO, "nodes": FULL} | cluster).pairs
    assert pair.reclaimable == reclaimable == sum(victim.gpus for victim in pair.victims)
    assert [(it.kind, it.gpus) for it in pair.blockers] == [(kind, pair.gpus - reclaimable)]


def test_the_sentences_of_a_pair():
    (pair,) = audited({"queues": TWO, "nodes": FULL} | BLOCKED["minRuntime"][0]).pairs
    assert [pair.message, *pair.details, pair.suggestion] == [
        "a is starved of 8 GPUs that b has borrowed. "
        "It uses 0 of the 8 GPUs that it deserves, and b is 8 over its quota.",
        "Reclaim can return 5 GPUs now, by evicting b-job (5).",
        "A minimum runtime protects 3 GPUs for another 50m.",
        "Wait, or lower the minRuntime of b.",
    ]


def aged(name, *ages, on="n"):
    return job("b", len(ages), gpu=4, name=name, minReplicas=len(ages)) | {
        "running": [{"node": on, "age": age} for age in ages]
    }


@pytest.mark.parametrize(
    ("running", "wait"),
    [
        ([aged("x", "55m"), aged("y", "1m"), aged("z", "55m", on="m"), aged("w", "2m", on="m")], "58m"),
        ([aged("x", "5h"), aged("y", "50m"), aged("z", "1m", "1m", on="m")], "10m"),
        ([aged("x", "5h", "10m"), aged("z", "1m", "1m", on="m")], "50m"),
    ],
    ids=["the first to end are on two nodes", "half may go now", "a gang with a young member"],
)
def test_the_wait_is_the_one_after_which_the_gpus_return(both_kinds_of_dry_run, running, wait):
    queues = [queue("a", 8), queue("b", 8, minRuntime="1h")]
    cluster = {"queues": queues, "nodes": [*FULL, node("m", 8)], "jobs": [job("a", 1, gpu=8), *running]}
    (pair,) = audited(cluster).pairs
    assert pair.details[1:] == [f"A minimum runtime protects 8 GPUs for another {wait}."]
    assert explain_job(surveyed(cluster), "a-job").remedies[0].startswith(f"Wait {wait} for ")


def test_waiting_is_not_suggested_if_it_would_not_help(both_kinds_of_dry_run):
    cluster = BLOCKED["fragmentation"][0] | {"shards": [{"name": "default", "minRuntime": "1h"}]}
    cluster["jobs"] = [it | {"running": [on | {"age": "1m"} for on in it["running"]]} for it in cluster["jobs"]]
    assert [it.kind for it in audited(cluster).pairs[0].blockers] == ["fragmentation"]


OVERSOLD = {
    "queues": [queue("a", 9), queue("first", 8, priority=200), TWO[1]],
    "nodes": FULL,
    "jobs": [job("a", 9), job("first", 8), job("b", 8, 8)],
}


def test_a_queue_that_comes_first_is_given_what_the_pair_is_not():
    report = audited(OVERSOLD)
    assert [(it.kind, it.gpus) for it in report.pairs[0].blockers] == [("otherQueue", 8)]
    assert [(it.queue, it.obtainable) for it in report.unpaired] == [("first", 8), ("a", 0)]


def test_a_pair_that_was_tried_alone_promises_nothing_against_other_queues(monkeypatch):
    monkeypatch.setattr(dry_run, "_MAX_WORK_FOR_A_WHOLE_RUN", 0)
    report = audited(OVERSOLD)
    assert report.pairs[0].details[0].endswith("if no other queue comes first.")
    assert [it.obtainable for it in report.unpaired] == [None, None]


def test_starvation_that_in_quota_reclaim_will_end_needs_no_action():
    queues = [queue("a", 4, priority=200), queue("b", 8)]
    shards = [{"name": "default", "inQuotaReclaim": "withinQuota"}]
    (it,) = audited({"shards": shards, "queues": queues, "nodes": FULL, "jobs": [job("a", 4), job("b", 8, 8)]}).unpaired
    assert (it.details, it.suggestion[:16]) == (["The scheduler can give it 4 GPUs now."], "No action needed")


def test_a_victim_is_named_with_all_that_it_loses():
    jobs = [job("a", 1), job("b", 8, 8, minReplicas=8)]
    (pair,) = audited({"queues": TWO, "nodes": FULL, "jobs": jobs}).pairs
    assert pair.details == ["Reclaim can return 1 GPU now, by evicting b-job (1 of the 8 that it would lose)."]


def test_the_largest_finding_of_any_shard_comes_first():
    queues = [queue("a", 2), queue("b", 8, shard="east"), queue("c", 4)]
    report = audited({"shards": [{"name": "east"}], "queues": queues})
    assert [it.queue for it in report.unused] == ["b", "c", "a"]


def test_unused_quota_adds_up_to_no_more_than_its_parent_has():
    queues = [queue("p", 8), *(queue(name, 8, parent="p") for name in "abc")]
    assert "Queues leave 8 GPUs of their quota unused" in audited({"queues": queues, "nodes": FULL}).summary


def test_the_tree_says_how_many_gpus_a_partial_utilisation_covers():
    jobs = [job("a", 2, 2, gpuUsage=0), job("a", 6, 6, name="unmeasured")]
    assert text.tree(audited({"queues": TWO, "nodes": FULL, "jobs": jobs}).queues)[1].endswith("0% of 2")


def test_a_pair_that_was_not_tried_is_unknown_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr(dry_run, "_MAX_WORK_FOR_A_WHOLE_RUN", 0)
    monkeypatch.setattr(dry_run, "_STEPS_FOR_SINGLE_PAIRS", 1)
    cluster = {
        "queues": [queue("a", 5), queue("c", 3), TWO[1]],
        "nodes": FULL,
        "jobs": [job("a", 5), job("c", 3), job("b", 8, 8)],
    }
    report = audited(cluster)
    assert [pair.reclaimable for pair in report.pairs] == [5, None]
    assert "at least 5" in report.summary
    assert "1 largest of 2 pairs" in report.unknown[0]
    assert [pair.reclaimable for pair in audited(cluster, thorough=True).pairs] == [5, 3]


@pytest.mark.parametrize(
    ("kind", "queues", "jobs"),
    [
        ("capacity", [queue("a", 8), queue("b", 8)], [job("a", 3), job("b", 8, 8)]),
        (
            "parentLimit",
            [queue("p", 4, 4), queue("a", 4, parent="p"), queue("b", 4, parent="p")],
            [job("a", 3), job("b", 4, 4)],
        ),
        (
            "parentQuota",
            [queue("p", 4), queue("a", 4, parent="p"), queue("b", 4, parent="p"), queue("c", 4)],
            [job("a", 3), job("b", 4, 4), job("c", 4, 4)],
        ),
        ("unlimitedQuota", [queue("a", 4), queue("b", "unlimited")], [job("a", 3), job("b", 8, 8)]),
        ("fit", [queue("a", 8)], [job("a", 3, require={"class": "missing"})]),
    ],
)
def test_the_cause_of_starvation_without_a_borrower(kind, queues, jobs):
    report = audited({"queues": queues, "nodes": FULL, "jobs": jobs})
    assert [(it.queue, it.gpus, it.kind) for it in report.unpaired] == [("a", 3, kind)]
    assert report.unpaired[0].details[0].startswith("Job a-job is pending: ")
    assert not report.pairs


def test_nothing_is_paired_across_shards():
    queues = [queue("a", 8, shard="east"), queue("b", 0)]
    report = audited(
        {"shards": [{"name": "east"}], "queues": queues, "nodes": FULL, "jobs": [job("a", 8), job("b", 8, 8)]}
    )
    assert (report.pairs, [(it.shard, it.queue) for it in report.unpaired]) == ([], [("east", "a")])


def test_an_unlimited_quota_borrows_nothing_and_is_starved_by_its_fair_share():
    report = audited(
        {"queues": [queue("a", "unlimited"), TWO[1]], "nodes": FULL, "jobs": [job("a", 6, 1), job("b", 7, 7)]}
    )
    line = report.queues[0]
    assert (line.quota, line.borrowed, line.unused_quota, line.starved) == (None, 0, 0, 5)


def test_a_tree_as_deep_as_a_file_may_have():
    chain = [queue(f"q{n}", 8, parent=f"q{n - 1}" if n else None) for n in range(1000)]
    report = audited({"queues": [*chain, TWO[1]], "nodes": FULL, "jobs": [job("q999", 2), job("b", 8, 8)]})
    assert [(it.starved, it.reclaimable) for it in report.pairs] == [("q999", 2)]


@pytest.mark.parametrize(
    ("jobs", "recoverable"),
    [
        ([job("a", 5, 5, gpuUsage=0)], [5]),
        ([job("a", 5, 5)], []),
        ([job("a", 5, 5, gpuUsage=0.1)], []),
        ([job("a", 1, 1, gpu=0.5, gpuUsage=0)], []),
        ([job("a", 7, 7, gpuUsage=0), job("a", 1, 1, gpuUsage=0.72, name="busy")], [7]),
        ([job("a", 2, 2, gpuUsage=0), job("a", 6, 6, name="unmeasured")], [2]),
        ([job("a", 2, 2, gpuUsage=0.9), job("a", 6, 0, gpuUsage=0, name="waiting")], []),
    ],
)
def test_only_what_runs_and_was_measured_is_idle(jobs, recoverable):
    report = audited({"queues": [queue("p", 8), queue("a", 8, parent="p")], "nodes": FULL, "jobs": jobs})
    assert [it.recoverable for it in report.idle] == recoverable


def test_unused_quota_is_listed_once_at_the_deepest_queue():
    queues = [queue("p", 8), queue("a", 6, parent="p")]
    report = audited({"queues": queues, "nodes": FULL, "jobs": [job("a", 1, 1)]})
    assert [(it.queue, it.gpus) for it in report.unused] == [("a", 5), ("p", 2)]
    assert [it.unused_quota for it in report.queues] == [7, 5]


def test_the_summary():
    assert audited(ADMINS_EXAMPLE).summary == (
        "Queues are 12 GPUs short of their quota because other queues have borrowed GPUs. Reclaim can return 12 now. "
        "About 8 GPUs can be recovered from idle jobs. Queues leave 6 GPUs of their quota unused. "
        "Utilisation was measured for 98% of the 40 GPUs in use."
    )
    assert audited({"nodes": FULL}).summary == "There are no queues to audit."


def test_the_summary_names_the_cause_of_starvation_without_a_borrower():
    cluster = {"queues": [queue("a", 1), queue("b", 8)], "nodes": FULL, "jobs": [job("a", 1), job("b", 8, 8)]}
    assert audited(cluster).summary.startswith(
        "Queues are 1 GPU short of their quota because the cluster is too small."
    )
