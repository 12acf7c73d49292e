"""The properties that need a clock, each as a check of one timeline in one regime.

The checker follows every replay, and checks capacity, quota, usage, entitlement, nominations, gangs, backoff and that
no job waits while it fits. The properties here add what takes a second replay, or a look at how one ends.
"""

from collections import Counter
from functools import cached_property
from itertools import islice
from random import Random

from apportion_engine import PendingReasons, changes, views
from apportion_engine.model.free_resources import when_empty
from tests.support.checker.plan_checker import require
from tests.support.engine.clusters import JOBS_THAT_NEVER_FIT, cluster_of, small_cluster
from tests.support.engine.people import cluster_with_people, with_people
from tests.support.engine.regimes import EXHAUSTIVE
from tests.support.engine.states import contents, rebuilt
from tests.support.engine.time_fields import ORDERS
from tests.support.timed.forgery import forged
from tests.support.timed.replays import CheckedReplay
from tests.support.timed.timelines import batch, eventful, long_jobs, stream, with_pipelines_and_edits, with_times


class Case:
    """`seed` is for the choices that the properties make themselves. `tally` counts what they see."""

    def __init__(self, timeline, regime=EXHAUSTIVE, seed=0, tally=None):
        self.timeline, self.regime, self.seed = timeline, regime, seed
        self.tally = Counter() if tally is None else tally

    @classmethod
    def of_seed(cls, seed, tally=None, regime=EXHAUSTIVE):
        return cls(eventful(cluster_of(seed), Random(f"timed {seed}")), regime, seed, tally)

    @classmethod
    def of_seed_with_times(cls, seed, tally=None, regime=EXHAUSTIVE):
        """Even seeds are eventful, and odd ones are batches."""
        return cls(timeline_with_times(Random(f"times {seed}"), is_batch=seed % 2), regime, seed, tally)

    @classmethod
    def of_seed_with_exact_limits(cls, seed, tally=None, regime=EXHAUSTIVE):
        return cls(batch(Random(f"exact {seed}"), "exact"), regime, seed, tally)

    @classmethod
    def of_seed_with_long_jobs(cls, seed, tally=None, regime=EXHAUSTIVE):
        return cls(long_jobs(Random(f"long {seed}")), regime, seed, tally)

    @classmethod
    def of_seed_with_people(cls, seed, tally=None, regime=EXHAUSTIVE, limits=None):
        random = Random(f"timed people {seed}")
        if seed % 2 and not limits:
            return cls(eventful(cluster_with_people(random), random), regime, seed, tally)
        timeline = batch(random, limits)
        with_people(timeline.cluster, random)
        return cls(timeline, regime, seed, tally)

    @classmethod
    def of_seed_with_pipelines(cls, seed, tally=None, regime=EXHAUSTIVE):
        random = Random(f"timed pipelines {seed}")
        if seed % 4 < 2:
            timeline = timeline_with_times(random, is_batch=seed % 4)
        else:
            timeline = eventful((cluster_with_people if seed % 4 == 2 else small_cluster)(random), random)
        return cls(with_pipelines_and_edits(timeline, random, 7200 if seed % 4 == 1 else 250), regime, seed, tally)

    @cached_property
    def played(self):
        return CheckedReplay(self.timeline, self.regime).play()


def timeline_with_times(random, is_batch):
    return batch(random) if is_batch else with_times(eventful(small_cluster(random), random), random)


def every_moment_is_sound_and_evictions_end(case):
    case.tally.update(case.played.checker.counts)
    if case.regime.is_live:
        case.tally["rounds cut short"] += case.played.scheduler.rounds_cut_short


def copies_of_the_state_agree_and_nothing_is_left_at_the_end(case):
    run, random = CheckedReplay(case.timeline, case.regime), Random(case.seed)
    replay, state = run.replay, run.replay.state
    copy, changed = rebuilt(state), run.checker.changed

    def follow(change):
        damping = copy.damping.as_change()
        copy.apply(change)
        is_kept = not isinstance(change, changes.JobAdded) or copy.damping.as_change() == damping
        require(is_kept, "loop", "an arrival changes the damping")
        changed(change)

    run.checker.changed = follow
    for _ in run.moments():
        if random.random() < 0.1:
            require(contents(copy) == contents(state), "books", "the log builds another state")
            require(contents(rebuilt(state)) == contents(state), "books", "the snapshot builds another state")
    require(run.checker.trace == case.played.checker.trace, "books", "the same input has another outcome")
    for job in list(state.jobs.values()):
        run.gates.cancelled_by_users.add(job.name)
        replay.cancel(job)
    run.play()
    totals = [amount for queue in state.tree.top_down for amount in (*queue.allocated, *queue.non_preemptible)]
    empty = all((n.free, n.devices) == when_empty(n.spec.hardware, state.columns) for n in state.nodes.values())
    left = (
        state.jobs,
        state.allocations,
        state.jobs.shapes,
        state.holds,
        state.ends,
        state.damping.by_job,
        state.backoffs,
        state.hold_expired_ms,
        replay.endings,
    )
    require(empty and not any(totals) and not any(left), "books", "something is left after every job")


def a_job_that_can_never_fit_changes_nothing(case):
    cluster, random = case.timeline.cluster, Random(case.seed)
    # `cancel` picks among all jobs. `defrag` packs for the shapes that it sees, a hopeless gang's among them.
    if cluster["shards"][0]["placement"] == "defrag" or any(kind == "cancel" for _, kind, _ in case.timeline.faults):
        return
    poison = random.choice(JOBS_THAT_NEVER_FIT) | {"name": "poison", "queue": random.choice(cluster["jobs"])["queue"]}
    jobs = [poison | {"arrival": random.choice([0, 50]), "priority": 100}, *cluster["jobs"]]
    trace = CheckedReplay(case.timeline._replace(cluster=cluster | {"jobs": jobs}), case.regime).play().checker.trace
    # Live, one more pending group can shift the round in which another job has its turn. A test bounds how often.
    is_alike = trace == case.played.checker.trace
    require(is_alike or case.regime.is_live, "poison job", "another job's course changed")
    case.tally["turns shifted by a poison job"] += not is_alike
    case.tally["beside a poison job"] += 1


def a_gated_job_is_no_demand(case):
    """At some moments, a copy of the state without the gated jobs has the same shares."""
    run, random = CheckedReplay(case.timeline, case.regime), Random(case.seed)
    for now_ms in run.moments():
        busy = {each.job for each in run.checker.attempts.values()}
        gated = [job.id for job in run.state.jobs.values() if run.gates.is_gated(job.name) and job.name not in busy]
        if gated and random.random() < 0.25:
            copy = rebuilt(run.state)
            for id in gated:
                copy.apply(changes.JobRemoved(id))
            require(_shares(copy) == _shares(run.state), "demand", f"gated jobs change the shares at {now_ms}")
            case.tally["shares beside gated jobs"] += 1


def _shares(state):
    return {it.name: (it.requested, it.fair_share, it.gpu_classes) for it in views.queue_views("default", state)}


def a_held_job_starts_by_every_time_that_it_was_shown(case):
    """Only for exact limits and victims that stop in time, so it is not among PROPERTIES."""
    run, promised_ms = CheckedReplay(case.timeline, case.regime), {}
    last_arrival_ms = 1000 * max(job.get("arrival", 0) for job in case.timeline.cluster["jobs"])
    for now_ms in run.moments():
        for name, by_ms in list(promised_ms.items()):
            has_started = now_ms / 1000 in run.seconds("launched", name)
            require(now_ms <= by_ms, "backfill", f"{name} has not started by {by_ms / 1000}")
            if has_started:
                del promised_ms[name]
                case.tally["promises kept"] += 1
        reasons = PendingReasons(run.state, now_ms)
        for job in run.state.holds if now_ms >= last_arrival_ms else ():
            if (start_ms := reasons.outlook(job).start_ms) is not None:
                promised_ms[job.name] = min(start_ms, promised_ms.get(job.name, start_ms))
    require(not promised_ms, "backfill", f"{list(promised_ms)} never start")


def the_recheck_accepts_no_forged_decision_that_breaks_a_rule(case):
    """The checker judges those that are committed. Each moment gets one at most, so that the replay moves on."""
    run, random, last_ms = CheckedReplay(case.timeline, case.regime), Random(case.seed), None
    for now_ms in islice(run.moments(), 60):
        for _ in range(20 * (now_ms != last_ms)):
            if (decision := forged(run.state, random)) and run.forge(decision):
                case.tally[f"forged and legal: {decision.rule}"] += 1
                break
        last_ms = now_ms


def a_stream_of_small_jobs_starves_no_entitled_job(case):
    """It makes a timeline of its own from the case's seed, so it is not among PROPERTIES."""
    _check_stream(case, *stream(Random(f"stream {case.seed}")))


def nor_does_a_stream_with_time_limits_under_either_order(case):
    _check_stream(case, *stream(Random(f"stream {case.seed}"), ORDERS[case.seed % 2], has_limits=True))


def _check_stream(case, timeline, deadline):
    run = CheckedReplay(timeline, case.regime)
    for now_ms in run.moments():
        require(now_ms <= 1000 * deadline, "starvation", "the large job has not started in time")
        if any(event[1:3] == ("launched", "large") for event in run.checker.trace):
            case.tally["large jobs that started after a hold"] += bool(run.checker.counts["holds"])
            return
    require(False, "starvation", "the large job never starts")


PROPERTIES = [
    every_moment_is_sound_and_evictions_end,
    copies_of_the_state_agree_and_nothing_is_left_at_the_end,
    a_job_that_can_never_fit_changes_nothing,
]
