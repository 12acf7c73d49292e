"""The sentence that tells a job's owner why it was stopped."""

from collections.abc import Collection

from apportion.amounts import MILLI, show
from apportion.views import Eviction, Rule
from apportion_engine.model.columns import UNBOUNDED
from apportion_engine.model.jobs import LONG_AGO_MS, Allocation, Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.state import State
from apportion_engine.policy.preemptor import Claim, Ground, Outcome

_TIME_UNITS = ((3600, "hours"), (60, "minutes"), (1, "seconds"))


def explain_evictions(state: State, claim: Claim, outcome: Outcome, now_ms: int) -> list[Eviction]:
    """One for each unit. The figures are those from before the change."""
    grounds = iter(claim.grounds(outcome.step, outcome.lost) or ())
    taker, sentences, evictions = claim.job, dict[tuple[Queue, Ground], str](), []
    purpose = f"to make room for job {taker.name} of queue {taker.queue.name}"
    for unit, new in outcome.disturbed.items():
        if new:
            nodes = ", ".join(dict.fromkeys(each.node.name for each in new[:5]))
            message = f"Moved to {nodes}{' and others' if new[5:] else ''} {purpose}, which did not fit otherwise."
        elif (ground := next(grounds)) == "jobPriority":
            message = f"Preempted {purpose}: its priority of {taker.priority} is above this job's {unit.job.priority}."
        else:
            key = unit.job.queue, ground
            why = sentences.get(key) or sentences.setdefault(key, _why(state, claim, *key))
            message = f"Reclaimed {purpose}: {why}."
        rule = "reclaim" if not new and ground in ("entitlement", "quota") else claim.rule
        evictions.append(_eviction(unit.allocations, bool(new), rule, taker, message, now_ms))
    return evictions


def explain_broken_gang(job: Job, now_ms: int) -> Eviction:
    message = f"Stopped because only {len(job.held)} of the {job.least} replicas that it needs were running."
    return _eviction([job.held[replica] for replica in sorted(job.held)], False, "brokenGang", None, message, now_ms)


def explain_drain(allocations: Collection[Allocation], cause: str, now_ms: int) -> Eviction:
    return _eviction(allocations, False, "drain", None, f"Stopped because {cause}.", now_ms)


def figure(state: State, column: int, amount: int) -> str:
    return "unlimited" if amount >= UNBOUNDED else show(state.columns.names[column], amount)


def _why(state: State, claim: Claim, leaf: Queue, ground: Ground) -> str:
    ours, theirs = claim.branches(leaf)
    if ground == "queuePriority":
        mode = state.settings.in_quota_reclaim
        ranks = f"{ours.name} has priority {ours.spec.priority} and {theirs.name} {theirs.spec.priority}"
        return f"{ranks}, and the shard's inQuotaReclaim is {mode}"
    bound = theirs.entitlement if ground == "entitlement" else theirs.quota
    column = next(column for column, held in enumerate(claim.held[theirs]) if held > bound[column])
    ours_bound, ours_word = (ours.fair_share, "fair share") if ground == "entitlement" else (ours.quota, "quota")
    they_hold, their_most, we_hold, our_most = (
        figure(state, column, vector[column]) for vector in (claim.held[theirs], bound, claim.held[ours], ours_bound)
    )
    return (
        f"{theirs.name} held {they_hold} {state.columns.names[column]}, above its {ground} of {their_most}, "
        f"while {ours.name} held {we_hold} of its {ours_word} of {our_most}"
    )


def gpu_seconds(allocations: Collection[Allocation], now_ms: int) -> float | None:
    """The GPU time of these attempts so far. None if the age of one is unknown."""
    if any(each.since_ms <= LONG_AGO_MS for each in allocations):
        return None
    ran = (each for each in allocations if not each.reserved)
    return round(sum(each.footprint.gpu * max(now_ms - each.since_ms, 0) for each in ran) / MILLI / 1000, 3)


def _eviction(
    allocations: Collection[Allocation], moved: bool, rule: Rule, taker: Job | None, message: str, now_ms: int
) -> Eviction:
    seconds = gpu_seconds(allocations, now_ms)
    if seconds:
        length, word = next((length, word) for length, word in _TIME_UNITS if seconds >= length or length == 1)
        message += f" It had used {seconds / length:.1f} GPU {word} since it started."
    return Eviction(
        job=next(iter(allocations)).job.name,
        replicas=[each.replica for each in allocations],
        moved=moved,
        rule=rule,
        for_job=taker.name if taker else None,
        lost_gpu_seconds=seconds,
        message=message,
    )
