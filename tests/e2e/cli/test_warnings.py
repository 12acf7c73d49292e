"""Warnings, old and new values, and dry runs, against a real `up`."""

import asyncio
import json

import nats
import pytest

from apportion.client import Client
from apportion.cluster import Cluster, Job, Queue

MISTAKEN = {
    "queues": [{"name": "kube", "resources": {"nvidia.com/gpu": {"limit": 2}}}],
    "nodes": [{"name": "n", "resources": {"gpu": 1}, "gpuMemory": "40Gi"}],
    "jobs": [{"name": "bare", "queue": "kube", "resources": {"gpuMemory": 20000}, "timeLimit": 2, "duration": 1}],
}
WARNINGS = [
    "warning: queue 'kube': no node offers the resource 'nvidia.com/gpu'; did you mean 'gpu'?",
    "warning: job 'bare': gpuMemory 20000 is in bytes; did you mean 20000Mi?",
    "warning: job 'bare': timeLimit 2 is 2s; did you mean 2m?",
]


def warnings(text):
    return [line for line in text.splitlines() if line.startswith("warning:")]


@pytest.mark.parametrize("command", [["plan"], ["simulate", "--no-html"], ["apply", "--dry-run"]], ids=lambda it: it[0])
def test_each_command_warns_alike_and_its_json_stays_whole(cluster, live, command):
    done = live(*command, cluster.file(MISTAKEN), "-o", "json")
    assert warnings(done.err) == WARNINGS
    assert json.loads(done.out)


def test_run_warns_and_still_submits(live):
    options = "run", "-q", "sim-a", "-d", "--require", "nowhere=1", "--name"
    done = live(*options, "small", "--memory", "16000", "--time-limit", "2", "--", "true")
    assert [line.rpartition("mean ")[2] for line in warnings(done.err)] == ["16000Mi?", "2m?"]
    assert live(*options, "fine", "--memory", "16Gi", "--time-limit", "1:00:00", "--", "true").err == ""
    assert live(*options, "small", "--memory", "16000", "--time-limit", "2s", "--", "true").out == "small\n"
    live("delete", "job", "small", "fine")


def test_run_says_when_a_job_of_that_name_makes_it_run_nothing(live):
    again = "run", "-q", "sim-a", "-d", "--require", "nowhere=1", "--name", "again", "--", "true"
    assert live(*again).err == ""
    assert "job again already exists (pending), so nothing new runs" in live(*again).err
    live("cancel", "again")
    assert "(cancelled), so nothing new runs; choose another --name, or give --replace" in live(*again).err
    live("delete", "job", "again")


def test_an_update_shows_old_and_new_values_and_a_dry_run_changes_nothing(cluster, live):
    child = {"name": "child", "parent": "lab", "resources": {"gpu": {"quota": 4, "limit": 6}}}
    live("apply", cluster.file({"queues": [{"name": "lab"}, child]}))
    partial = cluster.file({"queues": [{"name": "child", "resources": {"gpu": {"quota": 5}}}]})
    before = live("snapshot").out, live("actions").out
    tried = live("apply", partial, "--dry-run")
    assert tried.out.splitlines() == [
        "queue child updated: parent, resources",
        "  parent: lab -> (not set)",
        "  resources.gpu.quota: 4 -> 5",
        "  resources.gpu.limit: 6 -> unlimited",
    ]
    assert "nothing has changed" in tried.err
    assert (live("snapshot").out, live("actions").out) == before
    assert live("apply", partial).out == tried.out
    live("delete", "queue", "child", "lab")


def test_a_dry_run_is_refused_as_the_command_would_be(cluster, live):
    file = cluster.file({"jobs": [{"name": "j", "queue": "sim-c"}]})
    assert live("apply", file, "--dry-run", status=2).err == live("apply", file, status=2).err


def test_giving_a_parent_a_quota_warns_of_the_children_that_it_already_has(cluster, live):
    tree = [{"name": "dept"}, {"name": "one", "parent": "dept"}, {"name": "two", "parent": "dept"}]
    assert live("apply", cluster.file({"queues": tree})).err == ""
    edit = cluster.file({"queues": [{"name": "dept", "resources": {"gpu": {"quota": 4}}}]})
    assert "queue 'one' and 1 more: no gpu quota" in live("apply", edit).err
    assert live("apply", cluster.file({"queues": [{"name": "apart"}]})).err == ""
    live("delete", "queue", "one", "two", "dept", "apart")


def test_a_credential_for_an_unknown_queue_is_issued_with_a_warning(live):
    done = live("credential", "issue", "typo", "--role", "submitter", "--queue", "sim_a,sim-b")
    assert "warning: unknown queue 'sim_a'; did you mean 'sim-a'?" in done.err
    assert "sim-b" not in done.err
    assert done.out.startswith(("nats://", "tls://"))
    live("credential", "revoke", "typo")


def test_the_api_returns_the_warnings_and_a_dry_run_leaves_its_key_unused(cluster):
    async def use():
        async with Client.connect(cluster.nats_url) as client:
            job = Job(name="api", queue="api", time_limit=5)
            receipt = await client.apply(Cluster(queues=[Queue(name="api")], jobs=[job]), dry_run=True)
            assert receipt.warnings == ["job 'api': timeLimit 5 is 5s; did you mean 5m?"]
            connection = await nats.connect(cluster.nats_url)
            body = {"queues": [{"name": "api", "resources": {"tpu": {"quota": 1}}}], "key": "k"}
            replies = [
                json.loads((await connection.request("apportion.v1.apply", json.dumps(it).encode(), 30)).data)
                for it in (body | {"dryRun": True}, body, body)
            ]
            await connection.close()
            await client.delete(queues=["api"])
            return replies

    tried, done, repeated = asyncio.run(use())
    assert tried == done == repeated
    assert "no node offers the resource 'tpu'" in done["warnings"][0]
