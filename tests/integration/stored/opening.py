"""Loading a fixture's dump, and asking the ledger and the registry all that they know of it.

The clock stands at the moment of the dump, and nothing else runs, so the answers are the same on any day.
"""

import json
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import asyncpg

from apportion import home, subjects
from apportion.client import Client
from apportion.errors import UnavailableError
from apportion.wire import transport
from apportion_audit.audit import audit
from apportion_audit.sources.live import survey_live
from apportion_protocol import internal
from tests.support.waiting import eventually

KEYED = {"key": "first-try", "jobs": [{"name": "keyed", "queue": "vision", "resources": {"gpu": 64}}]}
_AT_A_STANDSTILL = "import time; time.time_ns = lambda: {}; from apportion_cli.main import main; main()"


async def load(dump):
    connection = await asyncpg.connect(home.database_url())
    await connection.execute(dump)
    await connection.close()


async def answers(at_ms):
    """Without the wording and the estimates that are worked out afresh, which a release may change."""
    async with transport.connected(home.nats_url()) as connection, _service("ledger", at_ms, connection):
        client, found = Client(connection), {}

        async def ask(subject, body):
            return json.loads(await transport.request(connection, subject, json.dumps(body).encode(), timeout_s=30))

        for name in ("jobs", "history", "actions", "queues", "nodes", "reservations"):
            found[name] = (await ask(getattr(subjects, name.upper()), {}))["items"]
        for job in found["jobs"]:
            if job["state"] == "pending":
                del job["reason"], job["expectedStart"]
        found["usage"] = (await ask(subjects.USAGE, {"by": ["user", "queue", "class"]}))["items"]
        found["snapshot"] = await ask(subjects.SNAPSHOT, {"users": True})
        await eventually(_outbox_is_empty)
        found["unsent"] = [it.model_dump(mode="json", exclude_none=True) async for it in client.events()]
        found["retried"] = await ask(subjects.SUBMIT, KEYED)
        async with _service("registry", at_ms, connection):
            report = audit(await survey_live(timedelta(days=7))).model_dump(mode="json")
            found["audit"] = {name: report[name] for name in ("since", "shards", "queues", "history")}
            found["evictions"] = [[it["rule"], it["replicas"], it["lostGpuHours"]] for it in report["activity"]]
            # The registry then states each node anew, from its own table.
            await client.cordon(node["name"] for node in found["nodes"])
            found["registered"] = (await ask(subjects.SNAPSHOT, {}))["nodes"]
        return found


async def _outbox_is_empty():
    connection = await asyncpg.connect(home.database_url())
    try:
        return not await connection.fetchval("SELECT count(*) FROM ledger.outbox")
    finally:
        await connection.close()


@asynccontextmanager
async def _service(name, at_ms, connection):
    command = [sys.executable, "-c", _AT_A_STANDSTILL.format(at_ms * 1_000_000), "service", name]
    process = subprocess.Popen(command)

    async def is_ready():
        if process.poll() is not None:
            raise RuntimeError(f"the {name} has ended with status {process.returncode}")
        with suppress(UnavailableError):
            return await transport.request(connection, internal.status(name), b"", timeout_s=1)

    try:
        await eventually(is_ready, 60)
        yield
    finally:
        process.kill()
        process.wait()
