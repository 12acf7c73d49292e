"""Parsing and checking the jobs of a command, before it joins a batch.

Most jobs of a large submission differ only in name and queue, so the rest of a job is checked once and cached. Anything
unusual goes through the pydantic models instead, which also word every refusal. A huge command is parsed in slices,
because a parse holds the GIL, and a leader whose heartbeat thread cannot run is deposed.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from apportion.cluster import Job, require_unique
from apportion.errors import BadInputError
from apportion.messages import Submit
from apportion_ledger.machine.jobs.intake import Submission
from apportion_protocol.bodies import decode, require_parsable

_is_name = re.compile(r"[A-Za-z0-9._-]{1,253}").fullmatch
_MAX_CACHED_BYTES = 4096
_MAX_UNSLICED_BYTES = 8 << 20
_HEAD = b'{"name":"%b","queue":"%b"'
_BLANK = b"-", b"-"


def read_command(kind: type[Submit], body: bytes) -> tuple[Submit, list[Submission]]:
    """The command and its jobs. The command's own `jobs` may be left empty. Raises BadInputError."""
    if len(body) <= _MAX_UNSLICED_BYTES:
        return _read(kind, body)
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        jobs = msgspec.json.decode(fields.get("jobs", b"[]"), type=list[msgspec.Raw] | None) or []
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInputError(f"malformed message: {error}") from None
    command = decode(kind, require_parsable(msgspec.json.encode(fields | {"jobs": []})))
    submissions = [each for first, some in _slices(jobs) for each in _read_slice(first, some)]
    try:
        require_unique("jobs", (each.added.name for each in submissions))
    except ValueError as error:
        raise BadInputError(str(error)) from None
    return command, submissions


def _slices(jobs: list[msgspec.Raw]) -> Iterator[tuple[int, list[msgspec.Raw]]]:
    first = size = 0
    for number, job in enumerate(jobs, 1):
        if (size := size + len(job)) > _MAX_UNSLICED_BYTES // 8 or number == len(jobs):
            yield first, jobs[first:number]
            first, size = number, 0


def _read_slice(first: int, jobs: list[msgspec.Raw]) -> list[Submission]:
    try:
        return _read(Submit, require_parsable(msgspec.json.encode({"jobs": jobs})))[1]
    except BadInputError as error:
        raise BadInputError(re.sub(r"(?m)(?<=^jobs\[)\d+", lambda it: str(first + int(it[0])), str(error))) from None


def _read(kind: type[Submit], body: bytes) -> tuple[Submit, list[Submission]]:
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
        submissions = list(map(_submission, fields["jobs"]))
        if submissions and len({each.added.name for each in submissions}) == len(submissions):
            return kind.model_validate(fields | {"jobs": []}), submissions
    except (BadInputError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    command = decode(kind, body)
    return command, list(map(Submission.of, command.jobs))


def _submission(fields: dict[str, Any]) -> Submission:
    name, queue = fields.pop("name"), fields.pop("queue")
    if not (_is_name(name) and _is_name(queue)):
        raise ValueError
    rest = msgspec.json.encode({"name": "-", "queue": "-"} | fields)
    template = (_checked_cached if len(rest) <= _MAX_CACHED_BYTES else _checked)(rest)
    spec = _HEAD % (name.encode(), queue.encode()) + template.spec
    return Submission(spec, replace(template.added, name=name, queue=queue), *template[2:])


def _checked(job: bytes) -> Submission:
    """Its spec starts after the name and the queue."""
    whole = Submission.of(Job.model_validate_json(job))
    return whole._replace(spec=whole.spec.removeprefix(_HEAD % _BLANK))


_checked_cached = lru_cache(maxsize=4096)(_checked)
