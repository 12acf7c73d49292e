"""A real node's jobs are not requeued while its machine may still run them."""

import asyncio

import pytest

from apportion.client import Client
from apportion.cluster import Cluster, Job, Node, Queue
from apportion.errors import BadInputError, UnavailableError
from apportion_ledger import service as ledger
from apportion_ops import supervisor
from apportion_placement import service as placement
from apportion_protocol import internal
from apportion_protocol.node_messages import LOST_AFTER_S, Heartbeat, Offer
from apportion_registry import service as registry
from apportion_runtime.bus import Bus
from tests.support.clocks import SkippingClock
from tests.support.registry_rig import running
from tests.support.waiting import eventually


@pytest.fixture
def clock():
    return SkippingClock()


@pytest.fixture
async def bus(nats_url, database_url, clock):
    """The agent of node `n` has left, with a job on it."""
    async with Bus.connect() as bus, running(ledger.serve, "ledger"), running(registry.serve, "registry", clock=clock):
        client = Client(bus.connection)
        await offer(bus, "first")
        await client.apply(Cluster(queues=[Queue(name="q")], jobs=[Job(name="j", queue="q", command=["x"])]))
        async with running(placement.serve, shards=(), scoring="cpu"):
            await eventually(client.history, 120)
        await bus.ask(internal.HEARTBEAT, Heartbeat(agent="first", leaving=True))
        yield bus


async def offer(bus, agent, **node):
    return await bus.ask(internal.OFFER, Offer(agent=agent, nodes=[Node(name="n", **node)]))


async def outcomes(bus):
    return [it.outcome for it in await Client(bus.connection).history()]


async def test_it_is_not_deleted_moved_or_handed_over_until_its_lease_is_long_over(bus, clock):
    with pytest.raises(BadInputError, match=r"may still run job 'j'.*--force"):
        await Client(bus.connection).delete_nodes(["n"])
    with pytest.raises(BadInputError, match="drain it in shard 'default'"):
        await offer(bus, "first", shard="other")
    with pytest.raises(UnavailableError, match="may still run job 'j'"):
        await offer(bus, "second")
    assert await outcomes(bus) == [None]
    clock.skip(LOST_AFTER_S)
    assert (await offer(bus, "second")).nodes == 1
    assert await outcomes(bus) == ["lost"]


async def test_an_admin_can_vouch_that_its_machine_is_off(bus):
    await Client(bus.connection).delete_nodes(["n"], force=True)
    assert await outcomes(bus) == ["lost"]


async def test_up_tells_each_reason_for_which_its_agent_waits(bus, up, monkeypatch):
    def busy(*_):
        raise UnavailableError("busy")

    async def start():
        arguments = ["agent", "--name", "n", "--config", str(up.agent_file())]
        async with supervisor.Supervisor.running([supervisor.Component("agent", arguments, "agent.n")]):
            pass

    async def has_said(words):
        return any(it.startswith(words) for it in said)

    said = []
    monkeypatch.setattr(supervisor, "note", said.append)
    monkeypatch.setattr(supervisor, "_REMIND_EVERY_S", 0.1)
    async with asyncio.TaskGroup() as tasks:
        with monkeypatch.context() as patch:
            patch.setattr("apportion_registry.directory.NodeDirectory.offer", busy)
            starting = tasks.create_task(start())
            await eventually(lambda: has_said("agent: busy"), 60)
        await eventually(lambda: has_said("agent: node 'n' may still run job 'j'"), 60)
        starting.cancel()
