"""Why a job is pending or was stopped, and what would start it.

A remedy is named only if it works. Each candidate, such as a higher quota or a lower minReplicas, is applied to the
survey's state, and the real scheduler is asked whether the job would then start.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from datetime import timedelta

from msgspec.structs import replace

from apportion.errors import NotFoundError, did_you_mean
from apportion.model import Output
from apportion.views import AllocationView, LiveJobView
from apportion_audit.findings.dry_run import runtime_ends_ms
from apportion_audit.survey import Survey
from apportion_audit.wording import some, span
from apportion_engine import Job, PendingReasons, State, WhatIf, as_added, changes, plus, within

_MAX_STOPS = 3
_HOW_TO_AVOID = {
    "reclaim": "To avoid reclaim, keep its queue and the queues above it within quota, or make it non-preemptible.",
    "inQuotaReclaim": "To avoid this, give its queue a floor or a higher priority, or make the job non-preemptible.",
    "preempt": "To avoid preemption, give it a priority as high as that of the other jobs in its queue.",
    "consolidate": "To avoid moves, set a minRuntime on its queue, or make it non-preemptible.",
    "brokenGang": "To keep it running when a replica is lost, lower its minReplicas.",
    "drain": "Nothing protects a job from a drain or a failed GPU. Have it save a checkpoint when it gets SIGTERM.",
}
_WITHOUT_REMEDY: dict[str | None, str] = {
    "tooLarge": "It would not fit even the empty shard, so change its request, or add nodes that it can use.",
    "bounds": "It needs both room within its queue's limit or quota, and free resources on the nodes.",
}


class JobExplanation(Output):
    """`stops` are its latest evictions, oldest first."""

    name: str
    queue: str
    status: str
    stops: list[str]
    remedies: list[str]


def explain_job(
    survey: Survey, name: str, record: LiveJobView | None = None, history: Sequence[AllocationView] = ()
) -> JobExplanation:
    """Only a live cluster has `record` and `history`. This changes the survey's states, so do not use them again."""
    jobs = {job.name: (state, job) for state in survey.states.values() for job in state.jobs.values()}
    stopped = [it for it in history if it.rule or it.outcome in ("lost", "failed")]
    stops = list(dict.fromkeys(map(_describe_stop, stopped)))[-_MAX_STOPS:]
    remedies = [_HOW_TO_AVOID[it.rule] for it in stopped[-1:] if it.rule]
    if name in jobs and jobs[name][1].remaining:
        state, job = jobs[name]
        queue, status = job.queue.name, _status(state, job, survey.now_ms)
        if job.increment and job not in state.stopping:
            remedies = [*_RemedyFinder(state, job, survey.now_ms).remedies(), *remedies]
    elif record:
        queue, status = (
            record.queue,
            f"It is {record.state}{f': {record.reason}' if record.reason else ''}".rstrip(".") + ".",
        )
    elif name in jobs:
        queue, status = jobs[name][1].queue.name, "It has succeeded."
    else:
        hint = did_you_mean(name, jobs) if survey.states else "; the input lists no jobs"
        raise NotFoundError(f"unknown job {name!r}{hint}")
    return JobExplanation(name=name, queue=queue, status=status, stops=stops, remedies=remedies)


def _describe_stop(it: AllocationView) -> str:
    when = f"{it.ended_at.astimezone():%Y-%m-%d %H:%M}" if it.ended_at else "Now"
    return f"{when}: {it.reason or f'It exited with status {it.exit_code}.'}"


def _status(state: State, job: Job, now_ms: int) -> str:
    running = sum(not each.is_nominated for each in job.active.values())
    if running == job.remaining:
        return f"It is running. {_what_can_stop_it(state, job)}"
    if not running and job in state.stopping:
        return "It is stopping. Once it has exited, it is pending again."
    waits = (
        f"It runs {running} of its {job.remaining} replicas, and the next is pending" if running else "It is pending"
    )
    return f"{waits}: {PendingReasons(state, now_ms).of(job)}."


def _what_can_stop_it(state: State, job: Job) -> str:
    if not job.record.preemptible:
        return "It is not preemptible, so no other job can evict it."
    by = " by subtrees of the same or a higher priority" * (state.settings.in_quota_reclaim == "strictPriority")
    for bound in ("quota", "limit"):
        if above := [queue.name for queue in job.queue.path if not within(queue.allocated, getattr(queue, bound))]:
            over = "are over their" if above[1:] else "is over its"
            return f"It can be reclaimed{by}, because {some(above)} {over} {bound}."
    return "Its queue is within its quota, so only a higher priority can evict it. It may be moved to another node."


class _RemedyFinder:
    def __init__(self, state: State, job: Job, now_ms: int) -> None:
        self._state, self._job, self._now_ms = state, job, now_ms
        self._settings, self._added = state.settings, as_added(job)

    def remedies(self) -> Iterator[str]:
        if how := self._how_it_starts():
            yield f"No action needed: it can start now, {how}, unless a job ahead of it gets there first."
            return
        with WhatIf(self._state, self._now_ms) as what_if:
            obstacle = what_if.obstacle(self._job)  # Asked first, because the candidates replace the job.
        found = [f"{change}: it would start {how}." for change, how in self._candidates() if how]
        advice = _WITHOUT_REMEDY.get(obstacle, "Add nodes, or wait for other jobs to end.")
        yield from found or [f"No single change to the job or its queue would start it. {advice}"]

    def _candidates(self) -> Iterator[tuple[str, str | None]]:
        """Each change, and how the job would start after it, which is None if it would not."""
        state, job = self._state, self._job
        waits_ms = [end_ms - self._now_ms for end_ms in runtime_ends_ms(state.allocations.values(), self._now_ms)]
        if waits_ms and self._how_it_starts(waits_ms[-1]):
            wait_ms = waits_ms[bisect_left(waits_ms, True, key=lambda wait_ms: bool(self._how_it_starts(wait_ms)))]
            yield (
                f"Wait {span(timedelta(milliseconds=wait_ms))} for minimum runtimes to end",
                self._how_it_starts(wait_ms),
            )
        for fields in (["limit"], ["quota", "limit"]):
            if (raised := self._raised_bounds(fields)) and (how := self._with_settings(raised[1])):
                yield f"Raise {raised[0]}", how
                break
        for mode in ("withinQuota", "strictPriority"):
            if how := self._with_settings(replace(self._settings, in_quota_reclaim=mode)):
                yield f"Set the shard's inQuotaReclaim to {mode}", how
                break
        if job.active:
            return
        priorities = [
            other.record.priority for other in state.jobs.values() if other.queue is job.queue and other.active
        ]
        if (priority := max(priorities, default=job.record.priority - 1) + 1) > job.record.priority:
            yield f"Submit it with priority {priority}", self._with_job(priority=priority)
        if not job.record.preemptible:
            yield "Submit it as preemptible", self._with_job(preemptible=True)
        if job.record.request.require:
            anywhere = replace(job.record.request, require=())
            yield "Submit it without `require`", self._with_job(request=anywhere)
        if job.min_remaining > 1:
            yield "Submit it with minReplicas 1", self._with_job(min_replicas=1)

    def _raised_bounds(self, fields: list[str]) -> tuple[str, changes.Configured] | None:
        """A description of the change, and settings in which these bounds just admit the job's next increment."""
        state, estimate = self._state, self._state.layout.estimate(self._job)
        state.tree.resolve(state.layout.capacity)
        specs, changed = {spec.name: spec for spec in self._settings.queues}, []
        for queue in self._job.queue.path:
            bounds, then = dict(queue.spec.bounds), plus(queue.allocated, estimate)
            for name, column in ((name, state.columns.index[name]) for name in queue.spec.bounds):
                for field in (field for field in fields if getattr(queue, field)[column] < then[column]):
                    bounds[name] = replace(bounds[name], **{field: (then[column], False)})
                    changed.append(f"the {name} {field} of {queue.name} to {state.columns.show(column, then[column])}")
            specs[queue.name] = replace(queue.spec, bounds=bounds)
        return (" and ".join(changed), replace(self._settings, queues=list(specs.values()))) if changed else None

    def _with_settings(self, settings: changes.Configured) -> str | None:
        self._state.apply(settings)
        how = self._how_it_starts()
        self._state.apply(self._settings)
        return how

    def _with_job(self, **fields: object) -> str | None:
        added = replace(self._added, record=replace(self._added.record, **fields))
        for change in (changes.HoldLifted(added.id), changes.JobRemoved(added.id), added):
            self._state.apply(change)
        return self._how_it_starts()

    def _how_it_starts(self, later_ms: int = 0) -> str | None:
        state, job = self._state, self._state.jobs[self._added.id]
        with WhatIf(state, self._now_ms + later_ms) as what_if:
            decision = what_if.start_first(job)
        if decision is None:
            return None
        ways = []
        for verb, moves in (("evicting", False), ("moving", True)):
            if names := [state.jobs[it.job].name for it in decision.victims if bool(it.moves_to) == moves]:
                ways.append(f"{verb} {some(list(dict.fromkeys(names)))}")
        return f"by {' and '.join(ways)}" if ways else "on free resources"
