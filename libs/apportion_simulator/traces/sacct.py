"""The output of Slurm's `sacct --parsable2`: a line of column names, and then a line for each job and each step."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from apportion.errors import BadInputError
from apportion.words import some
from apportion_simulator.traces import slurm_values
from apportion_simulator.traces.trace import MAX_LINE_CHARACTERS, Owner, Size, Skip, Trace, TracedJob

COMMAND = (
    "sacct --allusers --allocations --duplicates --parsable2 --starttime now-30days "
    "--format JobID,Account,User,Partition,QOS,Submit,Eligible,Start,Elapsed,Timelimit,State,ReqTRES,AllocTRES,JobName"
)
_NEEDED = (
    ("JobID", "JobIDRaw"),
    ("Submit", "Eligible"),
    ("Start",),
    ("Elapsed", "ElapsedRaw", "End"),
    ("AllocTRES", "ReqTRES", "AllocCPUS", "NCPUS", "ReqCPUS"),
)
_OWNER_COLUMNS = {"user": "User", "partition": "Partition", "qos": "QOS"}  # Without Account there is one queue.
_FREE_TEXT = ("jobname", "constraints", "comment", "admincomment", "systemcomment", "submitline", "workdir", "extra")
_FIRST_LINE = re.compile(r"[\w.+\[\]%,-]+ *\||(?:\w+[\s,]+)*?JobID(?:Raw)?[\s,]+\w", re.IGNORECASE)
_JOB_ID = re.compile(r"\d{1,20}(?:_\d{1,20}|_\[.*|\+\d{1,20})?(\..*)?", re.ASCII)
_NOT_STARTED, _NOT_ENDED = ("PENDING", "REVOKED"), ("RUNNING", "SUSPENDED")

_Row = dict[str, str]


def begins(first_line: str) -> bool:
    """Also true of sacct's output in a form that cannot be read, so that the message can say what to run."""
    return bool(_FIRST_LINE.match(first_line))


def is_remark(line: str) -> bool:
    return not line or line.startswith(("#", "sacct: "))


def read(lines: Iterable[str], owner: Owner) -> Trace:
    """Raises BadInputError if a column is missing."""
    trace, columns = Trace("sacct", has_dates=True), list[str]()
    for number, line in enumerate(lines, 1):
        if is_remark(line):
            continue
        if not columns or "jobid" in line[:1000].lower():
            named = [name.strip().lower() for name in line[:MAX_LINE_CHARACTERS].split("|")]
            if not columns or (len(named) > 1 and all(name.isalpha() or not name for name in named)):
                columns = _checked(named, owner)  # Exports that were joined have a header each.
                continue
        try:
            found = _read_line(line, columns, owner)
        except ValueError as error:
            trace.skip("unreadable", f"line {number}, {error}")
            continue
        if isinstance(found, str):
            trace.skip(found)
        else:
            trace.jobs.append(found)
    _run_until_export(trace)
    return trace


def _checked(columns: list[str], owner: Owner) -> list[str]:
    needed = (*_NEEDED, (_OWNER_COLUMNS[owner],)) if owner in _OWNER_COLUMNS else _NEEDED
    missing = [names[0] for names in needed if not any(name.lower() in columns for name in names)]
    if not missing:
        return columns
    if len(columns) == 1:
        cause = "is sacct's output without '|' between the columns"
    elif len(missing) == len(needed):
        cause = "has no first line with the names of sacct's columns"
    else:
        cause = f"lacks sacct's column{'s' * (len(missing) > 1)} {some(missing, most=6)}"
    raise BadInputError(f"{cause}; export it with: {COMMAND}")


def _read_line(line: str, columns: list[str], owner: Owner) -> TracedJob | Skip:
    if len(line) > MAX_LINE_CHARACTERS:
        raise ValueError(f"longer than {MAX_LINE_CHARACTERS:,} characters")
    cells = line.split("|")
    if len(cells) == len(columns):
        return _job(dict(zip(columns, map(str.strip, cells), strict=True)), owner)
    readings = []
    for row in _with_bars_in_text(cells, columns):
        with suppress(ValueError):
            readings.append(_job(row, owner))
    if len({it if isinstance(it, str) else it._replace(title=None) for it in readings}) != 1:
        raise ValueError(f"which has {len(cells)} fields for {len(columns)} columns")
    return readings[0]


def _with_bars_in_text(cells: list[str], columns: list[str]) -> Iterator[_Row]:
    """sacct does not quote a `|`. These are the rows in which one column of free text has all the spare ones."""
    spare = len(cells) - len(columns)
    for at in (columns.index(name) for name in _FREE_TEXT if name in columns and spare > 0):
        joined = [*cells[:at], "|".join(cells[at : at + spare + 1]), *cells[at + spare + 1 :]]
        yield dict(zip(columns, map(str.strip, joined), strict=True))


def _first(row: _Row, *columns: str) -> str:
    return next(filter(None, map(row.get, columns)), "")


def _job(row: _Row, owner: Owner) -> TracedJob | Skip:
    """A job arrives when it is eligible. Until then it waited for another job or for its user, not for the cluster."""
    if not (job_id := _JOB_ID.fullmatch(written := _first(row, "jobid", "jobidraw"))):
        raise ValueError(f"where {written[:40]!r} is no job id")
    if job_id[1]:
        return "step"
    submit, eligible, start, end = (
        slurm_values.moment(row.get(it, "")) for it in ("submit", "eligible", "start", "end")
    )
    run = slurm_values.length(_first(row, "elapsedraw", "elapsed"), bare_unit_s=1)
    state = row.get("state", "").upper()
    if start is None or state.startswith(_NOT_STARTED):
        return "neverStarted"
    if run is None and end is not None:
        run = max(end - start, 0)
    # In older releases, a job that was cancelled while it waited "starts" when it ends.
    if run == 0 and (state.startswith("CANCELLED") or row.get("alloctres") == row.get("reqtres", "") == ""):
        return "neverStarted"
    if (arrival := eligible or submit) is None:
        raise ValueError("which has no submit time")
    return TracedJob(
        id=written[:60],
        owner=row.get(owner, ""),
        arrival=min(arrival, start),
        wait=max(start - arrival, 0),
        run=-1 if run is None else run,
        limit=slurm_values.length(_first(row, "timelimit", "timelimitraw"), bare_unit_s=60) or None,
        size=_size(row),
        title=row.get("jobname", "")[:200] or None,
        is_running=run is None or state.startswith(_NOT_ENDED) or ("end" in row and end is None),
        user=row.get("user", ""),
    )


def _size(row: _Row) -> Size:
    """What it was given, or else what it asked for. It needs a type of GPU only if it asked for that, or may have."""
    given, asked = (slurm_values.trackable_resources(row.get(it, "")) for it in ("alloctres", "reqtres"))
    cpus = given.cpus or slurm_values.amount(_first(row, "alloccpus", "ncpus", "reqcpus") or "0") or asked.cpus
    nodes = given.nodes or slurm_values.amount(_first(row, "allocnodes", "nnodes") or "0") or asked.nodes or 1
    memory = given.memory or asked.memory or slurm_values.requested_memory(row.get("reqmem", ""), cpus, nodes)
    return Size(given.gpus or asked.gpus, cpus, memory, nodes, (asked if asked.gpus else given).gpu_type)


def _run_until_export(trace: Trace) -> None:
    """Without Elapsed, a job that still runs has run until the last time that the trace shows."""
    last = max((job.arrival + (job.wait or 0) + max(job.run, 0) for job in trace.jobs), default=0)
    trace.jobs = [job._replace(run=last - job.arrival - (job.wait or 0)) if job.run < 0 else job for job in trace.jobs]
