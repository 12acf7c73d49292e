"""A home that a recorded release wrote starts under today's `up`, and what that release issued still works."""

import asyncio
import json
import re
from pathlib import Path
from types import SimpleNamespace

import asyncpg
import pytest

from apportion.client import Client
from apportion.cluster import Cluster, Job, Queue
from apportion.errors import ForbiddenError, UnavailableError
from apportion_ops.servers.postgres import Postgres
from tests.support.paths import ROOT
from tests.support.up import Up
from tests.support.waiting import eventually

RECORDS = sorted(Path(__file__).with_name("releases").glob("*/home.json"))
DUMPS = ROOT / "tests" / "integration" / "stored" / "fixtures"


@pytest.fixture(scope="module", params=RECORDS, ids=lambda it: it.parent.name)
def old(request, tmp_path_factory):
    """The recorded home, running. `answers` are those that the release gave from the same database."""
    with Up(tmp_path_factory.mktemp("old")) as up:
        text = request.param.read_text().replace("<home>", str(up.home))
        for name in ("nats", "postgres"):  # `Up` has chosen spare ports.
            text = text.replace(f"<{name} port>", str(json.loads((up.home / f"{name}.json").read_text())["port"]))
        record = json.loads(text)
        for name, content in record["files"].items():
            (up.home / name).parent.mkdir(mode=0o700, exist_ok=True)
            (up.home / name).touch(mode=0o600)
            (up.home / name).write_text(content)
        load_database(up.home, (DUMPS / record["dump"] / "database.sql").read_text(encoding="utf-8"))
        up.start("--tls", "--no-agent", "--scoring", "cpu")
        answers = json.loads((DUMPS / record["dump"] / "answers.json").read_bytes())
        yield SimpleNamespace(up=up, answers=answers, **record)


def load_database(home, dump):
    async def load():
        connection = await asyncpg.connect(server.url)
        await connection.execute(dump)
        await connection.close()

    server = Postgres(home)
    server.start()
    try:
        asyncio.run(load())
    finally:
        server.stop()


def test_its_addresses_passwords_and_certificate_are_kept(old):
    kept = ["nats.url", "database.url", "nats.json", "postgres.json", "credentials.json"]
    for name in [*kept, "tls/127.0.0.1.pem", "tls/127.0.0.1.key"]:
        assert (old.up.home / name).read_text().strip() == old.files[name].strip(), name
    assert [it["name"] for it in old.up.json("credential", "list")] == [it for it in old.issued if it != "revoked"]


def test_its_queues_nodes_and_unfinished_jobs_are_there(old):
    """Finished jobs are not compared, since they are deleted once they are old enough."""
    for kind in ("queues", "nodes", "jobs"):
        then = {it["name"] for it in old.answers[kind] if not it.get("endedAt")}
        assert then
        assert then <= {it["name"] for it in old.up.json("get", kind)}


async def test_each_credential_has_the_rights_that_it_had(old):
    async with Client.connect(old.issued["operator"]) as admin:
        await admin.apply(Cluster(queues=[Queue(name="added")]))
    async with Client.connect(old.issued["dashboard"]) as viewer:
        assert "added" in [it.name for it in await viewer.queues()]
        with pytest.raises(ForbiddenError):
            await viewer.cancel(["picky"])
    async with Client.connect(old.issued["vision-team"]) as submitter:
        assert (await submitter.cancel(["picky"])).results[0].effect == "cancelled"
        with pytest.raises(ForbiddenError):
            await submitter.submit([Job(name="elsewhere", queue="added")])
    with pytest.raises(UnavailableError, match="revoked"):
        async with Client.connect(old.issued["revoked"]):
            pass


def test_its_admin_now_issues_credentials_from_another_machine(old, call, monkeypatch):
    monkeypatch.setenv("APPORTION_NATS_URL", old.issued["operator"])
    url = call("credential", "issue", "ann", "--role", "submitter", "--queue", "vision", "--user", "ann").out.strip()
    issued = {it["name"]: (it["user"], it["issuedBy"]) for it in old.up.json("credential", "list")}
    assert (issued["ann"], issued["vision-team"]) == (("ann", "operator"), (None, "owner"))
    for each in url, old.issued["vision-team"]:
        monkeypatch.setenv("APPORTION_NATS_URL", each)
        call("get", "queues")


async def test_agents_join_with_their_old_credentials_and_run_new_jobs(old, monkeypatch):
    """Each job asks for a resource of its own, to keep it off the dump's nodes, whose agents are absent."""
    # The dump limits `lab` to 90% of the memory, which its jobs exceed as soon as those nodes count as silent.
    old.up.apply({"queues": [{"name": "lab", "resources": {"gpu": {"quota": 16}}}]})
    nodes = old.up.file({"nodes": [{"name": "made-up", "resources": {"widget": 1}}]})
    real = old.up.agent_file(name="gpu-01", resources={"gadget": 1})
    for name, options in {"simulator": ["--simulate", nodes], "gpu-01": ["--config", real]}.items():
        with monkeypatch.context() as patch:
            patch.setitem(old.up.environment, "APPORTION_NATS_URL", old.issued[name])
            old.up.spawn("agent", *options)
    async with Client.connect(old.issued["vision-team"]) as client:
        simulated = Job(name="new-simulated", queue="vision", resources={"widget": 1}, duration="10ms")
        await client.submit(
            [simulated, Job(name="new-real", queue="vision", resources={"gadget": 1}, command=["echo", "hi"])]
        )

        async def have_succeeded():
            jobs = await client.jobs(["new-simulated", "new-real"])
            assert [job.state for job in jobs] == ["succeeded"] * 2, [job.reason for job in jobs]
            return True

        await eventually(have_succeeded, 90)
        [attempt] = await client.history(job="new-real")
        assert (attempt.submitted_by, attempt.user) == ("vision-team", "vision-team")
        assert (await client.logs(attempt)).data == b"hi\n"


@pytest.mark.parametrize("record", RECORDS, ids=lambda it: it.parent.name)
def test_a_record_names_no_folder_of_the_machine_that_made_it(record):
    assert not re.findall(r"/(?:tmp|var|home|root|usr|Users)/\S*", record.read_text())
