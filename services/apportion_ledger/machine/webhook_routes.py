"""The queues' webhooks, and the subjects on which each gets a copy of an event.

An event is routed in the batch that commits it, so it goes to exactly the webhooks that were above its queue then.
Each webhook has an id, which is stored with its queue. A new URL keeps the id, and with it the events that wait.
A webhook that is removed and set again has a new one.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from apportion.cluster import Queue, Webhook
from apportion.events import EventKind
from apportion.queues import tree
from apportion_protocol import internal

_ID = "webhookId"


def subject_of(webhook_id: int) -> str:
    return str(internal.webhook_events(str(webhook_id)))


class Route(NamedTuple):
    queue: str
    webhook: Webhook


class WebhookRoutes:
    def __init__(self) -> None:
        self.by_id: dict[int, Route] = {}
        self._ids: dict[str, int] = {}
        self._queues: Mapping[str, Queue] = {}
        self._found: dict[tuple[str, EventKind], list[tuple[str, int]]] = {}

    def restored(self, spec: msgspec.Raw) -> Queue:
        """The queue that `stored` has written."""
        fields = msgspec.json.decode(spec)
        if _ID in fields:
            self._ids[fields["name"]] = fields.pop(_ID)
            return Queue.model_validate(fields)
        return Queue.model_validate_json(bytes(spec))

    def stored(self, queue: Queue, new_ids: Iterator[int]) -> msgspec.Raw:
        """The spec for the queue's row."""
        if not queue.webhook:
            return msgspec.Raw(queue.to_json())
        if queue.name not in self._ids:
            self._ids[queue.name] = next(new_ids)
        return msgspec.Raw(f'{queue.to_json().removesuffix("}")},"{_ID}":{self._ids[queue.name]}}}')

    def switch_to(self, queues: Mapping[str, Queue]) -> None:
        self.by_id = {self._ids[name]: Route(name, it.webhook) for name, it in queues.items() if it.webhook}
        self._ids = {route.queue: webhook_id for webhook_id, route in self.by_id.items()}
        self._queues, self._found = queues, {}

    def of(self, queue: str, kind: EventKind) -> list[tuple[str, int]]:
        """The subject and the id of each webhook that wants such an event."""
        if not self.by_id or queue not in self._queues:
            return []
        if (queue, kind) not in self._found:
            ids = (self._ids[name] for name in tree.lineage(self._queues, queue) if name in self._ids)
            wanting = (it for it in ids if kind in (self.by_id[it].webhook.events or (kind,)))
            self._found[queue, kind] = [(subject_of(it), it) for it in wanting]
        return self._found[queue, kind]
