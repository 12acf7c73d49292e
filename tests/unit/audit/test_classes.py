"""The audit and `explain` of a cluster with GPU classes."""

import json
import os

import pytest

from apportion_audit.explain.job import explain_job
from apportion_audit.explain.queue import explain_queue
from apportion_audit.overview import overview
from apportion_cli import top
from tests.support.audit.clusters import audited, job, node, queue, surveyed

NODES = [node("h", 8, **{"class": "h100"}), node("a", 8, **{"class": "a100"})]
H100, A100 = {"class": "h100"}, {"class": "a100"}


def team(name, quota, parent=None, **classes):
    return queue(name, quota, parent=parent, gpuClasses={it: {"quota": gpus} for it, gpus in classes.items()})


def cluster(queues, *jobs):
    return {"queues": queues, "nodes": NODES, "jobs": list(jobs)}


EVEN = [team("vision", 8, h100=4, a100=4), team("speech", 8, h100=4, a100=4)]
CROSSED = cluster(
    EVEN,
    job("vision", 8, 8, on="a", name="on-a100", require=A100),
    job("speech", 8, 8, on="h", name="on-h100", require=H100),
    job("vision", 6, require=H100),
)


def pairs(report):
    return [
        (it.starved, it.borrower, it.gpu_class, it.gpus, it.reclaimable, {each.kind: each.gpus for each in it.blockers})
        for it in report.pairs
    ]


def test_a_queue_within_its_gpu_quota_is_starved_of_a_class():
    report = audited(CROSSED)
    assert pairs(report) == [("vision", "speech", "h100", 4, 4, {})]
    assert [(it.job, it.gpus) for it in report.pairs[0].victims] == [("on-h100", 4)]
    assert [(it.queue, it.gpu_class, it.gpus) for it in report.unused] == [("speech", "a100", 4)]
    assert [(it.starved, it.gpu_classes["h100"].starved) for it in report.queues] == [(0, 4), (0, 0)]
    assert "4 h100 GPUs" in report.summary


def test_a_gpu_that_both_quotas_promise_is_reported_once():
    jobs = job("speech", 8, 8, on="h", name="s1"), job("speech", 8, 8, on="a", name="s2")
    report = audited(cluster(EVEN, *jobs, job("vision", 4, require=H100)))
    assert (pairs(report), report.unpaired) == ([("vision", "speech", "h100", 4, 4, {})], [])


@pytest.mark.parametrize(("wanted", "short"), [(3, 3), (6, 6), (20, 8)])
def test_a_job_that_accepts_several_classes_is_starved_once(wanted, short):
    jobs = job("speech", 8, 8, on="h", name="s1"), job("speech", 8, 8, on="a", name="s2")
    report = audited(cluster(EVEN, *jobs, job("vision", wanted)))
    assert report.summary.startswith(f"Queues are {short} GPUs short")
    assert f"Reclaim can return {short} now" in report.summary


def test_a_job_that_starts_in_another_class_is_not_reported_as_blocked():
    jobs = job("speech", 4, 4, gpu=2, on="h", name="s1"), job("speech", 8, 8, on="a", name="s2", preemptible=False)
    assert pairs(audited(cluster(EVEN, *jobs, job("vision", 4)))) == [
        ("vision", "speech", "a100", 4, 0, {"otherRoom": 4})
    ]


def test_a_gain_of_another_class_does_not_pass_for_the_one_that_is_lacking():
    holder = job("speech", 8, 8, on="h", preemptible=False)
    wanted = job("vision", 4, require=H100), job("vision", 8, name="other", require=A100)
    assert pairs(audited(cluster(EVEN, holder, *wanted))) == [("vision", "speech", "h100", 4, 0, {"notPreemptible": 4})]


def test_what_a_quota_of_a_class_protects_is_not_reclaimable():
    queues = [team("vision", 8), team("speech", 2, h100=6)]
    report = audited(cluster(queues, job("speech", 8, 8, on="h", require=H100), job("vision", 6, require=H100)))
    assert pairs(report) == [("vision", "speech", None, 6, 2, {"classQuota": 4})]


def test_a_class_that_is_too_small_for_its_quotas():
    queues = [team("vision", 8, h100=8), team("speech", 8, h100=8)]
    (found,) = audited(
        cluster(queues, job("speech", 8, 8, on="h", require=H100), job("vision", 2, require=H100))
    ).unpaired
    assert (found.queue, found.gpu_class, found.gpus, found.kind, found.obtainable) == (
        "vision",
        "h100",
        2,
        "capacity",
        0,
    )
    assert "it has 8 h100 GPUs, and its queues deserve 10" in found.cause


def test_a_department_is_starved_of_the_class_that_only_it_has_a_quota_of():
    queues = [team("lab", 0, h100=4), team("vision", 0, "lab"), team("speech", 8)]
    report = audited(cluster(queues, job("speech", 8, 8, on="h", require=H100), job("vision", 4, require=H100)))
    assert pairs(report) == [("lab", "speech", "h100", 4, 4, {})]


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_every_form_shows_the_classes(call, tmp_path, form):
    (file := tmp_path / "cluster.json").write_text(json.dumps(CROSSED))
    shown = call("audit", "--from", file, "--output", form, "--fail-on", "violation", status=4).out
    assert "vision is starved of 4 h100 GPUs" in shown
    assert "Class a100 in shard default: 8 of 8 GPUs allocated" in shown


def test_a_share_of_a_class_is_explained(call, tmp_path):
    explained = explain_queue(surveyed(CROSSED), "vision", gpu_class="H100")
    assert (explained.fair_share, explained.divisions[0].heading) == (4, "Shard default divides its 8 h100 gpu.")
    assert {name: it.allocated for name, it in explained.gpu_classes.items()} == {"a100": 8, "h100": 0}
    (file := tmp_path / "cluster.json").write_text(json.dumps(CROSSED))
    assert (
        "they have terms for a100, h100"
        in call("explain", "queue", "vision", "--class", "v100", "--from", file, status=2).err
    )


@pytest.mark.parametrize(
    ("gpu_quota", "class_quota", "sentence"),
    [
        (8, 4, "It can be reclaimed, because speech is over its h100 quota."),
        (2, 8, "within its quota of h100, whatever else it has borrowed, so only a higher priority can evict it"),
        (8, 8, "Its queue is within its quota, so only"),
    ],
)
def test_whether_a_running_job_can_be_reclaimed(gpu_quota, class_quota, sentence):
    file = cluster([team("vision", 8), team("speech", gpu_quota, h100=class_quota)], job("speech", 8, 8, on="h"))
    assert sentence in explain_job(surveyed(file), "speech-job").status


def test_the_class_that_would_start_a_job_is_named():
    queues = [team("vision", 8, a100=4), team("speech", 8, h100=8)]
    found = explain_job(
        surveyed(cluster(queues, job("speech", 8, 8, on="h", require=H100), job("vision", 1, require=H100))),
        "vision-job",
    )
    assert found.remedies == [
        "Let it run on a100 too, by submitting it with `--class a100,h100`: it would start on free resources."
    ]


def test_an_admin_is_told_which_term_of_a_class_to_raise():
    queues = [queue("vision", 8, gpuClasses={"h100": {"quota": 2, "limit": 2}})]
    found = explain_job(surveyed(cluster(queues, job("vision", 1, gpu=4, require=H100))), "vision-job")
    assert found.needs_admin == ["Raise the h100 limit of vision to 4: it would start on free resources."]


@pytest.mark.parametrize("height", [12, 24, 50])
def test_top_fits_many_classes_and_users_on_the_screen(height):
    names = [f"c{n}" for n in range(8)]
    jobs = [job("vision", 1, name=f"j{n}", user=f"u{n}", require={"class": "c7"}) for n in range(60)]
    queues = [team(name, 0, **dict.fromkeys(names, 1)) for name in ("vision", "speech")]
    file = {"queues": queues, "nodes": [node(it, 2, **{"class": it}) for it in names], "jobs": jobs}
    shown = top.lines(overview(surveyed(file)), os.terminal_size((80, height)))
    assert len(shown) < height
    assert (any("Class c7" in line for line in shown), shown[-1].endswith("more users)")) == (True, True)


def test_what_waits_beyond_a_limit_of_its_class_starves_nobody():
    queues = [queue("x", 4, gpuClasses={"h100": {"quota": 1, "limit": 1}}), queue("y", 4)]
    work = job("x", 1, 1, on="h", name="runs", require=H100), job("x", 5, require=H100), job("y", 7, 7, on="h")
    assert pairs(audited(cluster(queues, *work) | {"nodes": NODES[:1]})) == []


def test_what_waits_beyond_a_childs_limit_of_a_class_does_not_starve_its_parent():
    def report(limit):
        capped = queue("x", 8, parent="lab", gpuClasses={"h100": {"quota": 2, "limit": limit}})
        work = job("x", 2, 2, on="h", name="runs", require=H100), job("x", 4, require=H100), job("y", 6, 6, on="h")
        return audited(cluster([team("lab", 8, h100=6), capped, team("y", 8, h100=2)], *work))

    assert [sum(it.gpus for it in report(limit).pairs) for limit in (2, 3, 8)] == [0, 1, 4]
