"""What the ledger fetches for callers that may not fetch it themselves: logs from agents, and events from JetStream."""

import asyncio
from collections import defaultdict
from contextlib import suppress

import nats
from nats.js import errors as jetstream_errors
from pydantic import ValidationError

from apportion import subjects
from apportion.callers import Caller
from apportion.errors import NotFoundError, UnavailableError
from apportion.events import JobEvent
from apportion.messages import EventsPage, EventsQuery, LogsQuery, OutputFiles, OutputFilesQuery, Page
from apportion.wire.transport import cancellable, round_trip
from apportion_ledger.api import output_files
from apportion_ledger.commit_loop import CommitLoop
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.reads.tables import TableReader
from apportion_protocol.bodies import encode
from apportion_runtime.bus import Bus

_NO_SUCH_MESSAGE = 10037
_TIMEOUT_S = 10
_LOG_READS_PER_NODE = 4  # The connection sends only so many at a time, and a frozen agent must not take them all.
_BYTES_PER_PAGE = 8 << 20


class Relay:
    def __init__(self, bus: Bus, commit_loop: CommitLoop, catalog: Catalog, tables: TableReader) -> None:
        self._bus, self._commit_loop, self._catalog, self._tables = bus, commit_loop, catalog, tables
        self._log_slots: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_LOG_READS_PER_NODE))

    async def logs(self, caller: Caller, query: LogsQuery) -> bytes:
        rows = await self._tables.fetch(
            "SELECT job, user_name, queue, node FROM allocations WHERE id = $1", query.allocation
        )
        if not rows:
            raise NotFoundError(f"unknown allocation {query.allocation}")
        [(job, user, queue, node)] = rows
        lineage = await self._commit_loop.read(lambda: list(self._catalog.lineage(queue)))
        caller.require_queue(lineage, f"read the logs of queue {queue!r}")
        caller.require_job(user, lineage, f"read the logs of job {job!r}")
        # A piece of a log fits in one message. Parts are not followed, so an agent cannot make the ledger fetch more.
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._log_slots[node]:
                reply = await round_trip(self._bus.connection, subjects.logs(node), encode(query), None, _TIMEOUT_S)
        except TimeoutError:
            raise UnavailableError(f"no connection: no answer from the agent of {node} within {_TIMEOUT_S} s") from None
        return reply.data

    async def output_files(self, caller: Caller, query: OutputFilesQuery) -> Page[OutputFiles]:
        """Allocations without files are left out, as are those of deleted jobs."""
        found = await output_files.look_up(self._tables, query.allocations)
        queues = {row.queue for row, _ in found}
        lineages = await self._commit_loop.read(lambda: {it: list(self._catalog.lineage(it)) for it in queues})
        for row, _ in found:
            caller.require_job(row.user_name, lineages[row.queue], f"read the logs of job {row.job!r}")
        return Page(items=[files for _, files in found])

    async def events(self, query: EventsQuery) -> EventsPage:
        """Read one by one. Callers poll, so a consumer for each page would pile up: the ledger may not delete them."""
        items, last, size = list[JobEvent](), query.after, 0
        for _ in range(query.limit):
            if not (found := await self._next_event(subjects.events(query.queue, query.job), last)):
                return EventsPage(items=items, last=last)
            last, event = found
            with suppress(ValidationError):  # The owner can store something else in the stream.
                items.append(JobEvent.model_validate_json(event))
            if (size := size + len(event)) >= _BYTES_PER_PAGE:
                break
        return EventsPage(items=items, next=last, last=last)

    async def _next_event(self, subject: str, after: int) -> tuple[int, bytes] | None:
        jetstream = self._bus.connection.jetstream(timeout=_TIMEOUT_S)
        try:
            with cancellable():
                message = await jetstream.get_msg(subjects.EVENTS_STREAM, after + 1, subject, next=True)
        except nats.errors.Error as error:
            if isinstance(error, jetstream_errors.APIError) and error.err_code == _NO_SUCH_MESSAGE:
                return None
            raise UnavailableError(f"no connection to the stream of events ({error})") from None
        assert message.seq
        return message.seq, message.data or b""
