"""Small clusters on which the plain search stops too much, or finds no way."""

import pytest

from apportion.cluster import Cluster
from apportion.model import build
from apportion_engine import plan

IDLE_NODES = [{"name": f"idle{n}", "resources": {"cpu": 1}} for n in range(20)]
"""They make a shard too large for the backtracking search."""

in_any_shard = pytest.mark.parametrize("padding", [[], IDLE_NODES], ids=["small", "large"])


def node(name, gpus, **more):
    return {"name": name, "resources": {"gpu": gpus}, "labels": {"name": name}, **more}


def job(name, gpu, *running, on=None, **more):
    spec = {"name": name, "queue": "q", "resources": {"gpu": gpu}, "running": [{"node": each} for each in running]}
    return spec | ({"require": {"name": on}} if on else {}) | more


def planned(nodes, jobs, placement="binpack", **terms):
    queues = [{"name": "q", "resources": {"gpu": {"quota": "unlimited"} | terms}}]
    shards = [{"name": "default", "placement": placement}]
    view = plan(build(Cluster, shards=shards, queues=queues, nodes=nodes, jobs=jobs), "cpu")
    places = {each.name: sorted(replica.node for replica in each.running) for each in view.jobs}
    return places, [(each.job, each.replicas, each.moved) for each in view.evictions], view.jobs


@in_any_shard
def test_an_extra_stays_when_the_core_of_its_job_can_move(padding):
    jobs = [job("elastic", 1, "a", "b", replicas=2, minReplicas=1), job("wide", 2, on=["a"])]
    places, evictions, _ = planned([node("a", 2), node("b", 1), node("c", 1), *padding], jobs)
    assert places == {"elastic": ["b", "c"], "wide": ["a"]}
    assert evictions == [("elastic", [0], True)]


@in_any_shard
def test_an_extra_stays_when_it_is_enough_for_the_minimum_of_its_job(padding):
    jobs = [job("elastic", 1, "a", "b", replicas=2, minReplicas=1), job("urgent", 1, priority=75)]
    places, evictions, _ = planned([node("a", 1), node("b", 1, cordoned=True), *padding], jobs)
    assert places == {"elastic": ["b"], "urgent": ["a"]}
    assert evictions == [("elastic", [0], False)]


@in_any_shard
def test_a_gang_that_moves_leaves_its_cordoned_node(padding):
    nodes = [node("a", 1), node("b", 1, cordoned=True), node("c", 2), *padding]
    places, _, _ = planned(nodes, [job("gang", 1, "a", "b", replicas=2), job("picky", 1, on=["a"])])
    assert places == {"gang": ["c", "c"], "picky": ["a"]}


def test_the_step_gives_up_its_best_node_if_a_victim_has_no_other():
    nodes = [node("small", 2), node("large", 3), node("spare", 1)]
    jobs = [
        job("pair", 2, "large", on=["small", "large"]),
        job("single", 1, "small", on=["small", "spare"]),
        job("fixed", 1, "spare", on=["spare", "large"]),
        job("waiting", 2, on=["small", "large"]),
    ]
    places, evictions, _ = planned(nodes, jobs)
    assert all(places.values())
    assert sorted(evictions) == [("fixed", [0], True), ("single", [0], True)]


def test_a_job_may_move_the_one_that_is_ahead_of_it_and_asks_for_the_same():
    nodes = [node("a", 4, resources={"gpu": 4, "cpu": 8}), node("b", 1, resources={"gpu": 1, "cpu": 8})]
    small = {"resources": {"gpu": 1, "cpu": 1}, "replicas": 2, "minReplicas": 1}
    hog = job("hog", 1, "a", resources={"gpu": 1, "cpu": "100%"})
    places, _, _ = planned(nodes, [hog, job("ahead", 1, "b", **small), job("behind", 1, priority=25, **small)])
    assert places["hog"] == ["b"]
    assert set(places["behind"]) == {"a"}


@in_any_shard
def test_a_gang_takes_the_nodes_that_charge_least_if_its_limit_needs_that(padding):
    nodes = [node("small", 1, gpuMemory="16Gi"), node("large", 2, gpuMemory="40Gi"), *padding]
    gang = job("gang", 0, replicas=2, resources={"gpuMemory": "8Gi"})
    places, _, _ = planned(nodes, [gang], limit=0.6)
    assert places == {"gang": ["large", "large"]}


def test_the_reason_counts_the_charges_of_a_gang_together():
    nodes = [node("small", 2, gpuMemory="16Gi"), node("large", 1, gpuMemory="40Gi")]
    jobs = [job("fixed", 1, "large", preemptible=False), job("gang", 0, replicas=2, resources={"gpuMemory": "8Gi"})]
    *_, (_, gang) = planned(nodes, jobs, limit=1.6)
    assert "there is room for 1 within the limits and quotas of its queue" in gang.reason


def test_defrag_keeps_no_room_for_a_gang_that_can_never_fit():
    nodes, jobs = [node("a", 1), node("b", 2)], [job("old", 0.4, "a"), job("older", 0.7, "b"), job("new", 0.2)]
    never = job("never", 0.3, replicas=400)
    assert planned(nodes, [*jobs, never], "defrag")[0] == planned(nodes, jobs, "defrag")[0] | {"never": []}


def test_a_job_grows_although_its_minimum_now_runs_on_a_cordoned_node():
    jobs = [job("elastic", 1, "a", "a", replicas=3, minReplicas=2)]
    assert planned([node("a", 2, cordoned=True), node("b", 1)], jobs)[0] == {"elastic": ["a", "a", "b"]}
