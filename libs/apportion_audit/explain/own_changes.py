"""What a job's user can try: waiting for something to end, or submitting the job in another way."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from itertools import islice

from msgspec.structs import replace

from apportion.resources import CONTAINER_ENGINE_LABEL
from apportion_audit.explain.trial import Trial, Tried
from apportion_audit.findings.dry_run import runtime_ends_ms
from apportion_audit.survey import WHOLE_GPUS, Survey
from apportion_audit.wording import in_its_terms, span, time_to
from apportion_engine import CLASS_LABEL, GPU_COLUMN, NEVER, access_of

_MINUTE_MS = 60_000
_MAX_TRIES, _MAX_CLASSES_NAMED = 8, 3


class OwnChanges:
    def __init__(self, survey: Survey, trial: Trial) -> None:
        self._survey, self._trial = survey, trial
        self._state, self._job, self._now_ms = trial.state, trial.job, trial.now_ms

    def waits(self) -> Iterator[Tried]:
        state, how_it_starts = self._state, self._trial.how_it_starts
        waits_ms = [
            end_ms - self._now_ms for end_ms in runtime_ends_ms(state, state.allocations.values(), self._now_ms)
        ]
        if waits_ms and how_it_starts(waits_ms[-1]):
            wait_ms = waits_ms[bisect_left(waits_ms, True, key=lambda wait_ms: bool(how_it_starts(wait_ms)))]
            yield f"Wait {span(timedelta(milliseconds=wait_ms))} for minimum runtimes to end", how_it_starts(wait_ms)
        yield from self._without_reservations()

    def submissions(self) -> Iterator[Tried]:
        """These replace the job in the state."""
        job, with_job = self._job, self._trial.with_job
        if job.active:
            return
        if (priority := self._higher_priority()) is not None:
            yield f"Submit it with priority {priority}", with_job(priority=priority)
        yield from self._with_a_shorter_limit()
        if not job.record.preemptible:
            yield "Submit it as preemptible", with_job(preemptible=True)
        yield from (widened := list(self._with_more_classes()))
        request = job.record.request
        kept = tuple(it for it in request.require if it[0] in (WHOLE_GPUS, CONTAINER_ENGINE_LABEL))
        if not widened and len(request.require) > len(kept):
            yield (
                in_its_terms(self._survey, "Submit it without `require`"),
                with_job(request=replace(request, require=kept)),
            )
        if job.min_remaining > 1:
            yield in_its_terms(self._survey, "Submit it with minReplicas 1"), with_job(min_replicas=1)

    def _higher_priority(self) -> int | None:
        """Above its leaf's running jobs, but only if all of the leaf's jobs are known to be one person's.

        The jobs of a shared credential have one user, whoever submitted them.
        """
        leaf, record, survey = self._job.queue, self._job.record, self._survey
        if len(leaf.users) > 1 or not (survey.is_for_an_admin or survey.reader.account == record.user):
            return None
        priority = max(
            (it.job.record.priority + 1 for it in self._state.running.get(leaf, ())), default=record.priority
        )
        most = next((it.spec.max_priority for it in leaf.path if it.spec.max_priority is not None), priority)
        return priority if record.priority < priority <= most else None

    def _with_more_classes(self) -> Iterator[Tried]:
        """Each of a few more classes that it could accept. Those with the most free GPUs are tried first."""
        request, accepted = self._job.record.request, self._job.shape.classes
        if accepted is None or self._survey.is_kai:
            return
        free = Counter[str]()
        for node in self._state.layout.nodes:
            if node.gpu_class and node.gpu_class not in accepted:
                free[node.gpu_class] += node.free[GPU_COLUMN]

        def widened(name: str) -> Tried:
            require = dict(request.require) | {CLASS_LABEL: tuple(sorted((*accepted, name)))}
            how = self._trial.with_job(request=replace(request, require=tuple(require.items())))
            return f"Let it run on {name} too, by submitting it with `--class {','.join(require[CLASS_LABEL])}`", how

        tried = (widened(name) for name, _ in free.most_common(_MAX_TRIES))
        yield from islice((it for it in tried if it[1]), _MAX_CLASSES_NAMED)

    def _without_reservations(self) -> Iterator[Tried]:
        """The first end of a reservation at which it could start."""
        if not access_of(self._state, self._job, self._now_ms).closed:
            return
        for each in sorted(self._state.reservations.reservations, key=lambda it: it.until_ms)[:_MAX_TRIES]:
            if how := self._trial.how_it_starts(max(each.until_ms - self._now_ms, 0)):
                yield f"Wait {time_to(self._survey, each.until_ms)} for the end of reservation {each.name}", how
                return

    def _with_a_shorter_limit(self) -> Iterator[Tried]:
        """The longest, in whole minutes, with which it would be gone when a hold or a reservation begins."""
        state, job = self._state, self._job
        holds = (hold for holder, hold in state.holds.items() if holder.id != job.id)
        ends_ms = [hold.start_ms - state.grace_ms(job) for hold in holds if hold.start_ms is not None]
        ends_ms += [it.from_ms for it in access_of(state, job, self._now_ms).closed]
        most_ms = next(filter(None, (it.spec.max_time_limit_ms for it in job.queue.path)), NEVER)
        limits_ms = {min((end_ms - self._now_ms - 1) // _MINUTE_MS * _MINUTE_MS, most_ms) for end_ms in ends_ms}
        shorter = sorted((it for it in limits_ms if 0 < it < (job.record.time_limit_ms or NEVER)), reverse=True)
        for limit_ms in shorter[: _MAX_TRIES - 1] + shorter[_MAX_TRIES - 1 :][-1:]:
            if how := self._trial.with_job(time_limit_ms=limit_ms):
                yield f"Submit it now with a timeLimit of {span(timedelta(milliseconds=limit_ms))} or less", how
                return
