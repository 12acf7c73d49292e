"""The findings about starved queues that have no borrower."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from apportion.amounts import GPU, plain
from apportion.words import some
from apportion_audit import fairness
from apportion_audit.demand import waiting_groups
from apportion_audit.findings.pairing import Shortfall
from apportion_audit.findings.reservations import ClosedNodes
from apportion_audit.findings.violations import no_action_needed, usage_against_deserved
from apportion_audit.report import CauseKind, Unpaired
from apportion_audit.survey import QueueInfo, Survey
from apportion_audit.tree import QueueTree
from apportion_audit.wording import figure, gpus, in_class, number, purpose, share_by_weight, time_to
from apportion_engine import PendingReasons

_MAX_PENDING_REASONS = 25
_Cause = tuple[CauseKind, str, str]  # The kind, its wording, and the suggestion.


class Causes:
    def __init__(self, survey: Survey, tree: QueueTree) -> None:
        survey = survey.in_class(tree.gpu_class)
        self._survey, self._tree, self._class = survey, tree, tree.gpu_class
        self._state, self._capacity = survey.states.get(tree.shard), survey.gpus.get(tree.shard)
        self._closed_nodes = ClosedNodes(self._state, tree, survey.now_ms) if self._state else None
        allocated = sum(top.allocated or 0 for top in tree.children[None])
        self._allocated = max(allocated - survey.on_unusable_nodes[tree.shard], 0)  # What is taken of the capacity.
        self._deserved_by_children = {
            parent: sum(fairness.deserved(child) or 0 for child in children)
            for parent, children in tree.children.items()
        }
        self._unlimited = {
            parent: sorted((it for it in children if it.quota is None), key=lambda it: -(it.allocated or 0))
            for parent, children in tree.children.items()
        }

    def findings(self, shortfalls: Sequence[Shortfall], obtainable: Mapping[Shortfall, int]) -> Iterator[Unpaired]:
        """For those of the tree's class."""
        for rank, it in enumerate(it for it in shortfalls if it.gpu_class == self._class):
            name, short, info, given = it.queue, it.gpus, self._tree.by_name[it.queue], obtainable.get(it)
            kind, cause, suggestion = self._cause(info, short)
            reasons = self._first_reason(name) if rank < _MAX_PENDING_REASONS and given != short else []
            yield Unpaired(
                shard=info.shard,
                message=f"{name} is starved of {gpus(short, self._class)}: {cause}. "
                f"{usage_against_deserved(info, self._class)}.",
                details=[f"The scheduler can give it {gpus(given)} now."] * bool(given) + reasons,
                suggestion=no_action_needed(self._survey) if given == short else suggestion,
                queue=name,
                gpus=plain(GPU, short),
                obtainable=figure(given),
                kind=kind,
                cause=cause,
                gpu_class=self._class,
            )

    def _cause(self, it: QueueInfo, short: int) -> _Cause:
        """The first cause that applies. Quotas and capacity are blamed only if too few GPUs are free."""
        if not self._survey.has_tree:
            return "unknown", "the cause is unknown without the Queue objects", "Add the Queue objects with --from."
        ancestors, capacity = list(self._tree.ancestors(it)), self._capacity
        path, limit, quota = [it, *ancestors], in_class("limit", self._class), in_class("quota", self._class)
        for height, above in enumerate(ancestors, 1):
            if above.limit is not None and (above.allocated or 0) + short > above.limit:
                if self._quotas_fit(above.name, above.limit) and (unlimited := self._unlimited_rival(path[:height])):
                    return unlimited
                cause = f"the {limit} of {above.name} is too low "
                cause += f"({number(above.allocated)} of {number(above.limit)} in use)"
                return "parentLimit", cause, f"Raise the {limit} of {above.name}, or lower the quotas below it."
        if reserved := self._reserved(it, short):
            return reserved
        if capacity is None or capacity - self._allocated < short:
            for height, above in enumerate(ancestors, 1):
                if above.quota is not None and (deserved := self._deserved_by_children[above.name]) > above.quota:
                    if self._quotas_fit(above.name, above.quota):
                        return self._unlimited_rival(path[:height]) or self._unlimited_children(above)
                    cause = f"the {quota} of {above.name} is too low (its children deserve {number(deserved)}, "
                    cause += f"and it has {number(above.quota)})"
                    return "parentQuota", cause, f"Raise the {quota} of {above.name}, or lower the quotas below it."
            would_be_fair = capacity is not None and self._quotas_fit(None, capacity)
            if unlimited := self._unlimited_rival(path, at_least=1 if would_be_fair else short):
                return unlimited
            if capacity is None:
                cause = "either the shard is too small, or its jobs do not fit"
                return "unknown", cause, "Give the number of GPUs with --gpus, or add a snapshot."
            if (deserved := self._deserved_by_children[None]) > capacity:
                cause = f"the shard is too small (it has {gpus(capacity, self._class)}, "
                cause += f"and its queues deserve {number(deserved)})"
                return "capacity", cause, self._capacity_suggestion()
        free = max(capacity - self._allocated, 0)
        cause = f"its jobs have not started, with {gpus(free, self._class)} free"
        cause = cause if free else f"no {in_class('GPU', self._class)} is free"
        how = "Use `apportion explain job`" if self._state else "Add KAI's snapshot, or read its pods' events,"
        return "fit", cause, f"{how} to see why its jobs are pending."

    def _reserved(self, it: QueueInfo, short: int) -> _Cause | None:
        if not (self._closed_nodes and (found := self._closed_nodes.starving(it.name, short))):
            return None
        first = min(found, key=lambda each: each.until_ms)
        cause = f"nodes that it could use are reserved for {purpose(first)}, by {some([each.name for each in found])}"
        if first.from_ms > self._survey.now_ms:
            left = time_to(self._survey, first.from_ms)
            return "reservation", cause, f"Give its jobs a timeLimit that ends within {left}, or make them preemptible."
        wait = f"Wait {time_to(self._survey, first.until_ms)} for {first.name} to end"
        return "reservation", cause, f"{wait}{f', or add {it.name} to its queues' * bool(first.queues)}."

    def _quotas_fit(self, parent: str | None, bound: int) -> bool:
        """Whether the bound covers what those of its children deserve that have real quotas."""
        unlimited = sum(fairness.deserved(it) or 0 for it in self._unlimited[parent])
        return self._deserved_by_children[parent] - unlimited <= bound

    def _unlimited_rival(self, path: list[QueueInfo], at_least: int = 1) -> _Cause | None:
        """Blame the sibling of a queue on this path that uses most under an unlimited quota, if it uses that many."""
        siblings = (next((each for each in self._unlimited[queue.parent] if each is not queue), None) for queue in path)
        rival = max(filter(None, siblings), key=lambda each: each.allocated or 0, default=None)
        if rival is None or (rival.allocated or 0) < at_least:
            return None
        cause = f"{rival.name} has an unlimited quota, so none of its {gpus(rival.allocated)} count as borrowed"
        return "unlimitedQuota", cause, self._share_by_weight(rival.parent)

    def _unlimited_children(self, parent: QueueInfo) -> _Cause:
        cause = f"with unlimited quotas, the children of {parent.name} deserve more than its {gpus(parent.quota)}"
        return "unlimitedQuota", cause, self._share_by_weight(parent.name)

    def _share_by_weight(self, parent: str | None) -> str:
        return share_by_weight([it.name for it in self._unlimited[parent]], parent)

    def _capacity_suggestion(self) -> str:
        if unusable := self._survey.unusable_nodes.get(self._tree.shard):
            return f"Bring back {some(unusable)}, add nodes, or lower quotas."
        state = None if self._survey.is_kai else self._state
        if state and state.layout.unusable:
            return "Bring back the nodes that are not ready (see `apportion get nodes`), add nodes, or lower quotas."
        is_reclaim_off = state is not None and state.settings.in_quota_reclaim == "disabled"
        return f"Add nodes or lower quotas{', or set inQuotaReclaim so that queue priority decides' * is_reclaim_off}."

    def _first_reason(self, name: str) -> list[str]:
        """The pending reason of the queue's first job that asks for GPUs, if the jobs are known."""
        if not (state := self._state):
            return []
        groups = waiting_groups(state, state.tree.by_name[name], self._class)
        jobs = sorted((it.job for it in groups if it.gpus), key=lambda job: job.rank)[:1]
        return [f"Job {job.name} is pending: {self._reasons.of(job)}." for job in jobs]

    @cached_property
    def _reasons(self) -> PendingReasons:
        return PendingReasons(self._survey.states[self._tree.shard], self._survey.now_ms, self._survey.states)
