"""Telling several readers what has changed since each of them last looked."""

from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import ref

T = TypeVar("T")


class Feed(Generic[T]):
    """It keeps nothing until it has a reader, so the ledger, which has few, pays for few."""

    def __init__(self) -> None:
        self.add: Callable[[T], None] = lambda _: None
        self._recent: set[T] = set()
        self._unread: dict[ref[object], set[T]] = {}

    def take(self, reader: object) -> set[T] | None:
        """None at a reader's first call, when it has to look at everything."""
        if self._recent:
            for each in self._unread.values():
                each |= self._recent
            self._recent.clear()
        unread = self._unread.get(key := ref(reader))
        if unread is None:
            self.add, self._unread = self._recent.add, {it: left for it, left in self._unread.items() if it()}
        self._unread[key] = set()
        return unread
