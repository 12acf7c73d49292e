"""The findings about idle GPUs and jobs, unused quota, past starvation and evictions."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import timedelta
from math import floor

from apportion.amounts import GPU, MILLI, plain
from apportion.words import counted, some
from apportion_audit import fairness
from apportion_audit.report import Activity, Idle, IdleJob, Starvation, Unused
from apportion_audit.survey import Evictions, JobUtilisation, QueueInfo, Survey, Utilisation
from apportion_audit.tree import QueueTree
from apportion_audit.wording import gpu_hours, gpus, in_class, in_its_terms, number, percent, share_by_weight, span

_MIN_STARVATION = 0.01  # Less than this part of the GPU time that a queue deserved is not reported.
_NEARLY_A_WEEK = timedelta(days=6)
_SUGGESTIONS = {
    "reclaim": "Ask borrowers to save checkpoints. A longer minRuntime makes this rarer, but delays starved queues.",
    "inQuotaReclaim": "The quotas add up to more than fits. Add nodes, or give a floor to the queues that lose work.",
    "preempt": "No action needed. These follow from the job priorities that each queue has chosen.",
    "consolidate": "A moved job starts again. Lower maxMoveLoss, or raise minRuntime, to make moves rarer.",
    "reservation": "Make reservations earlier, and ask for time limits, so that jobs end before one begins.",
    "backfill": "These had been lent room that was held for another job. A job whose timeLimit fits is safe there.",
    # This is KAI's action, which no minimum runtime holds back.
    "consolidation": "A moved job starts again. Make it non-preemptible, or switch off the consolidation action.",
}


def idle_job_findings(survey: Survey, threshold: float, min_age: timedelta, unknown: list[str]) -> list[IdleJob]:
    """The jobs of at least one GPU that have been idle on average since they started, unless they are busy now."""
    queues, found, too_new = {it.name: it for it in survey.queues}, [], 0
    for it in survey.jobs:
        if (queue := queues.get(it.queue)) is None or it.gpus < MILLI:
            continue
        _, latest = queue.utilisation.by_job.get(it.job, (0, 0)) if queue.utilisation else (0, 0)
        if round(max(it.mean, latest), 6) >= threshold:
            continue
        if _has_run_for(it, min_age):
            found.append(_idle_job(it, queue.shard))
        else:
            too_new += 1
    if too_new:
        jobs = f"{counted(too_new, 'job')} with idle GPUs started less than {span(min_age)} ago"
        unknown.append(f"{jobs}, and may still be loading. Use --idle-after 0s to name such jobs too.")
    return sorted(found, key=lambda it: (-it.gpus, -(it.age_seconds or 0), it.job))


def _has_run_for(it: JobUtilisation, length: timedelta) -> bool:
    return it.age_ms is None or timedelta(milliseconds=it.age_ms) >= length


def _idle_job(it: JobUtilisation, shard: str) -> IdleJob:
    age = "" if it.age_ms is None else f" since it started {span(timedelta(milliseconds=it.age_ms))} ago"
    return IdleJob(
        shard=shard,
        message=f"{it.job}, of {it.user} in {it.queue}, has {gpus(it.gpus)} "
        f"at a utilisation of {percent(it.mean)}{age}.",
        suggestion=f"Ask {it.user} to end it, or to run it on part of a GPU. A defaultTimeLimit ends forgotten jobs.",
        job=it.job,
        queue=it.queue,
        user=it.user,
        gpus=plain(GPU, it.gpus),
        usage=round(it.mean, 6),
        age_seconds=None if it.age_ms is None else it.age_ms / 1000,
    )


def idle_findings(survey: Survey, tree: QueueTree, threshold: float, min_age: timedelta) -> list[Idle]:
    new_jobs = {it.job for it in survey.jobs if not _has_run_for(it, min_age)}
    found = [
        _idle(survey, it, usage, threshold, new_jobs)
        for it in tree.order
        if (usage := it.utilisation) and not tree.children[it.name]
        if usage.measured >= MILLI and round(usage.mean, 6) < threshold
    ]
    return sorted(found, key=lambda it: (-it.recoverable, it.queue))


def _idle(survey: Survey, it: QueueInfo, usage: Utilisation, threshold: float, new_jobs: set[str]) -> Idle:
    recoverable, allocated = floor(round(usage.measured / MILLI * (1 - usage.mean), 6)), it.allocated or usage.measured
    measured = gpus(allocated) if usage.measured >= allocated else f"{number(usage.measured)} of its {gpus(allocated)}"
    busy = f"{percent(usage.mean)} {survey.utilisation_period}".strip()
    jobs = sorted((-size, name, mean) for name, (size, mean) in usage.by_job.items() if mean < threshold)
    named = some([f"{name} ({gpus(-size)} at {percent(mean)})" for size, name, mean in jobs if name not in new_jobs])
    without_names = "Its idle jobs have only just started." if jobs else "Its jobs are busy now."
    details = [f"Idle jobs: {named}."] if named else [without_names] if usage.by_job else []
    if usage.hours is not None:
        details.append(f"This is based on {gpu_hours(usage.hours)} of measurements.")
    about = f"About {recoverable}" if recoverable else "Part of a GPU"
    return Idle(
        shard=it.shard,
        message=f"{it.name} has {measured} at a utilisation of {busy}. {about} can be recovered.",
        details=details,
        suggestion=f"Ask the owners of {it.name} to end their idle jobs, or to run them on fractions of a GPU.",
        queue=it.name,
        allocated=plain(GPU, allocated),
        measured=plain(GPU, usage.measured),
        usage=round(usage.mean, 6),
        recoverable=recoverable,
    )


def unused_findings(tree: QueueTree) -> Iterator[Unused]:
    for name, unused in tree.own_parts({it.name: fairness.unused_quota(it) or 0 for it in tree.order}).items():
        it = tree.by_name[name]
        peak, mean = number(fairness.peak_requested(it)), fairness.mean_allocated(it)
        allocated = "" if mean is None else f", and used {mean:,.1f} on average"
        asks = (
            f"never asked for more than {peak}"
            if it.window and it.window.peak_requested is not None
            else f"asks for {peak}"
        )
        seen = timedelta(hours=it.window.hours if it.window else 0)
        first = "" if seen >= _NEARLY_A_WEEK else " Check a week of records first."
        details = ["The rest of its unused quota is listed under its children."] * (unused != fairness.unused_quota(it))
        details += [f"This is based on only {span(seen)} of records."] * (timedelta(0) < seen < _NEARLY_A_WEEK)
        these = "this GPU" if unused == MILLI else f"these {gpus(unused)}"
        whole, quota = gpus(it.quota, tree.gpu_class), in_class("quota", tree.gpu_class)
        yield Unused(
            shard=it.shard,
            message=f"{name} leaves {number(unused)} of its quota of {whole} unused. It {asks}{allocated}.",
            details=details,
            suggestion=f"No action needed. If {name} never uses {these}, you can lower its {quota}.{first}",
            queue=name,
            gpus=plain(GPU, int(unused)),
            gpu_class=tree.gpu_class,
        )


def starvation_findings(survey: Survey, tree: QueueTree) -> Iterator[Starvation]:
    starved = {it.name: round(it.window.starved, 6) for it in tree.order if it.window and it.window.starved}
    for name, hours in tree.own_parts(starved).items():
        window = tree.by_name[name].window
        assert window
        deserved = window.allocated - (window.borrowed or 0) + starved[name]
        if deserved > 0 and hours >= _MIN_STARVATION * deserved:
            parent = tree.by_name[name].parent
            unlimited = [it.name for it in tree.children[parent] if it.quota is None]
            sooner = in_its_terms(survey, "Lower minRuntime and gracePeriod, so that borrowed GPUs return sooner.")
            state = survey.states.get(tree.shard)
            is_reserved = bool(state and state.reservations.begun)
            yield Starvation(
                shard=tree.shard,
                message=f"{name} was starved of {gpu_hours(hours)}, {percent(hours / deserved)} of what it deserved.",
                details=["That includes any time in which a reservation kept it off nodes."] * is_reserved,
                suggestion=share_by_weight(unlimited, parent) if unlimited and tree.children[parent][1:] else sooner,
                queue=name,
                gpu_hours=round(hours, 6),
            )


def activity_findings(survey: Survey) -> Iterator[Activity]:
    by_rule = defaultdict[str, list[Evictions]](list)
    for each in survey.evictions:
        by_rule[each.rule].append(each)
    for rule, parts in sorted(by_rule.items(), key=lambda item: (-sum(it.replicas for it in item[1]), item[0])):
        replicas, by_queue = sum(it.replicas for it in parts), Counter[str]()
        by_queue.update({it.queue: it.replicas for it in parts if it.queue})
        known = [it.lost_gpu_hours for it in parts if it.lost_gpu_hours is not None]
        stopped = counted(replicas, "pod" if survey.is_kai else "replica")
        cost = f", which had used {gpu_hours(sum(known))}" if known else ""
        queues = some([f"{name} ({count:,})" for name, count in by_queue.most_common()])
        yield Activity(
            shard=None,
            message=f"{rule} stopped {stopped} {survey.evictions_period}".strip() + f"{cost}.",
            details=[f"They were in {queues}."] if queues else [],
            suggestion=in_its_terms(survey, _SUGGESTIONS.get(rule, "Look for failing nodes or jobs.")),
            rule=rule,
            replicas=replicas,
            lost_gpu_hours=round(sum(known), 6) if known else None,
        )
