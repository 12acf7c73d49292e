"""Bugs that the properties have found, each frozen as a file in regressions/. The checker follows every run."""

import pytest

from apportion_engine import views
from tests.support.engine.cluster_files import names_in, read
from tests.support.engine.regimes import LIVE
from tests.support.engine.runs import Run
from tests.support.engine.states import rebuilt
from tests.support.timed import properties as timed
from tests.support.timed.replays import CheckedReplay
from tests.support.timed.timelines import Timeline


def replayed(name):
    return CheckedReplay(Timeline.from_documents(*read(name))).play()


@pytest.mark.parametrize(
    ("name", "job"), [("swap-beside-pinned-jobs", "wide"), ("chain-of-moves-beside-pinned-jobs", "gang")]
)
def test_jobs_that_cannot_move_do_not_crowd_the_others_out_of_the_exhaustive_search(name, job):
    run = Run(*read(name)).as_plan()
    assert run.placements[job]
    assert [eviction.moved for eviction in run.evictions] == [True, True]


def test_an_increment_that_fits_in_what_was_just_freed_has_no_victims():
    run = Run(*read("second-replica-fits-after-reclaim")).as_services()
    assert [(it.rule, it.job, len(it.victims)) for it in run.plans[0]] == [("reclaim", 0, 1), ("allocate", 0, 0)]


def test_a_victim_does_not_move_the_job_that_evicted_it_in_the_same_round():
    """The ledger would refuse that, and `plan` would fail."""
    run = Run(*read("victim-strikes-back-in-the-same-round"), LIVE).as_plan()
    assert {"reclaim", "consolidate"} <= {decision.rule for plan in run.plans for decision in plan}


def test_a_sweep_ends_although_a_key_fails_behind_a_first_job_of_a_higher_priority():
    timeline = Timeline.from_documents(*read("failure-behind-a-job-that-is-passed-over"))
    timed.every_moment_is_sound_and_evictions_end(timed.Case(timeline, regime=LIVE))


@pytest.mark.parametrize("name", names_in("replays"))
def test_the_timed_properties_hold(name):
    case = timed.Case(Timeline.from_documents(*read(name)))
    timed.every_moment_is_sound_and_evictions_end(case)
    timed.copies_of_the_state_agree_and_nothing_is_left_at_the_end(case)


@pytest.mark.parametrize("name", names_in("promises"))
def test_a_held_job_starts_by_every_time_that_it_was_shown(name):
    timed.a_held_job_starts_by_every_time_that_it_was_shown(timed.Case(Timeline.from_documents(*read(name))))


def test_a_failure_just_as_a_backoff_ends_starts_a_longer_one():
    assert replayed("failure-as-a-backoff-ends").seconds("launched", "flaky") == [102, 102]


def test_a_victim_that_was_overdue_gets_longer_the_next_time():
    replay = replayed("victim-that-is-always-slow")
    assert replay.seconds("stopping", "slow") == [0, 500]
    assert replay.seconds("overdue", "slow") == [90]
    assert replay.seconds("launched", "second") == [900]


def test_two_victims_that_are_overdue_at_once_cost_one_nomination():
    replay = replayed("two-victims-overdue-at-once")
    assert replay.seconds("overdue", "slow") == replay.seconds("overdue", "slower") == [90]
    assert replay.checker.counts["released"] == 1
    assert len(replay.seconds("launched", "wide")) == 1


@pytest.mark.parametrize("faults", [[], [(50, "ready", 0)]], ids=["alone", "at the moment of a fault"])
def test_a_replica_that_was_nominated_before_a_failure_starts_during_the_backoff(faults):
    replay = CheckedReplay(Timeline.from_documents(*read("nominated-before-a-failure"))._replace(faults=faults)).play()
    assert (50_000, "launched", "flaky", 1, "a", (0,)) in replay.checker.trace


def test_a_request_that_fits_nowhere_is_estimated_again_when_the_nodes_change():
    job = {"name": "odd", "queue": "q", "resources": {"gpuMemory": 20 << 30, "fpga": 1}}
    nodes = [{"name": "n", "resources": {"gpu": 4}, "gpuMemory": 40 << 30}]
    cluster = {"shards": [{"name": "default"}], "queues": [{"name": "q"}], "nodes": nodes, "jobs": [job]}
    run = CheckedReplay(Timeline.from_documents(cluster, {"faults": [[60, "cordoned", 0]]}))
    requested = [
        [views.queue_views("default", it)[0].requested.get("gpu") for it in (run.state, rebuilt(run.state))]
        for _ in run.moments()
    ]
    assert (requested[0], requested[-1]) == ([0.5, 0.5], [0, 0])
