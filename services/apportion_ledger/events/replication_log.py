"""The shards' logs, for the replicas. The tables are the record, so only the latest entries are kept, in memory."""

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
    snapshot: Fetched | None = None  # At the present position, since both proposers ask for one after a restart.


class Feed:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._logs: defaultdict[str, _Log] = defaultdict(_Log)

    def head(self, shard: str) -> Head:
        return Head(self._ledger.epoch, self._logs[shard].position)

    def heads(self) -> Heads:
        return Heads({shard: self.head(shard) for shard in self._ledger.catalog.lives})

    def append(self, shard: str, changes: list[Change]) -> Entry:
        """Call it once the changes are committed."""
        log, encoded = self._logs[shard], msgspec.msgpack.encode(changes)
        while log.tail and (log.size > _TAIL_BYTES or len(log.tail) >= _TAIL_ENTRIES):
            log.size -= len(log.tail.popleft())
        log.tail.append(encoded)
        log.position, log.size, log.snapshot = log.position + 1, log.size + len(encoded), None
        return Entry(self.head(shard), encoded if len(encoded) <= PART_BYTES else None)

    def fetch(self, request: Fetch) -> Fetched:
        state, after = self._ledger.shard(request.shard).state, request.after
        log, head = self._logs[request.shard], self.head(request.shard)
        if after and after.epoch == head.epoch and 0 <= (missed := head.position - after.position) <= len(log.tail):
            return Fetched(head, False, list(islice(log.tail, len(log.tail) - missed, None)))
        if log.snapshot is None:
            changes, pages = snapshot(state), []
            while page := list(islice(changes, _CHANGES_PER_PAGE)):
                pages.append(msgspec.msgpack.encode(page))
            log.snapshot = Fetched(head, True, pages)
        return log.snapshot
