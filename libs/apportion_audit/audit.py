"""From a survey to a report."""

from collections.abc import Iterable

from apportion.amounts import MILLI
from apportion_audit import terms, waste
from apportion_audit.dry_run import DryRun, dry_run, runs_whole
from apportion_audit.forest import Forest, forests
from apportion_audit.lines import tree_of
from apportion_audit.pairing import Match, pair
from apportion_audit.report import Report
from apportion_audit.survey import Survey
from apportion_audit.violations import Causes, pair_finding
from apportion_audit.wording import gpus, number, percent

IDLE_BELOW = 0.1


def audit(survey: Survey, *, idle_below: float = IDLE_BELOW, thorough: bool = False) -> Report:
    """`thorough` runs every shard whole, however long that takes."""
    report = tree_of(survey)
    for forest in forests(survey.accounts):
        matches, left = pair(forest)
        if not survey.knows_tree:
            matches, left = [], {it.name: terms.starved(it) or 0 for it in forest.order}
        runs = _dry_runs(survey, forest, matches, thorough, report.unknown)
        report.pairs.extend(pair_finding(survey, forest, *each) for each in zip(matches, runs, strict=True))
        report.unpaired.extend(Causes(survey, forest).findings(left))
        report.idle.extend(waste.idle_findings(survey, forest, idle_below))
        report.unused.extend(waste.unused_findings(forest))
        report.starvation.extend(waste.starvation_findings(forest))
    report.activity.extend(waste.activity_findings(survey))
    return report.model_copy(update={"summary": _summary(survey, report)})


def _dry_runs(
    survey: Survey, forest: Forest, matches: list[Match], thorough: bool, unknown: list[str]
) -> list[DryRun | None]:
    state = survey.states.get(forest.shard)
    if state is None or not matches:
        return [None] * len(matches)
    whole = thorough or runs_whole(state, matches)
    runs = dry_run(state, matches, survey.now_ms, whole)
    if not whole:
        which = f"its {len(runs) - runs.count(None):,} largest of {len(runs):,} pairs" if None in runs else "its pairs"
        unknown.append(
            f"Shard {forest.shard} is large, so {which} were each tried alone. The scheduler may pick other victims; "
            "--thorough runs it on the whole shard."
        )
    return runs


def _summary(survey: Survey, report: Report) -> str:
    if not report.queues:
        return "There are no queues."
    if all(line.allocated is None for line in report.queues):
        return "What the queues hold is unknown."
    owed, lacking = _sum(it.gpus for it in report.pairs), _sum(it.gpus for it in report.unpaired)
    parts = []
    if owed:
        tried = [it.reclaimable for it in report.pairs if it.reclaimable is not None]
        at_least = "at least " * (len(tried) < len(report.pairs))
        now = f", and reclaim can return {at_least}{number(_sum(tried))} now" if tried else ""
        parts.append(f"Borrowers hold {gpus(owed)} that starved queues deserve{now}.")
    if lacking:
        parts.append(
            f"Queues lack {gpus(lacking)} that nobody has borrowed." if survey.knows_tree else "Queues are starved."
        )
    if not parts:
        known = all(line.starved is not None for line in report.queues)
        parts.append("No queue is starved." if known else "No queue is known to be starved.")
    if idle := _sum(it.recoverable for it in report.idle):
        parts.append(f"About {gpus(idle)} can be recovered from idle jobs.")
    if survey.knows_tree and (unused := _sum(it.gpus for it in report.unused)):
        parts.append(f"Nobody asks for {gpus(unused)} of quota.")
    held, measured = _sum(it.allocated or 0 for it in report.shards), _sum(it.measured for it in report.shards)
    if held:
        known_for = f"known for {percent(min(measured / held, 1))} of" if measured else "unknown for all"
        parts.append(f"Utilisation is {known_for} the {gpus(held)} allocated.")
    return " ".join(parts)


def _sum(amounts: Iterable[float]) -> int:
    return round(sum(amounts) * MILLI)
