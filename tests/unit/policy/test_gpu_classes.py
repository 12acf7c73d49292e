"""Each GPU class is lent and reclaimed by itself. Node `h` has 8 H100s, and `a` has 8 A100s."""

from collections import Counter

import pytest
from msgspec.structs import replace

from apportion.cluster import Cluster
from apportion.model import build
from apportion_engine import plan, views
from apportion_simulator.comparison import Comparison
from apportion_simulator.variants import variants
from tests.support.engine.runs import state_of
from tests.support.engine.states import contents, rebuilt

NODES = [{"name": name[0], "class": name, "resources": {"gpu": 8}} for name in ("h100", "a100")]
HALVES = {"h100": {"quota": 4}, "a100": {"quota": 4}}


def queue(name, gpu=None, classes=HALVES, **more):
    return {"name": name, "resources": {} if gpu is None else {"gpu": {"quota": gpu}}, "gpuClasses": classes, **more}


def jobs(queue, gpu_class, count, runs=False, **more):
    each = {"queue": queue, "resources": {"gpu": 1}, "require": {"class": gpu_class} if gpu_class else {}, **more}
    running = [{"node": gpu_class[0]}] if runs else []
    return [each | {"name": f"{queue}-{gpu_class}-{runs}-{n}", "running": running} for n in range(count)]


def planned(queues, jobs, nodes=NODES):
    return plan(build(Cluster, queues=queues, nodes=nodes, jobs=jobs))


def held(queues, jobs):
    return Counter(f"{job.queue} {each.node}" for job in planned(queues, jobs).jobs for each in job.running)


@pytest.mark.parametrize("gpu", [None, 0, 8])
def test_a_queue_that_borrows_one_class_reclaims_the_other_and_keeps_what_nobody_wants(gpu):
    both = jobs("v", "a100", 8, runs=True) + jobs("s", "h100", 8, runs=True) + jobs("v", "h100", 8)
    assert held([queue("v", gpu), queue("s", gpu)], both) == {"v a": 8, "v h": 4, "s h": 4}


def test_the_surplus_of_a_class_is_divided_by_its_weights():
    queues = [queue(name, classes={"h100": {"weight": weight}}) for name, weight in (("v", 3), ("s", 1))]
    assert held(queues, jobs("s", "h100", 8, runs=True) + jobs("v", "h100", 8)) == {"v h": 6, "s h": 2}


def test_a_quota_of_a_class_goes_before_a_quota_of_gpu_and_that_before_the_rest():
    queues = [queue("v", 0, {"h100": {"quota": 2}}), queue("s", 8, {})]
    for holder, other in ("vs", "sv"):
        assert held(queues, jobs(holder, "h100", 8, runs=True) + jobs(other, "h100", 8)) == {"v h": 2, "s h": 6}


def test_a_parent_without_terms_has_its_childrens_quotas_and_children_share_their_parents():
    queues = [queue("d", 0, {}), queue("v", 0, {"h100": {"quota": 6}}, parent="d"), queue("s", 0, {})]
    assert held(queues, jobs("s", "h100", 8, runs=True) + jobs("v", "h100", 6)) == {"v h": 6, "s h": 2}
    queues = [queue("d", classes={"h100": {"quota": 4, "limit": 4}}), *(queue(it, None, {}, parent="d") for it in "vs")]
    assert held(queues, jobs("s", "h100", 4, runs=True) + jobs("v", "h100", 8)) == {"v h": 2, "s h": 2}


@pytest.mark.parametrize("own", ["h100", "a100"])
def test_a_job_that_accepts_both_goes_where_its_queue_has_quota(own):
    assert held([queue("v", classes={own: {"quota": 4}}), queue("s")], jobs("v", None, 4)) == {f"v {own[0]}": 4}


def test_a_gang_spans_classes_only_if_neither_has_room():
    for replicas, expected in ((6, [6]), (10, [5, 5])):
        queues = [queue("v", classes={it: {"quota": 5} for it in HALVES})]
        assert list(held(queues, jobs("v", None, 1, replicas=replicas)).values()) == expected


def test_a_limit_is_kept_and_explained():
    view = planned([queue("v", classes={"h100": {"quota": 1, "limit": 2}})], jobs("v", "h100", 3))
    assert view.jobs[2].reason.startswith("it would exceed the h100 gpu limit of queue v. It needs 1 h100 gpu")
    expected = {"quota": 1, "limit": 2, "allocated": 2, "requested": 3, "fairShare": 2}
    assert view.queues[0].gpu_classes["h100"].model_dump() == expected


def test_at_its_limit_a_higher_priority_preempts_in_that_class():
    low = jobs("v", "h100", 2, runs=True) + jobs("v", "a100", 2, runs=True, priority=1)
    view = planned([queue("v", classes={"h100": {"limit": 2}})], low + jobs("v", "h100", 1, priority=99))
    assert [(it.job, it.rule) for it in view.evictions] == [("v-h100-True-1", "preempt")]


def test_no_hold_keeps_a_queue_from_its_quota_of_the_class():
    """The large job would wait with a hold on all 8, since `gpu` is unlimited."""
    stream = [job | {"arrival": 100 * n, "duration": 450} for n, job in enumerate(jobs("v", "h100", 30))]
    large = {"name": "large", "queue": "s", "arrival": 150, "resources": {"gpu": 8}, "require": {"class": "h100"}}
    cluster = build(Cluster, queues=[queue("v"), queue("s")], nodes=NODES, jobs=[*stream, large])
    started = {
        it.name: it.started_at for it in Comparison(variants(cluster, ["none"], {}), 2_950_000, None).run().runs[0].jobs
    }
    assert [started[job["name"]] for job in stream] == [job["arrival"] for job in stream]


def test_what_runs_on_a_node_follows_its_class_when_that_changes():
    state = state_of({"queues": [queue("v")], "nodes": NODES, "jobs": jobs("v", "h100", 3, runs=True)})
    state.apply(replace(state.nodes["h"].spec, labels={"class": "a100"}))
    assert [views.queue_gpus(state, it)[0].allocated for it in HALVES] == [0, 3000]
    assert contents(rebuilt(state)) == contents(state)


@pytest.mark.parametrize(("promised", "left"), [(8, 0), (6, 2)])
def test_non_preemptible_jobs_without_terms_get_only_what_no_quota_promises(promised, left):
    queues = [queue("v", classes={"h100": {"quota": promised}}), queue("s", classes={"a100": {"quota": 2}})]
    pinned = jobs("s", None, 16, preemptible=False)
    assert held(queues, pinned) == Counter({"s a": 2, "s h": left})
    assert "within what the quotas of others leave to queue s" in planned(queues, pinned).jobs[-1].reason


@pytest.mark.parametrize("gpu_class", ["h100", None])
def test_what_waits_beyond_a_limit_of_a_class_leaves_the_surplus_to_others(gpu_class):
    queues = [queue("x", 0, {"h100": {"limit": 2}}), queue("y", 0, {}), queue("z", 0, {})]
    work = jobs("x", "h100", 2, runs=True) + jobs("y", "h100", 6, runs=True) + jobs("x", gpu_class, 8)
    state = state_of({"queues": queues, "nodes": NODES[:1], "jobs": work})
    assert [it.fair_share for it in views.queue_gpus(state)] == [2000, 6000, 0]


def test_room_that_its_holder_can_take_at_once_is_not_lent_over_and_over():
    nodes = [node | {"resources": {"gpu": 4}} for node in (*NODES, {"name": "plain"})]
    queues = [queue("x", classes={it: {"quota": 2} for it in HALVES}), queue("z", classes={"h100": {"quota": 2}})]
    elastic = {"resources": {"gpu": 1}, "replicas": 2, "minReplicas": 1}
    work = [
        {"name": "any", "queue": "z", **elastic},
        {"name": "pinned", "queue": "x", "require": {"class": "a100"}, **elastic},
        {"name": "gang", "queue": "z", "resources": {"gpu": 4}, "replicas": 2, "priority": 60},
        {"name": "limited", "queue": "x", "resources": {"gpu": 2}, "timeLimit": "4h"},
        jobs("x", [*HALVES], 1, resources={"gpu": 4}, arrival="102m", priority=60)[0] | {"name": "late"},
    ]
    cluster = build(Cluster, queues=queues, nodes=nodes, jobs=work)
    run = Comparison(variants(cluster, ["none"], {}), 86_400_000, None).run().runs[0]
    assert all(it.started_at is not None for it in run.jobs)
