"""Arrays, dependencies and pauses in a snapshot.

An array is one entry, with the queue and the settings that most of its live members have. Its `members` are those that
run or differ from that. A job names only the dependencies that it still waits for, since the file has no ended job.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from apportion.jobs.indices import Indices, split_name, write_indices
from apportion.pipelines.dependencies import VERBS
from apportion_engine import Applier, Gates, Job, JobRecord, State, Unit
from apportion_ledger.machine.jobs.intake import written_limit

Fields = dict[str, Any]


class ListedArray(NamedTuple):
    id: int
    state: State
    queue: str
    record: JobRecord


class Ties(NamedTuple):
    """`fields` are those to put into the specs of jobs and arrays, by id. An `array` there has `live` for `ended`."""

    arrays: list[ListedArray]
    members: list[int]
    fields: dict[int, Fields]


def ties_in_a_file(gates: Gates, closed: set[int], progress: Callable[[State, Job], Fields]) -> Ties:
    """The `closed` jobs are left out, and so is an array that has no others."""
    fields = defaultdict[int, Fields](
        dict, {job: {"paused": True} for job in gates.paused_by if not gates.array_of(job)}
    )
    ties = Ties([], [job for it in gates.arrays.values() for job in it.jobs], fields)
    left_out = closed | {it.id for it in gates.arrays.values() if closed.issuperset(it.jobs)}
    for unit in dict.fromkeys(gates.unit_of.values()):
        if unit.id not in left_out:
            for awaited in (it for it in unit.awaited if it.id not in left_out):
                fields[unit.id].setdefault(awaited.condition, []).append(awaited.name)
            if unit.size is not None:
                ties.arrays.append(_array(unit, gates, progress, fields[unit.id]))
    return ties._replace(fields=dict(fields))


def with_ties(spec: Fields, fields: Fields) -> Fields:
    tied = {name: value for name, value in spec.items() if name not in VERBS} | fields
    if now := fields.get("array"):
        live = set(now["live"])
        ended = write_indices(it for it in Indices(spec["array"]["indices"]) if it not in live)
        state = {"ended": ended, "failed": now["failed"], "members": now["members"]}
        tied["array"] = spec["array"] | {name: value for name, value in state.items() if value}
    return tied


def _array(unit: Unit, gates: Gates, progress: Callable[[State, Job], Fields], fields: Fields) -> ListedArray:
    """It fills in the array's `fields`."""
    jobs = [(applier, applier.state.jobs[id]) for id, applier in unit.jobs.items()]
    failed = [*unit.unsuccessful, *(job.name for applier, job in jobs if job in applier.endings)]
    live = {_index(job.name): (applier, job) for applier, job in jobs if job not in applier.endings}

    def settings(applier: Applier, job: Job) -> tuple[Applier, str, JobRecord, bool]:
        return applier, job.queue.name, job.record, job.id in gates.paused_by

    [(usual, _)] = Counter(settings(*it) for it in live.values()).most_common(1)
    common, members = _written(*usual[1:]), []
    for index, (applier, job) in sorted(live.items()):
        if job.active or job.succeeded or settings(applier, job) != usual:
            own = {name: it for name, it in _written(*settings(applier, job)[1:]).items() if it != common[name]}
            if own := own | {name: it for name, it in progress(applier.state, job).items() if it}:
                members.append({"index": index, **own})
    fields["array"] = {"live": list(live), "failed": write_indices(sorted(map(_index, failed))), "members": members}
    if common["paused"]:
        fields["paused"] = True
    if members:
        fields["accepted"] = True
    return ListedArray(unit.id, usual[0].state, *usual[1:3])


def _written(queue: str, record: JobRecord, is_paused: bool) -> Fields:
    return {"queue": queue, "priority": record.priority, "timeLimit": written_limit(record), "paused": is_paused}


def _index(member: str) -> int:
    parts = split_name(member)
    assert parts
    return parts[1]
