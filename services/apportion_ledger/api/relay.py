"""What the ledger fetches for callers that may not fetch it themselves: logs from agents, and events from JetStream."""

import base64
from contextlib import suppress

import msgspec
import nats
from pydantic import ValidationError

from apportion import subjects
from apportion.callers import Caller
from apportion.errors import NotFoundError, UnavailableError
from apportion.events import JobEvent
from apportion.messages import EventsPage, EventsQuery, LogsQuery
from apportion.wire.transport import cancellable, round_trip
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.sequencer import Sequencer
from apportion_protocol.bodies import encode
from apportion_runtime.bus import Bus
from apportion_runtime.database import Connection

_NO_SUCH_MESSAGE = 10037


class Relay:
    def __init__(self, bus: Bus, sequencer: Sequencer, catalog: Catalog, connection: Connection) -> None:
        self._bus, self._sequencer, self._catalog, self._connection = bus, sequencer, catalog, connection

    async def logs(self, caller: Caller, query: LogsQuery) -> bytes:
        async def find_node() -> str:
            row = await self._connection.fetchrow("SELECT queue, node FROM allocations WHERE id = $1", query.allocation)
            if row is None:
                raise NotFoundError(f"unknown allocation {query.allocation}")
            caller.require_queue(self._catalog.lineage(row["queue"]), f"read the logs of queue {row['queue']!r}")
            return str(row["node"])

        # A piece of a log fits in one message, and an agent does not get to say that there are more.
        subject = subjects.logs(await self._sequencer.read(find_node))
        return (await round_trip(self._bus.connection, subject, encode(query), None, 10)).data

    async def events(self, query: EventsQuery) -> EventsPage:
        """One by one, which needs no consumer, and so leaves nothing behind."""
        items, last = list[JobEvent](), query.after
        for _ in range(query.limit):
            if not (found := await self._next_event(subjects.events(query.queue, query.job), last)):
                return EventsPage(items=items, last=last)
            last, event = found
            with suppress(ValidationError):  # The owner can store something else in the stream.
                items.append(JobEvent.model_validate_json(event))
        return EventsPage(items=items, next=last, last=last)

    async def _next_event(self, subject: str, after: int) -> tuple[int, bytes] | None:
        request = msgspec.json.encode({"seq": after + 1, "next_by_subj": subject})
        try:
            with cancellable():
                reply = await self._bus.connection.request(
                    f"$JS.API.STREAM.MSG.GET.{subjects.EVENTS_STREAM}", request, 10
                )
        except nats.errors.Error as error:
            raise UnavailableError(f"no connection to the stream of events ({error})") from None
        answer = msgspec.json.decode(reply.data)
        if problem := answer.get("error"):
            if problem.get("err_code") == _NO_SUCH_MESSAGE:
                return None
            raise UnavailableError(f"no connection to the stream of events ({problem.get('description')})")
        return answer["message"]["seq"], base64.b64decode(answer["message"].get("data", ""))
