"""Users, terms, moves and usage, through the commands of a running cluster."""

import csv
import io
from datetime import datetime

import pytest

from apportion.client import Client
from apportion.cluster import Job
from apportion.errors import ForbiddenError
from apportion.wire import transport
from apportion_protocol import bodies, internal
from apportion_protocol.node_messages import Offer, Sync
from tests.support.waiting import eventually, wait_until


def issue(cluster, name, queue, *options):
    return cluster.cli("credential", "issue", name, "--role", "submitter", "--queue", queue, *options).stdout.strip()


def test_a_queue_is_divided_under_a_user_s_jobs_and_their_usage_follows(cluster, call, monkeypatch):
    monkeypatch.setenv("APPORTION_HOME", str(cluster.home))
    terms = {"maxTimeLimit": "1h", "perUser": {"running": 1}}
    jobs = [{"name": it, "queue": "lab", "user": "ann", "resources": {"gpu": 2}, "gpuUsage": 0.25} for it in "ab"]
    cluster.apply({"queues": [{"name": "lab", "shard": "sim", **terms}], "jobs": jobs})
    wait_until(lambda: "25%" in call("get", "job", "a").out, 60)
    assert "maxTimeLimit" in call("run", "-q", "lab", "--time-limit", "2h", "--", "true", status=2).err

    children = cluster.file({"queues": [{"name": "rest", "parent": "lab"}]})
    assert "--move-jobs-to" in call("apply", "-f", children, status=2).err
    assert "jobs.queue: lab -> rest" in call("apply", "-f", children, "--move-jobs-to", "rest").out
    assert call("get", "users", "-q", "lab").out.splitlines()[1].split() == ["ann", "rest", "1", "1", "gpu=2"]
    assert call("get", "jobs", "--user", "bob", "-o", "json").out == "[]\n"
    call("cancel", "a")
    wait_until(lambda: "running" in call("get", "job", "b").out, 60)  # So placement has followed the move.
    call("cancel", "b")
    call("wait", "a", "b", status=1)
    call("delete", "job", "a", "b")

    history = cluster.json("history", "--user", "ann")
    assert [(it["job"], it["queue"]) for it in history] == [("a", "rest"), ("b", "rest")]
    ran = [datetime.fromisoformat(it["endedAt"]) - datetime.fromisoformat(it["startedAt"]) for it in history]
    [row] = csv.DictReader(io.StringIO(call("usage", "--by", "user,queue", "-q", "lab", "-o", "csv").out))
    assert (row["user"], row["queue"]) == ("ann", "rest")
    assert float(row["gpuHours"]) * 3600 == pytest.approx(2 * sum(it.total_seconds() for it in ran), abs=0.01)
    assert "did you mean 'lab'?" in call("usage", "-q", "lba").err
    assert list(cluster.json("usage", "--by", "class", "--user", "ann")[0])[:2] == ["class", "gpuHours"]


async def test_an_older_agent_fails_a_personal_job_and_only_its_user_may_ask_for_the_output(cluster):
    async def ask(subject, message):
        answer = await transport.request(link, subject, bodies.encode(message), timeout_s=30)
        return bodies.decode(subject.reply, answer)

    async def has_ended():
        assert not any((await ask(internal.SYNC, Sync("old"))).nodes.values())
        return (await ann.job("hers")).ended_at

    cluster.apply({"shards": [{"name": "old"}], "queues": [{"name": "old", "shard": "old"}]})
    urls = [issue(cluster, name, "old", "--user", name) for name in ("ann", "bob")]
    async with transport.connected(cluster.nats_url) as link, Client.connect(urls[0]) as ann:
        await ask(internal.OFFER, Offer(agent="old", nodes=[{"name": "old", "shard": "old", "resources": {"cpu": 1}}]))
        await ann.submit(Job(name="hers", queue="old", command=["id"]))
        await eventually(has_ended, 60)
        assert "too old to run a job as its user" in (await ann.job("hers")).reason
    async with Client.connect(urls[1]) as bob:
        with pytest.raises(ForbiddenError, match="belongs to ann"):
            await bob.logs("hers")


def test_the_benchmark_times_each_report_and_submissions_beside_one(up):
    rows = up.json("bench", "usage", "--allocations", "3000", "--runs", "1")
    assert [it["name"].split()[0] for it in rows] == ["3,000"] * 5 + ["a"] * 2
    assert all(it["median"] > 0 for it in rows)


async def test_behind_ten_thousand_jobs_a_teammates_is_next(up):
    up.start("--no-agent", "--scoring", "cpu")
    up.simulate([{"name": "n", "resources": {"gpu": 2}}])
    up.apply({"queues": [{"name": "team"}]})

    def job(name, user):
        return Job(name=name, user=user, queue="team", resources={"gpu": 1})

    async with Client.connect(up.nats_url) as client:

        async def started(count):
            names = [it.job for it in await client.history()]
            return len(names) >= count and names

        await client.submit([job(f"ann-{n}", "ann") for n in range(10_000)])
        await eventually(lambda: started(2))
        await client.submit([job("bob-0", "bob")])
        await client.cancel(["ann-0"])
        assert await eventually(lambda: started(3)) == ["ann-0", "ann-1", "bob-0"]
