"""Rows as they were written before a migration, read after it."""

from importlib.resources import files

from apportion_registry.store import Store as RegistryStore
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


async def test_a_node_from_before_cordons_has_none(database_url, tmp_path):
    await store_at(2, "registry", f"INSERT INTO nodes VALUES ('n', 1, {NODE}, 'agent', false, 'ready')", tmp_path)
    async with database.lead("registry", files("apportion_registry") / "migrations") as connection:
        [fact] = await (await RegistryStore.open(connection)).facts()
    assert (fact.spec.name, fact.status.order) == ("n", None)
