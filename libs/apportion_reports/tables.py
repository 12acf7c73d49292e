"""Jobs, queues, nodes, reservations, allocations, events and receipts as lines of text."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import starmap
from typing import get_args

from apportion.amounts import GPU, KNOWN_RESOURCES, MEMORY, from_plain, show
from apportion.callers import OWNER
from apportion.durations import write_duration
from apportion.events import JobEvent
from apportion.messages import Action, Receipt, Result
from apportion.views import (
    AllocationView,
    ArrayView,
    JobOutcome,
    JobView,
    LiveJobView,
    NodeView,
    PlanView,
    QueueView,
    ReplicaView,
    ReservationView,
    UserView,
)
from apportion.words import counted, enforcement
from apportion_reports.terminal import table

_MAX_NAMES = 3
_MAX_RESULTS_LISTED = 20
_MEASURES = "CPU TIME", "PEAK MEMORY", "GPU USE"
_OUTLOOK = "AHEAD", "STARTS", "REASON"


def jobs(views: Iterable[LiveJobView], *, in_full: bool = False) -> list[str]:
    """`in_full` adds each job's time limit, what it has used, and its command."""
    now = datetime.now(UTC)

    def row(job: LiveJobView) -> Sequence[object]:
        details = (_seconds(job.time_limit_seconds), *_measures(job), shlex.join(job.command or ()))
        *use, command = details if in_full else [None] * len(details)
        return (
            *(
                _with_indices(job.name, job.array),
                job.queue,
                *_whose(job),
                job.state,
                job.array and array_progress(job.array),
            ),
            *(None if job.array else _replicas(job), _pairs(job.resources), *use),
            *(_nodes_of(job), _duration(now - job.submitted_at), job.evicted or None, job.exit_code),
            *(*_outlook(job, now), command),
        )

    asked = "JOB", "QUEUE", "USER", "BY", "STATE", "PROGRESS", "REPLICAS", "REQUEST", "TIME LIMIT"
    return table((*asked, *_MEASURES, "NODES", "AGE", "EVICTED", "EXIT", *_OUTLOOK, "COMMAND"), map(row, views))


def _with_indices(name: str, array: ArrayView | None) -> str:
    """Such as `sweep [0-49%8]`. The space keeps the first word a name that commands take."""
    if not array:
        return name
    indices = array.indices if len(array.indices) <= 24 else counted(array.size, "job")
    return f"{name} [{indices}{f'%{array.parallel}' if array.parallel else ''}]"


def array_progress(array: ArrayView) -> str:
    """Such as "12 succeeded, 1 failed, 8 running, 29 pending"."""
    counts = ((getattr(array, state), state) for state in (*get_args(JobOutcome), "running", "pending"))
    return ", ".join(f"{count:,} {state}" for count, state in counts if count)


def _measures(it: LiveJobView) -> tuple[str | None, ...]:
    memory, busy = it.peak_memory, it.gpu_utilisation
    return (
        _seconds(it.cpu_seconds),
        None if memory is None else show(MEMORY, memory),
        None if busy is None else f"{busy:.0%}",
    )


def _outlook(job: JobView, now: datetime) -> tuple[object, ...]:
    """A column with no values is left out, so the first two appear only where they tell something."""
    starts = None
    if (start := job.expected_start) is not None:
        starts = _from_now(start - now if isinstance(start, datetime) else timedelta(seconds=start))
    return job.jobs_ahead or None, starts, short_reason(job)


def short_reason(job: JobView) -> str | None:
    """The first sentence of a pending reason, which gives the cause. Other reasons, such as a failure's, stay whole."""
    return job.reason.partition(". ")[0] if job.reason and job.state == "pending" else job.reason


def explain_hint(views: Iterable[JobView], files: Sequence[str] = ()) -> list[str]:
    """One line that says where to find the rest of the reasons that `short_reason` cuts, if it cuts any.

    `files` are those of a plan. `explain` reads them as they are, so it may not see a wait that the plan brings about.
    """
    names = [job.name for job in views if short_reason(job) != job.reason]
    if not names:
        return []
    command = ["apportion", "explain", "job", names[0] if len(names) == 1 else "NAME"]
    if not files:
        return [f"for details: {shlex.join(command)}"]
    command += ["--from", *files]
    return [f"for details: add --output json, or for the state before this plan: {shlex.join(command)}"]


def plan(outcome: PlanView) -> list[str]:
    lines: list[str] = []
    if outcome.jobs:
        lines += [*_planned_jobs(outcome), ""]
    if outcome.queues:
        lines += [*queues(outcome.queues), ""]
    if outcome.evictions:
        lines += [
            *table(("STOPPED", "RULE", "REASON"), ((it.job, it.rule, it.message) for it in outcome.evictions)),
            "",
        ]
    running = sum(job.state == "running" for job in outcome.jobs)
    pending = sum(job.state == "pending" for job in outcome.jobs)
    return [
        *lines,
        f"{counted(running, 'job')} running and {pending:,} pending, on {counted(len(outcome.nodes), 'node')}",
    ]


def _planned_jobs(outcome: PlanView) -> list[str]:
    """An array is one row, with the state and the outlook of the job that says most about it."""
    now, by_name = datetime.now(UTC), defaultdict[str, list[JobView]](list)
    for job in outcome.jobs:
        by_name[job.member_of or job.name].append(job)

    def row(name: str, views: list[JobView]) -> Sequence[object]:
        array, running = outcome.arrays.get(name), [it for it in views if it.running]
        job = min(views, key=lambda it: (it.state != "pending", it.state != "running"))
        nodes = _first_few(list(dict.fromkeys(replica.node for it in running for replica in it.running)))
        return (
            *(_with_indices(name, array), job.queue, _unless_owner(job.user), (running or [job])[0].state),
            *(array and array_progress(array), None if array else _replicas(job), nodes),
            *(sum(it.evicted for it in views) or None, sum(it.moved for it in views) or None, *_outlook(job, now)),
        )

    headings = "JOB", "QUEUE", "USER", "STATE", "PROGRESS", "REPLICAS", "NODES", "EVICTED", "MOVED", *_OUTLOOK
    return table(headings, starmap(row, by_name.items()))


def queues(views: Sequence[QueueView]) -> list[str]:
    """The queue tree, with a line for each resource or GPU class in which a queue has a bound or a request."""
    rows: list[Sequence[object]] = []
    for branch, trunk, queue in _tree(views):
        head: Sequence[object] = (branch + queue.name, queue.shard, queue.priority)
        asked = [name for name, amount in queue.requested.items() if amount]
        for resource in _in_order([*queue.quota, *queue.limit, *asked, *[GPU] * bool(queue.used_gpu_hours)]) or [GPU]:
            bounds = [
                _amount(resource, it[resource]) if resource in it else "unlimited" for it in (queue.quota, queue.limit)
            ]
            use = [
                _amount(resource, it.get(resource, 0)) for it in (queue.fair_share, queue.allocated, queue.requested)
            ]
            past = f"{queue.used_gpu_hours:,.1f}" if resource == GPU and queue.used_gpu_hours is not None else None
            rows.append((*head, resource, *bounds, *use, past))
            head = (trunk, None, None)
        for name, its in queue.gpu_classes.items():
            if its.quota != 0 or its.limit is not None or its.requested:
                numbers = its.quota, its.limit, its.fair_share, its.allocated, its.requested
                shown = ("unlimited" if it is None else _amount(GPU, it) for it in numbers)
                rows.append((*head, f"{GPU} ({name})", *shown, None))
    amounts = "QUOTA", "LIMIT", "FAIR SHARE", "ALLOCATED", "REQUESTED", "USED HOURS"
    return table(("QUEUE", "SHARD", "PRIORITY", "RESOURCE", *amounts), rows)


def users(views: Iterable[tuple[str, UserView]]) -> list[str]:
    """Each is a leaf, and a user who has jobs in it."""
    return table(
        ("USER", "QUEUE", "RUNNING", "WAITING", "ALLOCATED", "USED HOURS"),
        (
            (
                *(it.name, queue, it.running, it.waiting),
                _pairs({name: _amount(name, it.allocated[name]) for name in _in_order(it.allocated)}),
                None if it.used_gpu_hours is None else f"{it.used_gpu_hours:,.1f}",
            )
            for queue, it in views
        ),
    )


def nodes(views: Sequence[NodeView]) -> list[str]:
    """Each resource is shown as allocated/offered, and a pool as booked/cores x overcommit."""
    resources = _in_order(name for node in views for name in node.allocated | node.resources if _has(node, name))

    def row(node: NodeView) -> Sequence[object]:
        use = (
            f"{_amount(name, node.allocated.get(name, 0))}/{_amount(name, node.resources.get(name, 0))}"
            if _has(node, name)
            else "-"
            for name in resources
        )
        state = f"{node.state} (simulated)" if node.simulated else node.state
        pool = (
            node.shared_cpu and f"{node.shared_cpu.booked:g}/{node.shared_cpu.cores:g}x{node.shared_cpu.overcommit:g}"
        )
        nominated = _pairs({name: _amount(name, amount) for name, amount in node.reserved.items()})
        reservation = node.reservation or (node.next_reservation and f"{node.next_reservation} (upcoming)")
        rest = pool, nominated, node.replicas, reservation, _pairs(node.labels), enforcement(node.enforces), node.reason
        return node.name, node.shard, state, *use, *rest

    more = "POOL", "NOMINATED", "REPLICAS", "RESERVATION", "LABELS", "ENFORCES", "REASON"
    return table(("NODE", "SHARD", "STATE", *map(str.upper, resources), *more), map(row, views))


def reservations(views: Iterable[ReservationView]) -> list[str]:
    now = datetime.now(UTC)
    return table(
        ("RESERVATION", "STATE", "FROM", "UNTIL", "FOR", "REQUIRE", "NODES"),
        (
            (
                it.name,
                f"active, ends {_from_now(it.until - now)}"
                if it.state == "active"
                else f"upcoming, {_from_now(it.start - now)}",
                *(_local_time(it.start), _local_time(it.until), _first_few(it.queues) or "(maintenance)"),
                _pairs({key: ",".join(values) for key, values in it.require.items()}),
                _first_few(it.nodes) or "(none)",
            )
            for it in views
        ),
    )


def history(views: Iterable[AllocationView]) -> list[str]:
    now = datetime.now(UTC)
    return table(
        ("JOB", "REPLICA", "QUEUE", "USER", "BY", "WHERE", "PLACED", "RAN", "STATE", "EXIT", "REASON"),
        (
            (
                *(it.job, it.replica, it.queue, *_whose(it), place(it), _local_time(it.placed_at)),
                _duration((it.ended_at or now) - it.started_at) if it.started_at else None,
                *(
                    it.outcome if it.state == "ended" else it.state.replace("reserved", "nominated"),
                    it.exit_code,
                    it.reason,
                ),
            )
            for it in views
        ),
    )


def actions(done: Iterable[Action]) -> list[str]:
    return table(
        ("WHEN", "BY", "DID", "TO"),
        (
            (_local_time(it.at), it.by, f"{it.effect} {counted(len(it.names), it.kind)}", _first_few(it.names))
            for it in done
        ),
    )


def event(it: JobEvent) -> str:
    return f"{_local_time(it.time)}  {it.kind:<9}  {it.data.queue}/{it.data.job}  {it.data.message}"


def receipt(it: Receipt) -> list[str]:
    """A line for each result, or counts if there are many. What an update changed is always shown."""
    if len(it.results) <= _MAX_RESULTS_LISTED:
        return [line for result in it.results for line in _result(result)] or ["nothing to do"]
    counts = Counter((result.kind, result.effect) for result in it.results)
    updates = [line for result in it.results if result.effect == "updated" for line in _result(result)]
    return updates + [f"{counted(count, kind)} {effect}" for (kind, effect), count in counts.items()]


def _result(result: Result) -> Iterator[str]:
    yield f"{result.kind} {result.name} {result.effect}: {', '.join(result.changed)}".removesuffix(": ")
    for each in result.values:
        old, new = map(_setting, (each.old, each.new))
        yield f"  {each.field}: {old} -> {new}"


def _setting(value: object) -> object:
    return "(not set)" if value is None else str(value).lower() if isinstance(value, bool) else value


def place(replica: ReplicaView) -> str:
    """A replica's node and GPUs, such as `n1 (gpu 0-3,6)`."""
    runs: list[list[int]] = []
    for gpu in sorted(replica.gpus):
        if runs and runs[-1][-1] == gpu - 1:
            runs[-1][1:] = [gpu]
        else:
            runs.append([gpu])
    return f"{replica.node} (gpu {','.join('-'.join(map(str, run)) for run in runs)})" if runs else replica.node


def _tree(views: Sequence[QueueView]) -> Iterator[tuple[str, str, QueueView]]:
    """The queues depth first, each with the tree drawing for its first line and for its further lines."""
    listed = {queue.name for queue in views}
    children: dict[str | None, list[QueueView]] = defaultdict(list)
    for queue in views:
        children[queue.parent if queue.parent in listed else None].append(queue)
    stack = [("", "", root) for root in reversed(children[None])]
    while stack:
        branch, trunk, queue = stack.pop()
        below = children[queue.name]
        yield branch, trunk + ("|" if below else ""), queue
        stack += [(f"{trunk}`- ", f"{trunk}   ", last) for last in below[-1:]]
        stack += [(f"{trunk}|- ", f"{trunk}|  ", other) for other in reversed(below[:-1])]


def _has(node: NodeView, resource: str) -> bool:
    """Its jobs may still use a resource that it has stopped offering."""
    return bool(node.resources.get(resource) or node.allocated.get(resource))


def _in_order(resources: Iterable[str]) -> list[str]:
    names = set(resources)
    return [name for name in KNOWN_RESOURCES if name in names] + sorted(names.difference(KNOWN_RESOURCES))


def _amount(resource: str, number: float) -> str:
    return show(resource, from_plain(resource, number))


def _pairs(mapping: Mapping[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in mapping.items())


def _replicas(job: JobView) -> str:
    """How many run, out of how many. A job that has ended wants none to run, so it shows only how many it had."""
    return str(job.replicas) if job.state in get_args(JobOutcome) else f"{len(job.running)}/{job.replicas}"


def _nodes_of(job: JobView) -> str:
    return _first_few(list(dict.fromkeys(replica.node for replica in job.running)))


def _first_few(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMES
    return ",".join(names[:_MAX_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _whose(it: LiveJobView | AllocationView) -> tuple[str | None, str | None]:
    """Its user, and the credential that submitted it if that has another name."""
    return _unless_owner(it.user), None if it.submitted_by == (it.user or OWNER.name) else it.submitted_by


def _unless_owner(user: str | None) -> str | None:
    """Empty for the owner, so that the column is left out of a cluster with no other users."""
    return None if user == OWNER.name else user


def _seconds(length_s: float | None) -> str | None:
    if length_s is None:
        return None
    return f"{length_s:.3g}s" if length_s < 10 else _duration(timedelta(seconds=length_s))


def _duration(length: timedelta) -> str:
    return write_duration(timedelta(seconds=max(0, round(length.total_seconds()))), max_parts=2)


def _from_now(length: timedelta) -> str:
    return f"in {_duration(length)}" if length >= timedelta(seconds=1) else "now"


def _local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"
