"""The async client, which the command line uses too.

async with Client.connect() as client:
    await client.submit([Job(name="hello", queue="research", command=["echo", "hi"])])
    print((await client.wait("hello")).state)
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import date, timedelta
from typing import Self, TypedDict, TypeVar, Unpack, cast

import nats
from nats.aio.client import Client as Connection
from pydantic import BaseModel, Field, ValidationError

from apportion import home, subjects
from apportion.callers import OWNER
from apportion.cluster import Cluster, Job, Node, Queue, Reservation
from apportion.errors import BadInputError, NotFoundError, UnavailableError
from apportion.events import JobEvent
from apportion.interactive import Completed, Process, forwarding
from apportion.jobs.patterns import is_pattern
from apportion.messages import (
    MAX_OUTPUT_LOOKUPS,
    Action,
    ActionsQuery,
    Apply,
    Cancel,
    Cordon,
    Delete,
    DeleteNodes,
    Enter,
    EventsPage,
    EventsQuery,
    HistoryQuery,
    JobsQuery,
    LiveState,
    LogsQuery,
    LogsReply,
    OutputFiles,
    OutputFilesQuery,
    Page,
    Query,
    Receipt,
    Rerun,
    Result,
    Script,
    ScriptJob,
    Selection,
    SnapshotQuery,
    Stream,
    Submit,
    Uncordon,
    Update,
    Usage,
    UsageKey,
    UsageQuery,
)
from apportion.model import In, build
from apportion.pipelines.polling import poll_interval_s
from apportion.reservations import Coverage
from apportion.slurm.submitting import submit_anew
from apportion.subjects import Subject
from apportion.views import AllocationView, JobState, JobView, LiveJobView, NodeView, QueueView, ReservationView
from apportion.wire import streams, transport
from apportion.wire.channel import Channel
from apportion.wire.connection import NatsConnection

T = TypeVar("T")
Paged = TypeVar("Paged", JobsQuery, HistoryQuery, ActionsQuery)
Reply = TypeVar("Reply", bound=BaseModel)
Selects = TypeVar("Selects", bound=Selection)
_TIMEOUT_S = 30
_EVENTS_POLL_S = 0.25
_NAMED: dict[
    str, tuple[type[Job | JobView | Queue | QueueView | Node | NodeView | Reservation | ReservationView], ...]
] = {
    "job": (Job, JobView),
    "queue": (Queue, QueueView),
    "node": (Node, NodeView),
    "reservation": (Reservation, ReservationView),
}


class Filters(TypedDict, total=False):
    """A queue stands for those below it too. A job is `running` while any of its replicas has a process."""

    queues: Iterable[str]
    users: Iterable[str]
    state: LiveState | None


class _Snapshot(Cluster):
    warnings: list[str] = Field(default_factory=list)


class Client:
    """Every method raises `BadInputError` for what the cluster refuses, and `UnavailableError` for no answer.

    In place of a name, each takes the thing itself, or its view. In place of a list, each takes one item.
    """

    def __init__(self, connection: Connection, retry_s: float = 3) -> None:
        self._connection = connection
        self._retry_s = retry_s

    @classmethod
    @asynccontextmanager
    async def connect(cls, url: str | None = None, *, retry_s: float = 3) -> AsyncIterator[Self]:
        """Without a URL, finds the cluster as the command line does. Unanswered requests are repeated for `retry_s`."""
        async with transport.connected(url or home.nats_url()) as connection:
            yield cls(connection, retry_s)

    async def apply(self, cluster: Cluster, *, dry_run: bool = False, move_jobs_to: Iterable[str] = ()) -> Receipt:
        """Create or update shards, queues and reservations and submit jobs, all or nothing.

        Nodes come from agents, not from here, but a reservation may name one of these before it has joined. With
        `dry_run`, it only answers what it would do. A queue with live jobs can be given children only if one of its
        new leaves is in `move_jobs_to`, and takes them.
        """
        _require_cluster(cluster)
        sections = {"shards": cluster.shards, "queues": cluster.queues, "jobs": cluster.jobs}
        coverage = Coverage(cluster.nodes)
        planned = [coverage.nodes[it] for it in sorted(set[str]().union(*map(coverage.of, cluster.reservations)))]
        options = {"dry_run": dry_run, "planned_nodes": planned, "move_jobs_to": _names("queue", move_jobs_to)}
        command = build(Apply, key=_new_key(), reservations=cluster.reservations, **sections, **options)
        return await self._ask(subjects.APPLY, command)

    async def submit(self, jobs: Iterable[Job], *, replace: bool = False) -> Receipt:
        """With `replace`, a job may have the name of one that has ended, and is then the next run of that name."""
        return await self._ask(subjects.SUBMIT, build(Submit, key=_new_key(), jobs=_listed(jobs), replace=replace))

    async def submit_script(self, script: Script, *, dry_run: bool = False, replace: bool = False) -> ScriptJob:
        """Submit a batch script as `sbatch` would, and return its job.

        A name that is taken gets a suffix. With `replace` it does not, and the job takes the place of the ended one.
        """
        if not isinstance(script, Script):
            raise BadInputError(f"expected a Script (got {type(script).__name__}); make one with Script(text=...)")
        read = await self._ask(subjects.SCRIPT_JOB, script)

        def submit(job: Job) -> Awaitable[Receipt]:
            return self._ask(subjects.APPLY, build(Apply, key=_new_key(), jobs=[job], dry_run=dry_run, replace=replace))

        if replace:
            return ScriptJob(job=read.job, warnings=[*read.warnings, *(await submit(read.job)).warnings])
        return await submit_anew(read, submit, lambda name: self.jobs(name, fold=True))

    async def cancel(self, jobs: Iterable[str] = (), **filters: Unpack[Filters]) -> Receipt:
        """Here and in the next four, `jobs` may have patterns, and the filters choose among them or else among all."""
        return await self._ask(subjects.CANCEL, _selection(Cancel, jobs, filters))

    async def update(
        self,
        jobs: Iterable[str] = (),
        *,
        priority: int | None = None,
        time_limit: timedelta | str | None = None,
        queue: str | None = None,
        **filters: Unpack[Filters],
    ) -> Receipt:
        """A running job's queue cannot change, and only an admin or a lead may raise its time limit."""
        settings = {"priority": priority, "time_limit": time_limit, "queue": _name("queue", queue)}
        return await self._ask(subjects.UPDATE, _selection(Update, jobs, filters, **settings))

    async def pause(self, jobs: Iterable[str] = (), **filters: Unpack[Filters]) -> Receipt:
        """They start nothing until `resume`. What runs goes on."""
        return await self._ask(subjects.PAUSE, _selection(Selection, jobs, filters))

    async def resume(self, jobs: Iterable[str] = (), **filters: Unpack[Filters]) -> Receipt:
        return await self._ask(subjects.RESUME, _selection(Selection, jobs, filters))

    async def requeue(self, jobs: Iterable[str] = (), **filters: Unpack[Filters]) -> Receipt:
        """Stop running jobs, which then wait again. That uses up no retry."""
        return await self._ask(subjects.REQUEUE, _selection(Selection, jobs, filters))

    async def rerun(
        self,
        jobs: Iterable[str],
        *,
        all: bool = False,
        priority: int | None = None,
        time_limit: timedelta | str | None = None,
        queue: str | None = None,
    ) -> Receipt:
        """Run ended jobs again. Of an array, those that did not succeed, or with `all` every one that has ended."""
        settings = {"priority": priority, "time_limit": time_limit, "queue": _name("queue", queue)}
        return await self._ask(
            subjects.RERUN, build(Rerun, key=_new_key(), jobs=_names("job", jobs), all=all, **settings)
        )

    async def delete(
        self, *, jobs: Iterable[str] = (), queues: Iterable[str] = (), reservations: Iterable[str] = ()
    ) -> Receipt:
        """Delete finished or pending jobs, queues without unfinished jobs, and reservations. Their history stays."""
        names = {"jobs": _names("job", jobs), "queues": _names("queue", queues)}
        command = build(Delete, key=_new_key(), reservations=_names("reservation", reservations), **names)
        return await self._ask(subjects.DELETE, command)

    async def delete_nodes(self, nodes: Iterable[str], *, force: bool = False) -> Receipt:
        """Delete nodes whose agents have stopped. One that may still run jobs needs `force`, which requeues them."""
        return await self._ask(subjects.DELETE_NODES, build(DeleteNodes, nodes=_names("node", nodes), force=force))

    async def cordon(self, nodes: Iterable[str], reason: str | None = None) -> Receipt:
        """Give these nodes no new jobs. Those that run there continue."""
        return await self._ask(subjects.CORDON, build(Cordon, nodes=_names("node", nodes), reason=reason))

    async def uncordon(self, nodes: Iterable[str]) -> Receipt:
        return await self._ask(subjects.UNCORDON, build(Uncordon, nodes=_names("node", nodes)))

    async def drain(self, nodes: Iterable[str], reason: str | None = None) -> Receipt:
        """Cordon these nodes and evict their jobs. Returns once the jobs are told to stop, not once they have."""
        return await self._ask(subjects.DRAIN, build(Cordon, nodes=_names("node", nodes), reason=reason))

    async def jobs(
        self,
        names: Iterable[str] | None = None,
        *,
        queue: str | None = None,
        state: JobState | None = None,
        user: str | None = None,
        active: bool = False,
        fold: bool = False,
        limit: int | None = None,
    ) -> list[LiveJobView]:
        """Oldest first. `names` may have patterns. An array stands for its members, or with `fold` is one item."""
        filters = {"names": _names("job", names), "queue": _name("queue", queue), "state": state, "user": user}
        query = build(JobsQuery, **filters, active=active, fold=fold, limit=5000 if limit is None else min(limit, 5000))
        return await self._all_pages(subjects.JOBS, query, limit)

    async def job(self, name: str) -> LiveJobView:
        """An array is one job, whose `array` counts its members."""
        query = build(JobsQuery, names=[_name("job", name)], fold=True)
        if any(map(is_pattern, query.names or ())):
            raise BadInputError(f"expected the name of one job, and not the pattern {name!r}")
        if not (found := await self._all_pages(subjects.JOBS, query)):
            raise NotFoundError(f"unknown job {_name('job', name)!r}")
        return found[0]

    async def wait(self, name: str) -> LiveJobView:
        """Return the job, or the whole array, once it has ended."""
        while (job := await self.job(name)).ended_at is None:
            await asyncio.sleep(poll_interval_s(job))
        return job

    async def queues(self) -> list[QueueView]:
        return (await self._ask(subjects.QUEUES, Query())).items

    async def nodes(self) -> list[NodeView]:
        return (await self._ask(subjects.NODES, Query())).items

    async def reservations(self) -> list[ReservationView]:
        """Those that have not ended, in the order of their starts."""
        return (await self._ask(subjects.RESERVATIONS, Query())).items

    async def history(
        self,
        *,
        job: str | None = None,
        queue: str | None = None,
        node: str | None = None,
        current: bool = False,
        user: str | None = None,
        after: int = 0,
    ) -> list[AllocationView]:
        """Allocations, oldest first. `current` leaves out those of deleted jobs, and `after` those up to that id."""
        filters = {"job": _name("job", job), "queue": _name("queue", queue), "node": _name("node", node)}
        query = build(HistoryQuery, **filters, current=current, user=user, after=after, limit=5000)
        return await self._all_pages(subjects.HISTORY, query)

    async def actions(self, *, by: str | None = None, name: str | None = None) -> list[Action]:
        """Who did what, oldest first."""
        query = build(ActionsQuery, by=by, name=getattr(name, "name", name), all_effects=True)
        return await self._all_pages(subjects.ACTIONS, query)

    async def usage(
        self,
        by: UsageKey | Iterable[UsageKey] = "user",
        *,
        since: date | str | None = None,
        until: date | str | None = None,
        users: Iterable[str] = (),
        queues: Iterable[str] = (),
    ) -> Usage:
        """GPU and CPU hours from `since` up to `until`. A date, or a time without a zone, is in UTC."""
        filters = {"users": _listed(users), "queues": _names("queue", queues)}
        return await self._ask(subjects.USAGE, build(UsageQuery, by=_listed(by), since=since, until=until, **filters))

    async def snapshot(self, *, hide_env: bool = False, warn: Callable[[str], None] | None = None) -> Cluster:
        """`warn` is told of each way in which the file differs from the cluster, such as a backoff that it lacks."""
        subject = Subject(subjects.SNAPSHOT, SnapshotQuery, _Snapshot, subjects.SNAPSHOT.summary)
        taken = await self._ask(subject, SnapshotQuery(hide_env=hide_env, warnings=warn is not None, users=True))
        if warn:
            for warning in taken.warnings:
                warn(warning)
        return Cluster.model_construct(**{section: getattr(taken, section) for section in Cluster.model_fields})

    async def logs(
        self, allocation: AllocationView | str, stream: Stream = "stdout", offset: int = 0, *, tail: int | None = None
    ) -> LogsReply:
        """The next chunk of an allocation's output, from the agent of its node.

        A job of one replica stands for its latest allocation. `tail` skips ahead to the last so many lines.
        """
        allocation = await self._allocation_of(allocation)
        query = build(LogsQuery, allocation=allocation.id, stream=stream, offset=offset, tail=tail)
        return await self._ask(subjects.logs(allocation.node), query)

    async def exec(
        self, job: str, command: Iterable[str], *, replica: int | None = None, stdin: bytes | None = None
    ) -> Completed:
        """Run a command inside a running job, and return its exit code and all its output."""
        if not (command := list(command) if not isinstance(command, str) else command):
            raise BadInputError("nothing to run; give a command, such as ['nvidia-smi']")
        async with self.enter(job, command, replica=replica, stdin=stdin is not None) as process:
            return await process.communicate(stdin)

    @asynccontextmanager
    async def enter(
        self,
        job: str,
        command: Iterable[str] = (),
        *,
        replica: int | None = None,
        stdin: bool = False,
        tty: bool = False,
        size: tuple[int, int] | None = None,
        term: str | None = None,
    ) -> AsyncIterator[Process]:
        """Start a command inside a running job. If it still runs when the block ends, it gets SIGHUP.

        Without a command, this attaches to a job that has `stdin` or `tty`. `size` is in rows and columns.
        """
        terminal = {"tty": tty, "term": term, "size": size and dict(zip(("rows", "columns"), size, strict=False))}
        request = build(Enter, job=_name("job", job), replica=replica, command=command, stdin=stdin, **terminal)
        async with self._stream(request) as (channel, allocation):
            await channel.greet()
            yield Process(channel, allocation)

    @asynccontextmanager
    async def forward(
        self,
        job: str,
        port: str,
        local: int = 0,
        *,
        replica: int | None = None,
        warn: Callable[[str], None] | None = None,
    ) -> AsyncIterator[int]:
        """Reach one of a running job's `ports` on 127.0.0.1. Yields the local port, by default a free one.

        `warn` is told why a connection was dropped.
        """
        request = build(Enter, job=_name("job", job), replica=replica, port=port)
        async with self._stream(request):  # So a refusal comes now, and not with the first connection.
            pass
        async with forwarding.listening(local, lambda: self._stream(request), warn or (lambda _: None)) as number:
            yield number

    async def output_files(self, allocations: Iterable[AllocationView]) -> list[OutputFiles]:
        """Where these allocations' output is written, for those whose job names a file. A job is taken as in `logs`."""
        ids = [(await self._allocation_of(cast(AllocationView, it))).id for it in _listed(allocations)]
        files: list[OutputFiles] = []
        for at in range(0, len(ids), MAX_OUTPUT_LOOKUPS):
            query = OutputFilesQuery(allocations=ids[at : at + MAX_OUTPUT_LOOKUPS])
            files += (await self._ask(subjects.OUTPUT_FILES, query)).items
        return files

    async def events(
        self, *, job: str | None = None, queue: str | None = None, follow: bool = False
    ) -> AsyncGenerator[JobEvent, None]:
        """The stored events, oldest first, and with `follow` those to come."""
        query = build(EventsQuery, job=_name("job", job), queue=_name("queue", queue))
        is_issued = isinstance(self._connection, NatsConnection) and self._connection.caller is not OWNER
        async with aclosing((self._polled_events if is_issued else self._streamed_events)(query, follow)) as events:
            async for event in events:
                yield event

    @property
    def is_refused(self) -> bool:
        """Whether NATS no longer accepts this connection, so that trying again is pointless."""
        return isinstance(self._connection, NatsConnection) and self._connection.refused_because is not None

    @asynccontextmanager
    async def _stream(self, request: Enter) -> AsyncIterator[tuple[Channel, int]]:
        way = await self._ask(subjects.ENTER, request)
        async with Channel.open(self._connection, way.send_to, way.receive_from, f"the agent of {way.node}") as channel:
            yield channel, way.allocation

    async def _allocation_of(self, given: AllocationView | str) -> AllocationView:
        if isinstance(given, AllocationView):
            return given
        job = await self.job(given)
        if job.replicas > 1:
            raise BadInputError(
                f"job {job.name!r} has {job.replicas} replicas, each with its own output; "
                f"pass one of the allocations from history(job={job.name!r})"
            )
        attempts = await self.history(job=job.name, current=True)
        if launched := [it for it in attempts if it.state != "reserved" and it.outcome != "released"]:
            return launched[-1]
        raise NotFoundError(f"job {job.name!r} has no output, because it has not run")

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
        subject = subjects.events(names.queue, names.job)
        stored = streams.stored_messages(self._connection, subjects.EVENTS_STREAM, subject, follow=follow)
        try:
            async with aclosing(stored) as messages:
                async for message in messages:
                    with suppress(ValidationError):  # Skip anything else that was published to the stream.
                        yield JobEvent.model_validate_json(message.data)
        except nats.errors.Error as error:
            raise UnavailableError(f"no connection to the stream of events ({error})") from None

    async def _ask(self, subject: Subject[In, Reply], message: In) -> Reply:
        body = message.to_json().encode()
        answer = await transport.request(self._connection, subject, body, timeout_s=_TIMEOUT_S, retry_s=self._retry_s)
        return subject.reply.model_validate_json(answer)

    async def _all_pages(self, subject: Subject[Paged, Page[T]], query: Paged, most: int | None = None) -> list[T]:
        items: list[T] = []
        while True:
            page = await self._ask(subject, query)
            items += page.items
            if page.next is None or (most and len(items) >= most):
                return items[:most]
            query = query.model_copy(update={"after": page.next})


def _selection(kind: type[Selects], jobs: Iterable[str], filters: Filters, **more: object) -> Selects:
    given = {"queues": _names("queue", filters.get("queues", ())), "users": _listed(filters.get("users", ()))}
    return build(kind, key=_new_key(), jobs=_names("job", jobs), **(dict(filters) | given), **more)


def _require_cluster(given: object) -> None:
    if not isinstance(given, Cluster):
        raise BadInputError(
            f"expected a Cluster (got {type(given).__name__}); "
            "make one with Cluster(queues=[...], jobs=[...]), or read a file with clusterfile.load"
        )


def _listed(given: object) -> list[object]:
    """Text, mappings and models are iterable too, but each is one item."""
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | BaseModel):
        return list(given)
    return [given]


def _names(kind: str, given: object) -> list[object] | None:
    return None if given is None else [_name(kind, each) for each in _listed(given)]


def _name(kind: str, given: object) -> object:
    """Text and other plain values are left for the message's model to check."""
    if isinstance(given, _NAMED[kind]) or (isinstance(given, Result) and given.kind == kind):
        return given.name
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        raise BadInputError(f"expected one {kind}, or its name (got {type(given).__name__})")
    return given


def _new_key() -> str:
    """An idempotency key, which makes a command safe to send again."""
    return secrets.token_hex(12)
