"""The ledger's shell: lead the schema, load it, and serve."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from typing import TypeVar

from apportion import subjects
from apportion.subjects import Subject
from apportion_ledger.accounting.queue_history import Chronicle
from apportion_ledger.api.endpoints import Desk
from apportion_ledger.api.inbox import Inbox
from apportion_ledger.api.queries import Queries
from apportion_ledger.api.relay import Relay
from apportion_ledger.events.outbox import Outbox
from apportion_ledger.events.replication_log import Feed
from apportion_ledger.events.streams import ensure_streams
from apportion_ledger.machine.commands import MOST_JOBS
from apportion_ledger.sequencer import Sequencer
from apportion_ledger.storage.store import Store
from apportion_protocol import internal
from apportion_runtime import collector, database
from apportion_runtime.bus import Bus
from apportion_runtime.service import now_ms
from apportion_runtime.telemetry import metrics

T = TypeVar("T")
R = TypeVar("R")


async def serve(bus: Bus, *, most_jobs: int = MOST_JOBS) -> None:
    async with (
        database.lead("ledger", files("apportion_ledger") / "migrations", bus.is_connected) as connection,
        database.connect("ledger") as second_connection,
    ):
        jetstream, store, outbox = bus.connection.jetstream(), Store(connection), Outbox(bus.connection)
        await ensure_streams(jetstream)
        with collector.paused():
            ledger = await store.load(now_ms())
        ledger.commands.most_jobs = most_jobs
        feed = Feed(ledger)
        sequencer = Sequencer(bus, store, ledger, feed, outbox)
        desk, queries = Desk(sequencer, ledger, feed, connection), Queries(ledger, feed, connection)
        relay = Relay(bus, sequencer, ledger.catalog, connection)
        chronicle = Chronicle(ledger, feed, second_connection)

        async def serve_query(subject: Subject[T, R], look: Callable[[T], Awaitable[R]]) -> None:
            await bus.serve(subject, lambda query: sequencer.read(partial(look, query)))

        await bus.serve_as(subjects.APPLY.undecoded(), partial(desk.apply, subjects.APPLY.body))
        await bus.serve_as(subjects.SUBMIT.undecoded(), partial(desk.apply, subjects.SUBMIT.body))
        await bus.serve_as(subjects.CANCEL, desk.cancel)
        await bus.serve_as(subjects.DELETE, desk.delete)
        await serve_query(subjects.JOBS, queries.jobs)
        await serve_query(subjects.HISTORY, queries.history)
        await serve_query(subjects.QUEUES, queries.queues)
        await serve_query(subjects.NODES, queries.nodes)
        await serve_query(subjects.ACTIONS, queries.actions)
        await bus.serve_as(subjects.SNAPSHOT, lambda *it: sequencer.read(partial(queries.snapshot, *it)))
        await bus.serve(subjects.EVENTS, relay.events)
        await bus.serve_as(subjects.logs("*"), relay.logs, plain=False)
        await bus.serve_as(internal.CLAIM, desk.claim)
        await bus.serve(internal.NODE_FACTS, desk.node_facts)
        await bus.serve_as(internal.SYNC, desk.sync)
        await bus.serve_as(internal.PROPOSE, desk.propose)
        await bus.serve(internal.FETCH, desk.fetch)
        await bus.serve(internal.ASK_HEADS, desk.heads)
        await bus.serve(internal.EVICTIONS, chronicle.evictions)
        await bus.serve(internal.WINDOW, chronicle.window)
        with metrics.reporting(lambda: [metrics.leading("ledger", bus.is_connected()), *sequencer.gauges.look()]):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(chronicle.run())
                tasks.create_task(sequencer.run())
                tasks.create_task(outbox.run())
                tasks.create_task(Inbox(jetstream, desk, sequencer, ledger.journal).run())
                await bus.announce_ready("ledger")
