"""Defaults, images and failed GPUs, as `plan` shows them."""

import pytest

from apportion.cluster import Cluster
from apportion_engine import plan

GIB = 1 << 30
FULL = {"gpu": 4, "cpu": 1, "memory": "64Gi", "disk": "64Gi"}


def planned(nodes, *jobs):
    named = [{"name": f"j{n}", "queue": "q", **job} for n, job in enumerate(jobs)]
    nodes = [{"name": f"n{n}", **node} for n, node in enumerate(nodes)]
    return plan(Cluster.model_validate({"queues": [{"name": "q"}], "nodes": nodes, "jobs": named}), "cpu")


@pytest.mark.parametrize(
    ("job", "booked"),
    [
        ({}, {}),
        ({"command": ["x"]}, {"cpu": 0.25, "memory": GIB, "disk": GIB}),
        ({"command": ["x"], "resources": {"cpu": 0, "memory": "50%"}}, {"cpu": 0.25, "memory": 32 * GIB, "disk": GIB}),
    ],
)
def test_only_a_command_gets_defaults_for_what_it_does_not_name(job, booked):
    assert planned([{"resources": FULL}], job).queues[0].allocated == {"gpu": 0, **booked}


def test_defaults_fill_a_node_and_the_next_job_hears_of_them():
    *running, waiting = planned([{"resources": FULL}], *[{"command": ["x"]}] * 5).jobs
    assert {job.state for job in running} == {"running"}
    assert "0.25 cpu (by default)" in waiting.reason
    assert "1 is short of cpu" in waiting.reason


def test_a_node_that_lacks_a_resource_takes_a_command_without_that_default():
    job = {"command": ["x"], "replicas": 8, "resources": {"gpu": 1}}
    outcome = planned([{"resources": {"gpu": 4}}, {"resources": FULL}], job)
    assert [node.allocated.get("memory") for node in outcome.nodes] == [None, 4 * GIB]


def test_an_image_goes_only_where_there_is_an_engine():
    nodes = [{"resources": FULL}, {"resources": FULL, "labels": {"container-engine": "podman"}}]
    anywhere, picky = planned(nodes, {"image": "a"}, {"image": "a", "require": {"container-engine": "docker"}}).jobs
    assert [replica.node for replica in anywhere.running] == ["n1"]
    assert "container-engine=docker" in picky.reason


def test_failed_gpus_take_no_work_and_the_others_keep_their_numbers():
    outcome = planned([{"resources": FULL, "failedGpus": [2, 0]}], *({"resources": {"gpu": n}} for n in (3, 2, 0.1)))
    assert [[replica.gpus for replica in job.running] for job in outcome.jobs] == [[], [[1, 3]], []]
    assert outcome.nodes[0].resources["gpu"] == 2
