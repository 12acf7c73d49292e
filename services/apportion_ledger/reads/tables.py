"""Connections for reading the tables."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg

from apportion.errors import UnavailableError
from apportion_ledger.storage.postgres import require_epoch
from apportion_runtime import database
from apportion_runtime.database import Connection

MAX_CONNECTIONS = 4
_TIMEOUT_S = 30  # As long as a client waits.


class TableReader:
    """Opens its connections as they are needed. One statement sees one moment, so it never shows half of a batch."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)
        self._idle: list[tuple[Connection, AsyncExitStack]] = []
        self._is_closed = False

    async def fetch(self, statement: str, *arguments: object) -> list[asyncpg.Record]:
        """Raises UnavailableError if another ledger has taken over, or if Postgres does not answer in time.

        Without the timeout, a few connections that a network has silently dropped would block every later read.
        """
        try:
            async with self._slots, asyncio.timeout(_TIMEOUT_S), self._connection() as connection:
                rows = await connection.fetch(statement, *arguments)
                await require_epoch(connection, self._epoch)
        except (TimeoutError, asyncpg.QueryCanceledError):
            await self._close_idle()  # They may have been dropped too.
            raise UnavailableError(f"Postgres has not answered a read within {_TIMEOUT_S} s; try again") from None
        return rows

    async def aclose(self) -> None:
        self._is_closed = True
        await self._close_idle()

    async def _close_idle(self) -> None:
        while self._idle:
            await self._idle.pop()[1].aclose()

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[Connection]:
        """After an error the connection is closed, so that the next read never gets a broken one."""
        async with AsyncExitStack() as closing:
            while self._idle and self._idle[-1][0].is_closed():
                await self._idle.pop()[1].aclose()
            if self._idle:
                connection, its_closing = self._idle.pop()
                await closing.enter_async_context(its_closing)
            else:
                connection = await closing.enter_async_context(database.connect("ledger"))
                # Closing a connection does not stop its statement.
                await connection.execute(f"SET statement_timeout = '{_TIMEOUT_S}s'")
            yield connection
            if not self._is_closed:
                self._idle.append((connection, closing.pop_all()))
