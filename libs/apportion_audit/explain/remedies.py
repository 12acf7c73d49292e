"""What would start a pending job.

A remedy is named only if it works. Each candidate, such as a higher quota or a lower minReplicas, is applied to the
survey's state, and the real scheduler is asked whether the job would then start.
"""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import timedelta
from itertools import pairwise

from msgspec.structs import replace

from apportion.amounts import UNLIMITED
from apportion.words import some
from apportion_audit.findings.dry_run import runtime_ends_ms
from apportion_audit.survey import WHOLE_GPUS, Survey
from apportion_audit.wording import in_its_terms, span, time_to
from apportion_engine import (
    NEVER,
    UNBOUNDED,
    WEIGHT_ONE,
    Decision,
    Job,
    QueueBounds,
    State,
    WhatIf,
    access_of,
    as_added,
    changes,
    plus,
)

_NO_BOUNDS = QueueBounds(UNLIMITED[:], UNLIMITED[:], (0, False), WEIGHT_ONE)
_MINUTE_MS, _HOUR_MS = 60_000, 3_600_000
_MOVE_LOSSES_MS = [hours * _HOUR_MS for hours in (1, 2, 4, 8, 12, 24, 48, 96, 168, 336, 720)]
_MAX_TRIES = 8
_FAILING = (
    "Fix what makes it fail, and submit it again. After three failures in a row, a job waits for free room and evicts "
    "nobody, until an attempt runs for ten minutes."
)
_AWAITS_ENDS = "No action needed: time limits free its room about as soon as it could start {}."
_IS_PATIENT = "No action needed: unless room comes free first, it starts {}, once its wait outweighs the work lost."
_DAMPED = "Wait. It was in a loop of evictions, so for a while it takes only free room."
_WITHOUT_REMEDY: dict[str | None, str] = {
    "tooLarge": "It would not fit even the empty shard, so change its request, or add nodes that it can use.",
    "bounds": "It needs both room within its queue's limit or quota, and free resources on the nodes.",
}


class RemedyFinder:
    """`remedies` changes the state."""

    def __init__(self, survey: Survey, state: State, job: Job) -> None:
        self._survey, self._state, self._job, self._now_ms = survey, state, job, survey.now_ms
        self._settings, self._added = state.settings, as_added(job)
        self.starts_now = self._how_it_starts()

    def remedies(self, is_certain: bool) -> Iterator[str]:
        if how := self.starts_now:
            verdict = "No action needed:" if is_certain else "By what is modelled,"
            yield f"{verdict} it can start now, {how}, unless a job ahead of it gets there first."
            return
        with WhatIf(self._state, self._now_ms) as what_if:
            obstacle = what_if.obstacle(self._job)  # Asked first, because the candidates replace the job.
            postponed = what_if.postponed(self._job)
        if postponed:
            yield (_AWAITS_ENDS if postponed.for_known_ends else _IS_PATIENT).format(self._how(postponed.decision))
            return
        # Nothing is tried for these two, since any change would seem to help by clearing the job's record.
        if obstacle == "failing" or self._state.damping.denies_victims(self._job.id, self._now_ms):
            yield _FAILING if obstacle == "failing" else _DAMPED
            return
        hold = self._state.holds.get(self._job)
        if is_due := bool(hold and hold.start_ms is not None):
            yield "No action needed: room is held for it, and time limits say when that is free."
        shape, replicas = self._job.shape, self._job.increment
        others = ((name, it) for name, it in self._survey.states.items() if it is not self._state)
        elsewhere = [name for name, it in others if it.layout.fit(shape).could_ever_fit(replicas)]
        found = [f"{change}: it would start {how}." for change, how in self._candidates() if how]
        if obstacle == "tooLarge":
            found += [f"Submit it to a queue of shard {name}, whose nodes it fits." for name in elsewhere]
        advice = _WITHOUT_REMEDY.get(obstacle, "Add nodes, or wait for other jobs to end.")
        if not found and not obstacle and (zeroed := self._zeroed_quotas()):
            advice += f" So that siblings share by weight, set `quota: 0` for {zeroed[0]}."
        yield from found or [f"No single change to the job or its queue would start it. {advice}"] * (not is_due)

    def _candidates(self) -> Iterator[tuple[str, str | None]]:
        """Each change, and how the job would start after it, which is None if it would not."""
        state, job = self._state, self._job
        waits_ms = [
            end_ms - self._now_ms for end_ms in runtime_ends_ms(state, state.allocations.values(), self._now_ms)
        ]
        if waits_ms and self._how_it_starts(waits_ms[-1]):
            wait_ms = waits_ms[bisect_left(waits_ms, True, key=lambda wait_ms: bool(self._how_it_starts(wait_ms)))]
            yield (
                f"Wait {span(timedelta(milliseconds=wait_ms))} for minimum runtimes to end",
                self._how_it_starts(wait_ms),
            )
        yield from self._without_reservations()
        yield from self._with_more_move_loss()
        if not (job.queue.shrinks_for_waiting or self._survey.is_kai):
            name = job.queue.name
            specs = [replace(it, shrinks_for_waiting=True) if it.name == name else it for it in self._settings.queues]
            yield f"Set shrinkForWaiting on {name}", self._with_settings(replace(self._settings, queues=specs))
        zeroed = self._zeroed_quotas()
        if zeroed and (how := self._with_settings(zeroed[1])):
            yield f"Set `quota: 0` for {zeroed[0]}", how
        # While siblings have unlimited quotas, they would take whatever a higher quota above them adds.
        for fields in (["limit"], ["quota", "limit"])[: 1 if zeroed else 2]:
            if (raised := self._raised_bounds(fields)) and (how := self._with_settings(raised[1])):
                yield f"Raise {raised[0]}", how
                break
        for mode in ("withinQuota", "strictPriority")[: 1 if self._survey.is_kai else 2]:
            if how := self._with_settings(replace(self._settings, in_quota_reclaim=mode)):
                yield in_its_terms(self._survey, f"Set the shard's inQuotaReclaim to {mode}"), how
                break
        if job.active:
            return
        priorities = [
            other.record.priority for other in state.jobs.values() if other.queue is job.queue and other.active
        ]
        if (priority := max(priorities, default=job.record.priority - 1) + 1) > job.record.priority:
            yield f"Submit it with priority {priority}", self._with_job(priority=priority)
        yield from self._with_a_shorter_limit()
        if not job.record.preemptible:
            yield "Submit it as preemptible", self._with_job(preemptible=True)
        kept = tuple(it for it in job.record.request.require if self._survey.is_kai and it[0] == WHOLE_GPUS)
        if len(job.record.request.require) > len(kept):
            anywhere = replace(job.record.request, require=kept)
            yield in_its_terms(self._survey, "Submit it without `require`"), self._with_job(request=anywhere)
        if job.min_remaining > 1:
            yield in_its_terms(self._survey, "Submit it with minReplicas 1"), self._with_job(min_replicas=1)

    def _without_reservations(self) -> Iterator[tuple[str, str]]:
        """The first end of a reservation at which it could start."""
        if not access_of(self._state, self._job, self._now_ms).closed:
            return
        for each in sorted(self._state.reservations.reservations, key=lambda it: it.until_ms)[:_MAX_TRIES]:
            if how := self._how_it_starts(max(each.until_ms - self._now_ms, 0)):
                yield f"Wait {time_to(self._survey, each.until_ms)} for the end of reservation {each.name}", how
                return

    def _with_more_move_loss(self) -> Iterator[tuple[str, str | None]]:
        def with_loss(loss_ms: int | None) -> str | None:
            return self._with_settings(replace(self._settings, max_move_loss_ms=loss_ms))

        if self._settings.max_move_loss_ms is not None and with_loss(None):
            index = bisect_left(_MOVE_LOSSES_MS, True, key=lambda loss_ms: bool(with_loss(loss_ms)))
            loss_ms = _MOVE_LOSSES_MS[index] if index < len(_MOVE_LOSSES_MS) else None
            written = span(timedelta(milliseconds=loss_ms)) if loss_ms else "unlimited"
            yield f"Let moves lose more work, by raising the shard's maxMoveLoss to {written}", with_loss(loss_ms)

    def _with_a_shorter_limit(self) -> Iterator[tuple[str, str]]:
        """The longest, in whole minutes, with which it would be gone when a hold or a reservation begins."""
        state, job = self._state, self._job
        holds = (hold for holder, hold in state.holds.items() if holder.id != job.id)
        ends_ms = [hold.start_ms - state.grace_ms(job) for hold in holds if hold.start_ms is not None]
        ends_ms += [it.from_ms for it in access_of(state, job, self._now_ms).closed]
        limits_ms = {(end_ms - self._now_ms - 1) // _MINUTE_MS * _MINUTE_MS for end_ms in ends_ms}
        shorter = sorted((it for it in limits_ms if 0 < it < (job.record.time_limit_ms or NEVER)), reverse=True)
        for limit_ms in shorter[: _MAX_TRIES - 1] + shorter[_MAX_TRIES - 1 :][-1:]:
            if how := self._with_job(time_limit_ms=limit_ms):
                yield f"Submit it now with a timeLimit of {span(timedelta(milliseconds=limit_ms))} or less", how
                return

    def _zeroed_quotas(self) -> tuple[str, changes.Configured] | None:
        """A description, and settings without the unlimited quotas under which its siblings use a parent's quota."""
        state, specs, changed = self._state, {spec.name: spec for spec in self._settings.queues}, []
        asked = [column for column, _ in state.layout.estimate(self._job)]
        state.tree.resolve(state.layout.capacity)
        for ours, parent in pairwise(self._job.queue.path):
            for column in (column for column in asked if parent.quota[column] != UNBOUNDED):
                unlimited = [it for it in parent.children if it.quota[column] == UNBOUNDED]
                if any(it.allocated[column] for it in unlimited if it is not ours):
                    resource = state.columns.names[column]
                    for spec in (specs[it.name] for it in unlimited):
                        bounds = replace(spec.bounds.get(resource, _NO_BOUNDS), quota=(0, False))
                        specs[spec.name] = replace(spec, bounds={**spec.bounds, resource: bounds})
                    changed.append(f"the {resource} of {some([it.name for it in unlimited])}")
        return (", and for ".join(changed), replace(self._settings, queues=list(specs.values()))) if changed else None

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
        return None if decision is None else self._how(decision)

    def _how(self, decision: Decision) -> str:
        if decision.rule == "backfill":
            return "in room that is held for a later start"
        if decision.rule == "lend":
            return "in room that is held for another job, and be stopped when that can start"
        state, ways = self._state, []
        for verb, moves in (("evicting", False), ("moving", True)):
            if names := [state.jobs[it.job].name for it in decision.victims if bool(it.moves_to) == moves]:
                ways.append(f"{verb} {some(list(dict.fromkeys(names)))}")
        return f"by {' and '.join(ways)}" if ways else "on free resources"
