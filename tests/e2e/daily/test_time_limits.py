"""Changing the time limit of a job that runs."""

import asyncio

import pytest

from apportion.cluster import Job


async def start(client, name, queue="q", **fields):
    await client.submit(Job(name=name, queue=queue, command=["sleep", "600"], resources={"memory": "64Mi"}, **fields))
    while (await client.job(name)).state != "running":
        await asyncio.sleep(0.02)


async def seconds_run(client, name):
    [attempt] = await client.history(job=name)
    return (attempt.ended_at - attempt.started_at).total_seconds()


@pytest.mark.parametrize("queue", ["q", "sim-a"])
async def test_a_raised_limit_outlasts_the_old_one(client, queue):
    await start(client, name := f"raised-{queue}", queue, time_limit="3s")
    assert not (await client.update(name, time_limit="4s")).warnings
    job = await client.wait(name)
    assert (job.state, job.exit_code) == ("failed", 124)
    assert await seconds_run(client, name) > 3.5
    assert queue != "q" or "its time limit of 4s" in job.reason


async def test_a_limit_that_is_set_while_the_agent_is_away_holds_once_it_is_back(cluster, client):
    config = cluster.agent_file(labels={"role": "away"})
    agent = cluster.agent("away", "--config", config)
    await start(client, "unlimited", require={"role": "away"})
    agent.kill()
    agent.wait()
    cluster.cli("update", "unlimited", "--time-limit", "1s")
    cluster.agent("away", "--config", config)
    job = await client.wait("unlimited")
    assert job.exit_code == 124
    assert "its time limit of 1s" in job.reason
