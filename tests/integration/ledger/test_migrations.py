"""Rows as they were written before a migration, read after it."""

from importlib.resources import files

import msgspec
from msgspec.structs import replace

from apportion.messages import HistoryQuery, JobsQuery
from apportion.views import AllocationView, LiveJobView
from apportion_engine import JOB_RECORD_VERSION, JobRecord, Request
from apportion_ledger.storage import loading
from apportion_registry.postgres import PostgresNodeStore
from apportion_runtime import database
from tests.support.ledger_rig import Rig

NODE = """'{"name": "n", "resources": {"cpu": 1, "gpu": 1}}'"""
LEDGER_2 = f"""
    INSERT INTO queues VALUES ('q', 1, NULL, '{{"name": "q"}}');
    INSERT INTO nodes VALUES ('n', 2, 1, {NODE}, 'agent', false, 'ready');
    INSERT INTO jobs VALUES (3, 'j', 'q', '{{"name": "j", "queue": "q", "command": ["x"], "resources": {{"gpu": 1}}}}',
        50, true, 1, 1, '[[["gpu", [1000, false]]], false, [], [], true]', 30000, 0, 5);
    INSERT INTO allocations VALUES (4, 3, 'j', 'q', 'default', 0, 'n', '{{0}}', '{{"gpu": 1000}}', NULL, 6, 6, 7);
"""


async def store_at(version, schema, rows, folder):
    for file in (files(f"apportion_{schema}") / "migrations").iterdir():
        if int(file.name.partition("_")[0]) <= version:
            (folder / file.name).write_text(file.read_text())
    async with database.lead(schema, folder) as connection:
        await connection.execute(rows)


async def test_a_job_from_before_defaults_runs_on_with_what_it_had(database_url, tmp_path):
    await store_at(2, "ledger", LEDGER_2, tmp_path)
    async with Rig.open() as rig:
        [node] = rig.ledger.fleet.views()
        assert (node.state, node.allocated, node.enforces) == ("ready", {"cpu": 0, "gpu": 1}, {})
        await rig.batch(rig.report(4, "exited", 0))
        assert await rig.connection.fetchval("SELECT outcome FROM jobs") == "succeeded"


async def test_the_columns_of_live_and_ended_jobs_become_records(database_url, tmp_path):
    ended = """
        INSERT INTO jobs VALUES (5, 'over', 'q', '{"name": "over", "queue": "q"}',
            -7, false, 4, 3, '[[], true, [["zone", ["a"]]], [], false]', 9000, 2, 5, 'failed', 1, NULL, 8);
    """
    await store_at(5, "ledger", LEDGER_2 + ended, tmp_path)
    async with Rig.open() as rig:
        rows = await rig.connection.fetch("SELECT record FROM jobs ORDER BY id")
    assert [msgspec.json.decode(text, type=JobRecord) for (text,) in rows] == [
        JobRecord(
            JOB_RECORD_VERSION, 50, True, 1, 1, Request((("gpu", (1000, False)),), False, (), (), True), 30_000, 0
        ),
        JobRecord(1, -7, False, 4, 3, Request((), True, (("zone", ("a",)),), (), False), 9000, 2),
    ]


async def test_a_live_job_of_an_earlier_release_gets_its_time_limit_and_keeps_its_failures(database_url, tmp_path):
    failed = """
        INSERT INTO allocations (id, job_id, job, queue, shard, replica, node, gpus, resources, placed_ms, launched_ms,
            outcome, ended_ms) VALUES (2, 3, 'j', 'q', 'default', 0, 'n', '{}', '{}', 1, 1, 'failed', 2);
    """
    await store_at(5, "ledger", LEDGER_2.replace('"command"', '"timeLimit": "2h", "command"') + failed, tmp_path)
    async with Rig.open() as rig:
        [(job, backoff)] = rig.states["default"].backoffs.items()
        assert (job.record.time_limit_ms, backoff.failures) == (7_200_000, 1)


async def test_an_old_record_of_a_live_job_is_rebuilt_from_its_spec_but_keeps_its_request(rig, monkeypatch):
    async def stored():
        rows = await rig.connection.fetch("SELECT name, record FROM jobs")
        return {name: msgspec.json.decode(text, type=JobRecord) for name, text in rows}

    jobs = [{"name": name, "queue": "q", "retries": number} for number, name in enumerate(["a", "b", "c", "ended"], 1)]
    await rig.batch(rig.apply(queues=[{"name": "q"}], jobs=[*jobs, {"name": "new", "queue": "q"}]), rig.cancel("ended"))
    fresh, request = await stored(), Request((("cpu", (7, False)),), False, (), (), False)
    old = replace(fresh["a"], version=JOB_RECORD_VERSION - 1, retries=0, request=request)
    await rig.connection.execute("UPDATE jobs SET record = $1 WHERE name <> 'new'", msgspec.json.encode(old).decode())
    monkeypatch.setattr(loading, "_REBUILT_PER_PAGE", 2)
    await rig.restart()
    live = {name: replace(fresh[name], request=request) for name in "abc"} | {"new": fresh["new"]}
    assert {job.name: job.record for job in rig.states["default"].jobs.values()} == live
    assert await stored() == live | {"ended": old}


async def test_jobs_and_allocations_get_the_names_of_their_credentials_as_users_even_if_deleted(database_url, tmp_path):
    request = "[[], false, [], [], false]"
    rows = f"""
        INSERT INTO queues VALUES ('q', 1, NULL, '{{"name": "q"}}');
        INSERT INTO nodes VALUES ('n', 2, 1, '{{"name": "n", "labels": {{"class": "a100"}}}}', 'agent', true, 'ready');
        INSERT INTO jobs (id, name, queue, spec, record, submitted_ms, submitted_by, outcome, ended_ms) VALUES
            (30, 'old', 'q', '{{}}', '[1,50,true,1,1,{request},0,0]', 1, 'ann', NULL, NULL),
            (40, 'reused', 'q', '{{}}', '[2,50,true,1,1,{request},0,0,7,null]', 1, 'bob', 'failed', 2),
            (50, 'owned', 'q', '{{}}', '[2,50,true,1,1,{request},0,0,null,null]', 1, NULL, NULL, NULL);
        INSERT INTO actions VALUES (11, 1, 'team', 'job', 'created', '{{x,reused}}'),
            (21, 1, 'owner', 'job', 'created', '{{reused}}'), (41, 1, 'bob', 'job', 'created', '{{reused}}');
        INSERT INTO allocations (id, job_id, job, queue, shard, replica, node, gpus, resources, placed_ms, ended_ms)
        SELECT job + 2, job, 'reused', 'q', 'default', 0, node, '{{}}', '{{}}', 1, 2
        FROM (VALUES (10, 'gone'), (20, 'n'), (40, 'n')) placed (job, node);
    """
    await store_at(7, "ledger", rows, tmp_path)
    async with Rig.open() as rig:
        assert {it.name: it.record.user for it in rig.states["default"].jobs.values()} == {
            "old": "ann",
            "owned": "owner",
        }
        [ended] = await rig.query("jobs", LiveJobView, JobsQuery(user="bob"))
        assert (ended.user, ended.time_limit_seconds) == ("bob", 0.007)
        history = await rig.query("history", AllocationView, HistoryQuery())
        assert [(it.user, it.gpu_class) for it in history] == [("team", None), ("owner", "a100"), ("bob", "a100")]
        assert not await rig.connection.fetchval("SELECT count(account) FROM jobs")


async def test_a_node_from_before_cordons_has_none(database_url, tmp_path):
    await store_at(2, "registry", f"INSERT INTO nodes VALUES ('n', 1, {NODE}, 'agent', false, 'ready')", tmp_path)
    async with database.lead("registry", files("apportion_registry") / "migrations") as connection:
        [fact] = await (await PostgresNodeStore.open(connection)).facts()
    assert (fact.spec.name, fact.status.order) == ("n", None)
