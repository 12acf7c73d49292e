"""One webhook's events, from the stream to its receiver: one at a time, each until it is accepted."""

import asyncio
import logging
import random
import time
from contextlib import suppress
from typing import NoReturn

import nats
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import ConsumerConfig, Header
from nats.js.errors import NotFoundError

from apportion.errors import ApportionError
from apportion.wire.streams import Puller
from apportion.wire.transport import cancellable
from apportion_ledger.events.streams import ensure_streams
from apportion_ledger.machine.webhook_routes import Route, subject_of
from apportion_ledger.webhooks.posting import Failure, Poster
from apportion_protocol import internal
from apportion_protocol.checkup_messages import WebhookState
from apportion_runtime.waiting import wait_at_most

_log = logging.getLogger(__name__)
FIRST_RETRY_S, MAX_RETRY_S, MAX_RETRY_AFTER_S = 0.5, 60, 600
_WAIT_S, _JETSTREAM_RETRY_S = 3, 1
_READ_AGAIN_S = 3600  # An event that fails is then looked up again, since it may have expired.
_UNUSED_CONSUMER_KEPT_S = 2 * _READ_AGAIN_S
_NEVER_S = 365 * 86_400


class Sender:
    """JetStream's own redelivery would change the order. So after any doubt the consumer is replaced by a new one."""

    def __init__(self, connection: Client, webhook_id: int, route: Route) -> None:
        self._connection, self._jetstream = connection, connection.jetstream()
        self._consumer, self.subject = f"webhook-{webhook_id}", subject_of(webhook_id)
        self.route, self._poster, self._changed = route, Poster(route.webhook), asyncio.Event()
        self.delivered = self.failures = self.waiting = 0
        self._oldest_s: float | None = None
        self._failure: Failure | None = None
        self._backoff_s = FIRST_RETRY_S

    def change(self, route: Route) -> None:
        """If an event waits for its next try, that comes at once."""
        if route != self.route:
            self.route = route
            self._changed.set()

    def state(self) -> WebhookState:
        behind_s = 0 if self._oldest_s is None else max(time.time() - self._oldest_s, 0)
        cause, is_refusal, _ = self._failure or (None, False, 0)
        return WebhookState(
            self.route.queue, max(self.waiting, self._oldest_s is not None), behind_s, cause, is_refusal
        )

    async def run(self) -> NoReturn:
        try:
            while True:
                try:
                    await self._consume()
                except (nats.errors.Error, ApportionError) as error:
                    self._note(Failure(f"the ledger cannot read its events from JetStream ({error})"))
                    await asyncio.sleep(_JETSTREAM_RETRY_S)
        finally:
            await self._poster.aclose()

    async def delete_consumer(self) -> None:
        with suppress(NotFoundError), cancellable():
            await self._jetstream.delete_consumer(internal.WEBHOOKS_STREAM, self._consumer)

    async def _consume(self) -> None:
        """Returns when a message was lost on its way here, or has failed for long."""
        await self._replace_consumer()
        received = confirmed = 0
        async with Puller.open(self._connection, internal.WEBHOOKS_STREAM, self._consumer) as puller:
            while True:
                messages = await puller.pull(_WAIT_S)
                for message in messages:
                    received += 1
                    if message.metadata.sequence.consumer != received or not await self._deliver(message):
                        return
                self._oldest_s = None
                if not messages:
                    self._note(None)
                    if confirmed != received and await self._has_unacknowledged():  # The last leaves no gap to notice.
                        return
                    confirmed = received

    async def _replace_consumer(self) -> None:
        await ensure_streams(self._jetstream, for_webhooks=True)
        await self.delete_consumer()
        config = ConsumerConfig(
            durable_name=self._consumer,
            filter_subject=self.subject,
            ack_wait=_NEVER_S,
            max_ack_pending=-1,
            inactive_threshold=_UNUSED_CONSUMER_KEPT_S,
        )
        with cancellable():
            await self._jetstream.add_consumer(internal.WEBHOOKS_STREAM, config)

    async def _has_unacknowledged(self) -> bool:
        with cancellable():
            return bool((await self._jetstream.consumer_info(internal.WEBHOOKS_STREAM, self._consumer)).num_ack_pending)

    async def _deliver(self, message: Msg) -> bool:
        event_id = (message.headers or {}).get(Header.MSG_ID, "").partition(".")[0]
        self._oldest_s, until_s = message.metadata.timestamp.timestamp(), time.monotonic() + _READ_AGAIN_S
        while failure := await self._post(event_id, message.data):
            self.failures += 1
            self._note(failure)
            pause_s = max(self._backoff_s * random.uniform(0.8, 1), min(failure.retry_after_s, MAX_RETRY_AFTER_S))
            self._backoff_s = min(2 * self._backoff_s, MAX_RETRY_S)
            await wait_at_most(self._changed, pause_s)
            if time.monotonic() > until_s:
                return False
        self.delivered, self.waiting, self._backoff_s = self.delivered + 1, max(self.waiting - 1, 0), FIRST_RETRY_S
        self._note(None)
        with cancellable():
            await message.ack()
        return True

    async def _post(self, event_id: str, body: bytes) -> Failure | None:
        while self._changed.is_set():
            self._changed.clear()
            await self._poster.aclose()
            self._poster, self._backoff_s = Poster(self.route.webhook), FIRST_RETRY_S
        return await self._poster.post(event_id, body)

    def _note(self, failure: Failure | None) -> None:
        if failure and (not self._failure or failure.cause != self._failure.cause):
            _log.warning("events wait for the webhook of queue %s: %s", self.route.queue, failure.cause)
        elif self._failure and not failure:
            _log.info("events no longer wait for the webhook of queue %s", self.route.queue)
        self._failure = failure
