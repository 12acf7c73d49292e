"""The Standard Workload Format of the Parallel Workloads Archive: comments after `;`, and 18 numbers for each job."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from apportion_simulator.traces.trace import MAX_LINE_CHARACTERS, MAX_SECONDS, Owner, Size, Trace, TracedJob

_FIRST_LINE = re.compile(r";|(?:-?[\d.]+\s+){4}-?\d")
_HEADER = re.compile(r";+\s*(MaxProcs|MaxNodes|UnixStartTime)\s*:\s*(\d{1,10})\b", re.IGNORECASE | re.ASCII)
_PARTIAL_RUNS, _CANCELLED = (2, 3, 4), 5
_OWNER_FIELDS = {"account": "group", "user": "user", "partition": "partition", "qos": "queue"}


class _Line(NamedTuple):
    """-1 is unknown."""

    number: float
    submit: float
    wait: float
    run: float
    processors: float
    cpu_time: float
    memory: float
    requested_processors: float
    requested_time: float
    requested_memory: float
    status: float
    user: float
    group: float
    executable: float
    queue: float
    partition: float
    preceding_job: float
    think_time: float


def begins(first_line: str) -> bool:
    return bool(_FIRST_LINE.match(first_line))


def read(lines: Iterable[str], owner: Owner) -> Trace:
    trace, header, parsed = Trace("swf"), dict[str, int](), list[_Line]()
    for number, text in enumerate(lines, 1):
        if found := _HEADER.match(text):
            header.setdefault(found[1].lower(), int(found[2]))
        elif data := text.partition(";")[0]:
            try:
                parsed.append(_parse(data))
            except ValueError as error:
                trace.skip("unreadable", f"line {number}, {error}")
    trace.nodes = header.get("maxnodes") or None
    trace.processors = header.get("maxprocs") or trace.nodes
    start = header.get("unixstarttime", 0)
    trace.has_dates = 0 < start <= MAX_SECONDS
    whole = {line.number for line in parsed if line.status not in _PARTIAL_RUNS}
    for line in parsed:
        processors = line.processors if line.processors > 0 else line.requested_processors
        if line.status in _PARTIAL_RUNS and line.number in whole:
            trace.skip("partial")
        elif line.run < 0 or (line.status == _CANCELLED and not line.run):
            trace.skip("neverStarted")
        elif processors < 1:
            trace.skip("noResources", f"job {line.number:.0f}")
        else:
            trace.jobs.append(_job(line, int(processors), start * trace.has_dates, owner))
    return trace


def _parse(text: str) -> _Line:
    if len(text) > MAX_LINE_CHARACTERS:
        raise ValueError(f"longer than {MAX_LINE_CHARACTERS:,} characters")
    if len(fields := text.split()) < len(_Line._fields):
        raise ValueError(f"which has {len(fields)} of the {len(_Line._fields)} fields")
    try:
        line = _Line._make(map(float, fields[: len(_Line._fields)]))
    except ValueError:
        raise ValueError("where a field is no number") from None
    times = line.submit, line.wait, line.run, line.requested_time
    if not (all(abs(it) < 2**53 for it in line) and max(times) <= MAX_SECONDS):
        raise ValueError("where a number is out of range")
    if line.submit < 0:
        raise ValueError("which has no submit time")
    return line


def _job(line: _Line, processors: int, start: int, owner: Owner) -> TracedJob:
    field = _OWNER_FIELDS.get(owner)
    return TracedJob(
        id=f"{line.number:.0f}",
        owner=f"{field}-{getattr(line, field):.0f}" if field and getattr(line, field) >= 0 else "",
        arrival=start + line.submit,
        wait=line.wait if line.wait >= 0 else None,
        run=line.run,
        limit=line.requested_time if line.requested_time > 0 else None,
        size=Size(processors),
        user=f"user-{line.user:.0f}" if line.user >= 0 else "",
    )
