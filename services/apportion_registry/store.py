"""The registry's tables.

The ledger may refuse a change, so it hears of it before the nodes are stored. The change is noted as unanswered first:
otherwise a crash in between would leave the ledger with a ready node that no lease watches.
"""

from dataclasses import dataclass
from typing import Self

from apportion_protocol.node_messages import NodeFact, NodeFacts
from apportion_runtime.database import Connection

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


@dataclass
class Store:
    """`version` is the last one given out, even to a change that was refused or a node that is deleted."""

    _connection: Connection
    version: int
    unanswered: NodeFacts | None

    @classmethod
    async def open(cls, connection: Connection) -> Self:
        [(version, facts)] = await connection.fetch("SELECT version, facts FROM push")
        return cls(connection, version, NodeFacts.model_validate_json(facts) if facts else None)

    async def facts(self) -> list[NodeFact]:
        return NodeFacts.model_validate_json(await self._connection.fetchval(_ALL_FACTS)).facts

    async def confirm(self) -> None:
        """Raises unless it still leads: the lock lives and dies with the connection."""
        await self._connection.execute("SELECT")

    async def propose(self, change: NodeFacts) -> None:
        """Note a change whose facts carry the next version."""
        await self._connection.execute("UPDATE push SET version = version + 1, facts = $1", change.model_dump_json())
        self.version += 1
        self.unanswered = change

    async def accept(self) -> None:
        await self._connection.execute(_ACCEPT)
        self.unanswered = None

    async def discard(self) -> None:
        await self._connection.execute("UPDATE push SET facts = NULL")
        self.unanswered = None
