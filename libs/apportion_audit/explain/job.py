"""Why a job is pending or was stopped, when it can expect to start, and what could stop it."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import count

from pydantic import Field

from apportion.errors import NotFoundError, did_you_mean
from apportion.jobs.indices import split_name
from apportion.model import Output
from apportion.views import AllocationView, LiveJobView
from apportion.words import counted, some
from apportion_audit.explain.remedies import Remedy, RemedyFinder
from apportion_audit.explain.teammates import whose_turn
from apportion_audit.findings.dry_run import can_run_whole
from apportion_audit.gaps import Gaps
from apportion_audit.survey import Survey
from apportion_audit.wording import time_to
from apportion_engine import (
    Job,
    Mode,
    Outlook,
    PendingReasons,
    Queue,
    Scheduler,
    State,
    WhatIf,
    is_for,
    settle,
    within,
)

_MAX_STOPS = 3
# By rule: the advice for the job's user, and for an admin.
_HOW_TO_AVOID = {
    "reclaim": ("To avoid reclaim, make it non-preemptible. It then starts only within the quotas.", ""),
    "inQuotaReclaim": (
        "To avoid this, make it non-preemptible.",
        "To avoid this, give its queue a floor or a higher priority.",
    ),
    "preempt": (
        "It made way for another job of its queue. Have it save checkpoints, so that it loses little by that.",
        "To keep users from preempting each other, set a maxPriority on its queue.",
    ),
    "consolidate": (
        "To avoid moves, make it non-preemptible.",
        "To make moves rarer, lower maxMoveLoss, or set a minRuntime on its queue.",
    ),
    "reservation": ("To stay off nodes that are about to be reserved, make it non-preemptible.", ""),
    "backfill": ("It had been lent held room. To avoid that, give it a timeLimit, or make it non-preemptible.", ""),
    "brokenGang": ("To keep it running when a replica is lost, lower its minReplicas.", ""),
    "drain": (
        "Nothing protects a job from a drain or a failed GPU. Have it save a checkpoint when it gets SIGTERM.",
        "",
    ),
}


class JobExplanation(Output):
    """`stops` are its latest evictions, oldest first. Only a pending job has `jobs_ahead`.

    `remedies` are for the reader. Those that are also in `needs_admin` are given only to an admin, and for a file.
    """

    name: str
    queue: str
    status: str
    expected_start: datetime | None
    jobs_ahead: int | None
    stops: list[str]
    remedies: list[str]
    not_modelled: list[str]
    user: str | None = None
    needs_admin: list[str] = Field(default_factory=list)


def explain_job(
    survey: Survey, name: str, record: LiveJobView | None = None, history: Sequence[AllocationView] = ()
) -> JobExplanation:
    """Only a live cluster has `record` and `history`. This changes the survey's states, so do not use them again."""
    jobs = {job.name: (state, job) for state in survey.states.values() for job in state.jobs.values()}
    stopped = [it for it in history if it.rule or it.outcome in ("evicted", "lost", "failed")]
    stops = list(dict.fromkeys(map(_describe_stop, stopped)))[-_MAX_STOPS:]
    own, for_admins = _HOW_TO_AVOID[rule] if stopped and (rule := stopped[-1].rule) else ("", "")
    remedies, turns = [Remedy(own), Remedy(for_admins, needs_admin=True)], list[str]()
    outlook: Outlook | None = None
    gaps: list[str] = []
    if name not in jobs and (members := _members(name, jobs, record)):
        return _explain_array(survey, name, members)
    if name in jobs and jobs[name][1].remaining:
        state, job = jobs[name]
        is_overtaken = record is None and _is_overtaken(state, job, survey.now_ms)
        if is_overtaken:
            settle(Scheduler(state, Mode.INSTANT, "cpu"), count(max(state.allocations, default=0) + 1))
        queue, status = job.queue.name, _status(survey, state, job)
        status += " This is once the jobs ahead of it have started, which take the room that it needs." * is_overtaken
        gaps = Gaps(survey).of_job(name, queue, is_pending=bool(job.increment))
        if not (job.active or job in state.stopping) or job in state.nominated:
            outlook = PendingReasons(state, survey.now_ms).outlook(job)
        if job.increment and job not in state.stopping:
            turns += () if job.active else whose_turn(state, job)
            finder = RemedyFinder(survey, state, job)
            if outlook and finder.starts_now and (outlook.start_ms or 0) > survey.now_ms:
                outlook = outlook._replace(start_ms=None)  # That is when it would have room without making any.
            remedies = [*finder.remedies(is_certain=not gaps), *remedies]
        status = " ".join([status, *(_describe_outlook(survey, outlook) if outlook else ()), *turns])
    elif record:
        is_or_has = "has" if record.state in ("succeeded", "failed") else "is"
        queue = record.queue
        status = f"It {is_or_has} {record.state}{f': {record.reason}' if record.reason else ''}".rstrip(".") + "."
    elif name in jobs:
        queue, status = jobs[name][1].queue.name, "It has succeeded."
    elif ended := survey.ended.get(name):
        queue, status = ended.queue, ended.status
    else:
        hint = did_you_mean(name, jobs) if survey.states else "; the input lists no jobs"
        raise NotFoundError(f"unknown job {name!r}{hint}")
    remedies = [it for it in remedies if it.text and (survey.is_for_an_admin or not it.needs_admin)]
    whose = record or (jobs[name][1].record if name in jobs else survey.ended[name])
    start_ms, now = outlook.start_ms if outlook else None, survey.at or datetime.now(UTC)
    return JobExplanation(
        name=name,
        queue=queue,
        status=status,
        expected_start=None if start_ms is None else now + timedelta(milliseconds=start_ms - survey.now_ms),
        jobs_ahead=outlook.jobs_ahead if outlook else None,
        stops=stops,
        remedies=[it.text for it in remedies],
        not_modelled=gaps,
        user=None if survey.is_kai else whose.user,
        needs_admin=[it.text for it in remedies if it.needs_admin],
    )


def _members(name: str, jobs: Mapping[str, tuple[State, Job]], record: LiveJobView | None) -> list[Job]:
    """Those of an array's jobs that have not ended."""
    if record and not record.array:
        return []
    return [job for _, job in jobs.values() if job.remaining and (parts := split_name(job.name)) and parts[0] == name]


def _explain_array(survey: Survey, name: str, members: list[Job]) -> JobExplanation:
    """By the job that says most about it: the first that waits, without a gate if any."""
    first = min(members, key=lambda job: (bool(job.active), bool(job.gate), job.id))
    running = sum(bool(job.active) for job in members)
    counts = f"{counted(running, 'job')} running and {len(members) - running:,} pending"
    explained = explain_job(survey, first.name)
    status = f"It is an array, with {counts}. The {'first' if first.active else 'next'} is {first.name}."
    return explained.model_copy(update={"name": name, "status": f"{status} {explained.status}"})


def _describe_outlook(survey: Survey, outlook: Outlook) -> Iterator[str]:
    if outlook.jobs_ahead:
        yield f"Its queue has {counted(outlook.jobs_ahead, 'job')} ahead of it."
    if outlook.start_ms is not None and outlook.start_ms > survey.now_ms:
        yield f"It is expected to start in {time_to(survey, outlook.start_ms)}."


def _describe_stop(it: AllocationView) -> str:
    when = f"{it.ended_at.astimezone():%Y-%m-%d %H:%M}" if it.ended_at else "Now"
    return f"{when}: {it.reason or f'It exited with status {it.exit_code}.'}"


def _is_overtaken(state: State, job: Job, now_ms: int) -> bool:
    """Whether it could start now, but would not, because others come first. A file shows no scheduling yet."""
    if not job.increment or not can_run_whole(state, 0):
        return False
    running = len(job.active)
    with WhatIf(state, now_ms) as what_if:
        if not what_if.could_start(job):
            return False
        what_if.run_shard()
        return len(job.active) <= running


def _status(survey: Survey, state: State, job: Job) -> str:
    running = sum(not each.is_nominated for each in job.active.values())
    if running == job.remaining:
        will, can = list(_what_will_stop_it(survey, state, job)), _what_can_stop_it(state, job)
        paused = [f"It is {job.gate}."] if job.gate else []
        return " ".join(
            ["It is running.", *paused, *will, f"Apart from that, {can[0].lower()}{can[1:]}" if will else can]
        )
    if not running and job in state.stopping:
        return "It is stopping. Once it has exited, it is pending again."
    waits = (
        f"It runs {running} of its {job.remaining} replicas, and the next is pending" if running else "It is pending"
    )
    return f"{waits}: {PendingReasons(state, survey.now_ms, survey.states).of(job)}."


def _what_will_stop_it(survey: Survey, state: State, job: Job) -> Iterator[str]:
    running = job.active.values()
    for holder, hold in state.holds.items():
        if any(each.id in hold.lent_to for each in running):
            when = "" if hold.start_ms is None else f", within {time_to(survey, hold.start_ms)}"
            yield f"Its room is lent from the hold of {holder.name}, so it is stopped when that can start{when}."
    for it in sorted(state.reservations.reservations, key=lambda it: it.from_ms):
        nodes = () if is_for(it, job.queue) else state.layout.reserved.nodes((it,))
        if any(each.node in nodes and each.end_ms - state.grace_ms(job) > it.from_ms for each in running):
            when = f"in {time_to(survey, it.from_ms)}, if it still runs" if it.from_ms > survey.now_ms else "now"
            yield f"Reservation {it.name} stops it {when}."
            return


def _what_can_stop_it(state: State, job: Job) -> str:
    if not job.record.preemptible:
        return "It is not preemptible, so no other job can evict it."
    by = " by subtrees of the same or a higher priority" * (state.settings.in_quota_reclaim == "strictPriority")
    path, classes = job.queue.path, {state.classes.of(it.node) for it in job.active.values() if it.footprint.gpu}
    exposed = [it for it in path if not classes or not all(_is_protected(it, each) for each in classes)]
    named = sorted(filter(None, classes))
    over_by_bound = {f"{name} quota": [it.name for it in path if _borrows(it, name)] for name in named}
    for bound in ("quota", "limit"):
        over_by_bound[bound] = [it.name for it in exposed if not within(it.allocated, getattr(it, bound))]
    for bound, above in over_by_bound.items():
        if above:
            over = "are over their" if above[1:] else "is over its"
            return f"It can be reclaimed{by}, because {some(above)} {over} {bound}."
    is_within = "Its queue is within its quota"
    if not all(within(it.allocated, it.quota) for it in path):
        is_within += f" of {some(named)}, whatever else it has borrowed"
    shrinks = job.queue.shrinks_for_waiting and len(job.active) > job.min_remaining
    spare = " Its spare replicas also give way to the jobs that wait in its queue." * shrinks
    loss_ms = state.settings.max_move_loss_ms
    moves = f" It may be moved to another node{', within maxMoveLoss' * bool(loss_ms)}." * (
        loss_ms != 0 and not job.gate
    )
    return f"{is_within}, so only a higher priority can evict it.{spare}{moves}"


def _is_protected(queue: Queue, gpu_class: str | None) -> bool:
    """Whether its quota of the class keeps its siblings from reclaiming there, even if it is over another quota."""
    return gpu_class is not None and within((terms := queue.by_class[gpu_class]).allocated, terms.quota)


def _borrows(queue: Queue, gpu_class: str) -> bool:
    """Whether a sibling can reclaim in the class. One of the two must have terms for it."""
    siblings = queue.by_class[gpu_class].parent.children
    return len(siblings) > 1 and any(it.has_terms for it in siblings) and not _is_protected(queue, gpu_class)
