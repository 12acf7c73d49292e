"""The audit: for each shard, pair the starved queues with borrowers, make a dry run, and collect the findings."""

from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from operator import attrgetter

from apportion.amounts import MILLI
from apportion.words import counted, some
from apportion_audit import fairness
from apportion_audit.findings import reservations, waste
from apportion_audit.findings.causes import Causes
from apportion_audit.findings.dry_run import DryRun, can_run_whole, dry_run
from apportion_audit.findings.pairing import Match, Shortfall, pair
from apportion_audit.findings.users import starved_user_findings
from apportion_audit.findings.violations import pair_finding
from apportion_audit.gaps import Gaps
from apportion_audit.overview import overview
from apportion_audit.report import CauseKind, Pair, Report, Unpaired, Unused
from apportion_audit.survey import Survey
from apportion_audit.tree import QueueTree, shard_trees
from apportion_audit.wording import gpus, number, percent

IDLE_BELOW, IDLE_AFTER = 0.1, timedelta(minutes=5)
_SHORT_BECAUSE: dict[CauseKind, str] = {
    "capacity": "because the cluster is too small",
    "parentQuota": "because a parent queue's quota is too low",
    "parentLimit": "because a parent queue's limit is too low",
    "unlimitedQuota": "because of unlimited quotas",
    "reservation": "because nodes are reserved",
    "fit": "because their jobs have not started",
    "unknown": "for a reason that the input does not show",
}


def audit(
    survey: Survey, *, idle_below: float = IDLE_BELOW, idle_after: timedelta = IDLE_AFTER, thorough: bool = False
) -> Report:
    """With `thorough`, the dry run covers all of every shard, however long that takes."""
    report = overview(survey)
    of_classes = [tree for name, it in sorted(survey.classes.items()) for tree in shard_trees(it.queues, name)]
    for tree in shard_trees(survey.queues):
        classes = [it for it in of_classes if it.shard == tree.shard]
        trees = {it.gpu_class: it for it in (tree, *classes)}
        matches, unpaired = pair(tree, classes, survey.states.get(tree.shard))
        if not survey.has_tree:
            matches, unpaired = [], [Shortfall(it.name, short) for it in tree.order if (short := fairness.starved(it))]
        run = _dry_run(survey, tree, matches, unpaired, thorough, report.unknown)
        report.pairs.extend(pair_finding(survey, trees[it.gpu_class], it, run.pairs.get(it)) for it in matches)
        for each in trees.values():
            report.unpaired.extend(Causes(survey, each).findings(unpaired, run.unpaired))
            report.unused.extend(waste.unused_findings(each))
        report.starved_users.extend(starved_user_findings(survey, tree.shard))
        report.idle.extend(waste.idle_findings(survey, tree, idle_below, idle_after))
        report.starvation.extend(waste.starvation_findings(survey, tree))
        report.reservations.extend(reservations.reserved_findings(survey, tree.shard))
    report.starved_users.sort(key=lambda it: (-(it.waited_seconds or 0), it.allocated - it.equal_part))
    report.idle_jobs.extend(waste.idle_job_findings(survey, idle_below, idle_after, report.unknown))
    report.reservations.sort(key=attrgetter("starts_in_seconds", "name"))
    for findings in (report.pairs, report.unpaired, report.unused):
        findings.sort(key=attrgetter("gpus"), reverse=True)
    report.idle.sort(key=lambda it: -it.recoverable)
    report.starvation.sort(key=lambda it: -it.gpu_hours)
    report.activity.extend(waste.activity_findings(survey))
    Gaps(survey).add_to(report)
    return report.model_copy(update={"summary": _summary(survey, report)})


def _dry_run(
    survey: Survey, tree: QueueTree, matches: list[Match], unpaired: list[Shortfall], thorough: bool, unknown: list[str]
) -> DryRun:
    state, starved = survey.states.get(tree.shard), sum(it.gpus for it in matches) + sum(it.gpus for it in unpaired)
    if state is None or not starved:
        return DryRun({}, {})
    if thorough or can_run_whole(state, starved):
        return dry_run(state, matches, unpaired, survey.now_ms, whole=True)
    run = dry_run(state, matches, unpaired, survey.now_ms, whole=False) if matches else DryRun({}, {})
    tried = len(run.pairs)
    which = f"its {tried:,} largest of {len(matches):,} pairs" if tried < len(matches) else "its pairs"
    outcome = (
        f"the dry run tried only {which}, one at a time. In the real cluster, other queues may gain or lose instead"
        if tried
        else "it had no dry run"
    )
    unknown.append(f"Shard {tree.shard} is large, so {outcome}. Use --thorough to run the whole shard.")
    return run


def _summary(survey: Survey, report: Report) -> str:
    if not report.queues:
        return "There are no queues to audit."
    if all(row.allocated is None for row in report.queues):
        return "The input does not show how many GPUs the queues use."
    borrowed, unpaired = _sum(it.gpus for it in report.pairs), _sum(it.gpus for it in report.unpaired)
    parts = []
    if borrowed:
        tried = [it.reclaimable for it in report.pairs if it.reclaimable is not None]
        at_least = "at least " * (len(tried) < len(report.pairs))
        parts.append(f"Queues are {gpus(borrowed)} short of their quota because other queues have borrowed GPUs.")
        parts += [f"Reclaim can return {at_least}{number(_sum(tried))} now."] if tried else []
    if unpaired and not survey.has_tree:
        parts.append("Some queues are starved.")
    elif unpaired:
        kind, *others = {it.kind for it in report.unpaired}
        why = "for several reasons other than borrowing" if others else _SHORT_BECAUSE[kind]
        parts.append(f"Queues are {'another ' if borrowed else ''}{gpus(unpaired)} short of their quota {why}.")
    if by_class := _by_class([*report.pairs, *report.unpaired]):
        parts.append(f"The shortage includes {by_class}.")
    if users := len({it.user for it in report.starved_users}):
        who = "1 user is starved within a queue" if users == 1 else f"{users:,} users are starved within their queues"
        parts.append(f"{who}, because teammates hold more than an equal part.")
    if not parts:
        known = all(row.starved is not None for row in report.queues)
        parts.append("No queue is starved." if known else "No queue is known to be starved.")
    if kept := _sum(it.idle_gpus for it in report.reservations):
        parts.append(f"Reservations keep {gpus(kept)} idle.")
    if idle := report.recoverable_gpus:
        parts.append(f"About {gpus(idle * MILLI)} can be recovered from idle jobs.")
    elif report.idle_jobs:
        parts.append(f"Idle jobs hold {gpus(_sum(it.gpus for it in report.idle_jobs))}.")
    if survey.has_tree and (unused := _sum([report.unused_gpus])):
        parts.append(f"Queues leave {gpus(unused)} of their quota unused.")
    if by_class := _by_class(report.unused):
        parts.append(f"The quotas by class leave {by_class} unused.")
    allocated, measured = _sum(it.allocated or 0 for it in report.shards), _sum(it.measured for it in report.shards)
    if allocated:
        known_for = f"was measured for {percent(min(measured / allocated, 1))} of" if measured else "is unknown for"
        parts.append(f"Utilisation {known_for} the {gpus(allocated)} in use.")
    if doubtful := sum(bool(it.not_modelled) for section in report.sections for it in section):
        parts.append(f"The input uses things that are not modelled, which may change {counted(doubtful, 'finding')}.")
    return " ".join(parts)


def _by_class(findings: Iterable[Pair | Unpaired | Unused]) -> str:
    totals = Counter[str]()
    for it in findings:
        totals.update({it.gpu_class: _sum([it.gpus])} if it.gpu_class else {})
    return some([gpus(total, name) for name, total in totals.most_common()])


def _sum(amounts: Iterable[float]) -> int:
    return round(sum(amounts) * MILLI)
