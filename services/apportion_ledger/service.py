"""The ledger as a service: become the leader, start the core on Postgres, and add queries, events and accounting."""

import asyncio
from contextlib import aclosing
from functools import partial
from importlib.resources import files

from apportion import subjects
from apportion_ledger.accounting.gauges import Gauges
from apportion_ledger.accounting.queue_history import QueueHistory
from apportion_ledger.accounting.usage import Accounts
from apportion_ledger.api.entrance import Doorkeeper
from apportion_ledger.api.inbox import Inbox
from apportion_ledger.api.queries import Queries
from apportion_ledger.api.relay import Relay
from apportion_ledger.api.scripts import job_of_script
from apportion_ledger.api.snapshots import Snapshots
from apportion_ledger.core import Core, Options
from apportion_ledger.events.outbox import Outbox
from apportion_ledger.events.streams import ensure_streams
from apportion_ledger.machine.commands import MAX_JOBS
from apportion_ledger.reads.slices import Slicer
from apportion_ledger.reads.tables import TableReader
from apportion_ledger.storage.postgres import PostgresStore
from apportion_ledger.storage.retention import keep_deleting_history
from apportion_ledger.webhooks.dispatcher import Dispatcher
from apportion_protocol import internal
from apportion_runtime import database
from apportion_runtime.bus import Bus
from apportion_runtime.clock import SYSTEM_CLOCK, Clock
from apportion_runtime.database import Connection
from apportion_runtime.settings import LedgerSettings
from apportion_runtime.telemetry import metrics


async def serve(bus: Bus, *, max_jobs: int | None = None, clock: Clock = SYSTEM_CLOCK) -> None:
    settings = LedgerSettings.read()
    async with (
        database.lead("ledger", files("apportion_ledger") / "migrations", bus.is_connected) as leader_connection,
        database.connect("ledger") as history_connection,
    ):
        await ensure_streams(bus.connection.jetstream())
        options = Options(max_jobs=max_jobs or settings.max_jobs or MAX_JOBS)
        core = await Core.start(bus, PostgresStore(leader_connection), clock, options)
        async with aclosing(TableReader(core.ledger.epoch)) as tables:
            await _serve_queries(bus, core, tables, clock)
            await _run(bus, core, history_connection, settings, clock)


async def _serve_queries(bus: Bus, core: Core, tables: TableReader, clock: Clock) -> None:
    slicer = Slicer(core.commit_loop.has_writes)
    queries = Queries(tables, core.query_reader, slicer, clock)
    snapshots = Snapshots(core.ledger.commands, tables, core.bulk_reader, slicer, clock)
    relay = Relay(bus, core.commit_loop, core.ledger.catalog, tables)
    await bus.serve_as(subjects.JOBS, queries.jobs)
    await bus.serve(subjects.HISTORY, queries.history)
    await bus.serve(subjects.QUEUES, queries.queues)
    await bus.serve(subjects.NODES, queries.nodes)
    await bus.serve(subjects.RESERVATIONS, queries.reservations)
    await bus.serve(subjects.ACTIONS, queries.actions)
    await bus.serve(subjects.USAGE, Accounts(tables, slicer, clock).usage)
    await bus.serve(internal.ATTEMPTS, queries.measured_attempts)
    await bus.serve_as(subjects.SNAPSHOT, snapshots.take)
    doorkeeper = Doorkeeper(bus, core.commit_loop, core.ledger, tables, queries.jobs, clock)
    await bus.serve_as(subjects.ENTER, doorkeeper.enter)
    await bus.serve_as(subjects.OUTPUT_FILES, relay.output_files)
    await bus.serve_as(subjects.SCRIPT_JOB, partial(job_of_script, core.query_reader))
    await bus.serve(subjects.EVENTS, relay.events)
    await bus.serve_as(subjects.logs("*"), relay.logs, plain=False)


async def _run(bus: Bus, core: Core, history_connection: Connection, settings: LedgerSettings, clock: Clock) -> None:
    history = QueueHistory(core, history_connection, clock)
    await bus.serve(internal.EVICTIONS, history.evictions)
    await bus.serve(internal.WINDOW, history.window)
    await bus.serve(internal.LEDGER_CHECKUP, core.endpoints.checkups.answer)
    outbox, gauges = Outbox(bus.connection), Gauges(core, clock)
    webhooks = Dispatcher(bus.connection, core.commit_loop, core.ledger.builder.webhooks)
    core.endpoints.checkups.webhooks = webhooks.states
    core.commit_loop.listeners += [lambda batch, _: outbox.stored(batch.events), gauges.committed, webhooks.committed]
    inbox = Inbox(bus.connection, core.endpoints, core.commit_loop, core.ledger.builder)
    with metrics.reporting(
        lambda: [metrics.leading("ledger", bus.is_connected()), *gauges.points(), *webhooks.points()]
    ):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(core.run())
            tasks.create_task(outbox.run())
            tasks.create_task(inbox.run())
            tasks.create_task(webhooks.run())
            tasks.create_task(gauges.run())
            tasks.create_task(history.run(settings.samples_s))
            tasks.create_task(keep_deleting_history(settings.history_s, clock))
            await bus.announce_ready("ledger")
