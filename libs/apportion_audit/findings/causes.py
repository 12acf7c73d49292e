"""The findings about starved queues that have no borrower."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from apportion.amounts import GPU, plain
from apportion_audit import terms
from apportion_audit.findings.violations import by_itself, starvation
from apportion_audit.forest import Forest
from apportion_audit.report import CauseKind, Unpaired
from apportion_audit.survey import Account, Survey
from apportion_audit.wording import figure, gpus, number
from apportion_engine import PendingReasons

_MOST_WITH_A_REASON = 25
_Cause = tuple[CauseKind, str, str]  # With its wording, and what to do.


class Causes:
    def __init__(self, survey: Survey, forest: Forest) -> None:
        self._survey, self._forest = survey, forest
        self._state, self._capacity = survey.states.get(forest.shard), survey.gpus.get(forest.shard)
        self._held = sum(top.allocated or 0 for top in forest.children[None])
        self._owed_below = {
            parent: sum(terms.deserved(child) or 0 for child in children)
            for parent, children in forest.children.items()
        }
        self._unlimited = {
            parent: sorted((it for it in children if it.quota is None), key=lambda it: -(it.allocated or 0))
            for parent, children in forest.children.items()
        }

    def findings(self, left: Mapping[str, int], obtainable: Mapping[str, int]) -> Iterator[Unpaired]:
        for rank, (name, lacking) in enumerate(left.items()):
            account, given = self._forest.by_name[name], obtainable.get(name)
            kind, cause, suggestion = self._cause(account, lacking)
            reasons = self._first_reason(name) if rank < _MOST_WITH_A_REASON and given != lacking else []
            yield Unpaired(
                shard=account.shard,
                message=f"{name} is starved of {gpus(lacking)}: {cause}. {starvation(account)}.",
                details=[f"The scheduler can give it {gpus(given)} now."] * bool(given) + reasons,
                suggestion=by_itself(self._survey) if given == lacking else suggestion,
                queue=name,
                gpus=plain(GPU, lacking),
                obtainable=figure(given),
                kind=kind,
                cause=cause,
            )

    def _cause(self, it: Account, lacking: int) -> _Cause:
        if not self._survey.knows_tree:
            return "unknown", "the cause is unknown without the Queue objects", "Add the Queue objects with --from."
        ancestors, capacity = list(self._forest.ancestors(it)), self._capacity
        for above in ancestors:
            if above.limit is not None and (above.allocated or 0) + lacking > above.limit:
                cause = (
                    f"the limit of {above.name} is too low ({number(above.allocated)} of {number(above.limit)} in use)"
                )
                return "parentLimit", cause, f"Raise the limit of {above.name}, or lower the quotas below it."
        if capacity is None or capacity - self._held < lacking:
            for above in ancestors:
                if above.quota is not None and (owed := self._owed_below[above.name]) > above.quota:
                    cause = f"the quota of {above.name} is too low (its children deserve {number(owed)}, "
                    cause += f"and it has {number(above.quota)})"
                    return "parentQuota", cause, f"Raise the quota of {above.name}, or lower the quotas below it."
            if (rival := self._unlimited_rival([it, *ancestors])) and (rival.allocated or 0) >= lacking:
                cause = f"{rival.name} has an unlimited quota, so none of its {gpus(rival.allocated)} count as borrowed"
                return "unlimitedQuota", cause, f"Give {rival.name} a quota."
            if capacity is None:
                cause = "either the shard is too small, or its jobs do not fit"
                return "unknown", cause, "Give the number of GPUs with --gpus, or add a snapshot."
            if (owed := self._owed_below[None]) > capacity:
                cause = f"the shard is too small (it has {gpus(capacity)}, and its queues deserve {number(owed)})"
                return "capacity", cause, self._for_capacity()
        free = max(capacity - self._held, 0)
        cause = f"its jobs have not started, with {gpus(free)} free" if free else "no GPU is free"
        return "fit", cause, "Use `apportion explain job` to see why its jobs are pending."

    def _unlimited_rival(self, path: list[Account]) -> Account | None:
        """Of the siblings of these that have no quota, the one that holds most."""
        rivals = (
            next((each for each in self._unlimited[branch.parent] if each is not branch), None) for branch in path
        )
        return max(filter(None, rivals), key=lambda each: each.allocated or 0, default=None)

    def _for_capacity(self) -> str:
        state = None if self._survey.is_kai else self._state
        if state and state.layout.unusable:
            return "Bring back the nodes that are not ready (see `apportion get nodes`), add nodes, or lower quotas."
        could = state is not None and state.settings.in_quota_reclaim == "disabled"
        return f"Add nodes or lower quotas{', or set inQuotaReclaim so that queue priority decides' * could}."

    def _first_reason(self, name: str) -> list[str]:
        if not (state := self._state):
            return []
        first_jobs = (job for leaf in state.tree.by_name[name].leaves() for job, _ in state.first_pending_jobs(leaf))
        with_gpus = (job for job in first_jobs if GPU in state.layout.fit(job.shape).estimate_by_name)
        jobs = sorted(with_gpus, key=lambda job: job.rank)[:1]
        return [f"Job {job.name} is pending: {self._reasons.of(job)}." for job in jobs]

    @cached_property
    def _reasons(self) -> PendingReasons:
        return PendingReasons(self._survey.states[self._forest.shard], self._survey.now_ms)
