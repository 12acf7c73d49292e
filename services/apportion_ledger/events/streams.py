"""The JetStream streams. They are created if missing, and keep every setting that no variable overrides."""

from math import inf

from nats.js import JetStreamContext, errors
from nats.js.api import DiscardPolicy, RetentionPolicy, StreamConfig

from apportion import subjects
from apportion.errors import ApportionError, UnavailableError
from apportion.wire.transport import cancellable
from apportion_protocol import internal
from apportion_runtime.settings import LedgerSettings

_OFFLINE = 10118
_STREAMS = (
    StreamConfig(subjects.EVENTS_STREAM, subjects=[subjects.ALL_EVENTS], max_age=30 * 86_400, max_msgs=5_000_000),
    StreamConfig(
        subjects.INBOX_STREAM,
        subjects=[subjects.INBOX],
        retention=RetentionPolicy.WORK_QUEUE,
        max_msgs=1_000_000,
        discard=DiscardPolicy.NEW,
    ),
)
_WEBHOOKS = StreamConfig(
    internal.WEBHOOKS_STREAM,
    subjects=[internal.ALL_WEBHOOK_EVENTS],
    retention=RetentionPolicy.WORK_QUEUE,
    max_age=internal.WEBHOOK_EVENTS_KEPT_DAYS * 86_400,
    max_msgs_per_subject=5_000_000,
)


async def ensure_streams(jetstream: JetStreamContext, *, for_webhooks: bool = False) -> None:
    """The stream for webhooks is made only once it is needed, since NATS's users of an earlier release forbid it."""
    settings = LedgerSettings.read()
    for config in (*_STREAMS, _WEBHOOKS) if for_webhooks else _STREAMS:
        try:
            with cancellable():
                try:
                    present = (await jetstream.stream_info(str(config.name))).config
                except errors.NotFoundError:
                    await jetstream.add_stream(_with_settings(config, settings))
                else:
                    if (wanted := _with_settings(present, settings)) != present:
                        await jetstream.update_stream(wanted)
        except errors.ServiceUnavailableError:
            raise UnavailableError("JetStream is not enabled in NATS; start nats-server with --jetstream") from None
        except errors.APIError as error:
            if error.err_code == _OFFLINE:  # It exists, but its servers are down. Jobs can be placed without it.
                continue
            raise ApportionError(f"NATS refuses the stream {config.name}: {error.description}") from None


def _with_settings(config: StreamConfig, settings: LedgerSettings) -> StreamConfig:
    """The inbox and the webhooks' stream hold what is still to be done, so retention is not theirs to shorten."""
    config = config.evolve(num_replicas=settings.stream_replicas or config.num_replicas)
    if config.name != subjects.EVENTS_STREAM:
        return config
    if settings.events_s is not None:  # NATS refuses to look for duplicates further back than it keeps messages.
        window_s = min(config.duplicate_window, settings.events_s)
        config = config.evolve(max_age=0 if settings.events_s == inf else settings.events_s, duplicate_window=window_s)
    if settings.event_count is not None:
        config = config.evolve(max_msgs=-1 if settings.event_count == inf else int(settings.event_count))
    return config
