"""A cluster of three NATS servers. Losing each in turn is slow, so that runs only with TEST_NATS_CLUSTER=1."""

import os
import subprocess
import time
from contextlib import ExitStack, suppress

import nats
import pytest

from apportion import subjects
from apportion.client import Client
from apportion.cluster import Cluster, Job
from apportion.errors import ApportionError, UnavailableError
from apportion.messages import Submit
from apportion.wire import transport
from apportion_ledger.events.streams import ensure_streams
from apportion_ops.servers import programs
from apportion_ops.servers.ports import spare_port
from apportion_runtime.settings import STREAM_REPLICAS
from tests.support.up import APPORTION
from tests.support.waiting import eventually

STREAMS = subjects.EVENTS_STREAM, subjects.INBOX_STREAM


async def test_an_address_with_several_servers_needs_only_one_of_them(nats_server):
    down = ",".join(f"127.0.0.1:{spare_port()}" for _ in range(3))
    url = nats_server.url.replace("@", f"@{down}, ,")
    async with transport.connected(url) as connection:
        assert connection.connected_url.port == nats_server.access.port
    nats_server.stop()
    with pytest.raises(UnavailableError, match=f"no connection to NATS at {down}"):
        async with transport.connected(url):
            pass


async def test_one_server_cannot_keep_three_replicas(nats_url, monkeypatch):
    monkeypatch.setenv(STREAM_REPLICAS, "3")
    async with transport.connected(nats_url) as connection:
        with pytest.raises(ApportionError, match=r"NATS refuses the stream .* non-clustered"):
            await ensure_streams(connection.jetstream())


async def test_a_stream_whose_servers_are_away_is_left_alone(nats_url, monkeypatch):
    async def offline(_):
        raise nats.js.errors.ServerError(500, "stream is offline", err_code=10118)

    async with transport.connected(nats_url) as connection:
        monkeypatch.setattr(jetstream := connection.jetstream(), "stream_info", offline)
        await ensure_streams(jetstream)
        assert await jetstream.streams_info() == []


@pytest.mark.skipif(not os.environ.get("TEST_NATS_CLUSTER"), reason="set TEST_NATS_CLUSTER=1")
@pytest.mark.timeout(600)
async def test_work_goes_on_without_any_one_server(call, database_url, tmp_path):
    if b"v2.9." in subprocess.check_output([programs.nats_server(), "--version"]):
        pytest.skip("needs NATS 2.10 or later on PATH: on 2.9, the replicas do not catch up when a server returns")
    ports, routes = [spare_port() for _ in range(3)], [f"127.0.0.1:{spare_port()}" for _ in range(3)]
    call("provision", tmp_path, "--nats", "nats://" + ",".join(f"127.0.0.1:{port}" for port in ports))
    url = (tmp_path / "admin" / "nats.url").read_text().strip()
    (tmp_path / "cluster.yaml").write_text("{nodes: [{name: n, resources: {gpu: 8}}], queues: [{name: q}]}")
    with ExitStack() as cleanup:

        def start(name, *command):
            environment = os.environ | {"APPORTION_HOME": str(tmp_path / name), STREAM_REPLICAS: "3"}
            with (tmp_path / f"{name}.log").open("a") as log:
                process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            return process

        async def start_server(number):
            (file := tmp_path / f"nats-{number}.conf").write_text(f"""
                server_name: "nats-{number}"
                listen: "127.0.0.1:{ports[number]}"
                include nats/nats-users.conf
                jetstream {{store_dir: "{tmp_path}/nats-{number}"}}
                cluster {{name: apportion, listen: "{routes[number]}", routes: {[f"nats://{it}" for it in routes]}}}
            """)
            server = start(f"nats-{number}", programs.nats_server(), "--config", file)
            await eventually(lambda: "Server is ready" in (tmp_path / f"nats-{number}.log").read_text())
            return server

        servers = [await start_server(number) for number in range(3)]
        ours = [start(name, *APPORTION, "service", name) for name in ("ledger", "registry", "placement")]
        ours.append(start("simulator", *APPORTION, "agent", "--simulate", tmp_path / "cluster.yaml"))
        await eventually(lambda: streams_are_in_sync(url), 90)
        await eventually(lambda: "scoring on" in (tmp_path / "placement.log").read_text(), 120)
        async with Client.connect(url, retry_s=60) as client:
            await client.apply(Cluster(queues=[{"name": "q"}]))
        for number in range(3):
            servers[number].kill()
            lost_s = time.monotonic()
            await run_two_jobs(url, number, lost_s)
            servers[number] = await start_server(number)
            await eventually(lambda: streams_are_in_sync(url), 90)
        assert [it.poll() for it in ours] == [None] * 4
        assert (tmp_path / "ledger.log").read_text().count("ledger: ready") == 1


async def streams_are_in_sync(url):
    async with transport.connected(url) as connection:
        with suppress(nats.errors.Error):
            jetstream = connection.jetstream()
            groups = [(await jetstream.stream_info(name)).cluster for name in STREAMS]
            groups.append((await jetstream.consumer_info(subjects.INBOX_STREAM, "ledger")).cluster)
            return all(it and it.leader and sum(each.current for each in it.replicas or ()) == 2 for it in groups)
    return False


async def run_two_jobs(url, number, lost_s):
    """One by a request and one through the inbox, from new connections, until the stream tells of both."""
    asked, posted = (Job(name=f"{how}-{number}", queue="q", duration="0.1s") for how in ("asked", "posted"))
    async with Client.connect(url, retry_s=60) as client, transport.connected(url) as connection:
        await client.submit([asked])
        assert (await client.wait(asked.name)).state == "succeeded"
        print(f"without server {number}, a job had run after {time.monotonic() - lost_s:.1f} s")

        async def post():
            with suppress(nats.errors.Error):
                return await connection.jetstream().publish(subjects.INBOX, Submit(jobs=[posted]).to_json().encode(), 1)

        async def have_succeeded():
            with suppress(UnavailableError):
                ended = {it.data.job async for it in client.events() if it.type.endswith("succeeded")}
                return {asked.name, posted.name} <= ended

        await eventually(post, 60)
        await eventually(have_succeeded, 60)
        print(f"the inbox and the events were back after {time.monotonic() - lost_s:.1f} s")
