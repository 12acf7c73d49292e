"""Who leads, and that a deposed leader changes nothing."""

import asyncio
import re
import signal
import subprocess
import time
from contextlib import asynccontextmanager
from importlib.resources import files

import pytest

from apportion import subjects
from apportion.client import Client
from apportion.cluster import Cluster, Job, Queue
from apportion.errors import UnavailableError
from apportion.home import NATS_URL_VARIABLE
from apportion.wire import transport
from apportion_ledger.api.proposer_leases import ProposerLeases
from apportion_ledger.service import serve
from apportion_protocol.log_messages import PROPOSER_LEASE_S, LeaseRequest
from apportion_runtime import database, leader_election, service
from apportion_runtime.bus import Bus
from tests.support.proxy import Proxy
from tests.support.registry_rig import running
from tests.support.up import APPORTION
from tests.support.waiting import eventually

MIGRATIONS = files("apportion_registry") / "migrations"


@asynccontextmanager
async def ledger_process(log):
    with log.open("w") as output, subprocess.Popen([*APPORTION, "service", "ledger"], stderr=output) as process:
        try:
            await eventually(lambda: "ledger: ready" in log.read_text(), 60)
            yield process
        finally:
            process.kill()


def depose_after(monkeypatch, seconds):
    monkeypatch.setattr(leader_election, "DEPOSE_AFTER_S", seconds)
    monkeypatch.setattr(leader_election, "DEPOSE_SMALL_AFTER_S", seconds)


async def becomes_leader_within(wait_s):
    try:
        async with asyncio.timeout(wait_s), database.lead("registry", MIGRATIONS):
            return True
    except TimeoutError:
        return False


async def test_a_frozen_ledger_is_deposed_and_commits_nothing_when_it_wakes(
    nats_url, database_url, tmp_path, monkeypatch
):
    depose_after(monkeypatch, 1)
    async with ledger_process(log := tmp_path / "log") as old, transport.connected(nats_url) as connection:
        client = Client(connection, retry_s=0)
        await client.apply(Cluster(queues=[Queue(name="q")]))
        old.send_signal(signal.SIGSTOP)
        await connection.publish(subjects.SUBMIT, b'{"jobs": [{"name": "only-the-old-one-heard", "queue": "q"}]}')
        waiting = asyncio.create_task(client.submit([Job(name="sent-meanwhile", queue="q")]))
        await connection.flush()
        async with running(serve):
            assert (await waiting).results[0].effect == "created"
            depose_after(monkeypatch, 60)
            old.send_signal(signal.SIGCONT)
            await eventually(lambda: "standing by" in log.read_text())
            assert [job.name for job in await client.jobs()] == ["sent-meanwhile"]
        assert await eventually(lambda: Client(connection, retry_s=30).jobs())
    assert "Traceback" not in log.read_text()


async def test_a_ledger_that_is_no_longer_the_leader_answers_no_query(nats_url, database_url):
    async with running(serve, "ledger") as ledger, Client.connect(retry_s=0) as client:
        async with database.connect("ledger") as tables:
            await tables.execute("UPDATE leader SET epoch = epoch + 1")
        with pytest.raises(UnavailableError):
            await client.queues()
        with pytest.raises(ExceptionGroup) as ended:
            await ledger
        assert ended.group_contains(UnavailableError, match="taken over")


async def test_a_busy_leader_is_not_deposed_and_one_without_nats_is(database_url, monkeypatch):
    monkeypatch.setattr(leader_election, "_HEARTBEAT_S", 0.02)
    depose_after(monkeypatch, 1)
    is_healthy = True
    async with (
        database.lead("registry", MIGRATIONS, lambda: is_healthy) as leader,
        database.connect("registry") as helper,
    ):
        standby = asyncio.get_running_loop().run_in_executor(None, asyncio.run, becomes_leader_within(2.5))
        time.sleep(2.5)
        assert not await standby
        is_healthy = False
        assert await becomes_leader_within(30)
        for connection in (leader, helper):
            with pytest.raises(check=database.is_lost):
                await connection.execute("UPDATE push SET version = 7")


@pytest.mark.parametrize(("ending", "limit"), [(" small", "DEPOSE_SMALL_AFTER_S"), ("", "DEPOSE_AFTER_S")])
async def test_only_a_leader_that_says_it_is_small_has_the_shorter_limit(database_url, monkeypatch, ending, limit):
    """Without the word, this is also a leader of an earlier release."""
    async with database.connect("registry", "contender") as leader, database.connect("registry", "pulse") as pulse:
        await leader.execute("SELECT pg_advisory_lock(hashtextextended('apportion.registry', 0))")
        await pulse.execute(f"SET application_name = 'pulse {leader.get_server_pid()} 7{ending}'")
        depose_after(monkeypatch, 0.25)
        monkeypatch.setattr(leader_election, limit, 3600)
        assert not await becomes_leader_within(1)
        depose_after(monkeypatch, 3600)
        monkeypatch.setattr(leader_election, limit, 0.25)
        assert await becomes_leader_within(30)


@pytest.mark.parametrize(("max_small_bytes", "ending"), [(1 << 50, " small"), (1, "")])
async def test_the_heartbeat_is_where_a_standby_of_an_earlier_release_looks_for_it(
    database_url, monkeypatch, max_small_bytes, ending
):
    monkeypatch.setattr(leader_election, "_MAX_SMALL_BYTES", max_small_bytes)

    async def names():
        rows = await leader.fetch("SELECT application_name FROM pg_stat_activity WHERE datname = current_database()")
        return {name for (name,) in rows}

    async def has_counted():
        return any(re.fullmatch(rf"pulse {leader.get_server_pid()} [1-9]\d*{ending}", it) for it in await names())

    async with database.lead("registry", MIGRATIONS) as leader, database.connect("registry"):
        await eventually(has_counted)
        assert {"apportion registry contender", "apportion registry aide"} <= await names()


async def test_a_restore_that_has_the_lock_is_not_deposed(database_url, monkeypatch):
    depose_after(monkeypatch, 0.25)
    async with database.connect("registry", "restore") as restore:
        await restore.execute("SELECT pg_advisory_lock(hashtextextended('apportion.registry', 0))")
        assert not await becomes_leader_within(1)


async def test_a_leader_whose_own_connection_broke_has_unanswered_requests_sent_again(nats_url):
    async def answer(_):
        if not bus.connection.stats["reconnects"]:
            await bus.connection._process_op_err(OSError())
            await asyncio.Future()

    async with Bus.connect() as bus, transport.connected(nats_url) as connection:
        await bus.serve(subjects.QUEUES, answer)
        await bus.announce_ready("ledger")
        await connection.flush()
        assert await transport.request(connection, subjects.QUEUES, b"", timeout_s=60) == b""


@pytest.mark.parametrize("how", ["silent", "closed"])
async def test_a_service_that_loses_nats_as_it_starts_warns_and_starts_again(nats_url, monkeypatch, caplog, how):
    starts = []

    async def main(bus):
        starts.append(bus)
        if len(starts) == 1:
            if how == "closed":
                await bus.connection.close()
            with proxy.black_hole():
                await bus.connection.flush(0.2)

    async with Proxy.to(nats_url) as proxy:
        monkeypatch.setenv(NATS_URL_VARIABLE, proxy.url)
        await service.keep_running("registry", main, asyncio.Event())
    (record,) = (it for it in caplog.records if "starting again" in it.message)
    assert (len(starts), record.levelname) == (2, "WARNING")
    assert "NATS" in record.message


def test_a_proposer_s_lease_passes_only_once_it_is_no_longer_renewed():
    turns, (one, two) = ProposerLeases(), (LeaseRequest("east", "placement", name) for name in "12")
    assert turns.grant(one, 0)
    assert turns.grant(LeaseRequest("west", "placement", "2"), 0)
    assert turns.grant(LeaseRequest("east", "preemption", "2"), 0)
    assert turns.grant(one, 2)
    assert not turns.grant(two, 1 + PROPOSER_LEASE_S)
    assert turns.grant(two, 2 + PROPOSER_LEASE_S)
    assert not turns.grant(one, 2 + PROPOSER_LEASE_S)
