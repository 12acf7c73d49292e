"""A production trace through the live services, checked against its own CSV files."""

import csv
from collections import Counter

import pytest

from apportion.errors import BadInputError
from apportion_bench.trace import read_trace
from tests.support.waiting import wait_until

NODES = "sn,cpu_milli,memory_mib,gpu,model\nn1,8000,1024,2,T4\n"
PODS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\np1,500,64,1,460,T4|A10\np2,0,0,2,1000,\n"


def rows(path, key):
    with path.open(newline="") as file:
        return {row[key]: row for row in csv.DictReader(file)}


def test_the_trace_fills_the_cluster_and_overbooks_nothing(up, shared):
    paths = shared / "traces" / "openb_node_list_gpu_node.csv", shared / "traces" / "openb_pod_list_default.csv"
    nodes, pods = rows(paths[0], "sn"), rows(paths[1], "name")
    gpus = sum(int(node["gpu"]) for node in nodes.values())
    trace = read_trace(*paths).model_dump(mode="json", exclude_defaults=True)
    up.start("--no-agent", "--scoring", "cpu")
    up.simulate(trace.pop("nodes"))
    up.apply(trace)

    def settled():
        jobs = up.json("get", "jobs")
        return all(job["state"] == "running" or " short of " in (job["reason"] or "") for job in jobs) and jobs

    jobs, used = wait_until(settled, 120), Counter()
    assert (len(nodes), len(jobs)) == (1213, 8152)
    for job in jobs:
        for replica in job["running"]:
            pod, node = pods[job["name"]], nodes[replica["node"]]
            assert len(set(replica["gpus"])) == int(pod["num_gpu"])
            assert all(0 <= device < int(node["gpu"]) for device in replica["gpus"])
            used.update({(node["sn"], column): int(pod[column]) for column in ("cpu_milli", "memory_mib")})
            used.update({(node["sn"], device): int(pod["gpu_milli"]) for device in replica["gpus"]})
    assert all(amount <= int(nodes[node].get(what, 1000)) for (node, what), amount in used.items())
    assert sum(amount for (_, what), amount in used.items() if isinstance(what, int)) >= 900 * gpus


def write(folder, nodes, pods):
    (folder / "nodes.csv").write_bytes(nodes.encode())
    (folder / "pods.csv").write_bytes(pods.encode())
    return folder / "nodes.csv", folder / "pods.csv"


def test_a_trace_reads_the_same_however_it_was_saved(tmp_path):
    def resave(text):
        header, _, body = text.partition("\n")
        return "\ufeff" + f"{header.upper()}\n\n{body},,\n".replace(",", " , ").replace("\n", "\r\n")

    clean = read_trace(*write(tmp_path, NODES, PODS))
    assert [job.resources["gpu"].value for job in clean.jobs] == [460, 2000]
    assert read_trace(*write(tmp_path, resave(NODES), resave(PODS))) == clean


@pytest.mark.parametrize(
    ("pods", "cause"),
    [
        ("", "has no rows"),
        (NODES, "line 2: has no column 'num_gpu'"),
        (PODS.replace("500", "half"), "line 2: .*'half'"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, pods, cause):
    with pytest.raises(BadInputError, match=rf"pods\.csv: {cause}"):
        read_trace(*write(tmp_path, NODES, pods))
