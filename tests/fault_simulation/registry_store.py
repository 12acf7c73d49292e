"""The registry's `NodeStore`, in memory. It works as the ledger's in stores.py does."""

from apportion_registry.store import NodeStore, UtilisationStore
from tests.fault_simulation.postgres import Statement


class RegistryTables:
    def __init__(self):
        self.version, self.unanswered, self.nodes, self.lengths = 0, None, {}, {}

    def open(self):
        return self.version, self.unanswered

    def facts(self):
        return [self.nodes[name] for name in sorted(self.nodes)]

    def lease_lengths(self):
        return dict(self.lengths)

    def save_lease_lengths(self, lengths):
        self.lengths |= lengths

    def begin(self, change):
        self.version, self.unanswered = self.version + 1, change

    def accept(self):
        pushed = {it.name: it for it in self.unanswered.facts} if self.unanswered else {}
        self.nodes = {name: it for name, it in (self.nodes | pushed).items() if it.spec}
        self.unanswered = None

    def discard(self):
        self.unanswered = None


class MemoryNodeStore(NodeStore):
    """`version` and `unanswered` change only once the server's answer has arrived, as in the real one."""

    def __init__(self, connection, tables):
        self._connection, self._tables = connection, tables

    @classmethod
    async def open(cls, connection, tables):
        store = cls(connection, tables)
        store.version, store.unanswered = await store._on_server("open")
        return store

    def is_closed(self):
        return self._connection.is_closed()

    async def facts(self):
        return await self._on_server("facts")

    async def lease_lengths(self):
        return await self._on_server("lease_lengths")

    async def save_lease_lengths(self, lengths):
        await self._on_server("save_lease_lengths", lengths)

    async def begin(self, change):
        await self._on_server("begin", change)
        self.version, self.unanswered = self.version + 1, change

    async def accept(self):
        await self._on_server("accept")
        self.unanswered = None

    async def discard(self):
        await self._on_server("discard")
        self.unanswered = None

    async def _on_server(self, name, *arguments):
        return await self._connection.execute(Statement(name, arguments, getattr(self._tables, name)))


class NoUtilisation(UtilisationStore):
    """The simulated agents measure nothing, so the interface's empty methods are enough."""
