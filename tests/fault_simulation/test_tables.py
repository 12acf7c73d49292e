"""The simulated tables answer as Postgres does: every statement of some runs is sent to a real server too."""

import asyncio
import json
from contextlib import AsyncExitStack
from importlib.resources import files

import asyncpg

from apportion_runtime import database
from tests.fault_simulation.cluster import Cluster


def test_postgres_gives_the_same_answers(database_url):
    unsent = None
    for seed in range(20):
        cluster = Cluster(seed).run(["lose_lock", "restart_postgres", "reinstall"])
        asyncio.run(_replay(cluster.statements))
        known = {statement for tables in cluster.postgres.tables.values() for statement in tables.statements}
        unsent = (known if unsent is None else unsent) - {statement for _, statement, _, _ in cluster.statements}
        if seed >= 2 and not unsent:
            return
    raise AssertionError(f"never sent: {unsent}")


async def _replay(statements):
    async with AsyncExitStack() as stack:
        connections = {
            schema: await stack.enter_async_context(database.lead(schema, files(f"apportion_{schema}") / "migrations"))
            for schema in ("ledger", "registry")
        }
        for schema, statement, arguments, outcome in statements:
            answer = await _answer(connections[schema], statement, arguments)
            assert _comparable(answer, statement) == _comparable(outcome, statement), statement
        for schema, connection in connections.items():
            await connection.execute(f"DROP SCHEMA {schema} CASCADE")


async def _answer(connection, statement, arguments):
    if not statement.startswith("SELECT write("):
        return await connection.fetch(statement, *arguments)
    try:
        return await connection.executemany(statement, *arguments) or []
    except asyncpg.SerializationError as error:
        return error


def _comparable(outcome, statement):
    if isinstance(outcome, Exception):
        return type(outcome)
    rows = [json.dumps([_parsed(value) for value in row], sort_keys=True) for row in outcome]
    return rows if statement.endswith(") r") else sorted(rows)


def _parsed(value):
    """JSON by its meaning, in which a null is a field left out."""
    if isinstance(value, str) and value.startswith("{"):
        return json.loads(value, object_hook=lambda fields: {name: it for name, it in fields.items() if it is not None})
    return value
