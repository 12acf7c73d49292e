"""A trace's jobs in a cluster, with notes on whatever had to be left out or made up."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from apportion.amounts import CPU, GPU, MEMORY, ZERO
from apportion.cluster import DEFAULT_SHARD, Cluster, Job
from apportion.durations import optional_milliseconds
from apportion.errors import BadInputError
from apportion.words import counted, some
from apportion_simulator.report import TraceSummary
from apportion_simulator.traces.names import Names
from apportion_simulator.traces.nodes import Machine, machine_of
from apportion_simulator.traces.queues import Leaves
from apportion_simulator.traces.replicas import Divider, Gang
from apportion_simulator.traces.trace import Trace, TracedJob

TimeLimits = Literal["trace", "exact", "none"]


class Options(NamedTuple):
    machine: Machine | None = None
    preemptible: bool = False
    time_limits: TimeLimits = "trace"


class Workload(NamedTuple):
    """`traced` has what really happened to each of the trace's jobs, by its name in the cluster."""

    cluster: Cluster
    traced: dict[str, TracedJob]
    summary: TraceSummary


class _Entry(NamedTuple):
    job: TracedJob
    leaf: str
    gang: Gang


def workload(cluster: Cluster, trace: Trace, options: Options) -> Workload:
    """A job that could never start is skipped, since its endless wait would swamp the rest. Raises BadInputError."""
    _require_jobs(trace, bool(trace.jobs))
    cluster, notes = _with_nodes(cluster, trace, options.machine)
    shards = Counter(node.shard for node in cluster.nodes)
    leaves = Leaves(cluster, {job.owner for job in trace.jobs}, shards.most_common(1)[0][0], options.preemptible)
    dividers = {
        shard: Divider(node for node in cluster.nodes if node.shard == shard and not node.cordoned)
        for shard in {leaves.shard_of[leaf] for leaf in leaves.of.values()}
    }
    gpus = {leaf: dividers[leaves.shard_of[leaf]].offered[GPU] for leaf in leaves.of.values()}
    most_gpus = gpus if options.preemptible else {leaf: leaves.gpu_quota(leaf, gpus[leaf]) for leaf in gpus}
    if most_gpus != gpus:
        notes.append("The jobs are not preemptible, so no queue goes above its quota. With --preemptible they borrow.")
    entries = []
    for job in sorted(trace.jobs, key=lambda job: job.arrival):
        leaf = leaves.of[job.owner]
        if not isinstance(gang := dividers[leaves.shard_of[leaf]].gang(job.size), Gang):
            trace.skip(gang, f"job {job.id}")
        elif gang.resources.get(GPU, ZERO).value * gang.replicas > most_gpus[leaf]:
            trace.skip("aboveQuota", f"job {job.id} in {leaf}")
        elif leaves.terms_of[leaf].refusal(None, optional_milliseconds(_limit(job, options.time_limits))):
            trace.skip("aboveTimeLimit", f"job {job.id} in {leaf}")
        else:
            entries.append(_Entry(job, leaf, gang))
    _require_jobs(trace, bool(entries))

    start, names, used = entries[0].job.arrival, Names(job.name for job in cluster.jobs), {it.leaf for it in entries}
    # A trace's run time includes the time that the job took to exit.
    grace = {} if options.preemptible else {"grace_period": timedelta(0)}
    blank = Job(name="traced", queue="traced", preemptible=options.preemptible).model_copy(update=grace)
    user_names = Names(())
    users = {user: user_names.new(user) for user in dict.fromkeys(it.job.user for it in entries) if user}
    jobs = [_job(blank, names.new(it.job.id), users.get(it.job.user), it, start, options.time_limits) for it in entries]
    notes += [*leaves.notes(used), *_notes_on_sizes(entries, dividers), *_notes_on_times(entries, options.time_limits)]
    if cluster.jobs:
        notes.append(f"The replay also has the {counted(len(cluster.jobs), 'job')} of the cluster files.")
    skipped = "; ".join(trace.skips())
    summary = TraceSummary(
        format=trace.format,
        jobs=len(jobs),
        start=datetime.fromtimestamp(start, UTC) if trace.has_dates else None,
        skipped=dict(trace.skipped),
        notes=[f"The trace gives {counted(len(jobs), 'job')}.{f' Skipped: {skipped}.' if skipped else ''}", *notes],
    )
    return Workload(
        cluster.model_copy(update={"queues": leaves.queues(used), "jobs": [*cluster.jobs, *jobs]}),
        {job.name: it.job for job, it in zip(jobs, entries, strict=True)},
        summary,
    )


def _require_jobs(trace: Trace, has_any: bool) -> None:
    if not has_any:
        skipped = "; ".join(trace.skips())
        raise BadInputError(f"the trace has no job to replay{f'. Skipped: {skipped}' if skipped else ''}")


def _with_nodes(cluster: Cluster, trace: Trace, machine: Machine | None) -> tuple[Cluster, list[str]]:
    if cluster.nodes:
        if machine:
            raise BadInputError("--nodes is not needed, because the files list nodes; leave it out")
        return cluster, []
    notes = []
    if machine is None:
        machine = machine_of(trace)
        notes.append(f"The trace's {counted(machine.gpus, 'processor')} are replayed as GPUs.")
    shard = next((queue.shard for queue in cluster.queues if not queue.parent), None) or DEFAULT_SHARD
    return cluster.model_copy(update={"nodes": machine.nodes(shard)}), notes


def _limit(traced: TracedJob, limits: TimeLimits) -> timedelta | None:
    """It runs for as long as it really did, so a limit that it overran is raised."""
    run = max(traced.run, 1)
    limit = {"trace": traced.limit and max(traced.limit, run), "exact": run, "none": None}[limits]
    return None if limit is None else _length(limit)


def _job(blank: Job, name: str, user: str | None, entry: _Entry, start: float, limits: TimeLimits) -> Job:
    traced, gang = entry.job, entry.gang
    fields = {
        "name": name,
        "queue": entry.leaf,
        "user": user,
        "replicas": gang.replicas,
        "resources": gang.resources,
        "require": {"class": [gang.node_class]} if gang.node_class else {},
        "arrival": _length(traced.arrival - start),
        "duration": _length(max(traced.run, 1)),
        "time_limit": _limit(traced, limits),
    }
    return blank.model_copy(update=fields)


def _length(seconds: float) -> timedelta:
    return timedelta(milliseconds=round(seconds * 1000))


def _notes_on_sizes(entries: list[_Entry], dividers: dict[str, Divider]) -> Iterator[str]:
    used = {CPU: any(it.job.size.cpus for it in entries), MEMORY: any(it.job.size.memory for it in entries)}
    if lacking := [it for it in used if used[it] and not any(each.offered[it] for each in dividers.values())]:
        yield f"No node offers {' or '.join(lacking)}, so the jobs ask for none."
    if split := sum(it.gang.replicas > (it.job.size.nodes or it.gang.replicas) for it in entries):
        yield f"Divided into more replicas than they had nodes, to be equal and to fit: {counted(split, 'job')}."
    if types := sorted(
        {it.job.size.gpu_type[:60] for it in entries if it.job.size.gpu_type and not it.gang.node_class}
    ):
        yield f"Jobs for GPUs of the type {some(types)} take any GPU, because no node has that class."


def _notes_on_times(entries: list[_Entry], limits: TimeLimits) -> Iterator[str]:
    if running := sum(it.job.is_running for it in entries):
        yield f"Still running at the export, and replayed up to then: {counted(running, 'job')}."
    if limits == "trace" and not any(it.job.limit for it in entries):
        yield "No job has a time limit, which backfill plans by. With --time-limits exact, each has its run time."
    if unknown := sum(it.job.wait is None for it in entries):
        yield f"The trace gives no real wait for {'any job' if unknown == len(entries) else counted(unknown, 'job')}."
