"""From a survey to a report."""

from collections.abc import Iterable
from operator import attrgetter

from apportion.amounts import MILLI
from apportion_audit import terms
from apportion_audit.findings import waste
from apportion_audit.findings.causes import Causes
from apportion_audit.findings.dry_run import DryRun, dry_run, runs_whole
from apportion_audit.findings.lines import tree_of
from apportion_audit.findings.pairing import Match, pair
from apportion_audit.findings.violations import pair_finding
from apportion_audit.forest import Forest, forests
from apportion_audit.report import CauseKind, Report
from apportion_audit.survey import Survey
from apportion_audit.wording import gpus, number, percent

IDLE_BELOW = 0.1
_SHORT_BECAUSE: dict[CauseKind, str] = {
    "capacity": "because the cluster is too small",
    "parentQuota": "because a parent queue's quota is too low",
    "parentLimit": "because a parent queue's limit is too low",
    "unlimitedQuota": "because of a queue with an unlimited quota",
    "fit": "because their jobs have not started",
    "unknown": "for a reason that the input does not show",
}


def audit(survey: Survey, *, idle_below: float = IDLE_BELOW, thorough: bool = False) -> Report:
    """`thorough` runs every shard whole, however long that takes."""
    report = tree_of(survey)
    for forest in forests(survey.accounts):
        matches, left = pair(forest)
        if not survey.knows_tree:
            matches, left = [], {it.name: terms.starved(it) or 0 for it in forest.order}
        lacking = {name: int(gpus) for name, gpus in forest.deepest(left).items()}
        run = _dry_run(survey, forest, matches, lacking, thorough, report.unknown)
        report.pairs.extend(pair_finding(survey, forest, it, run.pairs.get(it)) for it in matches)
        report.unpaired.extend(Causes(survey, forest).findings(lacking, run.unpaired))
        report.idle.extend(waste.idle_findings(survey, forest, idle_below))
        report.unused.extend(waste.unused_findings(forest))
        report.starvation.extend(waste.starvation_findings(forest))
    for findings in (report.pairs, report.unpaired, report.unused):
        findings.sort(key=attrgetter("gpus"), reverse=True)
    report.idle.sort(key=lambda it: -it.recoverable)
    report.starvation.sort(key=lambda it: -it.gpu_hours)
    report.activity.extend(waste.activity_findings(survey))
    return report.model_copy(update={"summary": _summary(survey, report)})


def _dry_run(
    survey: Survey, forest: Forest, matches: list[Match], lacking: dict[str, int], thorough: bool, unknown: list[str]
) -> DryRun:
    state, starved = survey.states.get(forest.shard), sum(it.gpus for it in matches) + sum(lacking.values())
    if state is None or not starved:
        return DryRun({}, {})
    if thorough or runs_whole(state, starved):
        return dry_run(state, matches, lacking, survey.now_ms, whole=True)
    run = dry_run(state, matches, lacking, survey.now_ms, whole=False) if matches else DryRun({}, {})
    tried = len(run.pairs)
    which = f"its {tried:,} largest of {len(matches):,} pairs" if tried < len(matches) else "its pairs"
    outcome = (
        f"the dry run tried only {which}, one at a time. In the real cluster, other queues may gain or lose instead"
        if tried
        else "it had no dry run"
    )
    unknown.append(f"Shard {forest.shard} is large, so {outcome}. Use --thorough to run the whole shard.")
    return run


def _summary(survey: Survey, report: Report) -> str:
    if not report.queues:
        return "There are no queues to audit."
    if all(line.allocated is None for line in report.queues):
        return "The input does not show how many GPUs the queues use."
    owed, lacking = _sum(it.gpus for it in report.pairs), _sum(it.gpus for it in report.unpaired)
    parts = []
    if owed:
        tried = [it.reclaimable for it in report.pairs if it.reclaimable is not None]
        at_least = "at least " * (len(tried) < len(report.pairs))
        parts.append(f"Queues are {gpus(owed)} short of their quota because other queues have borrowed GPUs.")
        parts += [f"Reclaim can return {at_least}{number(_sum(tried))} now."] if tried else []
    if lacking and not survey.knows_tree:
        parts.append("Some queues are starved.")
    elif lacking:
        kind, *others = {it.kind for it in report.unpaired}
        why = "for several reasons other than borrowing" if others else _SHORT_BECAUSE[kind]
        parts.append(f"Queues are {'another ' if owed else ''}{gpus(lacking)} short of their quota {why}.")
    if not parts:
        known = all(line.starved is not None for line in report.queues)
        parts.append("No queue is starved." if known else "No queue is known to be starved.")
    if idle := _sum(it.recoverable for it in report.idle):
        parts.append(f"About {gpus(idle)} can be recovered from idle jobs.")
    if survey.knows_tree and (unused := _sum([report.unused_gpus])):
        parts.append(f"Queues leave {gpus(unused)} of their quota unused.")
    held, measured = _sum(it.allocated or 0 for it in report.shards), _sum(it.measured for it in report.shards)
    if held:
        known_for = f"was measured for {percent(min(measured / held, 1))} of" if measured else "is unknown for"
        parts.append(f"Utilisation {known_for} the {gpus(held)} in use.")
    return " ".join(parts)


def _sum(amounts: Iterable[float]) -> int:
    return round(sum(amounts) * MILLI)
