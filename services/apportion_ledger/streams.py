"""The two JetStream streams. They are made if they are missing, so an admin's own settings for them stay."""

from nats.js import JetStreamContext, errors
from nats.js.api import DiscardPolicy, RetentionPolicy, StreamConfig

from apportion import subjects
from apportion.errors import ApportionError, UnavailableError
from apportion.transport import cancellable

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


async def ensure_streams(jetstream: JetStreamContext) -> None:
    for config in _STREAMS:
        try:
            with cancellable():
                try:
                    await jetstream.stream_info(str(config.name))
                except errors.NotFoundError:
                    await jetstream.add_stream(config)
        except errors.ServiceUnavailableError:
            raise UnavailableError("NATS has no JetStream to offer; start nats-server with --jetstream") from None
        except errors.APIError as error:
            raise ApportionError(f"NATS refuses the stream {config.name}: {error.description}") from None
