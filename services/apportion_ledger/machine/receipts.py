"""The answer to a command, as the JSON of `apportion.messages.Receipt`."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, json

from apportion.messages import Effect, Kind, Result


class PlainResult(Struct, gc=False):
    """A `Result` without differences, which is ten times faster to build. A large command has one for each job."""

    kind: Kind
    name: str
    effect: Effect


AnyResult = Result | PlainResult


class Answer(NamedTuple):
    results: Sequence[AnyResult]
    warnings: Sequence[str] = ()


def receipt(results: Sequence[AnyResult], warnings: Sequence[str] = ()) -> bytes:
    fields = {"results": results, "warnings": warnings} if warnings else {"results": results}
    return json.encode(fields, enc_hook=lambda result: result.model_dump(mode="json"))
