"""The changes to a job's queues and shard that might start it. Only an admin can make them."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import timedelta
from itertools import pairwise, product

from msgspec.structs import replace

from apportion.amounts import UNLIMITED
from apportion.words import some
from apportion_audit.explain.teammates import binding_caps, write_cap
from apportion_audit.explain.trial import Trial, Tried
from apportion_audit.survey import Survey
from apportion_audit.wording import in_its_terms, number, span
from apportion_engine import GPU_COLUMN, RUNNING, UNBOUNDED, WEIGHT_ONE, QueueBounds, changes, counted_by_cap, plus

_NO_BOUNDS = QueueBounds(UNLIMITED[:], UNLIMITED[:], (0, False), WEIGHT_ONE)
_NO_TERMS = replace(_NO_BOUNDS, quota=(0, False))
_MOVE_LOSSES_MS = [hours * 3_600_000 for hours in (1, 2, 4, 8, 12, 24, 48, 96, 168, 336, 720)]
_MAX_CLASSES = 4
_Change = tuple[str, changes.Configured]  # In words, and as the shard's settings.


class AdminChanges:
    def __init__(self, survey: Survey, trial: Trial) -> None:
        self._survey, self._trial = survey, trial
        self._state, self._job, self._settings = trial.state, trial.job, trial.settings

    def tried(self) -> Iterator[Tried]:
        job, with_settings = self._job, self._trial.with_settings
        if raised := self._raised_caps():
            yield f"Raise {raised[0]}", with_settings(raised[1])
        yield from self._with_more_move_loss()
        if not (job.queue.shrinks_for_waiting or self._survey.is_kai):
            name = job.queue.name
            specs = [replace(it, shrinks_for_waiting=True) if it.name == name else it for it in self._settings.queues]
            yield f"Set shrinkForWaiting on {name}", with_settings(replace(self._settings, queues=specs))
        if zeroed := self.zeroed_quotas():
            yield f"Set `quota: 0` for {zeroed[0]}", with_settings(zeroed[1])
        # While siblings have unlimited quotas, they would take whatever a higher quota above them adds.
        all_fields = (["limit"], ["quota", "limit"])[: 1 if zeroed else 2]
        for fields, gpu_class in product(all_fields, (None, *self._state.classes.accepted_by(job)[:_MAX_CLASSES])):
            if (raised := self._raised_bounds(fields, gpu_class)) and (how := with_settings(raised[1])):
                yield f"Raise {raised[0]}", how
                break
        for mode in ("withinQuota", "strictPriority")[: 1 if self._survey.is_kai else 2]:
            if how := with_settings(replace(self._settings, in_quota_reclaim=mode)):
                yield in_its_terms(self._survey, f"Set the shard's inQuotaReclaim to {mode}"), how
                break

    def _with_more_move_loss(self) -> Iterator[Tried]:
        def with_loss(loss_ms: int | None) -> str | None:
            return self._trial.with_settings(replace(self._settings, max_move_loss_ms=loss_ms))

        if self._settings.max_move_loss_ms is not None and with_loss(None):
            index = bisect_left(_MOVE_LOSSES_MS, True, key=lambda loss_ms: bool(with_loss(loss_ms)))
            loss_ms = _MOVE_LOSSES_MS[index] if index < len(_MOVE_LOSSES_MS) else None
            written = span(timedelta(milliseconds=loss_ms)) if loss_ms else "unlimited"
            yield f"Let moves lose more work, by raising the shard's maxMoveLoss to {written}", with_loss(loss_ms)

    def zeroed_quotas(self) -> _Change | None:
        """Without the unlimited quotas under which its siblings use a parent's quota."""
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

    def _raised_bounds(self, fields: list[str], gpu_class: str | None) -> _Change | None:
        """These bounds, and those of the class, raised until they just admit the job's next increment."""
        state, estimate = self._state, self._state.layout.estimate(self._job)
        state.tree.resolve(state.layout.capacity)
        specs, changed = {spec.name: spec for spec in self._settings.queues}, []
        for queue in self._job.queue.path:
            bounds, then = dict(queue.spec.bounds), plus(queue.allocated, estimate)
            for name, column in ((name, state.columns.index[name]) for name in queue.spec.bounds):
                for field in (field for field in fields if getattr(queue, field)[column] < then[column]):
                    bounds[name] = replace(bounds[name], **{field: (then[column], False)})
                    changed.append(f"the {name} {field} of {queue.name} to {state.columns.show(column, then[column])}")
            classes, terms = dict(queue.spec.gpu_classes), queue.in_class(gpu_class)
            gpus = plus(terms.allocated, estimate)[GPU_COLUMN]
            for field in (field for field in fields if getattr(terms, field)[GPU_COLUMN] < gpus):
                if gpu_class:
                    classes[gpu_class] = replace(classes.get(gpu_class, _NO_TERMS), **{field: (gpus, False)})
                    changed.append(f"the {gpu_class} {field} of {queue.name} to {number(gpus)}")
            specs[queue.name] = replace(queue.spec, bounds=bounds, gpu_classes=classes)
        return (" and ".join(changed), replace(self._settings, queues=list(specs.values()))) if changed else None

    def _raised_caps(self) -> _Change | None:
        specs, changed = {spec.name: spec for spec in self._settings.queues}, []
        for cap, needed in binding_caps(self._state, self._job).items():
            spec, most = specs[cap.queue.name], counted_by_cap(self._job, cap) + needed
            assert spec.per_user
            if cap.column == RUNNING:
                caps = replace(spec.per_user, running=most)
            else:
                resource = self._state.columns.names[cap.column]
                caps = replace(spec.per_user, resources={**spec.per_user.resources, resource: (most, False)})
            specs[spec.name] = replace(spec, per_user=caps)
            changed.append(f"the perUser cap of {spec.name} to {write_cap(self._state, cap, most)}")
        return (" and ".join(changed), replace(self._settings, queues=list(specs.values()))) if changed else None
