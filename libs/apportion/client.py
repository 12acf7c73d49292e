"""The async client, which the command line uses too.

async with Client.connect() as client:
    await client.submit([Job(name="hello", queue="research", command=["echo", "hi"])])
    print((await client.wait("hello")).state)
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Self, TypeVar

import nats
from nats.aio.client import Client as Connection
from pydantic import BaseModel, ValidationError

from apportion import home, subjects
from apportion.callers import OWNER
from apportion.cluster import Cluster, Job
from apportion.errors import NotFoundError, UnavailableError
from apportion.events import JobEvent
from apportion.messages import (
    Action,
    ActionsQuery,
    Apply,
    Cancel,
    Cordon,
    Delete,
    DeleteNodes,
    EventsPage,
    EventsQuery,
    HistoryQuery,
    JobsQuery,
    LogsQuery,
    LogsReply,
    Page,
    Query,
    Receipt,
    SnapshotQuery,
    Stream,
    Submit,
    Uncordon,
)
from apportion.model import In, build
from apportion.subjects import Subject
from apportion.views import AllocationView, JobState, LiveJobView, NodeView, QueueView
from apportion.wire import transport
from apportion.wire.connection import NatsConnection

T = TypeVar("T")
Paged = TypeVar("Paged", JobsQuery, HistoryQuery, ActionsQuery)
Reply = TypeVar("Reply", bound=BaseModel)
_TIMEOUT_S = 30
_POLL_S = 0.1
_EVENTS_POLL_S = 0.25


class Client:
    """Every method raises `BadInputError` for what the cluster refuses, and `UnavailableError` for no answer."""

    def __init__(self, connection: Connection, retry_s: float = 3) -> None:
        self._connection = connection
        self._retry_s = retry_s

    @classmethod
    @asynccontextmanager
    async def connect(cls, url: str | None = None, *, retry_s: float = 3) -> AsyncIterator[Self]:
        """Without a URL, finds the cluster as the command line does. Unanswered requests are repeated for `retry_s`."""
        async with transport.connected(url or home.nats_url()) as connection:
            yield cls(connection, retry_s)

    async def apply(self, cluster: Cluster) -> Receipt:
        """Create or update shards and queues and submit jobs, all or nothing. Nodes come from agents, not from here."""
        command = build(Apply, key=_new_key(), shards=cluster.shards, queues=cluster.queues, jobs=cluster.jobs)
        return await self._ask(subjects.APPLY, command)

    async def submit(self, jobs: Iterable[Job]) -> Receipt:
        return await self._ask(subjects.SUBMIT, build(Submit, key=_new_key(), jobs=list(jobs)))

    async def cancel(self, jobs: Iterable[str]) -> Receipt:
        return await self._ask(subjects.CANCEL, build(Cancel, key=_new_key(), jobs=jobs))

    async def delete(self, *, jobs: Iterable[str] = (), queues: Iterable[str] = ()) -> Receipt:
        """Delete finished or pending jobs, and queues without unfinished jobs. Their history stays."""
        return await self._ask(subjects.DELETE, build(Delete, key=_new_key(), jobs=jobs, queues=queues))

    async def delete_nodes(self, nodes: Iterable[str], *, force: bool = False) -> Receipt:
        """Delete nodes whose agents have stopped. One that may still run jobs needs `force`, which requeues them."""
        return await self._ask(subjects.DELETE_NODES, build(DeleteNodes, nodes=nodes, force=force))

    async def cordon(self, nodes: Iterable[str], reason: str | None = None) -> Receipt:
        """Give these nodes no new jobs. Those that run there continue."""
        return await self._ask(subjects.CORDON, build(Cordon, nodes=nodes, reason=reason))

    async def uncordon(self, nodes: Iterable[str]) -> Receipt:
        return await self._ask(subjects.UNCORDON, build(Uncordon, nodes=nodes))

    async def drain(self, nodes: Iterable[str], reason: str | None = None) -> Receipt:
        """Cordon these nodes and evict their jobs. Returns once the jobs are told to stop, not once they have."""
        return await self._ask(subjects.DRAIN, build(Cordon, nodes=nodes, reason=reason))

    async def jobs(
        self, names: Iterable[str] | None = None, *, queue: str | None = None, state: JobState | None = None
    ) -> list[LiveJobView]:
        query = build(JobsQuery, names=names, queue=queue, state=state, limit=5000)
        return await self._all_pages(subjects.JOBS, query)

    async def job(self, name: str) -> LiveJobView:
        found = await self.jobs([name])
        if not found:
            raise NotFoundError(f"unknown job {name!r}")
        return found[0]

    async def wait(self, name: str) -> LiveJobView:
        """Return the job once it has ended."""
        while (job := await self.job(name)).ended_at is None:
            await asyncio.sleep(_POLL_S)
        return job

    async def queues(self) -> list[QueueView]:
        return (await self._ask(subjects.QUEUES, Query())).items

    async def nodes(self) -> list[NodeView]:
        return (await self._ask(subjects.NODES, Query())).items

    async def history(
        self, *, job: str | None = None, queue: str | None = None, node: str | None = None, current: bool = False
    ) -> list[AllocationView]:
        """Allocations, oldest first. `current` leaves out those of deleted jobs."""
        query = build(HistoryQuery, job=job, queue=queue, node=node, current=current, limit=5000)
        return await self._all_pages(subjects.HISTORY, query)

    async def actions(self, *, by: str | None = None, name: str | None = None) -> list[Action]:
        """Who did what, oldest first."""
        return await self._all_pages(subjects.ACTIONS, build(ActionsQuery, by=by, name=name))

    async def snapshot(self, *, hide_env: bool = False) -> Cluster:
        return await self._ask(subjects.SNAPSHOT, SnapshotQuery(hide_env=hide_env))

    async def logs(self, allocation: AllocationView, stream: Stream = "stdout", offset: int = 0) -> LogsReply:
        """The next chunk of an allocation's output, from the agent of its node."""
        query = build(LogsQuery, allocation=allocation.id, stream=stream, offset=offset)
        return await self._ask(subjects.logs(allocation.node), query)

    async def events(
        self, *, job: str | None = None, queue: str | None = None, follow: bool = False
    ) -> AsyncGenerator[JobEvent, None]:
        """The stored events, oldest first, and with `follow` those to come."""
        query = build(EventsQuery, job=job, queue=queue)
        is_issued = isinstance(self._connection, NatsConnection) and self._connection.caller is not OWNER
        async with aclosing((self._polled_events if is_issued else self._streamed_events)(query, follow)) as events:
            async for event in events:
                yield event

    async def _polled_events(self, query: EventsQuery, follow: bool) -> AsyncGenerator[JobEvent, None]:
        """An issued credential may not read the stream itself, so it polls the ledger."""
        while True:
            try:
                page = await self._ask(subjects.EVENTS, query)
            except UnavailableError:
                if not follow or self._connection.is_closed:
                    raise
                page = EventsPage(items=[], last=query.after)
            for event in page.items:
                yield event
            if page.next is None:
                if not follow:
                    return
                await asyncio.sleep(_EVENTS_POLL_S)
            query = query.model_copy(update={"after": page.last})

    async def _streamed_events(self, names: EventsQuery, follow: bool) -> AsyncGenerator[JobEvent, None]:
        try:
            with transport.cancellable():
                subscription = await self._connection.jetstream().subscribe(
                    subjects.events(names.queue, names.job), stream=subjects.EVENTS_STREAM, ordered_consumer=True
                )
                consumer = await subscription.consumer_info()
            more = bool(consumer.num_pending or (consumer.delivered and consumer.delivered.consumer_seq))
            try:
                while more or follow:
                    with transport.cancellable():
                        message = await subscription.next_msg(timeout=None if follow else _TIMEOUT_S)
                    more = message.metadata.num_pending > 0
                    with suppress(ValidationError):  # Skip anything else that was published to the stream.
                        yield JobEvent.model_validate_json(message.data)
            finally:
                if not self._connection.is_closed:
                    await subscription.unsubscribe()
        except nats.errors.Error as error:
            raise UnavailableError(f"no connection to the stream of events ({error})") from None

    async def _ask(self, subject: Subject[In, Reply], message: In) -> Reply:
        body = message.to_json().encode()
        answer = await transport.request(self._connection, subject, body, timeout_s=_TIMEOUT_S, retry_s=self._retry_s)
        return subject.reply.model_validate_json(answer)

    async def _all_pages(self, subject: Subject[Paged, Page[T]], query: Paged) -> list[T]:
        items: list[T] = []
        while True:
            page = await self._ask(subject, query)
            items += page.items
            if page.next is None:
                return items
            query = query.model_copy(update={"after": page.next})


def _new_key() -> str:
    """An idempotency key, which makes a command safe to send again."""
    return secrets.token_hex(12)
