"""A sender for each webhook, and the upkeep of their stream."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

import nats
from nats.aio.client import Client
from nats.js.errors import NotFoundError

from apportion.errors import UnavailableError
from apportion.wire.transport import cancellable
from apportion_ledger.commit_loop import CommitLoop
from apportion_ledger.machine.batch import Batch
from apportion_ledger.machine.webhook_routes import WebhookRoutes, subject_of
from apportion_ledger.webhooks.sender import Sender
from apportion_protocol import internal
from apportion_protocol.checkup_messages import WebhookState
from apportion_runtime.telemetry.metrics import Point
from apportion_runtime.waiting import wait_at_most

_COUNT_EVERY_S = 2
_SWEEP_EVERY_S = 600  # Without webhooks. The outbox may still bring events for one that has been removed.


class Dispatcher:
    def __init__(self, connection: Client, commit_loop: CommitLoop, routes: WebhookRoutes) -> None:
        self._connection, self._jetstream = connection, connection.jetstream()
        self._commit_loop, self._routes = commit_loop, routes
        self._wanted, self._changed = routes.by_id, asyncio.Event()
        self._senders: dict[int, tuple[Sender, asyncio.Task[NoReturn]]] = {}
        self._removed: list[Sender] = []
        self._is_sweep_due = asyncio.Event()

    def committed(self, batch: Batch, _: float) -> None:
        if batch.queues and self._routes.by_id != self._wanted:
            self._wanted = self._routes.by_id
            self._changed.set()

    def states(self) -> list[WebhookState]:
        return [sender.state() for sender, _ in self._senders.values()]

    def points(self) -> Iterator[Point]:
        for sender, _ in self._senders.values():
            state, labels = sender.state(), {"queue": sender.route.queue}
            yield Point("webhook_waiting_events", state.waiting, labels)
            yield Point("webhook_delay", state.behind_s, labels)
            yield Point("webhook_deliveries", sender.delivered, labels)
            yield Point("webhook_failures", sender.failures, labels)

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_sweeping())
            while True:
                self._changed.clear()
                self._adjust_senders(tasks)
                await self._changed.wait()

    def _adjust_senders(self, tasks: asyncio.TaskGroup) -> None:
        for gone in self._senders.keys() - self._wanted.keys():
            sender, task = self._senders.pop(gone)
            task.cancel()
            self._removed.append(sender)
        for webhook_id, route in self._wanted.items():
            if webhook_id in self._senders:
                self._senders[webhook_id][0].change(route)
            else:
                sender = Sender(self._connection, webhook_id, route)
                self._senders[webhook_id] = sender, tasks.create_task(sender.run())
        self._is_sweep_due.set()

    async def _keep_sweeping(self) -> NoReturn:
        while True:
            self._is_sweep_due.clear()
            with suppress(nats.errors.Error, UnavailableError):  # The senders report what is wrong with JetStream.
                await self._sweep()
            await wait_at_most(self._is_sweep_due, _COUNT_EVERY_S if self._senders or self._removed else _SWEEP_EVERY_S)

    async def _sweep(self) -> None:
        """Count each webhook's events, and drop those of webhooks that no longer exist."""
        while self._removed:
            await self._removed[0].delete_consumer()
            del self._removed[0]
        counts = {}
        with suppress(NotFoundError), cancellable():
            stream = await self._jetstream.stream_info(internal.WEBHOOKS_STREAM, internal.ALL_WEBHOOK_EVENTS)
            counts = dict(stream.state.subjects or {})
        for sender, _ in self._senders.values():
            sender.waiting = counts.pop(sender.subject, 0)
        if counts:
            # This read confirms that this ledger still leads, and sees every webhook that can have events by now.
            ids = await self._commit_loop.read(lambda: list(self._routes.by_id))
            for subject in counts.keys() - set(map(subject_of, ids)):
                with cancellable():
                    await self._jetstream.purge_stream(internal.WEBHOOKS_STREAM, subject=subject)
