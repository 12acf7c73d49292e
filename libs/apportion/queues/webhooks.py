"""Checking a queue's webhook, and keeping it out of a snapshot."""

from collections.abc import Mapping
from typing import get_args

from apportion.cluster import Queue, Webhook
from apportion.errors import BadInputError, did_you_mean
from apportion.events import EventKind
from apportion.model import HIDDEN

KINDS: tuple[EventKind, ...] = get_args(EventKind)


def require_known_events(queue: Queue) -> None:
    """`Webhook` cannot check this itself, since the events are declared in terms of the cluster file's models."""
    for kind in queue.webhook.events if queue.webhook else ():
        if kind not in KINDS:
            hint = did_you_mean(kind, KINDS) or f"; the types are {', '.join(KINDS)}"
            raise BadInputError(f"queue {queue.name!r}: webhook.events has an unknown type of event{hint}")


def hidden(queue: Queue) -> Queue:
    if not (webhook := queue.webhook):
        return queue
    return _with(queue, webhook, url=HIDDEN, secret=webhook.secret and HIDDEN)


def filled_in(queue: Queue, stored: Mapping[str, Queue]) -> Queue:
    """Put the stored values back for the hidden ones. Raises BadInputError if there are none."""
    if not (webhook := queue.webhook):
        return queue
    before = stored[queue.name].webhook if queue.name in stored else None
    values = {field: getattr(before, field, None) for field, value in webhook if value == HIDDEN}
    if None in values.values():
        raise BadInputError(
            f"queue {queue.name!r} is from a snapshot that hides its webhook; fill that in, or take the snapshot "
            "with --show-env"
        )
    return _with(queue, webhook, **values)


def _with(queue: Queue, webhook: Webhook, **values: object) -> Queue:
    return queue.model_copy(update={"webhook": webhook.model_copy(update=values)})
