"""Encoding and decoding messages. This is separate from the bus, so that the command line need not load FastStream."""

from typing import TypeVar

import msgspec
from pydantic import BaseModel, ValidationError

from apportion.errors import BadInputError
from apportion.model import describe

T = TypeVar("T")

OFF_THE_LOOP_BYTES = 64 << 10  # A larger body is decoded in a thread, so that the event loop keeps running.
_MAX_PARSED_BYTES = 32 << 20  # A parser keeps the GIL, so a longer parse could stall a leader's heartbeat thread.


def decode(kind: type[T], body: bytes) -> T:
    """A pydantic model from JSON, or a msgspec struct from MessagePack; `bytes` takes any. Raises BadInputError."""
    try:
        if issubclass(kind, bytes):
            return kind(body)
        if issubclass(kind, BaseModel):
            return kind.model_validate_json(body or b"{}")
        return msgspec.msgpack.decode(body, type=kind)
    except ValidationError as error:
        raise BadInputError(describe(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInputError(f"malformed message: {error}") from None


def require_parsable(body: bytes) -> bytes:
    if len(body) > _MAX_PARSED_BYTES:
        raise BadInputError(f"one job, or a request without its jobs, is more than {_MAX_PARSED_BYTES >> 20} MiB")
    return body


def encode(message: object) -> bytes:
    """The inverse of `decode`. None is the empty body, and bytes are sent as they are."""
    if isinstance(message, BaseModel):
        return message.model_dump_json().encode()
    if message is None or isinstance(message, bytes):
        return message or b""
    return msgspec.msgpack.encode(message)
