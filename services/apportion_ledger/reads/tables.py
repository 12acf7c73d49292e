"""Connections for reading the tables."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg

from apportion_ledger.storage.store import require_epoch
from apportion_runtime import database
from apportion_runtime.database import Connection

MAX_CONNECTIONS = 4


class TableReader:
    """Opens its connections as they are needed. One statement sees one moment, so it never shows half of a batch."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)
        self._idle: list[tuple[Connection, AsyncExitStack]] = []
        self._is_closed = False

    async def fetch(self, statement: str, *arguments: object) -> list[asyncpg.Record]:
        """Raises UnavailableError if another ledger has taken over."""
        async with self._connection() as connection:
            rows = await connection.fetch(statement, *arguments)
            await require_epoch(connection, self._epoch)
        return rows

    async def aclose(self) -> None:
        self._is_closed = True
        while self._idle:
            await self._idle.pop()[1].aclose()

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[Connection]:
        """After an error the connection is closed, so that the next read never gets a broken one."""
        async with self._slots, AsyncExitStack() as closing:
            while self._idle and self._idle[-1][0].is_closed():
                await self._idle.pop()[1].aclose()
            if self._idle:
                connection, its_closing = self._idle.pop()
                await closing.enter_async_context(its_closing)
            else:
                connection = await closing.enter_async_context(database.connect("ledger"))
            yield connection
            if not self._is_closed:
                self._idle.append((connection, closing.pop_all()))
