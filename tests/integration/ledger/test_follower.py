"""A follower keeps up with the real ledger, over NATS, whatever it misses."""

import pytest

from apportion.client import Client
from apportion.cluster import Cluster, Job, Queue
from apportion_ledger.events import replication_log as feed
from apportion_ledger.service import serve
from apportion_protocol import log_messages
from apportion_runtime.bus import Bus
from apportion_runtime.follower import Follower
from tests.support.registry_rig import running
from tests.support.waiting import eventually


@pytest.fixture
async def bus(nats_url, database_url):
    async with Bus.connect() as bus:
        yield bus


async def submit(*names):
    async with Client.connect() as client:
        await client.apply(Cluster(queues=[Queue(name="q")], jobs=[Job(name=name, queue="q") for name in names]))


async def catch_up(bus, follower):
    follower.receive_head((await bus.ask(log_messages.ASK_HEADS, None)).shards["default"])
    await follower.catch_up()
    return [job.name for job in follower.state.jobs.values()]


@pytest.mark.parametrize("received", [[0, 1, 2], [0, 2], [0, 1], [], [2, 1, 0], [0, 0, 1, 1, 2, 0]])
async def test_lost_repeated_and_reordered_entries_give_the_same_state(bus, received):
    async with running(serve, "ledger"):
        follower, entries = Follower(bus, "default", "placement"), []
        await follower.catch_up()
        state = follower.state
        await bus.listen(log_messages.log("default"), entries.append)
        await bus.flush()
        for name in "abc":
            await submit(name)
        await eventually(lambda: len(entries) == 3)
        for number in received:
            follower.receive_entry(entries[number])
        assert await catch_up(bus, follower) == ["a", "b", "c"]
        assert follower.state is state


async def test_a_follower_loads_a_snapshot_when_far_behind_and_in_a_new_epoch(bus, monkeypatch):
    monkeypatch.setattr(feed, "_TAIL_ENTRIES", 1)
    follower = Follower(bus, "default", "placement")
    async with running(serve, "ledger"):
        await follower.catch_up()
        for name in "ab":
            await submit(name)
        assert await catch_up(bus, follower) == ["a", "b"]
        await submit("c")
    async with running(serve, "ledger"):
        await submit("d")
        assert await catch_up(bus, follower) == ["a", "b", "c", "d"]


async def test_an_entry_too_large_for_a_message_is_fetched_without_waiting_for_it(bus, monkeypatch):
    names = [f"{n:0250}" for n in range(5000)]
    async with running(serve, "ledger"):
        follower = Follower(bus, "default", "placement")
        await follower.catch_up()
        await bus.listen(log_messages.log("default"), follower.receive_entry)
        await submit(*names)
        await follower.wait_for_change()
        monkeypatch.delattr(Follower, "wait_for_change")
        await follower.catch_up()
        assert [job.name for job in follower.state.jobs.values()] == names
