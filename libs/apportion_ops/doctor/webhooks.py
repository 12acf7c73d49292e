"""Checking that the queues' webhooks get their events."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from apportion.durations import write_duration
from apportion.words import counted
from apportion_protocol.checkup_messages import WebhookState
from apportion_protocol.internal import WEBHOOK_EVENTS_KEPT_DAYS
from apportion_runtime.checkup.findings import Check, Finding, listed

WEBHOOKS = Check("webhooks")
_BEHIND_FROM_S = 60
_FAILING_FROM_S = 600
_KEPT = f"Its events are kept for {WEBHOOK_EVENTS_KEPT_DAYS} days; removing the webhook drops them"


def findings(states: Sequence[WebhookState]) -> Iterator[Finding]:
    """Nothing for a cluster without webhooks."""
    if well := [it.queue for it in states if not it.cause and it.behind_s < _BEHIND_FROM_S]:
        yield WEBHOOKS.ok(f"{counted(len(well), 'queue')} with one that keeps up: {listed(well)}")
    for it in states:
        behind = write_duration(timedelta(seconds=round(it.behind_s)))
        found = f"that of queue {it.queue} is {counted(it.waiting, 'event')} and {behind} behind"
        if it.cause:
            say = WEBHOOKS.problem if it.is_refusal or it.behind_s >= _FAILING_FROM_S else WEBHOOKS.warning
            yield say(f"{found}: {it.cause}", f"mend that, or apply the queue with another webhook URL. {_KEPT}")
        elif it.behind_s >= _BEHIND_FROM_S:
            advice = (
                "have the receiver answer before it does its work, or list fewer types under the webhook's `events`"
            )
            yield WEBHOOKS.warning(f"{found}: it takes them more slowly than they came", advice)
