"""What can fail in Postgres: connections, slow statements, and the leaders' locks. `stores.py` has the data."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import asynccontextmanager
from random import Random
from typing import NamedTuple

from apportion.errors import UnavailableError
from tests.fault_simulation.clock import settle

_WRITES = "commit", "begin", "accept", "discard", "save_lease_lengths"


class Statement(NamedTuple):
    """A call of a store's method. `run(*arguments)` is what happens on the server."""

    name: str
    arguments: tuple
    run: Callable


def _writes(statement):
    """Most saves of the leases' lengths have none to save."""
    return statement.name in _WRITES and statement.arguments != ({},)


class Postgres:
    """Each of `listeners` is called with the connection, the statement and its outcome, once that has run.

    `write_faults` has, by schema, the faults that wait for a write. Each is a pair: whether it comes before the write
    or after it, and a function of the connection. One that comes before may return a time to delay the write by.
    """

    def __init__(self, clock, seed):
        self.clock, self.listeners = clock, []
        self.random = Random(f"postgres {seed}")
        self.connections, self.leaders, self.write_faults = [], {}, defaultdict(list)
        self.slow_share, self.down_until_s = 0, 0
        self._standbys = defaultdict(list)

    @asynccontextmanager
    async def connect(self, schema):
        process = asyncio.get_running_loop()
        process.require_alive()
        if self.clock.now < self.down_until_s:
            raise UnavailableError("no connection to Postgres")
        self.connections.append(connection := Connection(self, schema, process))
        try:
            yield connection
        finally:
            connection.close()

    @asynccontextmanager
    async def lead(self, schema):
        """Wait for the schema's lock, as `apportion_runtime.database.lead` does."""
        async with self.connect(schema) as connection:
            self._standbys[schema].append((connection, connection.expect()))
            granted = self._standbys[schema][-1][1]
            self._grant_lock(schema)
            await granted
            yield connection

    def standbys(self, schema):
        return [it.process for it, _ in self._standbys[schema] if it.is_open]

    def unlock(self, connection):
        if self.leaders.get(connection.schema) is connection:
            del self.leaders[connection.schema]
            self.clock.after(0.01, self._grant_lock, connection.schema)

    def _grant_lock(self, schema):
        standbys = self._standbys[schema]
        while standbys and schema not in self.leaders:
            connection, granted = standbys.pop(0)
            if connection.is_open:
                self.leaders[schema] = connection
                settle(granted, None)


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
        self.process.require_alive()
        assert not self._answer or self._answer.done(), "another statement is in progress on the connection"
        self._answer = self.process.create_future()
        return self._answer

    async def execute(self, statement):
        postgres = self._postgres
        delay_s = postgres.random.random() * (3 if postgres.random.random() < postgres.slow_share else 0.005)
        postgres.clock.after(delay_s, self._run, statement, answer := self.expect())
        return await answer

    def _run(self, statement, answer):
        postgres = self._postgres
        faults = postgres.write_faults[self.schema] if self.is_open and _writes(statement) else ()
        is_before, fault = faults.pop() if faults else (False, None)
        if is_before and (delay_s := fault(self)):
            return postgres.clock.after(delay_s, self._run, statement, answer)
        if not self.is_open:
            return self.close()
        try:
            outcome = statement.run(*statement.arguments)
        except UnavailableError as error:
            outcome = error
        for listener in postgres.listeners:
            listener(self, statement, outcome)
        if fault and not is_before:
            fault(self)
        return settle(answer, outcome) if self.is_open else self.close()

    def _notice(self):
        self._seems_open = False
        if self._answer:
            settle(self._answer, ConnectionResetError("the connection to Postgres was closed"))
