"""Addresses as libpq takes them, on a real primary and its standby. The last test promotes the standby."""

import asyncio
import socket
from importlib.resources import files

import pytest

from apportion.client import Client
from apportion.cluster import Cluster, Queue
from apportion.errors import ApportionError, BadInputError, UnavailableError
from apportion.home import DATABASE_URL_VARIABLE
from apportion_ledger.service import serve
from apportion_ops.backup import operations
from apportion_ops.servers.ports import LOOPBACK, spare_port
from apportion_runtime import database, service
from apportion_runtime.postgres import hosts
from tests.support.waiting import eventually

REGISTRY = files("apportion_registry") / "migrations"


@pytest.fixture
def ports(pair):
    return [it.access.port for it in pair]


@pytest.fixture
def use(pair, home, monkeypatch):
    def use(*ports, query="", login=f"apportion:{pair[0].access.password}"):
        servers = ",".join(f"{LOOPBACK}:{it}" for it in ports)
        monkeypatch.setenv(DATABASE_URL_VARIABLE, f"postgres://{login}@{servers}/postgres?{query}")

    monkeypatch.setattr(hosts, "_last_chosen", [])
    return use


async def ask(query):
    async with database.connect("public") as connection:
        return await connection.fetchval(query)


@pytest.mark.parametrize("target", ["", "any", "read-write", "primary", "prefer-standby"])
async def test_the_primary_is_found_behind_a_server_that_is_away_and_a_standby(use, ports, target):
    use(spare_port(), *reversed(ports), query=f"target_session_attrs={target}")
    assert await ask("SELECT inet_server_port()") == ports[0]


async def test_the_timeout_is_for_each_host_and_one_that_hangs_is_not_waited_for_again(use, ports):
    with socket.create_server((LOOPBACK, 0)) as mute:
        use(mute.getsockname()[1], ports[0], query="connect_timeout=2")
        assert [await ask("SELECT inet_server_port()") for _ in range(2)] == [ports[0]] * 2
        mute.setblocking(False)
        mute.accept()[0].close()
        with pytest.raises(BlockingIOError):
            mute.accept()


async def test_a_failure_gives_each_host_s_cause(use, ports):
    use(away := spare_port(), ports[1], ports[0], query="options=-c default_transaction_read_only=on")
    causes = f"{away}: Connection refused.*{ports[1]}: it is a standby.*{ports[0]}: it is read-only"
    with pytest.raises(UnavailableError, match=f"from APPORTION_DATABASE_URL .*{causes}"):
        await ask("SELECT")
    use(ports[0], login="apportion:wrong")
    with pytest.raises(UnavailableError, match="password authentication failed"):
        await ask("SELECT")


async def test_each_host_can_be_examined(use, ports):
    use(*ports)
    found = [await hosts.examine(database.url(), it) for it in database.url().hosts]
    assert [(it.is_standby, it.is_read_only, it.pooler) for it in found] == [
        (False, False, "none"),
        (True, True, "none"),
    ]


async def test_a_provider_s_parameters_work_for_services_and_backups(use, pair, ports, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SSL_CERT_FILE", str(pair[0].tls.certificate))
    query = (
        "sslmode=require&channel_binding=require&connect_timeout=10&application_name=mine&keepalives=1&"
        "keepalives_idle=30&gssencmode=disable&load_balance_hosts=random&sslsni=1&lock_timeout=7s&"
        "options=-c%20work_mem%3D9MB+--search_path=theirs"
    )
    use(*reversed(ports), query=query)
    async with database.lead("registry", REGISTRY) as leader:
        shown = [await leader.fetchval(f"SHOW {it}") for it in ("work_mem", "lock_timeout", "search_path")]
        assert shown == ["9MB", "7s", "registry"]
    assert "channel_binding=require is not supported" in caplog.text

    async def is_on_the_standby():
        async with database.connect_checked("public", writes=False) as (connection, host):
            return host.is_standby and await connection.fetchval("SELECT to_regclass('registry.push')")

    await eventually(is_on_the_standby)
    assert (await operations.back_up(tmp_path / "backup")).schemas.keys() == {"registry"}
    await operations.restore(tmp_path / "backup", replace=True)


@pytest.mark.parametrize("query", ["sslmode=require&channel_binding=require", "sslrootcert=system"])
async def test_a_server_that_cannot_be_verified_is_not_used(use, ports, query):
    use(ports[0], query=query)
    with pytest.raises(UnavailableError, match=r"certificate cannot be verified.*sslrootcert"):
        await ask("SELECT")


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("sslmode=verify-full&sslrootcert=/no/ca.pem", "its sslrootcert, /no/ca.pem, cannot be read"),
        ("sslmode=verify-full", "or use sslrootcert=system"),
        ("connect_timout=5", "did you mean 'connect_timeout'"),
        ("options=-cwork_mem=lots", "invalid value"),
        ("target_session_attrs=standby", "rules out the primary"),
    ],
)
async def test_an_address_that_can_never_work_is_bad_input(use, ports, query, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    use(ports[0], query=query)
    with pytest.raises(BadInputError, match=cause):
        await ask("SELECT")


async def test_a_user_who_may_not_make_the_schema_is_told_what_to_grant(use, pair, ports, sql):
    await sql(pair[0].url, "CREATE USER plain PASSWORD 'p'")
    use(ports[0], login="plain:p")
    with pytest.raises(ApportionError, match="grant it CREATE on the database"):
        async with database.lead("another", REGISTRY):
            pass


async def test_the_ledger_follows_a_switchover_without_a_traceback(use, pair, ports, nats_url, sql, caplog):
    async def queues(*new):
        async with Client.connect(retry_s=60) as client:
            await client.apply(Cluster(queues=[Queue(name=it) for it in new]))
            return [it.name for it in await client.queues()]

    primary, standby = pair
    use(*ports)
    ledger = asyncio.create_task(service.keep_running("ledger", serve, asyncio.Event()))
    try:
        await queues("before")
        await sql(primary.url, "ALTER SYSTEM SET default_transaction_read_only = on")
        await sql(primary.url, "SELECT pg_reload_conf()")
        await eventually(lambda: sql(primary.url, "SELECT 1 WHERE current_setting('transaction_read_only')::bool"))
        applying = asyncio.create_task(queues("after"))
        await eventually(lambda: "it is read-only" in caplog.text)
        primary.stop()
        await eventually(lambda: "Connection refused" in caplog.text)
        await sql(standby.url, "SELECT pg_promote()")
        assert sorted(await applying) == ["after", "before"]
    finally:
        ledger.cancel()
        await asyncio.wait([ledger])
    assert "Traceback" not in caplog.text
