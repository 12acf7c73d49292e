"""Leases that change their length, between the real registry, a real agent, NATS and Postgres."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from apportion.cluster import Node
from apportion_agent.drivers.simulated import SimulatedDriver
from apportion_agent.sync.agent import Agent, Timers
from apportion_agent.sync.reconciler import Reconciler
from apportion_agent.sync.utilisation import UtilisationSampler
from apportion_ops.backup import operations
from apportion_protocol import internal
from apportion_protocol.node_messages import Heartbeat, Lease, Offer, Terms
from apportion_registry.postgres import PostgresNodeStore
from apportion_registry.service import serve
from apportion_registry.timers import Timers as RegistryTimers
from apportion_runtime import database
from apportion_runtime.clock import BOOT_CLOCK
from tests.support.clocks import SkippingClock
from tests.support.registry_rig import Ledger, running, until
from tests.support.waiting import eventually

OFFER = Offer(agent="a", nodes=[Node(name="n")])
QUICK = RegistryTimers(tick_s=0.02, ask_for_timers_every_s=0.02, max_extending_s=1)


class Driver(SimulatedDriver):
    """Notes the lease that real shims would read."""

    until_s = grace_s = 0

    def renew(self, until_s, kill_by_s):
        self.until_s, self.grace_s = until_s, round(kill_by_s - until_s)

    async def has_sent_a_heartbeat(self):
        """Only that tells the registry that the agent can take an extension. Its offer does not."""
        await until(lambda: self.until_s)
        first_s = self.until_s
        await until(lambda: self.until_s > first_s)

    @property
    def left_s(self):
        return self.until_s - BOOT_CLOCK.monotonic_s()


@pytest.fixture
async def ledger(nats_url, database_url):
    async with Ledger.serving() as ledger:
        yield ledger


def registry(**options):
    return running(serve, "registry", timers=QUICK, **options)


def new_agent(bus, driver, heartbeat_s=0.1):
    timers = Timers(heartbeat_s=heartbeat_s, retry_s=0.02)
    return Agent(bus, OFFER, Reconciler("a", adopts=False), driver, UtilisationSampler(), timers=timers)


@asynccontextmanager
async def agent():
    async def serve_agent(bus):
        await (it := new_agent(bus, driver)).join()
        await it.run("agent.n")

    driver = Driver(0)
    async with running(serve_agent):
        yield driver


async def stored():
    async with database.connect("registry") as connection:
        return [tuple(row) for row in await connection.fetch("SELECT lost_after_s, longest_s FROM leases")]


async def is_stored(*lengths):
    return await stored() == [lengths]


async def test_a_stop_extends_the_lease_and_the_next_registry_ends_that(ledger):
    async with agent() as driver:
        async with registry():
            await driver.has_sent_a_heartbeat()
        assert (driver.left_s > 3600, await stored()) == (True, [(180, 3780)])
        async with registry():
            await eventually(lambda: is_stored(180, 180))
            assert driver.left_s < 120


async def test_no_agent_hears_of_an_extension_that_is_not_stored(ledger, monkeypatch, caplog):
    async with agent() as driver:
        async with registry():
            await driver.has_sent_a_heartbeat()
            monkeypatch.setattr(PostgresNodeStore, "save_lease_lengths", lambda *_: asyncio.Future())
        assert driver.left_s < 120
    assert "could not extend the lease of n " in caplog.text


async def test_a_change_of_lost_after_reaches_the_shims(ledger):
    async with agent() as driver, registry():
        for lost_after_s in (12, 3600, 60):
            ledger.lost_after_s = {"default": lost_after_s}
            await eventually(lambda it=lost_after_s: is_stored(it, it))
            await until(lambda it=lost_after_s: driver.grace_s == it / 6)


async def test_an_older_agent_is_understood_and_is_named_at_a_stop(ledger, caplog):
    async with registry():
        await ledger.bus.ask(internal.OFFER, b'{"agent": "a", "nodes": [{"name": "n"}]}')
        assert (await ledger.bus.ask(internal.HEARTBEAT, b'{"agent": "a", "leaving": false}')).nodes == 1
    assert (await stored(), "could not extend the lease of n " in caplog.text) == ([], True)


def test_an_older_registry_is_sent_no_field_that_it_would_refuse():
    assert "follows" not in Heartbeat(agent="a").model_dump_json() + OFFER.model_dump_json()
    assert Lease.model_validate_json('{"nodes": 1}').terms.stop_after_s == 120


async def test_a_reply_that_was_overtaken_does_not_bring_back_longer_terms(ledger):
    """The registry has been told of the short ones by then, and relies on them."""
    long, short = Terms(id="long", lost_after_s=3600), Terms(id="short", lost_after_s=60)
    driver, offers, has_named_short = Driver(0), [], asyncio.Event()

    async def offer(message):
        offers.append(message)
        if len(offers) > 1:
            await has_named_short.wait()
        return Lease(nodes=1, terms=long)

    async def heartbeat(message):
        if message.follows.terms == "short":
            has_named_short.set()
            await asyncio.Future()
        return Lease(nodes=1, terms=short if len(offers) > 1 else long)

    await ledger.bus.serve(internal.OFFER, offer)
    await ledger.bus.serve(internal.HEARTBEAT, heartbeat)
    await (it := new_agent(ledger.bus, driver)).join()
    async with running(lambda _: it.run("agent.n")):
        await it.join()
        assert driver.grace_s == 10


async def test_after_a_restore_a_silent_node_is_given_the_hour_that_it_may_have(ledger, tmp_path):
    async with registry():
        await ledger.bus.ask(internal.OFFER, OFFER)
    await operations.back_up(tmp_path / "backup")
    await operations.restore(tmp_path / "backup", replace=True)
    async with registry(clock=(clock := SkippingClock())):
        clock.skip(3700)
        await until(lambda: ledger.presence() == {"n": "silent"})
        assert await stored() == [(180, 3780)]
        clock.skip(80)
        await until(lambda: ledger.presence() == {"n": "lost"})
