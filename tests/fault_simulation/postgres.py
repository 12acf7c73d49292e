"""Connections to the simulated tables, and the leaders' locks. It stands for `apportion_runtime.database`."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager
from random import Random

import asyncpg

from apportion.errors import UnavailableError
from tests.fault_simulation.clock import settle
from tests.fault_simulation.tables import LedgerTables, RegistryTables

_WRITES = "SELECT write(", "UPDATE push", "WITH pushed"


class Postgres:
    """`on_statement` hears of each one that has run. A trap in `traps` springs at the next write, and may delay it."""

    def __init__(self, clock, seed, on_statement):
        self.clock, self.on_statement = clock, on_statement
        self.random = Random(f"postgres {seed}")
        self.tables = {"ledger": LedgerTables(), "registry": RegistryTables()}
        self.connections, self.leaders, self.traps = [], {}, defaultdict(list)
        self.slowness, self.down_until_s = 0, 0
        self._standbys = defaultdict(list)

    @asynccontextmanager
    async def connect(self, schema):
        process = asyncio.get_running_loop()
        process.require_life()
        if self.clock.now < self.down_until_s:
            raise UnavailableError("no connection to Postgres")
        self.connections.append(connection := Connection(self, schema, process))
        try:
            yield connection
        finally:
            connection.close()

    @asynccontextmanager
    async def lead(self, schema, *_):
        async with self.connect(schema) as connection:
            self._standbys[schema].append((connection, connection.expect()))
            turn = self._standbys[schema][-1][1]
            self._pass_on(schema)
            await turn
            yield connection

    def standbys(self, schema):
        return [it.process for it, _ in self._standbys[schema] if it.is_open]

    def unlock(self, connection):
        if self.leaders.get(connection.schema) is connection:
            del self.leaders[connection.schema]
            self.clock.after(0.01, self._pass_on, connection.schema)

    def _pass_on(self, schema):
        standbys = self._standbys[schema]
        while standbys and schema not in self.leaders:
            connection, turn = standbys.pop(0)
            if connection.is_open:
                self.leaders[schema] = connection
                settle(turn, None)


class Connection:
    def __init__(self, postgres, schema, process):
        self._postgres, self.schema, self.process = postgres, schema, process
        self.is_open, self._seems_open, self._answer = True, True, None

    def is_closed(self):
        return not self._seems_open

    def close(self, unnoticed_s=0):
        """If packets are dropped, its process goes on for a while without knowing."""
        if self.is_open:
            self.is_open = False
            self._postgres.connections.remove(self)
            self._postgres.unlock(self)
        self.process.call_soon(self.process.call_later, unnoticed_s, self._notice)

    def expect(self):
        self.process.require_life()
        assert not self._answer or self._answer.done(), "another statement is in progress on the connection"
        self._answer = self.process.create_future()
        return self._answer

    async def fetch(self, statement, *arguments):
        postgres = self._postgres
        delay_s = postgres.random.random() * (3 if postgres.random.random() < postgres.slowness else 0.005)
        postgres.clock.after(delay_s, self._run, statement, arguments, answer := self.expect())
        return await answer

    execute = fetch

    async def fetchrow(self, statement, *arguments):
        return next(iter(await self.fetch(statement, *arguments)), None)

    async def fetchval(self, statement, *arguments):
        return (await self.fetchrow(statement, *arguments) or [None])[0]

    async def executemany(self, statement, rows):
        await self.fetch(statement, list(rows))

    def _run(self, statement, arguments, answer):
        postgres = self._postgres
        traps = postgres.traps[self.schema] if self.is_open and statement.lstrip().startswith(_WRITES) else ()
        is_before, spring = traps.pop() if traps else (False, None)
        if is_before and (delay_s := spring(self)):
            return postgres.clock.after(delay_s, self._run, statement, arguments, answer)
        if not self.is_open:
            return self.close()
        try:
            outcome = postgres.tables[self.schema].statements[statement](*arguments)
        except asyncpg.PostgresError as error:
            outcome = error
        postgres.on_statement(self, statement, arguments, outcome)
        if spring and not is_before:
            spring(self)
        return settle(answer, outcome) if self.is_open else self.close()

    def _notice(self):
        self._seems_open = False
        if self._answer:
            settle(self._answer, ConnectionResetError("the connection to Postgres was closed"))
