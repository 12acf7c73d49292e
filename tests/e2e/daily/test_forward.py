"""A server in a job, reached through `forward`."""

import asyncio
import hashlib
import os
import socket
import subprocess
import sys
import urllib.request

import pytest

from apportion.client import Client
from apportion.cluster import Job
from apportion.errors import BadInputError
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

# It echoes, and after the client's half close it adds the hash of all. It resets a connection that says "break".
ECHO = """
import hashlib, os, socket, socketserver, struct
class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        digest = hashlib.sha256()
        while data := self.request.recv(1 << 16):
            if data == b"break":
                self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return self.request.close()
            digest.update(data)
            self.request.sendall(data)
        self.request.sendall(digest.digest())
socketserver.TCPServer.request_queue_size = 200
socketserver.ThreadingTCPServer(("127.0.0.1", int(os.environ["APPORTION_PORT_THE_ECHO"])), Handler).serve_forever()
"""


@pytest.fixture
async def echo(client):
    job = Job(name="echo", queue="q", ports=["The-Echo", "idle"], command=[sys.executable, "-c", ECHO], grace_period=0)
    await client.submit(job)

    async def is_running():
        return (await client.job(job)).state == "running"

    await eventually(is_running)
    return job


async def is_echoed(port, data, midway=lambda: None):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(data)
    writer.write_eof()
    first = await reader.readexactly(len(data) // 2)
    midway()
    answer = first + await reader.read()
    writer.close()
    return answer == data + hashlib.sha256(data).digest()


def test_a_web_server_that_starts_late_is_reached_until_its_job_ends(cluster):
    script = f"echo hello > index.html; sleep 2; exec {sys.executable} -m http.server -b 127.0.0.1 $APPORTION_PORT_WEB"
    cluster.cli("run", "-q", "q", "-d", "--name", "site", "--port", "web", "--", "sh", "-c", script)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        local = spare.getsockname()[1]
    forward = cluster.spawn("forward", "site", f"web:{local}")
    assert forward.stdout.readline() == f"forwarding http://127.0.0.1:{local} to the port web of job site\n"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{local}") as page:
        assert page.read() == b"hello\n"
    taken = cluster.cli("forward", "site", f"web:{local}", check=False, stdin=subprocess.DEVNULL)
    assert (taken.returncode, "Address already in use" in taken.stderr) == (2, True)
    cluster.cli("cancel", "site")
    assert (forward.wait(60), "job site has ended (cancelled)" in forward.stderr.read()) == (0, True)


async def test_many_connections_large_bodies_and_half_close(client, echo):
    async with client.forward(echo, "the-echo") as port:
        sizes = [8 << 20, 0, *range(1, 100_000, 2000)]
        assert all(await asyncio.gather(*(is_echoed(port, os.urandom(size)) for size in sizes)))
    assert [it.effect for it in await client.actions(name=echo)] == ["created", "forwarded"]


async def test_a_connection_that_breaks_is_reset(client, echo):
    async with client.forward(echo, "the-echo") as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"break")
        with pytest.raises(ConnectionResetError):
            await reader.read()
        writer.close()


async def test_no_byte_is_lost_when_the_connection_to_nats_breaks(cluster, echo):
    async with (
        Proxy.to(cluster.nats_url) as proxy,
        Client.connect(proxy.url) as client,
        client.forward(echo, "the-echo") as port,
    ):
        assert await is_echoed(port, os.urandom(16 << 20), proxy.reset)


async def test_new_connections_follow_a_job_that_runs_again(client, echo):
    async def runs_again():
        return [it.state for it in await client.history(job=echo)] == ["ended", "running"]

    async with client.forward(echo, "the-echo") as port:
        await client.requeue(echo)
        await eventually(runs_again)
        assert await is_echoed(port, b"hello")


async def test_only_declared_ports_are_reached(client, echo):
    for name, cause in [("ssh", "has no port 'ssh'; it has the-echo, idle"), ("22", "expected a port's name")]:
        with pytest.raises(BadInputError, match=cause):
            async with client.forward(echo, name):
                pass


@pytest.mark.parametrize(
    ("ports", "cause"), [("8888", "The node chooses its number"), ("a-b,A_B", "APPORTION_PORT_A_B")]
)
def test_a_bad_port_is_refused(call, ports, cause):
    assert cause in call("run", "-q", "q", "--port", ports, "--", "true", status=2).err
