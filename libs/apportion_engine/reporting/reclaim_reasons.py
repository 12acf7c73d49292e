"""Whether a waiting job may reclaim, and what the queues that have borrowed run."""

from functools import cache, partial

from apportion_engine.model.columns import plus, within
from apportion_engine.model.entities import Job
from apportion_engine.model.queues import FACTOR_ONE
from apportion_engine.policy.class_rights import claims_of
from apportion_engine.reporting.borrowers import Borrowers
from apportion_engine.reporting.time_reasons import length
from apportion_engine.session import Session

_MAX_CLAIMS_NAMED = 3


class ReclaimReasons:
    """Valid until the state changes."""

    def __init__(self, session: Session) -> None:
        self._session, self._borrowers = session, cache(partial(Borrowers, session))

    def of(self, job: Job) -> str:
        """A sentence for each of its claims. With classes, one in the whole shard that gains nothing is left out."""
        claims = list(claims_of(self._session, job))
        if claims[1:] and (self._above_its_share(job, None) or not self._borrowers(None).replicas_for(job).evictable):
            claims.remove(None)
        return ". ".join(self._above_its_share(job, it) or self._within(job, it) for it in claims[:_MAX_CLAIMS_NAMED])

    def _usage_then(self, job: Job, gpu_class: str | None) -> list[int]:
        return plus(job.queue.in_class(gpu_class).allocated, self._session.layout.estimate(job))

    def _above_its_share(self, job: Job, gpu_class: str | None) -> str | None:
        columns, leaf = self._session.state.columns, job.queue
        ceilings = self._session.shares_in(gpu_class)[leaf].reclaim_ceiling
        for column, (amount, ceiling) in enumerate(zip(self._usage_then(job, gpu_class), ceilings, strict=True)):
            if amount > ceiling:
                is_lowered = any(queue.weight_factor < FACTOR_ONE for queue in leaf.in_class(gpu_class).path)
                return (
                    f"It cannot reclaim{f' {gpu_class}' * bool(gpu_class)}, because queue {leaf.name} would use "
                    f"{columns.show(column, amount)} {columns.name_in_class(column, gpu_class)}, above its fair share "
                    f"of {columns.show(column, ceiling)}{', which its past usage counts against' * is_lowered}"
                )
        return None

    def _within(self, job: Job, gpu_class: str | None) -> str:
        fair_share = self._session.shares_in(gpu_class)[job.queue].fair_share
        bound = "fair share" if within(self._usage_then(job, gpu_class), fair_share) else "quota or fair share"
        of_class = f" of {gpu_class}" * bool(gpu_class)
        return f"Queue {job.queue.name} is within its {bound}{of_class}, {self._what_borrowers_run(job, gpu_class)}"

    def _what_borrowers_run(self, job: Job, gpu_class: str | None) -> str:
        replicas = self._borrowers(gpu_class).replicas_for(job)
        if not replicas.total:
            return "but no other queue has borrowed anything that it may take back"
        protected = [f"{replicas.non_preemptible} not preemptible"] if replicas.non_preemptible else []
        if replicas.within_min_runtime:
            left = length(replicas.protected_until_ms - self._session.now_ms)
            protected.append(f"{replicas.within_min_runtime} inside minRuntime for up to another {left}")
        counts = f"the queues that have borrowed run {replicas.total} replica{'' if replicas.total == 1 else 's'}"
        counts += f" ({', '.join(protected)})" if protected else ""
        return (
            f"and {counts}. It reclaims if evicting some would let it start" if replicas.evictable else f"but {counts}"
        )
