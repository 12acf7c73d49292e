"""The invariants that need a clock, each as a check of one seed.

The referee follows every replay, and checks capacity, quota, books, entitlement, reservations, gangs, backoff and that
nothing waits in free room. The checks here add what takes a second replay, or a look at how one ends.
"""

from functools import cached_property
from random import Random

from apportion_engine.model.free_resources import when_empty
from tests.support.checker.judge import require
from tests.support.engine.clusters import POISONS
from tests.support.engine.states import contents, rebuilt
from tests.support.timed.scenarios import Match, eventful, stream


class Case:
    def __init__(self, seed, tally):
        self.seed, self.scenario, self.tally = seed, eventful(seed), tally

    @cached_property
    def played(self):
        return Match(self.scenario).play()


def every_moment_is_sound_and_evictions_end(case):
    case.tally.update(case.played.referee.counts)


def copies_of_the_state_agree_and_nothing_is_left_at_the_end(case):
    match, random = Match(case.scenario), Random(case.seed)
    replay, state = match.replay, match.replay.state
    copy, changed = rebuilt(state), match.referee.changed
    match.referee.changed = lambda change: (copy.apply(change), changed(change))
    for _ in match.moments():
        if random.random() < 0.1:
            require(contents(copy) == contents(state), "books", "the log builds another state")
            require(contents(rebuilt(state)) == contents(state), "books", "the snapshot builds another state")
    require(match.referee.trace == case.played.referee.trace, "books", "the same input has another outcome")
    for job in list(state.jobs.values()):
        replay.cancel(job)
    match.play()
    totals = [amount for queue in state.tree.top_down for amount in (*queue.allocated, *queue.non_preemptible)]
    empty = all((n.free, n.devices) == when_empty(n.spec.hardware, state.columns) for n in state.nodes.values())
    left = (
        state.jobs,
        state.allocations,
        state.jobs.shapes,
        state.holds,
        state.backoffs,
        state.hold_expired_ms,
        replay.endings,
    )
    require(empty and not any(totals) and not any(left), "books", "something is left after every job")


def a_job_that_can_never_fit_changes_nothing(case):
    cluster, random = case.scenario.cluster, Random(case.seed)
    # `cancel` picks among all jobs. `defrag` packs for the shapes that it sees, a hopeless gang's among them.
    if cluster["shards"][0]["placement"] == "defrag" or any(kind == "cancel" for _, kind, _ in case.scenario.faults):
        return
    poison = random.choice(POISONS) | {"name": "poison", "queue": random.choice(cluster["jobs"])["queue"]}
    jobs = [poison | {"arrival": random.choice([0, 50]), "priority": 100}, *cluster["jobs"]]
    trace = Match(case.scenario._replace(cluster=cluster | {"jobs": jobs})).play().referee.trace
    require(trace == case.played.referee.trace, "poison job", "another job's course changed")
    case.tally["beside a poison job"] += 1


def a_stream_of_small_jobs_starves_no_entitled_job(case):
    scenario, deadline = stream(case.seed)
    match = Match(scenario)
    for now_ms in match.moments():
        require(now_ms <= 1000 * deadline, "starvation", "the large job has not started in time")
        if any(event[1:3] == ("launched", "large") for event in match.referee.trace):
            case.tally["large jobs that started after a hold"] += bool(match.referee.counts["holds"])
            return
    require(False, "starvation", "the large job never starts")


PROPERTIES = [
    every_moment_is_sound_and_evictions_end,
    copies_of_the_state_agree_and_nothing_is_left_at_the_end,
    a_job_that_can_never_fit_changes_nothing,
    a_stream_of_small_jobs_starves_no_entitled_job,
]
