import asyncio
import ssl

import nats
import pytest

from apportion.errors import BadInputError, UnavailableError
from apportion.wire import transport
from apportion_ops.auth.tls import Tls
from apportion_ops.servers.nats_server import NatsServer
from apportion_ops.servers.ports import LOOPBACK
from apportion_runtime import database


async def connect(url):
    async with transport.connected(url) as link:
        return link.is_connected


async def test_every_connection_to_postgres_is_encrypted(guarded, issue):
    assert "sslmode=verify-full" in guarded.database_url
    async with database.connect("public") as connection:
        encrypted = [ssl for (ssl,) in await connection.fetch("SELECT ssl FROM pg_stat_ssl")]
    assert len(encrypted) > 4
    assert all(encrypted)


async def test_nats_takes_no_clear_text(guarded):
    reader, writer = await asyncio.open_connection(LOOPBACK, NatsServer(guarded.home).access.port)
    assert b'"tls_required":true' in await reader.readline()
    writer.write(b"CONNECT {}\r\nPING\r\n")
    assert b"PONG" not in await reader.read()
    writer.close()


async def test_a_client_trusts_only_the_pinned_certificate(guarded, tmp_path):
    address = guarded.nats_url.partition("?")[0]
    for url in (address, f"{address}?ca={Tls.self_signed(tmp_path, LOOPBACK).pin}"):
        with pytest.raises(UnavailableError, match="Use the tls:// address that was issued"):
            await connect(url)
    with pytest.raises(BadInputError, match="copy it whole"):
        await connect(guarded.nats_url[:-40])


async def test_a_plain_client_connects_with_the_certificate_s_file(guarded):
    trust = ssl.create_default_context(cafile=guarded.home / "tls" / f"{LOOPBACK}.pem")
    connection = await nats.connect(guarded.nats_url, tls=trust)
    assert b"speech" in (await connection.request("apportion.v1.get.queues", timeout=30)).data
    await connection.close()


async def test_a_password_for_tls_is_not_sent_to_a_server_without_it(nats_server):
    with pytest.raises(UnavailableError, match="secure connection"):
        await connect(nats_server.url.replace("nats://", "tls://"))


async def test_the_admin_s_own_certificate(tmp_path, monkeypatch):
    made, other = Tls.self_signed(tmp_path, LOOPBACK), Tls.self_signed(tmp_path, "127.0.0.2")
    with pytest.raises(BadInputError, match="cannot use"):
        Tls.from_files(made.certificate, other.key, LOOPBACK)
    with pytest.raises(BadInputError, match="names neither"):
        Tls.from_files(made.certificate, made.key, "127.0.0.2")
    (home := tmp_path / 'a "home" é').mkdir()
    server = NatsServer(home, any_port=True, tls=Tls.from_files(made.certificate, made.key, LOOPBACK))
    server.start()
    try:
        monkeypatch.setenv("SSL_CERT_FILE", str(made.certificate))
        assert "?" not in server.url
        assert await connect(server.url)
    finally:
        server.stop()
