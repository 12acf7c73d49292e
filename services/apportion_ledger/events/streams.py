"""The two JetStream streams. They are made if they are missing, and keep each setting that no variable names."""

import os
from math import inf

from nats.js import JetStreamContext, errors
from nats.js.api import DiscardPolicy, RetentionPolicy, StreamConfig

from apportion import subjects
from apportion.errors import ApportionError, BadInputError, UnavailableError
from apportion.wire.transport import cancellable
from apportion_runtime.retention import Retention

REPLICAS = "APPORTION_STREAM_REPLICAS"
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


def replicas() -> int | None:
    """On how many servers of a NATS cluster each stream is kept, if the admin says. Raises BadInputError."""
    text = os.environ.get(REPLICAS, "").strip()
    if text not in ("", "1", "2", "3", "4", "5"):
        raise BadInputError(f"{REPLICAS}: expected a number from 1 to 5, not {text!r:.100}")
    return int(text) if text else None


async def ensure_streams(jetstream: JetStreamContext) -> None:
    kept = Retention.read()
    for config in _STREAMS:
        try:
            with cancellable():
                try:
                    present = (await jetstream.stream_info(str(config.name))).config
                except errors.NotFoundError:
                    await jetstream.add_stream(_limited(config, kept))
                else:
                    if (wanted := _limited(present, kept)) != present:
                        await jetstream.update_stream(wanted)
        except errors.ServiceUnavailableError:
            raise UnavailableError("NATS has no JetStream to offer; start nats-server with --jetstream") from None
        except errors.APIError as error:
            if error.err_code == _OFFLINE:  # It is there, on servers that are away. Jobs are placed without it.
                continue
            raise ApportionError(f"NATS refuses the stream {config.name}: {error.description}") from None


def _limited(config: StreamConfig, kept: Retention) -> StreamConfig:
    """The inbox holds jobs that are not committed yet, so nothing is ever taken from it."""
    config = config.evolve(num_replicas=replicas() or config.num_replicas)
    if config.name != subjects.EVENTS_STREAM:
        return config
    if kept.events_s is not None:  # NATS refuses to look for duplicates further back than it keeps messages.
        window_s = min(config.duplicate_window, kept.events_s)
        config = config.evolve(max_age=0 if kept.events_s == inf else kept.events_s, duplicate_window=window_s)
    if kept.event_count is not None:
        config = config.evolve(max_msgs=-1 if kept.event_count == inf else int(kept.event_count))
    return config
