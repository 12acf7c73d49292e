"""Real agents and real processes, through the four services. Each test has a shard of its own."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import yaml

from apportion.cluster import Cluster, Job
from tests.support.paths import ROOT
from tests.support.waiting import eventually


async def shard_of(client, name):
    await client.apply(Cluster.model_validate({"shards": [{"name": name}], "queues": [{"name": name, "shard": name}]}))


async def output(client, job, replica=0):
    attempts = [it for it in await client.history(job=job) if it.replica == replica and it.started_at]
    return "".join([(await client.logs(attempt)).data.decode() for attempt in attempts])


async def until_it_says(client, job, text, times=1):
    async def said():
        return (await output(client, job)).count(text) >= times

    await eventually(said, 60)


async def node(client, name):
    return next(it for it in await client.nodes() if it.name == name)


@pytest.fixture
async def ending(client):
    """Names of jobs to cancel after the test, while their agents are still there."""
    names = []
    yield names
    await client.cancel(names)
    for name in names:
        await client.wait(name)


async def test_the_manuals_gang_meets_saves_a_checkpoint_when_reclaimed_and_resumes(cluster, client, ending, tmp_path):
    page = (ROOT / "docs" / "jobs.md").read_text()
    example = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1].replace("/shared", str(tmp_path)))
    shutil.copy(ROOT / "infra" / "examples" / "resumable.py", tmp_path)
    for name in ("gang-a", "gang-b"):
        cluster.agent(name, "--shard=gang", "--gpu=1", f"--env=PATH={Path(sys.executable).parent}:{os.defpath}")
    for queue in example["queues"]:
        queue["shard"], queue["name"] = "gang", f"gang-{queue['name']}"
    example["jobs"][0]["queue"] = "gang-guest"
    cluster.apply(example)
    ending.append("train")
    await until_it_says(client, "train", "have met")
    cluster.cli(*re.search(r"\$ apportion (run .*)", page)[1].replace("owner", "gang-owner").split())
    await until_it_says(client, "train", "have met", 2)
    shown = page.partition("--replica 0\n")[2].partition("```")[0]
    step = int((tmp_path / "checkpoint").read_text())
    assert step > 0
    assert await output(client, "train") == shown.replace("41", str(step))
    attempts = await client.history(job="train")
    assert [(it.outcome, it.rule) for it in attempts] == [("evicted", "reclaim")] * 2 + [(None, None)] * 2
    assert {it.node for it in attempts[2:]} == {"gang-a", "gang-b"}


async def test_killing_an_agent_kills_no_job_and_loses_no_status_nor_any_limit(cluster, client, tmp_path):
    agent = cluster.agent("phoenix", "--shard=phoenix")
    await shard_of(client, "phoenix")
    ends = {"meanwhile": "exit 7", "hog": "tail /dev/zero", "afterwards": "exit 0"}
    script = "echo up; until [ -e {0}.go ]; do sleep 0.05; done; echo on; {1}".format
    fields = {"queue": "phoenix", "workdir": str(tmp_path), "resources": {"memory": "32Mi"}}
    await client.submit(Job(name=name, command=["sh", "-c", script(name, end)], **fields) for name, end in ends.items())
    for name in ends:
        await until_it_says(client, name, "up")
    agent.send_signal(signal.SIGKILL)
    agent.wait()
    for name in ("meanwhile", "hog"):
        (tmp_path / f"{name}.go").touch()
    await eventually(lambda: len(list(cluster.home.glob("agent/phoenix/live/*/end"))) == 2)
    cluster.agent("phoenix", "--shard=phoenix")
    assert (await client.wait("meanwhile")).exit_code == 7
    assert (await client.wait("hog")).reason == "it exceeded its memory request of 32Mi"
    (tmp_path / "afterwards.go").touch()
    assert (await client.wait("afterwards")).state == "succeeded"
    assert [await output(client, name) for name in ends] == ["up\non\n"] * 3


async def test_a_drain_moves_the_work_and_the_node_can_then_be_removed(cluster, client, ending, tmp_path):
    old = cluster.agent("old", "--shard=drain", "--class=old")
    cluster.agent("new", "--shard=drain")
    await shard_of(client, "drain")
    script = f"trap 'until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo saved; exit' TERM; "
    script += "echo on $APPORTION_NODE; sleep 600 & wait"
    options = "-q drain --name mover --detach --non-preemptible --prefer class=old"
    ending.append(cluster.cli("run", *options.split(), "sh", "-c", script).stdout.strip())
    await until_it_says(client, "mover", "on old")

    await client.cordon(["old"], "a new fan")
    assert (await client.job("mover")).state == "running"
    assert cluster.cli("run", "-q", "drain", "--prefer", "class=old", "printenv", "APPORTION_NODE").stdout == "new\n"
    drain = cluster.spawn("drain", "old")

    async def is_draining():
        return (await node(client, "old")).state == "draining"

    await eventually(is_draining)
    assert drain.poll() is None
    (tmp_path / "go").touch()
    assert drain.communicate()[0] == "node old drained\n"
    await until_it_says(client, "mover", "on old\nsaved\non new\n")
    first, _ = await client.history(job="mover")
    assert (first.outcome, first.rule) == ("evicted", "drain")
    assert first.reason == "Stopped because node old was drained (a new fan)."
    assert "drain" in cluster.cli("explain", "job", "mover").stdout
    assert re.search(r"cordoned .* disk \(polling\) +a new fan", cluster.cli("get", "nodes", "old").stdout)

    assert cluster.cli("uncordon", "old").stdout == "node old uncordoned\n"
    assert ((await node(client, "old")).state, (await node(client, "old")).reason) == ("ready", None)
    assert "did you mean 'old'" in cluster.cli("cordon", "new", "olds", check=False).stderr
    assert (await node(client, "new")).state == "ready"
    old.terminate()
    old.wait()
    assert cluster.cli("delete", "node", "old").stdout == "node old deleted\n"


async def test_a_node_that_is_short_of_disk_takes_no_work_and_says_so(cluster, client, ending):
    cluster.agent("tight", "--shard=tight", "--config", cluster.agent_file(pressure={"disk": "100%"}))
    await shard_of(client, "tight")
    await client.submit([Job(name="kept-out", queue="tight", command=["true"])])
    ending.append("kept-out")
    tight = await node(client, "tight")
    assert (tight.state, tight.reason.partition(":")[0]) == ("pressured", "short of disk")
    assert (await client.job("kept-out")).reason == "every node of its shard is pressured"
