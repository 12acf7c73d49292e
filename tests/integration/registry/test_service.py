import asyncio

import asyncpg
import pytest

from apportion import subjects
from apportion.cluster import Node
from apportion.errors import BadInputError, NotFoundError, UnavailableError
from apportion.messages import DeleteNodes
from apportion_protocol import internal
from apportion_protocol.node_messages import Heartbeat, Offer
from apportion_registry.postgres import PostgresNodeStore
from apportion_registry.service import serve
from tests.support.registry_rig import Ledger, running, until

RICH = Node.model_validate(
    {
        "name": "gpu-01.example.org",
        "class": "a100",
        "labels": {"rack": "r'1\"; DROP TABLE nodes", "aisle": "é"},
        "resources": {"cpu": "63.5", "memory": "512Gi", "gpu": 8},
        "gpuMemory": "80Gi",
        "sharedCpu": {"cores": 8, "overcommit": 2.5},
    }
)


@pytest.fixture
async def ledger(nats_url, database_url):
    async with Ledger.serving() as ledger:
        yield ledger


def registry(**options):
    return running(serve, "registry", **options)


async def offer(ledger, *nodes):
    return (await ledger.bus.ask(internal.OFFER, Offer(agent="a", nodes=nodes))).nodes


async def beat(ledger, **options):
    return (await ledger.bus.ask(internal.HEARTBEAT, Heartbeat(agent="a", **options))).nodes


async def delete(ledger, *names):
    return await ledger.bus.ask(subjects.DELETE_NODES, DeleteNodes(nodes=names))


async def test_a_restart_pushes_the_same_facts_and_the_same_offer_changes_nothing(ledger):
    nodes = [RICH, *(Node(name=f"n{number}") for number in range(500))]
    async with registry():
        assert await beat(ledger) == 0
        assert await offer(ledger, *nodes) == 501
    first, ledger.facts, ledger.pushes = ledger.facts, {}, []
    assert first[RICH.name].spec == RICH
    async with registry():
        assert await beat(ledger) == 501
        assert await offer(ledger, *nodes) == 501
        await until(lambda: ledger.facts == first)
    ledger.away = ledger.tells_version = True
    async with registry():
        assert await offer(ledger, *nodes) == 501
        ledger.away = False
        await delete(ledger)
    assert len(ledger.pushes) == 1


async def test_versions_rise_across_a_delete_and_a_restart(ledger):
    async with registry():
        await offer(ledger, RICH)
        with pytest.raises(BadInputError, match="still running"):
            await delete(ledger, RICH.name)
        await beat(ledger, leaving=True)
        assert ledger.presence() == {RICH.name: "silent"}
        receipt = await delete(ledger, RICH.name, RICH.name)
        assert [(result.name, result.effect) for result in receipt.results] == [(RICH.name, "deleted")]
        assert ledger.presence() == {}
    async with registry():
        with pytest.raises(NotFoundError):
            await delete(ledger, RICH.name)
        await offer(ledger, RICH)
    assert ledger.presence() == {RICH.name: "ready"}


async def test_an_offer_that_the_ledger_refuses_or_that_is_malformed_leaves_nothing(ledger):
    async with registry():
        with pytest.raises(BadInputError, match="too many kinds"):
            await offer(ledger, RICH, Node(name="odd", resources={"refused": 1}))
        with pytest.raises(BadInputError):
            await ledger.bus.ask(internal.OFFER, b"\xff{")
        assert await beat(ledger) == 0
    async with registry():
        assert await offer(ledger, Node(name="plain")) == 1
    assert ledger.presence() == {"plain": "ready"}


async def test_while_the_ledger_is_away_heartbeats_are_answered_and_changes_wait(ledger):
    async with registry():
        await offer(ledger, RICH)
        ledger.away = True
        assert await beat(ledger, leaving=True) == 1
        with pytest.raises(UnavailableError):
            await offer(ledger, Node(name="other"))
        ledger.away = False
        await until(lambda: ledger.presence() == {RICH.name: "silent"})


async def test_it_renews_no_lease_while_postgres_has_not_confirmed_that_it_leads(ledger, monkeypatch):
    answers, statements = asyncio.Event(), []

    async def save(*_):
        statements.append(None)
        await answers.wait()

    async with registry():
        await offer(ledger, RICH)
        monkeypatch.setattr(PostgresNodeStore, "save_lease_lengths", save)
        beats = asyncio.gather(*(beat(ledger) for _ in range(20)))
        with pytest.raises(UnavailableError, match="no answer"):
            await ledger.bus.ask(internal.HEARTBEAT, Heartbeat(agent="a"), timeout_s=0.5)
        assert not beats.done()
        answers.set()
        assert await beats == [1] * 20
    assert len(statements) <= 3  # Those that wait share one.


async def test_an_offer_that_is_under_way_does_not_undo_a_goodbye(ledger):
    async with registry():
        await offer(ledger, RICH)
        await asyncio.gather(offer(ledger, Node(name=RICH.name)), beat(ledger, leaving=True))
        assert ledger.presence() == {RICH.name: "silent"}


async def test_a_deletion_that_had_to_be_repeated_is_a_success(ledger):
    async with registry():
        await offer(ledger, RICH)
        await beat(ledger, leaving=True)
        ledger.away = True
        with pytest.raises(UnavailableError):
            await delete(ledger, RICH.name)
        ledger.away = False
        assert [it.effect for it in (await delete(ledger, RICH.name)).results] == ["deleted"]


async def test_a_change_that_only_the_ledger_took_is_finished_after_a_restart(ledger):
    async with registry():
        await offer(ledger, Node(name="earlier"))
        ledger.loses_replies = True
        with pytest.raises(UnavailableError):
            await offer(ledger, RICH)
    ledger.loses_replies, ledger.pushes = False, []
    async with registry():
        await until(lambda: len(ledger.pushes) == 2)
        assert await beat(ledger) == 1


async def test_it_ends_to_be_started_again_when_postgres_drops_it(ledger, database_url):
    async with registry() as task:
        await offer(ledger, RICH)
        connection = await asyncpg.connect(database_url)
        await connection.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
        await connection.close()
        with pytest.RaisesGroup(pytest.RaisesExc(UnavailableError, match="Postgres")):
            await task
