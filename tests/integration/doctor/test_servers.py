"""`apportion doctor` on real NATS and Postgres servers without services, and on ports that only pretend."""

import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta

import pytest

from apportion.callers import Caller
from apportion.home import DATABASE_URL_VARIABLE, NATS_URL_VARIABLE
from apportion_ops.auth import tls
from apportion_ops.child_process import Child
from apportion_ops.doctor import clocks
from apportion_ops.doctor.clocks import Offset
from apportion_ops.servers import programs
from apportion_ops.servers.nats_server import NatsServer
from apportion_ops.servers.ports import LOOPBACK, spare_port
from tests.support.waiting import wait_until


@pytest.fixture
def listener():
    """A port that sends each client this greeting, and then says nothing more."""
    sockets = []

    def serve(server, greeting):
        with suppress(OSError):
            while True:
                sockets.append(client := server.accept()[0])
                client.sendall(greeting)

    def listen(greeting=b""):
        sockets.append(server := socket.create_server((LOOPBACK, 0)))
        threading.Thread(target=serve, args=(server, greeting), daemon=True).start()
        return f"{LOOPBACK}:{server.getsockname()[1]}"

    yield listen
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()


def test_servers_without_services(doctor, nats_url, database_url):
    said = doctor("cluster")
    assert said.having("ok") == {"nats", "credential", "postgres", "schemas", "clock", "clock-offsets"}
    assert said.having("problem") == {"ledger", "registry"}
    assert "start `apportion service ledger`" in said["ledger"]
    assert "with JetStream" in said["nats"]


def test_wrong_passwords_are_named_and_never_shown(doctor, nats_server, postgres, database_url, monkeypatch):
    monkeypatch.setenv(NATS_URL_VARIABLE, nats_server.url.replace(nats_server.access.password, "hunter2"))
    monkeypatch.setenv(DATABASE_URL_VARIABLE, database_url.replace(postgres.access.password, "hunter2"))
    said = doctor("cluster")
    assert said.having("problem") == {"credential", "postgres"}
    assert "has been revoked" in said["credential"]
    assert "correct the user and the password" in said["postgres"]
    assert "hunter2" not in said.output


@pytest.mark.parametrize(
    "rest", ["me:hunter2", "me:hunter2@", "me:hunter2@[::1", "me:hunter2@127.0.0.1:99999", "me:hunter2/x@127.0.0.1:9"]
)
def test_a_damaged_address_is_not_shown(doctor, monkeypatch, rest):
    monkeypatch.setenv(NATS_URL_VARIABLE, f"nats://{rest}")
    monkeypatch.setenv(DATABASE_URL_VARIABLE, f"mysql://{rest}")
    said = doctor("cluster")
    assert "cannot use the address" in said["nats"]
    assert "cannot use the address" in said["postgres"]
    assert "hunter2" not in said.output


@pytest.mark.parametrize(
    ("greeting", "words"),
    [
        (None, "Connection refused -> start `apportion up`"),
        (b"", "no answer within 1 s"),
        (b'INFO {"version": "2.10.1", "max_payload": 1048576}\r\n', "no answer within 1 s"),
        (b"HTTP/1.1 400 Bad Request\r\n", "is not NATS"),
    ],
)
def test_a_port_that_is_closed_silent_or_another_programs(doctor, listener, monkeypatch, greeting, words):
    address = f"{LOOPBACK}:{spare_port()}" if greeting is None else listener(greeting)
    monkeypatch.setenv(NATS_URL_VARIABLE, f"nats://me:hunter2@{address}")
    monkeypatch.setenv(DATABASE_URL_VARIABLE, f"postgresql://me:hunter2@{address}/db?connect_timeout=0")
    said = doctor("cluster", "--timeout", "1")
    assert words in said["nats"]
    assert said["postgres"].startswith(f"problem: no connection to {address}/db")
    assert said.having("skipped") >= {"credential", "ledger", "nodes", "schemas"}
    assert "hunter2" not in said.output


def test_a_name_server_that_hangs(doctor, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: time.sleep(600))
    monkeypatch.setenv(NATS_URL_VARIABLE, "nats://head.invalid")
    assert "no answer within 1 s" in doctor("cluster", "--timeout", "1")["nats"]


def test_one_server_of_several_that_is_down_is_a_warning(doctor, nats_url, monkeypatch):
    monkeypatch.setenv(NATS_URL_VARIABLE, f"{nats_url},{LOOPBACK}:{spare_port()}")
    said = doctor("cluster")
    assert [it.partition(":")[0] for it in said.all("nats")] == ["ok", "warning"]
    assert said["credential"].startswith("ok")


def test_a_server_that_is_set_up_wrongly(doctor, write, root, monkeypatch, needs_servers):
    server, port = Child(root, "nats"), spare_port()
    server.start([programs.nats_server(), "-a", LOOPBACK, "-p", str(port), "-c", write("conf", "max_payload: 512KB")])
    try:
        wait_until(lambda: "Server is ready" in server.output())
        monkeypatch.setenv(NATS_URL_VARIABLE, f"tls://{LOOPBACK}:{port}")
        said = doctor("cluster")
    finally:
        server.stop()
    _, jetstream, payload, open_to_all = said.all("nats")
    assert jetstream.endswith("start nats-server with --jetstream")
    assert "set max_payload" in payload
    assert "asks for no credential" in open_to_all
    assert "has no TLS, which its address demands" in said["nats-tls"]


@pytest.mark.parametrize(("hours", "words"), [(9000, "is valid until"), (100, "expires on"), (-1, "expired on")])
def test_the_certificate(doctor, root, monkeypatch, needs_servers, hours, words):
    monkeypatch.setattr(tls, "_VALID_FOR", timedelta(hours=hours))
    server = NatsServer(root, any_port=True, tls=tls.Tls.self_signed(root, LOOPBACK))
    server.start()
    try:
        monkeypatch.setenv(NATS_URL_VARIABLE, server.url)
        [found] = doctor("cluster").all("nats-tls")
        assert words in found
        monkeypatch.setenv(NATS_URL_VARIABLE, server.url.partition("?")[0])
        assert doctor("cluster")["nats-tls"].startswith("problem")
    finally:
        server.stop()


def test_the_role_decides_what_is_checked(doctor, nats_server, monkeypatch):
    agent, ann, ledger = Caller("agent", "gpu-01"), Caller("submitter", "ann", ("vision",)), Caller("ledger", "one")
    guest = Caller("submitter", "guest", ("vision",), "bob", expires_s=int(time.time()) + 3600)
    nats_server.set_components([agent, ann, guest, ledger])
    monkeypatch.setenv(NATS_URL_VARIABLE, nats_server.url_of(guest))
    assert f"its jobs run as bob, but only until {guest.expiry}" in doctor()["credential"]
    monkeypatch.setenv(NATS_URL_VARIABLE, nats_server.url_of(ann))
    said = doctor()
    assert said["credential"] == "ok: ann has the role submitter, for vision"
    assert (said.all("driver"), said["node"][:7], said["postgres"][:7]) == ([], "skipped", "skipped")
    monkeypatch.setenv(NATS_URL_VARIABLE, nats_server.url_of(agent))
    assert doctor("--container-engine", "none", "--name", "gpu-01")["credential"].startswith("ok")
    assert "give the agent --name gpu-01" in doctor("--container-engine", "none", "--name", "gpu-02")["credential"]
    monkeypatch.setenv(NATS_URL_VARIABLE, nats_server.url_of(ledger))
    assert doctor().having("problem") == {"postgres"}


async def test_an_offset_allows_for_the_round_trip(monkeypatch):
    now, trips = [1000.0], [8.0, 0.2, 4.0]

    async def read_s():
        theirs = now[0] + 30
        now[0] += trips.pop(0)
        return theirs

    monkeypatch.setattr(clocks, "time", type("Time", (), {"time": lambda: now[0], "monotonic": lambda: now[0]}))
    assert (await clocks.measure("it", read_s))[1:] == pytest.approx((29.9, 0.1))


@pytest.mark.parametrize(
    ("ledger", "preemption", "runs_services", "expected"),
    [
        ((0.5, 0), 0.5, True, "ok: within 500 ms"),
        ((3, 2.5), 3, True, "ok"),
        ((90, 0), 90, False, "warning: this machine is 90.0 s behind the ledger"),
        ((90, 0), 90, True, "problem: this machine is 90.0 s behind the ledger"),
        ((0, 0), 5, False, "warning: preemption is 5.0 s ahead of the ledger"),
        ((0, 0), -61, False, "problem: preemption is 61.0 s behind the ledger"),
    ],
)
def test_only_a_services_clock_can_be_a_problem(ledger, preemption, runs_services, expected):
    [finding] = clocks.offsets([Offset("the ledger", *ledger), Offset("preemption", preemption, 0)], [], runs_services)
    assert f"{finding.status}: {finding.found}".startswith(expected)
