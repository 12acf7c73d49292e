"""Evictions through the four services. Each test has shards of its own."""

import asyncio

from apportion.cluster import Cluster
from tests.support.waiting import eventually

BORROWER = """
echo borrower started >>"$0"
trap 'echo borrower got SIGTERM >>"$0"; sleep 1; echo borrower gone >>"$0"; exit 1' TERM
echo borrower ready >>"$0"
while sleep 0.05; do :; done
"""
OWNER = 'echo "owner runs on $CUDA_VISIBLE_DEVICES" >>"$0"'


def queue(name, shard, quota, **fields):
    return {"name": name, "shard": shard, "resources": {"gpu": {"quota": quota}}, **fields}


def jobs(queue, count, gpu=1, **fields):
    return [{"name": f"{queue}-{n}", "queue": queue, "resources": {"gpu": gpu}, **fields} for n in range(count)]


async def apply(client, **sections):
    await client.apply(Cluster.model_validate(sections))


async def until_running(client, **counts):
    async def reached():
        running = {name: len(await client.jobs(queue=name, state="running")) for name in counts}
        assert running == counts
        return True

    await eventually(reached)


async def events(client, queue, kind, count):
    async def stored():
        found = [event.data async for event in client.events(queue=queue) if event.kind == kind]
        assert len(found) == count
        return found

    return await eventually(stored)


async def test_a_real_borrower_gets_sigterm_goes_before_the_owner_starts_and_runs_again(cluster, client, tmp_path):
    diary = tmp_path / "diary"
    diary.touch()
    cluster.agent("real", "--shard", "real", "--gpu", "2")
    await apply(
        client,
        shards=[{"name": "real"}],
        queues=[queue("owner", "real", 2), queue("borrower", "real", 0)],
        jobs=jobs("borrower", 1, 2, command=["sh", "-c", BORROWER, str(diary)]),
    )
    try:
        await eventually(lambda: "ready" in diary.read_text())
        await apply(client, jobs=jobs("owner", 1, 2, command=["sh", "-c", OWNER, str(diary)]))
        await eventually(lambda: diary.read_text().count("ready") == 2)
        assert diary.read_text().splitlines() == [
            *("borrower started", "borrower ready", "borrower got SIGTERM", "borrower gone"),
            *("owner runs on 0,1", "borrower started", "borrower ready"),
        ]
    finally:
        await client.cancel(["borrower-0"])
        await client.wait("borrower-0")

    evicted, _ = await client.history(job="borrower-0")
    [event] = await events(client, "borrower", "evicted", 1)
    assert (evicted.outcome, evicted.exit_code) == ("evicted", 1)
    assert (evicted.rule, evicted.for_job) == (event.rule, event.for_job) == ("reclaim", "owner-0")
    assert evicted.lost_gpu_seconds == event.lost_gpu_seconds
    assert evicted.reason == event.message
    assert "borrower was using 2 gpu" in event.message


async def test_within_quota_is_switched_on_in_one_shard_of_a_running_cluster(cluster, client):
    shards = "east", "west"
    cluster.simulate([{"name": f"{shard}-node", "shard": shard, "resources": {"gpu": 8}} for shard in shards])
    terms = {"low": (8, 50), "high": (4, 200)}
    await apply(
        client,
        queues=[
            queue(f"{shard}_{name}", shard, quota, priority=priority)
            for shard in shards
            for name, (quota, priority) in terms.items()
        ],
        jobs=jobs("east_low", 8) + jobs("west_low", 8),
    )
    await until_running(client, east_low=8, west_low=8)
    await apply(client, jobs=jobs("east_high", 6) + jobs("west_high", 6))
    await asyncio.sleep(1.5)  # Preemption looks at least once a second.
    await until_running(client, east_low=8, east_high=0, west_low=8, west_high=0)
    west = await client.history(node="west-node")

    cluster.apply({"shards": [{"name": "east", "inQuotaReclaim": "withinQuota"}]})
    await until_running(client, east_low=4, east_high=4)
    await asyncio.sleep(1.5)
    await until_running(client, east_low=4, east_high=4, west_low=8, west_high=0)
    assert await client.history(node="west-node") == west
    assert {event.rule for event in await events(client, "east_low", "evicted", 4)} == {"inQuotaReclaim"}


async def test_consolidation_moves_a_job_and_its_new_attempt_waits_for_the_old(cluster, client):
    nodes = [{"name": f"half-{n}", "shard": "halves", "resources": {"gpu": 4}} for n in range(2)]
    cluster.simulate(nodes, "--stop-delay", "0.3s")
    queues = [queue("small", "halves", 4), queue("whole", "halves", 4)]
    await apply(client, shards=[{"name": "halves", "placement": "spread"}], queues=queues, jobs=jobs("small", 2, 2))
    await until_running(client, small=2)
    assert {each.node for each in await client.history(queue="small")} == {"half-0", "half-1"}

    await apply(client, jobs=jobs("whole", 1, 4))
    await until_running(client, whole=1, small=2)
    history, [whole] = await client.history(queue="small"), await client.history(queue="whole")
    [old], new = [each for each in history if each.ended_at], history[-1]
    assert (old.outcome, old.rule, old.for_job) == ("moved", "consolidate", "whole-0")
    assert (new.job, whole.node) == (old.job, old.node)
    assert new.node != old.node
    assert old.ended_at <= min(new.started_at, whole.started_at)
    assert (await client.job(old.job)).moved == 1


async def test_no_other_job_takes_nominated_gpus_while_a_slow_victim_stops(cluster, client):
    cluster.simulate([{"name": "slow", "shard": "slow", "resources": {"gpu": 4}}], "--stop-delay", "2s")
    await apply(client, queues=[queue("mixed", "slow", 4)], jobs=jobs("mixed", 1, 3, priority=10))
    await until_running(client, mixed=1)
    await apply(client, jobs=[{"name": "urgent", "queue": "mixed", "priority": 90, "resources": {"gpu": 4}}])
    await eventually(lambda: client.jobs(["mixed-0"], state="stopping"))
    await apply(client, jobs=[{"name": "sneak", "queue": "mixed", "resources": {"gpu": 1}}])
    await eventually(lambda: client.jobs(["urgent"], state="running"))
    assert await client.history(job="sneak") == []
    assert (await client.history(job="mixed-0"))[0].rule == "preempt"


async def test_each_gpu_class_is_lent_and_reclaimed_by_itself(cluster, client):
    halves = {"h100": {"quota": 4}, "a100": {"quota": 4}}
    cluster.simulate([{"name": it, "shard": "classes", "class": it, "resources": {"gpu": 8}} for it in halves])

    def of_class(name, gpu_class):
        return [it | {"name": f"{it['name']}-{gpu_class}"} for it in jobs(name, 8, require={"class": gpu_class})]

    async def until_held(**expected):
        async def reached():
            views = {it.name: it.gpu_classes for it in await client.queues()}
            assert {name: [views[name][it].allocated for it in halves] for name in expected} == expected
            return True

        await eventually(reached)

    queues = [queue(name, "classes", 8, gpuClasses=halves) for name in ("north", "south")]
    borrowing = of_class("north", "a100") + of_class("south", "h100")
    await apply(client, shards=[{"name": "classes"}], queues=queues, jobs=borrowing)
    await until_held(north=[0, 8], south=[8, 0])
    await apply(client, jobs=of_class("north", "h100"))
    await until_held(north=[4, 8], south=[4, 0])
    await apply(client, jobs=of_class("south", "a100"))
    await until_held(north=[4, 4], south=[4, 4])
