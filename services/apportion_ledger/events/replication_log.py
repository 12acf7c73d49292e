"""The shards' logs, for their followers. Only the tables are durable; just the latest entries are kept, in memory."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from apportion.wire.transport import PART_BYTES
from apportion_engine import Change, snapshot
from apportion_ledger.machine.ledger import Ledger
from apportion_protocol.log_messages import Entry, Fetch, Fetched, Head, Heads

_TAIL_BYTES = 16 << 20
_TAIL_ENTRIES = 10_000
_CHANGES_PER_PAGE = 50_000


@dataclass
class _Log:
    position: int = 0
    tail: deque[bytes] = field(default_factory=deque)
    size: int = 0


class ReplicationLog:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._logs: defaultdict[str, _Log] = defaultdict(_Log)

    def head(self, shard: str) -> Head:
        return Head(self._ledger.epoch, self._logs[shard].position)

    def heads(self) -> Heads:
        return Heads({shard: self.head(shard) for shard in self._ledger.catalog.appliers})

    def append(self, shard: str, changes: list[Change]) -> Entry:
        """Call it once the changes are committed."""
        log, encoded = self._logs[shard], msgspec.msgpack.encode(changes)
        while log.tail and (log.size > _TAIL_BYTES or len(log.tail) >= _TAIL_ENTRIES):
            log.size -= len(log.tail.popleft())
        log.tail.append(encoded)
        log.position, log.size = log.position + 1, log.size + len(encoded)
        return Entry(self.head(shard), encoded if len(encoded) <= PART_BYTES else None)

    def entries_after(self, request: Fetch) -> Fetched | None:
        """None if they are not all kept, so that the follower needs a snapshot."""
        self._ledger.shard(request.shard)  # It raises if there is no such shard.
        log, head, after = self._logs[request.shard], self.head(request.shard), request.after
        if after and after.epoch == head.epoch and 0 <= (missed := head.position - after.position) <= len(log.tail):
            return Fetched(head, False, list(islice(log.tail, len(log.tail) - missed, None)))
        return None

    def snapshot(self, shard: str) -> Fetched:
        changes, pages = snapshot(self._ledger.shard(shard).state), []
        while page := list(islice(changes, _CHANGES_PER_PAGE)):
            pages.append(msgspec.msgpack.encode(page))
        return Fetched(self.head(shard), True, pages)
