"""The findings about starved queues that have a borrower."""

from apportion.amounts import GPU, MILLI, plain
from apportion_audit import terms
from apportion_audit.findings.blockers import Block
from apportion_audit.findings.dry_run import PairRun
from apportion_audit.findings.pairing import Match
from apportion_audit.findings.transfers import Loss
from apportion_audit.forest import Forest
from apportion_audit.report import Blocker, BlockerKind, Pair, Victim
from apportion_audit.survey import Account, Survey
from apportion_audit.wording import gpus, number, some, until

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
    "otherQueue": (
        "going to other queues, which come first",
        "Add nodes, or raise the priority or the quota of {starved}.",
    ),
    "outranked": (
        "held by a branch of higher priority, which comes first under strictPriority",
        "Give {borrower} a limit, or raise the priority of the branch of {starved}.",
    ),
    "otherWork": (
        "not enough, since other queues' jobs also hold what the waiting ones need",
        "See what the jobs of {starved} are short of with `apportion explain job`.",
    ),
    "notLiable": (
        "within the borrower's fair share, which the waiting jobs would have to stay within every quota to take",
        "Raise the quotas above {starved}, or lower the weight or priority of {borrower}.",
    ),
    "fragmentation": (
        "not taken, since no allowed eviction would make room for a waiting job",
        "Let the jobs of {starved} ask for less at once, or end the jobs that pin the nodes.",
    ),
}
_FOR_KAI = "If it lasts, check that the jobs of {borrower} are preemptible and past reclaimMinRuntime."
_NOT_TRIED = "Run the audit with --thorough for a dry run of this pair."


def pair_finding(survey: Survey, forest: Forest, match: Match, run: PairRun | None) -> Pair:
    starved, borrower = forest.by_name[match.starved], forest.by_name[match.borrower]
    victims = run.victims if run else []
    blockers = [_blocker(survey, block) for block in run.blocks] if run else []
    details = [blocker.message for blocker in blockers]
    if run:
        named = some(list(map(_victim, victims))) + ", if no other queue comes first" * run.alone
        returned = f"{number(run.reclaimable)} now, from {named}" if run.reclaimable else "none now"
        details.insert(0, f"Reclaim can return {returned}.")
    if (match.ours, match.theirs) != (match.starved, match.borrower):
        details.append(f"Reclaim compares their branches, {match.ours} and {match.theirs}.")
    return Pair(
        shard=forest.shard,
        message=f"{starvation(starved)} while {borrower.name} borrows {number(terms.borrowed(borrower))} over quota: "
        f"{gpus(match.gpus)}.",
        details=details,
        suggestion=_remedy(survey, forest, run).format(starved=starved.name, borrower=borrower.name),
        starved=starved.name,
        borrower=borrower.name,
        gpus=plain(GPU, match.gpus),
        reclaimable=plain(GPU, run.reclaimable) if run else None,
        victims=[
            Victim(job=job.name, queue=job.queue.name, gpus=plain(GPU, lost), loses=plain(GPU, in_all))
            for job, lost, in_all in victims
        ],
        blockers=blockers,
    )


def starvation(it: Account) -> str:
    return f"{it.name} is starved ({number(it.allocated)} allocated of {number(terms.deserved(it))} deserved)"


def by_itself(survey: Survey) -> str:
    who = "the scheduler's reclaim action" if survey.is_kai else "the preemption service"
    return f"Nothing, if this is new: reclaim acts within seconds. If it lasts, check that {who} is running."


def _victim(it: Loss) -> str:
    return f"{it.job.name} ({number(it.gpus)}{f' of the {number(it.in_all)} that it loses' * (it.in_all > it.gpus)})"


def _blocker(survey: Survey, block: Block) -> Blocker:
    when = "" if block.until_ms is None else f", {until(survey, block.until_ms)}"
    message = f"{number(block.gpus)} {'is' if block.gpus == MILLI else 'are'} {_BLOCKERS[block.kind][0]}{when}."
    return Blocker(kind=block.kind, gpus=plain(GPU, block.gpus), message=message)


def _remedy(survey: Survey, forest: Forest, run: PairRun | None) -> str:
    if run is None:
        return _NOT_TRIED if forest.shard in survey.states else _FOR_KAI
    stuck = [block for block in run.blocks if block.kind != "otherRoom"]
    return _BLOCKERS[max(stuck, key=lambda block: block.gpus).kind][1] if stuck else by_itself(survey)
