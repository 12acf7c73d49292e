"""One trace for each job.

The ids of the trace and of its root span are hashes of the job's id, which every message about a job carries anyway.
So messages need no trace headers, a trace survives any restart, and all services sample the same jobs.
"""

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar

from opentelemetry import trace
from opentelemetry.trace import Link, NonRecordingSpan, SpanContext, TraceFlags

_log = logging.getLogger(__name__)
_tracer = trace.get_tracer("apportion")
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_NS_PER_MS = 1_000_000

root: ContextVar[SpanContext | None] = ContextVar("root", default=None)
"""Has the ids for a root span while that is being made."""
sampler: Callable[[int], bool] | None = None
"""Whether the trace with this id is wanted. None while traces are not exported."""


def is_traced(job_id: int) -> bool:
    return sampler is not None and sampler(int.from_bytes(_digest(job_id)[:16]))


def record(
    name: str,
    job: tuple[int, str, str],
    from_ms: float,
    until_ms: float,
    details: Mapping[str, str | int | None],
    *,
    is_root: bool = False,
    linked_jobs: Iterable[int] = (),
) -> None:
    """Record a finished span, and log a line. `job` is the id, name and queue of one that `is_traced`."""
    own, given = _root_of(job[0]), {"job": job[1], "queue": job[2], **details}
    attributes = {f"apportion.{key}": value for key, value in given.items() if value is not None}
    parent = trace.set_span_in_context(trace.INVALID_SPAN if is_root else NonRecordingSpan(own))
    links, token = [Link(_root_of(it)) for it in linked_jobs], root.set(own if is_root else None)
    span = _tracer.start_span(name, parent, attributes=attributes, links=links, start_time=int(from_ms * _NS_PER_MS))
    root.reset(token)
    ids = {"trace_id": f"{own.trace_id:032x}", "span_id": f"{span.get_span_context().span_id:016x}"}
    _log.info("job %s: %s", job[1], name, extra={"fields": {"job": job[1], "queue": job[2], **ids}})
    span.end(int(max(until_ms, from_ms) * _NS_PER_MS))


def _root_of(job_id: int) -> SpanContext:
    digest = _digest(job_id)
    return SpanContext(int.from_bytes(digest[:16]), int.from_bytes(digest[16:]), is_remote=True, trace_flags=_SAMPLED)


def _digest(job_id: int) -> bytes:
    return hashlib.blake2s(b"%d" % job_id, digest_size=24).digest()
