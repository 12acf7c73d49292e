"""The findings about starved queues: those with a borrower, and those without."""

from collections.abc import Iterator
from functools import cached_property

from apportion.amounts import GPU, MILLI, plain
from apportion_audit import terms
from apportion_audit.blockers import Block
from apportion_audit.dry_run import DryRun
from apportion_audit.forest import Forest
from apportion_audit.pairing import Match
from apportion_audit.report import Blocker, BlockerKind, CauseKind, Pair, Unpaired, Victim
from apportion_audit.survey import Account, Survey
from apportion_audit.wording import gpus, number, some, until
from apportion_engine.jobs import ID_MASK
from apportion_engine.reasons import Reasons

_MOST_WITH_A_REASON = 25
# What the GPUs are, and what to do if that is the main blocker.
_BLOCKERS: dict[BlockerKind, tuple[str, str]] = {
    "otherRoom": ("to come from free room or other queues", ""),
    "minRuntime": ("held by jobs inside their minimum runtime", "Wait, or lower the minimum runtime of {borrower}."),
    "notPreemptible": (
        "held by jobs that are not preemptible",
        "Ask {borrower} to end those jobs, or to submit them as preemptible.",
    ),
    "constraints": (
        "on nodes that the waiting jobs cannot use",
        "Loosen what the jobs of {starved} require, or add nodes of the kind that they need.",
    ),
    "tooLarge": ("asked for by jobs that would not fit even the empty shard", "Ask {starved} to resize those jobs."),
    "bounds": (
        "asked for by jobs that would pass a limit, or the quota for non-preemptible work",
        "Raise that bound: `apportion explain job` names it.",
    ),
    "fairShare": (
        "asked for by jobs that would take their queue past its fair share, and so may not reclaim",
        "Raise the quota of {starved} in every resource that they use, or let its gangs start smaller.",
    ),
    "notLiable": (
        "within the borrower's fair share, which the waiting jobs would have to stay within every quota to take",
        "Raise the quotas above {starved}, or lower the weight or priority of {borrower}.",
    ),
    "fragmentation": (
        "spread so that no allowed eviction makes room for a waiting job",
        "Let the jobs of {starved} ask for less at once, or end the jobs that pin the nodes.",
    ),
}
_BY_ITSELF = "Nothing, if this is new: reclaim acts within seconds. If it lasts, check that {who} is running."
_FOR_KAI = "If it lasts, check that the jobs of {borrower} are preemptible and past reclaimMinRuntime."
_NOT_TRIED = "Run the audit with --thorough for a dry run of this pair."


def pair_finding(survey: Survey, forest: Forest, match: Match, run: DryRun | None) -> Pair:
    starved, borrower = forest.by_name[match.starved], forest.by_name[match.borrower]
    victims = run.victims.most_common() if run else []
    blockers = [_blocker(survey, block) for block in run.blocks] if run else []
    details = [blocker.message for blocker in blockers]
    if run:
        named = some([f"{job.name} ({number(lost)})" for job, lost in victims])
        returned = f"{number(run.reclaimable)} now, from {named}" if run.reclaimable else "none now"
        details.insert(0, f"Reclaim can return {returned}.")
    if (match.ours, match.theirs) != (match.starved, match.borrower):
        details.append(f"Reclaim compares their branches, {match.ours} and {match.theirs}.")
    return Pair(
        shard=forest.shard,
        message=f"{_starvation(starved)} while {borrower.name} borrows {number(terms.borrowed(borrower))} over quota: "
        f"{gpus(match.gpus)}.",
        details=details,
        suggestion=_remedy(survey, forest, run).format(
            starved=starved.name,
            borrower=borrower.name,
            who="the scheduler's reclaim action" if survey.is_kai else "the preemption service",
        ),
        starved=starved.name,
        borrower=borrower.name,
        gpus=plain(GPU, match.gpus),
        reclaimable=plain(GPU, run.reclaimable) if run else None,
        victims=[Victim(job=job.name, queue=job.queue.name, gpus=plain(GPU, lost)) for job, lost in victims],
        blockers=blockers,
    )


def _starvation(it: Account) -> str:
    return f"{it.name} is starved ({number(it.allocated)} allocated of {number(terms.deserved(it))} deserved)"


def _blocker(survey: Survey, block: Block) -> Blocker:
    when = "" if block.until_ms is None else f", {until(survey, block.until_ms)}"
    message = f"{number(block.gpus)} {'is' if block.gpus == MILLI else 'are'} {_BLOCKERS[block.kind][0]}{when}."
    return Blocker(kind=block.kind, gpus=plain(GPU, block.gpus), message=message)


def _remedy(survey: Survey, forest: Forest, run: DryRun | None) -> str:
    if run is None:
        return _NOT_TRIED if forest.shard in survey.states else _FOR_KAI
    stuck = [block for block in run.blocks if block.kind != "otherRoom"]
    return _BLOCKERS[max(stuck, key=lambda block: block.gpus).kind][1] if stuck else _BY_ITSELF


class Causes:
    """Why a queue is starved although nobody borrows from it."""

    def __init__(self, survey: Survey, forest: Forest) -> None:
        self._survey, self._forest = survey, forest
        self._state, self._capacity = survey.states.get(forest.shard), survey.gpus.get(forest.shard)
        self._held = sum(top.allocated or 0 for top in forest.children[None])
        self._owed_below = {
            parent: sum(terms.deserved(child) or 0 for child in children)
            for parent, children in forest.children.items()
        }

    def findings(self, left: dict[str, int]) -> Iterator[Unpaired]:
        for rank, (name, lacking) in enumerate(self._forest.deepest(left).items()):
            account = self._forest.by_name[name]
            kind, cause, suggestion = self._cause(account, int(lacking))
            yield Unpaired(
                shard=account.shard,
                message=f"{_starvation(account)}, and no borrower accounts for {gpus(lacking)}: {cause}.",
                details=self._first_reason(name) if rank < _MOST_WITH_A_REASON else [],
                suggestion=suggestion,
                queue=name,
                gpus=plain(GPU, int(lacking)),
                kind=kind,
                cause=cause,
            )

    def _cause(self, it: Account, lacking: int) -> tuple[CauseKind, str, str]:
        if not self._survey.knows_tree:
            return "unknown", "without the Queue objects, no borrower can be matched", "Add them with --from."
        ancestors, capacity = list(self._forest.ancestors(it)), self._capacity
        for above in ancestors:
            if above.limit is not None and (above.allocated or 0) + lacking > above.limit:
                cause = f"{above.name} holds {number(above.allocated)} of its limit of {number(above.limit)}"
                return "parentLimit", cause, f"Raise the limit of {above.name}, or lower the quotas below it."
        if capacity is None or capacity - self._held < lacking:
            for above in ancestors:
                if above.quota is not None and (owed := self._owed_below[above.name]) > above.quota:
                    cause = f"the queues in {above.name} deserve {number(owed)}, and its quota is {number(above.quota)}"
                    return "parentQuota", cause, f"Raise the quota of {above.name}, or lower the quotas below it."
            if capacity is None:
                cause = "either quotas exceed capacity or its jobs do not fit"
                return "unknown", cause, "Give the number of GPUs with --gpus, or add a snapshot."
            if (owed := self._owed_below[None]) > capacity:
                cause = f"quotas exceed capacity, with {number(owed)} deserved in a shard of {gpus(capacity)}"
                or_priority = "" if self._survey.is_kai else ", or let priority decide with inQuotaReclaim"
                return "capacity", cause, f"Add nodes or lower quotas{or_priority}."
        free = gpus(max(capacity - self._held, 0))
        return "fit", f"its jobs have not started in the {free} free", "See why they wait with `apportion explain job`."

    def _first_reason(self, name: str) -> list[str]:
        if not (state := self._state):
            return []
        state.backlog.sync()
        groups = (
            group
            for leaf in state.tree.by_name[name].leaves()
            for need, group in state.backlog.by_leaf.get(leaf, {}).items()
            if GPU in state.layout.fit(need.shape).price_by_name
        )
        jobs = [state.jobs[rank & ID_MASK] for rank in sorted(group.ranks[0] for group in groups)[:1]]
        return [f"Job {job.name} waits: {self._reasons.of(job)}." for job in jobs]

    @cached_property
    def _reasons(self) -> Reasons:
        return Reasons(self._survey.states[self._forest.shard], self._survey.now_ms)
