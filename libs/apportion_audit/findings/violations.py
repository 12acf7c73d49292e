"""The findings about starved queues that have a borrower."""

from apportion.amounts import GPU, plain
from apportion.words import some
from apportion_audit import fairness
from apportion_audit.findings.attribution import VictimLoss
from apportion_audit.findings.blockers import BlockedGpus
from apportion_audit.findings.dry_run import PairRun
from apportion_audit.findings.pairing import Match
from apportion_audit.min_runtimes import kai_min_runtimes
from apportion_audit.report import Blocker, BlockerKind, Pair, Victim
from apportion_audit.survey import QueueInfo, Survey
from apportion_audit.tree import QueueTree
from apportion_audit.wording import gpus, in_class, in_its_terms, number, until

# For each kind of blocker: its message, and the suggestion if it is the pair's largest.
_BLOCKERS: dict[BlockerKind, tuple[str, str]] = {
    "otherRoom": ("Free GPUs or other queues can supply {gpus}", ""),
    "minRuntime": ("A minimum runtime protects {gpus}", "Wait, or lower the minRuntime of {protected}."),
    "notPreemptible": (
        "Non-preemptible jobs use {gpus}",
        "Ask the owners of {borrower} to end those jobs, or to submit them as preemptible.",
    ),
    "classQuota": (
        "The quotas that {borrower} has for GPU classes protect {gpus}",
        "Give {starved} a quota of the class that it needs, and lower that of {borrower}.",
    ),
    "constraints": (
        "The pending jobs cannot use the nodes on which {borrower} has {gpus}",
        "Relax what the jobs of {starved} require, or add nodes of the kind that they need.",
    ),
    "tooLarge": (
        "Jobs that are too large even for the empty shard ask for {gpus}",
        "Ask the owners of {starved} to make those jobs smaller.",
    ),
    "bounds": (
        "Jobs that would exceed a limit, or the quota for non-preemptible jobs, ask for {gpus}",
        "Raise that limit or quota. `apportion explain job` says which one it is.",
    ),
    "fairShare": (
        "Jobs that would exceed their queue's fair share, and so may not reclaim, ask for {gpus}",
        "Raise the quota of {starved} in every resource that they use, or lower their minReplicas.",
    ),
    "failing": (
        "Jobs that keep failing, and so may evict nobody, ask for {gpus}",
        "Ask the owners of {starved} to fix those jobs, and to submit them again.",
    ),
    "knownEnds": (
        "Time limits are about to free {gpus}, so nothing is evicted for that",
        "No action needed: that room comes free about as soon as an eviction would free it.",
    ),
    "reservation": (
        "A reservation keeps the pending jobs off the nodes on which {borrower} has {gpus}",
        "Wait for it to end. Until it begins, jobs may start there if their timeLimit ends in time.",
    ),
    "otherQueue": (
        "Other queues come first, and would get {gpus}",
        "Add nodes, or raise the priority or the quota of {starved}.",
    ),
    "outranked": (
        "A subtree with a higher priority comes first under strictPriority, and keeps {gpus}",
        "Give {borrower} a limit, or raise the priority of the subtree that {starved} is in.",
    ),
    "otherWork": (
        "Jobs of other queues also use what the pending jobs need, so reclaiming {gpus} would not be enough",
        "Use `apportion explain job` to see what the jobs of {starved} are short of.",
    ),
    "notLiable": (
        "{borrower} is within its fair share and keeps {gpus}, because the pending jobs would exceed a quota",
        "Raise the quotas of the queues above {starved}, or lower the weight or the priority of {borrower}.",
    ),
    "fragmentation": (
        "No allowed eviction would make room for a pending job, so {borrower} keeps {gpus}",
        "Let the jobs of {starved} ask for less at once, or end the jobs that cannot be evicted from those nodes.",
    ),
}
_FOR_KAI = "If this lasts, check that the jobs of {borrower} are preemptible and have run for their reclaimMinRuntime."
_UNUSABLE = " GPUs that are in use on {unusable} cannot go to another job."
_NOT_TRIED = "Run the audit with --thorough to see what reclaim can return."


def pair_finding(survey: Survey, tree: QueueTree, match: Match, run: PairRun | None) -> Pair:
    starved, borrower = tree.by_name[match.starved], tree.by_name[match.borrower]
    victims = run.victims if run else []
    blockers = [_blocker(survey, part, borrower) for part in run.blocked] if run else []
    details = [blocker.message for blocker in blockers]
    if run:
        named = some(list(map(_victim, victims))) + ", if no other queue comes first" * run.was_alone
        returned = f"{gpus(run.reclaimable)} now, by evicting {named}" if run.reclaimable else "nothing now"
        details.insert(0, f"Reclaim can return {returned}.")
    if (match.starved_subtree, match.borrower_subtree) != (match.starved, match.borrower):
        subtrees = f"{match.starved_subtree} and {match.borrower_subtree}"
        details.append(f"Reclaim decides by comparing the subtrees {subtrees}.")
    return Pair(
        shard=tree.shard,
        message=f"{starved.name} is starved of {gpus(match.gpus, match.gpu_class)} that {borrower.name} has borrowed. "
        f"{usage_against_deserved(starved, match.gpu_class)}, "
        f"and {borrower.name} is {number(fairness.borrowed(borrower))} over its {in_class('quota', match.gpu_class)}.",
        details=details,
        suggestion=_suggestion(survey, tree, starved, run).format(
            starved=starved.name,
            borrower=borrower.name,
            protected=_whose_min_runtime(survey, tree, match),
            unusable=some(survey.unusable_nodes.get(tree.shard, [])),
        ),
        starved=starved.name,
        borrower=borrower.name,
        gpus=plain(GPU, match.gpus),
        reclaimable=plain(GPU, run.reclaimable) if run else None,
        victims=[
            Victim(job=job.name, queue=job.queue.name, gpus=plain(GPU, lost), loses=plain(GPU, total))
            for job, lost, total in victims
        ],
        blockers=blockers,
        gpu_class=match.gpu_class,
    )


def usage_against_deserved(it: QueueInfo, gpu_class: str | None) -> str:
    return f"It uses {number(it.allocated)} of the {gpus(fairness.deserved(it), gpu_class)} that it deserves"


def no_action_needed(survey: Survey) -> str:
    check = "read the events of the pending pods" if survey.is_kai else "check that the preemption service is running"
    return f"No action needed: reclaim acts within seconds. If this lasts, {check}."


def _whose_min_runtime(survey: Survey, tree: QueueTree, match: Match) -> str:
    """By default, KAI ignores a minimum runtime that is set below the subtree that it compares."""
    rules = kai_min_runtimes(survey.states[tree.shard]) if tree.shard in survey.states else None
    return match.borrower_subtree if rules and not rules.starts_at_leaf else match.borrower


def _victim(it: VictimLoss) -> str:
    return f"{it.job.name} ({number(it.gpus)}{f' of the {number(it.total)} that it would lose' * (it.total > it.gpus)})"


def _blocker(survey: Survey, part: BlockedGpus, borrower: QueueInfo) -> Blocker:
    when = "" if part.until_ms is None else f" {until(survey, part.until_ms)}"
    message = _BLOCKERS[part.kind][0].format(gpus=gpus(part.gpus), borrower=borrower.name) + f"{when}."
    return Blocker(kind=part.kind, gpus=plain(GPU, part.gpus), message=message)


def _suggestion(survey: Survey, tree: QueueTree, starved: QueueInfo, run: PairRun | None) -> str:
    if run is None and tree.shard in survey.states:
        return _NOT_TRIED
    if run is None:
        return _FOR_KAI + _UNUSABLE * bool(survey.on_unusable_nodes[tree.shard])
    stuck = [part for part in run.blocked if part.kind != "otherRoom"]
    if not stuck:
        return no_action_needed(survey)
    kind = max(stuck, key=lambda part: part.gpus).kind
    if kind == "otherQueue" and starved.quota is None:
        return "Add nodes, or raise the priority of {starved}."
    advice = in_its_terms(survey, _BLOCKERS[kind][1])
    if kind in ("tooLarge", "constraints") and tree.shard in survey.unusable_nodes:
        return f"Bring back {{unusable}}. If that is not enough, {advice[0].lower()}{advice[1:]}"
    return advice
