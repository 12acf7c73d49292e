"""Record what this release stores, and what it answers from that, in a new folder under `fixtures/`.

docs/stored-data.md says when and how to run it.
"""

import asyncio
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg

from apportion import home, subjects
from apportion.client import Client
from apportion.cluster import Job
from apportion.wire import transport
from apportion_ledger.storage.usage_sums import KEEP_DAILY_SUMS
from apportion_ops.servers import programs
from apportion_ops.servers.nats_server import NatsServer
from apportion_ops.servers.postgres import Postgres
from tests.integration.stored import opening
from tests.support.up import Up
from tests.support.waiting import wait_until

FIXTURES = Path(__file__).with_name("fixtures")
SHARDS = [
    {"name": "default", "holdAfter": "1h", "maxMoveLoss": "unlimited"},
    {"name": "east", "placement": "spread", "inQuotaReclaim": "withinQuota", "maxGracePeriod": "2h"},
    {"name": "real", "minRuntime": "5m", "lostAfter": "10m", "onDisconnect": "keepRunning"},
    {"name": "timed", "holdAfter": "1s", "order": "smallestFirst", "usageHalfLife": "1m"},
]
QUEUES = [
    {"name": "lab", "resources": {"gpu": {"quota": 16}, "memory": {"limit": "90%"}}},
    {"name": "vision", "parent": "lab", "priority": 7, "resources": {"gpu": {"quota": 12, "weight": 2, "floor": 1}}},
    {"name": "speech.en", "parent": "lab", "resources": {"gpu": {"quota": 4, "limit": 16}}},
    {"name": "borrower", "shard": "east", "resources": {"gpu": {"quota": 0}}},
    {"name": "owner", "shard": "east", "minRuntime": "10s", "resources": {"gpu": {"quota": 4}}},
    {"name": "machine", "shard": "real"},
    {"name": "dissolved"},
    {"name": "patient", "shard": "timed", "order": "submitted", "shrinkForWaiting": True},
    {"name": "people", "maxPriority": 10, "defaultTimeLimit": "2d", "perUser": {"running": 1, "waiting": 5}},
    {"name": "sweeps", "webhook": {"url": "http://127.0.0.1:9/hook", "events": ["held"], "secret": "s3cret"}},
    {"name": "classed", "gpuClasses": {"h100": {"quota": 0, "limit": 2}}, "maxTimeLimit": "7d"},
]
RESERVATIONS = [
    {"name": "deadline", "nodes": ["c"], "from": "now", "until": "7d", "queues": ["vision"]},
    {"name": "new-pdu", "require": {"rack": "r1"}, "from": "30d", "until": "31d"},
]
BIG = {"resources": {"gpu": 8, "cpu": 64, "memory": "1Ti", "network": "25Gbit", "fpga": 2}, "gpuMemory": "80Gi"}
NODES = [
    {"name": "a.example.org", "class": "h100", "labels": {"rack": "r1"}, **BIG},
    {"name": "b", "class": "a100", "sharedCpu": {"cores": 8, "overcommit": 2.5}, **BIG},
    {"name": "c", "resources": {"gpu": 2, "cpu": 4}, "failedGpus": [0], "labels": {"spare": "yes"}},
]


def job(name, queue, resources=None, **fields):
    return {"name": name, "queue": queue, "resources": resources} | fields


def play(up):
    """Leaves a cluster at rest, with jobs in every state."""

    def submit(job, until, url=None):
        ask(lambda client: client.submit([Job.model_validate(job)]), url)
        wait_for(until, job["name"])

    def wait_for(state, name):
        wait_until(lambda: ask(lambda client: client.job(name)).state == state, 60)

    def ask(request, url=None):
        async def connected():
            async with Client.connect(url or up.nats_url) as client:
                return await request(client)

        return asyncio.run(connected())

    up.apply({"shards": SHARDS, "queues": QUEUES})
    up.simulate(NODES)
    up.simulate([{"name": "slow", "shard": "east", "resources": {"gpu": 6}}], "--stop-delay", "1h")
    leaving = up.simulate([{"name": it, "resources": {"tape": 1}} for it in ("silent", "deleted")])
    machine = up.agent("real", "--shard", "real", "--cpu", "2", "--memory", "4Gi", "--disk", "4Gi")

    submit(job("done", "dissolved", {"gpu": 1}, duration="1s", gpuUsage=0.9), until="succeeded")
    on_h100 = {"require": {"class": "h100"}, "user": "bob"}
    submit(job("expired", "classed", {"gpu": 1}, duration="1s", gpuUsage=0.5, **on_h100), until="succeeded")
    submit(job("reborn", "vision", duration="1ms"), until="succeeded")
    up.cli("delete", "job", "reborn")
    up.cli("delete", "queue", "dissolved")
    submit(job("reborn", "vision", duration="1ms", exitCode=3, retries=1), until="failed")
    submit(job("too-slow", "vision", timeLimit="100ms"), until="failed")
    submit(job("unwanted", "vision", {"gpu": 1}), until="running")
    up.cli("cancel", "unwanted")
    submit(job("on-tape", "vision", {"tape": 1}, replicas=2, minReplicas=1), until="running")
    leaving.terminate()
    leaving.wait()
    up.cli("delete", "node", "deleted")

    submit(job("drained", "vision", {"cpu": 1}, require={"spare": "yes"}, preemptible=False), until="running")
    up.cli("drain", "c", "--reason", "it's “new” fans; 100% \\ sure")
    submit(job("elastic", "speech.en", {"gpu": 2}, replicas=8, minReplicas=2, gpuUsage=0.05), until="running")
    submit(job("gang", "vision", {"gpu": 4, "memory": "25%", "fpga": 1}, replicas=2, gpuUsage=0.8), until="running")
    submit(job("slice", "vision", {"gpuMemory": "20Gi"}), until="running")
    pooled = job("pooled", "vision", {"cpu": "500m"}, cpuMode="shared", burstCpu=2, require={"class": "a100"})
    submit(pooled, until="running")
    submit(job("picky", "vision", {"gpu": 0.5}, require={"class": ["b200"]}, prefer={"rack": "r1"}), until="pending")
    submit(job("boxed", "machine", image="python:3.13", workdir="/data", priority=-5), until="pending")

    ann = up.cli("credential", "issue", "laptop", "--role", "submitter", "--queue", "people", "--user", "ann")
    submit(job("hers", "people", {"cpu": 1}, command=["train"]), until="running", url=ann.stdout.strip())
    submit(job("her-next", "people", {"cpu": 1}, user="ann"), until="pending")
    up.cli("apply", "-f", up.file({"queues": [{"name": "staff", "parent": "people"}]}), "--move-jobs-to", "staff")

    submit(job("given-up", "borrower", {"gpu": 2}, gracePeriod="2h"), until="running")
    submit(job("victim", "borrower", {"gpu": 4}, gracePeriod="2h"), until="running")
    submit(job("claimant", "owner", {"gpu": 4}), until="pending")
    wait_for("stopping", "victim")
    up.cli("cancel", "given-up")

    up.simulate([{"name": "timed", "shard": "timed", "resources": {"gpu": 4}}])
    up.apply({"reservations": RESERVATIONS})
    submit(job("limited", "patient", {"gpu": 2}, timeLimit="1d", checkpointEvery="10m"), until="running")
    submit(job("holder", "patient", {"gpu": 4}), until="pending")
    submit(job("overtaker", "patient", {"gpu": 1}, timeLimit="1h"), until="running")
    wait_until(lambda: any(it["type"].endswith("held") for it in up.json("events", "--job", "holder")), 60)
    submit(job("lodger", "patient", {"gpu": 1}), until="running")

    submit(job("swept", "sweeps", array="0-2", duration="1ms", exitCode=1), until="failed")
    up.cli("rerun", "swept.1", "--priority", "60")
    up.cli("wait", "swept", check=False)
    submit(job("sweeping", "sweeps", {"cpu": 1}, array="1-9:2%2", afterAny=["swept"], restartAll=True), until="running")
    up.cli("cancel", "sweeping.9")
    up.cli("update", "sweeping.7", "--time-limit", "3h")
    submit(job("next-step", "sweeps", after=["sweeping"], afterFailure=["swept.1"]), until="pending")
    submit(job("never", "sweeps", after=["swept"]), until="cancelled")
    scripted = {"command": ["job.sh"], "script": "#!/bin/sh\nsrun true\n", "output": "/logs/%j.out", "ports": ["web"]}
    submit(job("put-aside", "machine", paused=True, **scripted), until="pending")

    half_done = ["sh", "-c", '[ "$APPORTION_REPLICA" = 1 ] || sleep 600']
    text = {"NOTE": "naïve 'quoted' \"twice\" \\ \n-- ; 🙂"}
    issued = up.cli("credential", "issue", "team", "--role", "submitter", "--queue", "machine").stdout.strip()
    submit(job("half-done", "machine", command=half_done, replicas=2, env=text), until="running", url=issued)
    submit(job("crashed", "machine", command=["sh", "-c", "exit 7"]), until="failed")
    up.cli("cordon", "b")
    asyncio.run(_expire(up.database_url, "expired"))
    time.sleep(3)  # For GPU time and utilisation to add up.
    asyncio.run(_hold_events_back(up.nats_url))
    machine.send_signal(signal.SIGSTOP)
    submit(job("not-yet", "machine", command=["true"]), until="starting")
    up.cli("audit", "--window", "1h")  # Which writes the samples.
    return machine


async def _expire(url, job):
    """As retention does, but for one job."""
    connection = await asyncpg.connect(url, server_settings={"search_path": "ledger"})
    await connection.execute("DELETE FROM jobs WHERE name = $1", job)
    await connection.execute(
        f"WITH gone AS (DELETE FROM allocations WHERE job = $1 RETURNING *) {KEEP_DAILY_SUMS}", job
    )
    await connection.close()


async def _hold_events_back(url):
    async with transport.connected(url) as connection:
        jetstream = connection.jetstream()
        config = (await jetstream.stream_info(subjects.EVENTS_STREAM)).config
        await jetstream.update_stream(config.evolve(max_msg_size=1))
        await transport.request(connection, subjects.SUBMIT, json.dumps(opening.KEYED).encode(), timeout_s=30)


def plain_dump(url):
    parts = urlsplit(url)
    server = {"PGHOST": parts.hostname, "PGPORT": str(parts.port), "PGDATABASE": parts.path[1:]}
    options = "--schema=ledger", "--schema=registry", "--inserts", "--no-owner", "--no-privileges"
    environment = server | {"PGUSER": parts.username, "PGPASSWORD": parts.password}
    text = subprocess.check_output([programs.postgres_folder(None) / "pg_dump", *options], env=environment, text=True)
    return re.sub(r"(?m)^(--.*|\\.*|SET .*timeout.*|)\n", "", text)


async def _versions():
    connection = await asyncpg.connect(home.database_url())
    numbers = [await connection.fetchval(f"SELECT max(number) FROM {it}.migrations") for it in ("ledger", "registry")]
    await connection.close()
    return "ledger{}-registry{}".format(*numbers)


def main():
    with tempfile.TemporaryDirectory() as name:
        with Up(Path(name)) as up:
            machine = play(up.start("--no-agent", "--scoring", "cpu"))
            try:
                dump, at_ms = plain_dump(up.database_url), time.time_ns() // 1_000_000
            finally:
                machine.send_signal(signal.SIGCONT)
                up.cli("cancel", "half-done")
                up.cli("wait", "half-done", "not-yet", check=False)
        (second := Path(name, "second")).mkdir()
        servers = NatsServer(second, any_port=True), Postgres(second, any_port=True)
        try:
            for server, variable in zip(servers, (home.NATS_URL_VARIABLE, home.DATABASE_URL_VARIABLE), strict=True):
                server.start()
                os.environ[variable] = server.url
            asyncio.run(opening.load(dump))
            folder = FIXTURES / asyncio.run(_versions())
            answers = asyncio.run(opening.answers(at_ms))
        finally:
            for server in servers:
                server.stop()
    if folder.exists():
        raise SystemExit(f"{folder} exists. Remove it first, unless it has been released.")
    folder.mkdir(parents=True)
    (folder / "database.sql").write_text(dump)
    (folder / "answers.json").write_text(_one_on_each_line({"atMs": at_ms} | answers) + "\n")
    print(folder)


def _one_on_each_line(value):
    if isinstance(value, dict):
        return "{\n" + ",\n".join(f'"{name}": {_one_on_each_line(it)}' for name, it in value.items()) + "\n}"
    if isinstance(value, list):
        return "[\n" + ",\n".join(f"  {json.dumps(it)}" for it in value) + "\n]"
    return json.dumps(value)


if __name__ == "__main__":
    main()
