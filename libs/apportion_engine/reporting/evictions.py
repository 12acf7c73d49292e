"""The record of an eviction, with the message that tells the job's owner why it was stopped."""

from collections.abc import Collection

from apportion.amounts import MILLI
from apportion.views import Eviction, Rule
from apportion_engine.model.entities import LONG_AGO_MS, Allocation, Job
from apportion_engine.model.queues import Queue
from apportion_engine.policy.loss import lost_ms
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.policy.scenario import Justification, Scenario
from apportion_engine.session import Session

_TIME_UNITS = ((3600, "hours"), (60, "minutes"), (1, "seconds"))
_MAX_NODES_NAMED = 5


def describe_evictions(session: Session, preemptor: Preemptor, scenario: Scenario) -> list[Eviction]:
    """One for each group of victims. The figures in the messages are those from before the eviction."""
    justifications = iter(preemptor.justify(scenario.charge, scenario.evicted) or ())
    job, causes, evictions = preemptor.job, dict[tuple[Queue, Justification], str](), []
    purpose = f"to make room for job {job.name} of queue {job.queue.name}"
    for victim, moved_to in scenario.victims.items():
        rule = preemptor.rule
        if moved_to:
            nodes = ", ".join(dict.fromkeys(each.node.name for each in moved_to[:_MAX_NODES_NAMED]))
            others = " and others" if moved_to[_MAX_NODES_NAMED:] else ""
            message = f"Moved to {nodes}{others} {purpose}, which did not fit otherwise."
        elif (justification := next(justifications)) == "jobPriority":
            ours, theirs = job.record.priority, victim.job.record.priority
            message = f"Preempted {purpose}. That job has priority {ours}, and this one has {theirs}."
        elif justification == "shrink":
            message = f"Gave up a spare replica {purpose}, which could not start. Its queue has shrinkForWaiting."
        else:
            key = victim.job.queue, justification
            cause = causes.get(key) or causes.setdefault(key, _why_reclaimed(session, preemptor, *key))
            message = f"Reclaimed {purpose}. {cause}."
            rule = rule if justification == "queuePriority" else "reclaim"
        evictions.append(_eviction(victim.allocations, bool(moved_to), rule, job, message, session.now_ms))
    return evictions


def describe_broken_gang(job: Job, now_ms: int) -> Eviction:
    message = f"Stopped because only {len(job.active)} of the {job.min_remaining} replicas that it needs were running."
    return _eviction(job.in_replica_order(), False, "brokenGang", None, message, now_ms)


def describe_stop(
    allocations: Collection[Allocation], rule: Rule, for_job: Job | None, cause: str, now_ms: int
) -> Eviction:
    return _eviction(allocations, False, rule, for_job, f"Stopped because {cause}.", now_ms)


def gpu_seconds(allocations: Collection[Allocation], now_ms: int) -> float | None:
    """The GPU time that stopping these allocations loses at most. None if the age of one is unknown."""
    if any(each.since_ms <= LONG_AGO_MS for each in allocations):
        return None
    return round(sum(each.footprint.gpu * lost_ms(each, now_ms) for each in allocations) / MILLI / 1000, 3)


def _why_reclaimed(session: Session, preemptor: Preemptor, leaf: Queue, justification: Justification) -> str:
    ours, theirs = preemptor.subtrees(leaf)
    if justification == "queuePriority":
        mode = session.state.settings.in_quota_reclaim
        ranks = f"Queue {ours.name} has priority {ours.spec.priority} and {theirs.name} has {theirs.spec.priority}"
        return f"{ranks}, and the shard's inQuotaReclaim is {mode}"
    if justification == "entitlement":
        their_bound, our_bound = preemptor.shares[theirs].entitlement, preemptor.shares[ours].fair_share
        our_word = "fair share"
    else:
        their_bound, our_bound, our_word = preemptor.terms(theirs).quota, preemptor.terms(ours).quota, "quota"
    columns, usage = session.state.columns, preemptor.usage
    column = next(column for column, used in enumerate(usage[theirs]) if used > their_bound[column])
    they_use, their_most, we_use, our_most = (
        columns.show(column, vector[column]) for vector in (usage[theirs], their_bound, usage[ours], our_bound)
    )
    resource = columns.name_in_class(column, preemptor.gpu_class)
    return (
        f"Queue {theirs.name} was using {they_use} {resource}, above its {justification} of {their_most}, "
        f"while {ours.name} was using {we_use} of its {our_word} of {our_most}"
    )


def _eviction(
    allocations: Collection[Allocation], moved: bool, rule: Rule, for_job: Job | None, message: str, now_ms: int
) -> Eviction:
    seconds = gpu_seconds(allocations, now_ms)
    if seconds:
        length, word = next((length, word) for length, word in _TIME_UNITS if seconds >= length or length == 1)
        has_checkpoints = next(iter(allocations)).job.record.checkpoint_ms
        verb = "With its checkpoints, it loses at most" if has_checkpoints else "This attempt had run for"
        message += f" {verb} {seconds / length:.1f} GPU {word}."
    return Eviction(
        job=next(iter(allocations)).job.name,
        replicas=[each.replica for each in allocations],
        moved=moved,
        rule=rule,
        for_job=for_job.name if for_job else None,
        lost_gpu_seconds=seconds,
        message=message,
    )
