"""The registry's tables, and all its SQL."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.resources import files
from typing import Self

from apportion_protocol.node_messages import EXTENSION_S, LOST_AFTER_S, NodeFact, NodeFacts
from apportion_registry.leases import Lengths
from apportion_registry.store import Stores
from apportion_runtime import database
from apportion_runtime.buckets import GPU_HOUR, Buckets, Level, span
from apportion_runtime.clock import Clock
from apportion_runtime.database import Connection
from apportion_runtime.settings import RetentionSettings

_ALL_FACTS = "SELECT json_build_object('facts', coalesce(json_agg(nodes ORDER BY name), '[]')) FROM nodes"
_ACCEPT = """
    WITH pushed AS (
        SELECT fact.* FROM push, jsonb_populate_recordset(NULL::nodes, push.facts -> 'facts') AS fact
    ), deleted AS (
        DELETE FROM nodes WHERE name IN (SELECT name FROM pushed WHERE spec IS NULL)
    ), answered AS (
        UPDATE push SET facts = NULL
    )
    INSERT INTO nodes SELECT * FROM pushed WHERE spec IS NOT NULL
    ON CONFLICT (name) DO UPDATE SET (version, spec, agent, simulated, presence, status) =
        (excluded.version, excluded.spec, excluded.agent, excluded.simulated, excluded.presence, excluded.status)
"""
_SAVE_LENGTHS = """
    INSERT INTO leases SELECT * FROM unnest($1::text[], $2::float8[], $3::float8[])
    ON CONFLICT (agent) DO UPDATE SET (lost_after_s, longest_s) = (excluded.lost_after_s, excluded.longest_s)
"""
# A backup knows nothing of the extensions that were granted after it, so `restore` leaves an empty table as a sign.
_AFTER_A_RESTORE = f"""
    INSERT INTO leases SELECT DISTINCT agent, {LOST_AFTER_S}, {LOST_AFTER_S + EXTENSION_S} FROM nodes
    WHERE agent IS NOT NULL AND NOT simulated
    ON CONFLICT (agent) DO UPDATE SET longest_s = greatest(leases.longest_s, leases.lost_after_s + {EXTENSION_S});
    DROP TABLE restored
"""
_GPU_HOURS = f"""
    SELECT queue, sum(measured) / {GPU_HOUR}, sum(busy) / {GPU_HOUR} FROM usage
    WHERE step_ms = $1 AND start_ms >= $2 GROUP BY queue
"""


@dataclass
class PostgresNodeStore:
    _connection: Connection
    version: int
    unanswered: NodeFacts | None

    @classmethod
    async def open(cls, connection: Connection) -> Self:
        if await connection.fetchval("SELECT to_regclass('restored')"):
            await connection.execute(_AFTER_A_RESTORE)
        [(version, facts)] = await connection.fetch("SELECT version, facts FROM push")
        return cls(connection, version, NodeFacts.model_validate_json(facts) if facts else None)

    def is_closed(self) -> bool:
        return self._connection.is_closed()

    async def facts(self) -> list[NodeFact]:
        return NodeFacts.model_validate_json(await self._connection.fetchval(_ALL_FACTS)).facts

    async def lease_lengths(self) -> dict[str, Lengths]:
        rows = await self._connection.fetch("SELECT agent, lost_after_s, longest_s FROM leases")
        return {agent: Lengths(*lengths) for agent, *lengths in rows}

    async def save_lease_lengths(self, lengths: Mapping[str, Lengths]) -> None:
        """The leader's lock belongs to the connection, so any statement fails once the lock is lost."""
        if lengths:
            await self._connection.execute(_SAVE_LENGTHS, list(lengths), *zip(*lengths.values(), strict=True))
        else:
            await self._connection.execute("SELECT")

    async def begin(self, change: NodeFacts) -> None:
        await self._connection.execute("UPDATE push SET version = version + 1, facts = $1", change.model_dump_json())
        self.version += 1
        self.unanswered = change

    async def accept(self) -> None:
        await self._connection.execute(_ACCEPT)
        self.unanswered = None

    async def discard(self) -> None:
        await self._connection.execute("UPDATE push SET facts = NULL")
        self.unanswered = None


class PostgresUtilisationStore:
    def __init__(self, connection: Connection, kept_s: float | None) -> None:
        self._buckets = Buckets(connection, "usage", ["measured", "busy"])
        self._kept_s = kept_s

    def add(self, levels: Mapping[str, Level], from_ms: int, until_ms: int) -> None:
        self._buckets.add(levels, from_ms, until_ms)

    async def write(self, now_ms: int) -> None:
        async with self._buckets.lock:
            await self._buckets.write(now_ms)

    async def gpu_hours(self, length_ms: int, now_ms: int) -> dict[str, tuple[float, float]]:
        async with self._buckets.lock:
            rows = await self._buckets.connection.fetch(_GPU_HOURS, *span(length_ms, now_ms))
        return {queue: (measured, busy) for queue, measured, busy in rows}

    async def keep_deleting_old_hours(self, clock: Clock) -> None:
        await self._buckets.keep_only(self._kept_s, clock)


@asynccontextmanager
async def lead(is_healthy: Callable[[], bool]) -> AsyncIterator[Stores]:
    """Wait to become the leader. Utilisation has its own connection, so that its queries delay no change of a node."""
    async with (
        database.lead("registry", files("apportion_registry") / "migrations", is_healthy) as connection,
        database.connect("registry") as second_connection,
    ):
        utilisation = PostgresUtilisationStore(second_connection, RetentionSettings.read().samples_s)
        yield Stores(await PostgresNodeStore.open(connection), utilisation)
