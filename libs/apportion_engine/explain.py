"""The sentence that tells a job's owner why it was stopped."""

from apportion.amounts import MILLI, show
from apportion.views import Eviction
from apportion_engine.claims import Claim, Ground, Outcome, Unit
from apportion_engine.columns import GPU, UNBOUNDED
from apportion_engine.jobs import LONG_AGO_MS, Job
from apportion_engine.queues import Queue
from apportion_engine.state import State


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
        replicas = [each.replica for each in unit.allocations]
        message += _time_lost(unit, now_ms)
        evictions.append(
            Eviction(
                job=unit.job.name, replicas=replicas, moved=bool(new), rule=rule, for_job=taker.name, message=message
            )
        )
    return evictions


def explain_broken_gang(job: Job) -> Eviction:
    message = f"Stopped because only {len(job.held)} of the {job.least} replicas that it needs were running."
    return Eviction(
        job=job.name, replicas=sorted(job.held), moved=False, rule="brokenGang", for_job=None, message=message
    )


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


def _time_lost(unit: Unit, now_ms: int) -> str:
    """Nothing is said for a replica without GPUs, or of unknown age."""
    if GPU not in dict(unit.charge) or any(each.since_ms <= LONG_AGO_MS for each in unit.allocations):
        return ""
    seconds = sum(each.footprint.gpu * max(now_ms - each.since_ms, 0) for each in unit.allocations) / MILLI / 1000
    amount, word = (
        (seconds / 3600, "hours")
        if seconds >= 3600
        else (seconds / 60, "minutes")
        if seconds >= 60
        else (seconds, "seconds")
    )
    return f" It had used {amount:.1f} GPU {word} since it started."
