"""Warnings for input that is legal, but surely a mistake."""

import copy
import random
import re
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from apportion import clusterfile, mistakes
from apportion.cluster import Cluster, Job, Node
from apportion.model import build
from tests.support.paths import ROOT

NODE = {
    "name": "n",
    "class": "h100",
    "labels": {"rack": "r1"},
    "resources": {"gpu": 8, "cpu": 64, "memory": "1Ti", "fpga": 2, "nvidia.com/mig-1g.10gb": 7},
    "gpuMemory": "80Gi",
}


def warnings(*, job=None, queue=None, nodes=(NODE,), queues=None):
    queues = queues or [{"name": "q", "resources": queue}]
    jobs = [{"name": "j", "queue": "q", **job}] if job else []
    return mistakes.in_cluster(build(Cluster, nodes=list(nodes), queues=queues, jobs=jobs))


@pytest.mark.parametrize("nodes", [[NODE], []], ids=["with nodes", "before any has joined"])
@pytest.mark.parametrize(
    ("job", "meant"),
    [
        ({"resources": {"gpuMemory": 20000}}, "gpuMemory 20000 is in bytes; did you mean 20000Mi?"),
        ({"resources": {"memory": "16000"}}, "did you mean 16000Mi?"),
        ({"resources": {"memory": 64}}, "did you mean 64Gi or 64Mi?"),
        ({"checkpointEvery": 30}, "checkpointEvery 30 is 30s; did you mean 30m?"),
        ({"checkpointEvery": "2h", "timeLimit": "1h"}, "longer than timeLimit 1h, so nothing is ever saved"),
        ({"resources": {"disk": 100}}, "did you mean 100Gi"),
        ({"resources": {"network": 10}}, "is in bits a second; did you mean 10Gbit"),
        ({"resources": {"nvidia.com/gpu": 1}}, "did you mean 'gpu'?"),
        ({"resources": {"gres/gpu": 1}}, "did you mean 'gpu'?"),
        ({"resources": {"mem": "4Gi"}}, "did you mean 'memory'?"),
        ({"resources": {"memroy": 4}}, "did you mean 'memory'?"),
        ({"resources": {"ephemeral-storage": "4Gi"}}, "did you mean 'disk'?"),
        ({"resources": {"nvidia.com/gpumem": 4000}}, "did you mean 'gpuMemory'?"),
        ({"timeLimit": 2}, "timeLimit 2 is 2s; did you mean 2m?"),
        ({"timeLimit": "120"}, "timeLimit 120 is 2m; did you mean 2h?"),
        ({"timeLimit": "1:30"}, "timeLimit 1:30 is 1m30s; did you mean 1h30m?"),
        ({"timeLimit": 1440}, "timeLimit 1440 is 24m; did you mean 1d?"),
        ({"resources": {"memory": 1031000}}, "did you mean 1031000Mi?"),
        ({"burstCpu": 4}, "cpuMode: shared"),
        ({"burstCpu": "4Gi", "cpuMode": "shared"}, "burstCpu 4Gi looks like an amount of memory"),
        ({"command": ["python train.py", "hunter2"]}, "no shell splits it"),
        ({"command": ["./train.sh --token hunter2"]}, "no shell splits it"),
        ({"command": ["python train.py --token hunter2"]}, "no shell splits it"),
    ],
)
def test_a_jobs_mistake_is_named_with_what_was_meant(nodes, job, meant):
    [warning] = warnings(job=job, nodes=nodes)
    assert warning.startswith("job 'j': ")
    assert meant in warning
    assert "hunter2" not in warning


@pytest.mark.parametrize(
    ("job", "meant"),
    [
        ({"resources": {"fgpa": 1}}, "no node offers the resource 'fgpa'; did you mean 'fpga'?"),
        ({"resources": {"tpu": 1}}, "no node offers the resource 'tpu'; they offer cpu, fpga, gpu"),
        ({"resources": {"cpu": 500}}, "did you mean 500m?"),
        ({"require": {"class": "H100"}}, "no node has the class 'H100'; did you mean 'h100'?"),
        ({"require": {"rack": "R-1"}}, "did you mean 'r1'?"),
        ({"require": {"rakc": "r1"}}, "did you mean 'rack'?"),
        ({"require": {"racks": "r1"}}, "did you mean 'rack'?"),
        ({"prefer": {"rak": "r1"}}, "no node has the label 'rak'; did you mean 'rack'?"),
    ],
)
def test_some_mistakes_show_only_beside_the_nodes(job, meant):
    [warning] = warnings(job=job)
    assert meant in warning
    assert warnings(job=job, nodes=[]) == []


@pytest.mark.parametrize(
    ("resources", "meant"),
    [
        ({"nvidia.com/gpu": {"quota": 2, "limit": 2}}, "did you mean 'gpu'?"),
        ({"requests.nvidia.com/gpu": {"limit": 2}}, "did you mean 'gpu'?"),
        ({"limits.cpu": {"limit": 2}}, "did you mean 'cpu'?"),
        ({"tpu": {"quota": 2}}, "no node offers the resource 'tpu'"),
        ({"disk": {"limit": "1Ti"}}, "no node offers the resource 'disk'"),
        ({"memory": {"quota": 64000}}, "the memory quota 64000 is in bytes; did you mean 64000Mi?"),
        ({"cpu": {"limit": 16000}}, "did you mean 16000m?"),
        (
            {"gpu": {"quota": "80Gi"}},
            "the gpu quota 80Gi looks like an amount of memory; did you mean a number of GPUs?",
        ),
        ({"cpu": {"limit": "64G"}}, "did you mean a number of threads?"),
    ],
)
def test_a_queues_mistake_is_named_with_what_was_meant(resources, meant):
    [warning] = warnings(queue=resources)
    assert warning.startswith("queue 'q': ")
    assert meant in warning


@pytest.mark.parametrize(
    ("node", "meant"),
    [
        ({"resources": {"nvidia.com/gpu": 8}}, "did you mean 'gpu'?"),
        ({"resources": {"ram": "64Gi"}}, "did you mean 'memory'?"),
        ({"resources": {"memory": 512000}}, "did you mean 512000Mi?"),
        ({"resources": {"memory": 2063000}}, "did you mean 2063000Mi?"),
        ({"resources": {"cpu": "64Gi"}}, "cpu 64Gi looks like an amount of memory"),
        ({"resources": {"gpu": 1}, "gpuMemory": 81920}, "did you mean 81920Mi?"),
    ],
)
def test_a_nodes_mistake_is_named_with_what_was_meant(node, meant):
    [warning] = warnings(nodes=[{"name": "n", **node}])
    assert warning.startswith("node 'n': ")
    assert meant in warning


@pytest.mark.parametrize(
    "given",
    [
        {"job": {"resources": {"gpu": 64, "cpu": 96, "memory": "1Mi", "fpga": 1, "nvidia.com/mig-1g.10gb": 1}}},
        {"job": {"resources": {"memory": "0.1%", "disk": 0, "tpu": 0}}},
        {"job": {"timeLimit": "2s"}},
        {"job": {"timeLimit": timedelta(seconds=2)}},
        {"job": {"timeLimit": 3600, "gracePeriod": 2, "duration": 2}},
        {"job": {"timeLimit": "30:00"}},
        {"job": {"timeLimit": 7200, "resources": {"memory": "1.5Mi", "disk": "2500k"}}},
        {"job": {"resources": {"scratch": "1Gi"}}, "nodes": [{"name": "n", "resources": {"scratch": "4Ti"}}]},
        {"queue": {"gpu": {"quota": 1_000_000, "limit": 999_999_999}}},
        {"job": {"command": ["/opt/my tools/train"]}},
        {"job": {"command": ["sh", "-c", "echo a b"]}},
        {"job": {"require": {"class": ["h100", "h200"], "zone": "far"}, "prefer": {"rack": "r2"}}},
        {"job": {"resources": {"memory": 10}}, "nodes": [{"name": "toy", "resources": {"memory": 100}}]},
        {"job": {"resources": {"amd.com/gpu": 1}}, "nodes": [{"name": "n", "resources": {"amd.com/gpu": 8}}]},
        {"queue": {"gpu": {"quota": 8}, "cpu": {"quota": 500}}, "nodes": [{"name": "laptop", "resources": {"cpu": 2}}]},
        {"queue": {"memory": {"quota": "unlimited", "limit": "50%"}}},
    ],
    ids=repr,
)
def test_what_may_well_be_meant_gets_no_warning(given):
    assert warnings(**given) == []


@pytest.mark.parametrize(
    ("present", "wanted"),
    [
        ("a100", "h100"),
        ("a100", "a10"),
        ("l40s", "l40"),
        ("us-east-1a", "us-east-1b"),
        ("us-east", "us-west"),
        ("rack-a", "rack-b"),
        ("gpu-01", "gpu-10"),
        ("NVIDIA-A100-SXM4-80GB", "NVIDIA-H100-SXM4-80GB"),
    ],
)
def test_a_label_of_nodes_that_have_yet_to_join_is_no_misspelling(present, wanted):
    nodes = [{"name": "n", "labels": {"kind": present, present: "yes"}}]
    assert warnings(job={"require": {"kind": wanted}, "prefer": {wanted: "yes"}}, nodes=nodes) == []


def family(*children, parent=None):
    lab = {"name": "lab", "resources": {"gpu": {"quota": 8}} if parent is None else parent}
    return [lab, *({"name": f"c{n}", "parent": "lab", "resources": it} for n, it in enumerate(children))]


def test_children_without_a_quota_are_advised_to_have_one_of_zero():
    assert warnings(queues=family({}, {})) == [
        "queue 'c0' and 1 more: no gpu quota means an unlimited one, so it can starve its siblings under 'lab'; "
        "did you mean resources: {gpu: {quota: 0}}?"
    ]
    [warning] = warnings(queues=family({"gpu": {"quota": 4}}, {"cpu": {"quota": 4}}))
    assert warning.startswith("queue 'c1': no gpu quota")
    [warning] = warnings(queues=[*family({}), *({"name": it, "parent": "c0"} for it in "xy")])
    assert warning.startswith("queue 'x' and 1 more: no gpu quota")


@pytest.mark.parametrize(
    "queues",
    [
        family({}),
        family({}, {}, parent={}),
        family({"gpu": {"quota": 0}}, {"gpu": {"quota": "unlimited"}}),
        family({"gpu": {"quota": 4}}, {"gpu": {"quota": 4}}, parent={"gpu": {"quota": 8}, "cpu": {"quota": 64}}),
        [{"name": "a", "parent": "b"}, {"name": "b", "parent": "a"}, {"name": "c", "parent": "unknown"}],
    ],
)
def test_other_trees_get_no_warning(queues):
    assert warnings(queues=queues) == []


def test_a_cause_is_told_once_and_the_list_is_bounded():
    jobs = [{"name": f"j{n}", "queue": "q", "resources": {"memory": 4000 + n % 50}} for n in range(5000)]
    found = mistakes.in_cluster(build(Cluster, jobs=jobs))
    assert found[0] == "job 'j0' and 99 more: memory 4000 is in bytes; did you mean 4000Mi?"
    assert found[20:] == ["and 30 more warnings"]


def test_a_time_limit_is_sent_as_written_and_otherwise_dumped_with_its_unit():
    job = copy.deepcopy(build(Job, name="j", queue="q", time_limit="2"))
    assert list(mistakes.in_job(Job.model_validate_json(job.to_json())))
    assert job == build(Job, name="j", queue="q", time_limit="2s")
    assert "timeLimit: 2s" in clusterfile.dump(Cluster(jobs=[job]))


def test_counting_nodes_in_and_out_leaves_what_counting_the_rest_gives():
    dice = random.Random(1)
    nodes = [
        build(Node, name=f"n{n}", labels={dice.choice("ab"): dice.choice("xy")}, resources={dice.choice("cd"): n % 4})
        for n in range(40)
    ]
    kept, afresh = mistakes.Offered(), mistakes.Offered()
    for node in nodes:
        kept.count(node, 1)
    assert kept.largest("c") == 3
    for node in nodes[2:]:
        kept.count(node, -1)
    for node in nodes[:2]:
        afresh.count(node, 1)
    assert vars(kept) == vars(afresh)


def test_the_examples_and_the_manuals_files_are_clean():
    clusters = {path: clusterfile.load(path) for path in (ROOT / "infra/examples").glob("*.yaml")}
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)):
            if isinstance(data := yaml.safe_load(text), dict) and set(data) <= set(Cluster.model_fields):
                clusters[page, number] = build(Cluster, **data)
    assert len(clusters) > 15
    written = datetime(2026, 1, 1, tzinfo=UTC)  # The reservations in the examples will be over one day.
    assert {where: found for where, it in clusters.items() if (found := mistakes.in_cluster(it, written))} == {}
