"""A time limit that changes while an attempt runs."""

import pytest
from msgspec.structs import replace

from apportion_agent.drivers.simulated import Timers
from apportion_agent.sync.reconciler import Reconciler, SetTimeLimit, Start
from apportion_protocol.node_messages import Assignment, Desired, Report
from tests.support.registry_rig import launch


def sync(reconciler, state, limit_ms):
    assignment = Assignment(1, state, launch("true"), limit_ms)
    return reconciler.synced(reconciler.request(), Desired((1, 7), True, {"n": [assignment]}))


def test_the_driver_is_told_of_each_change_once():
    reconciler = Reconciler("agent", adopts=False)
    assert sync(reconciler, "starting", 5) == [Start(1, launch("true"))]
    told = [sync(reconciler, "running", limit_ms) for limit_ms in (5, 9, 9, None, 0)]
    assert told == [[], [SetTimeLimit(1, 9)], [], [], [SetTimeLimit(1, 0)]]


def test_a_restarted_agent_passes_on_the_limit_that_it_may_have_missed():
    reconciler = Reconciler("agent", adopts=False)
    reconciler.started("n", 1)
    assert sync(reconciler, "running", 9) == [SetTimeLimit(1, 9)]


@pytest.mark.parametrize(
    ("limits", "end_ms", "exit_code"),
    [([], 150, 124), ([20], 120, 124), ([70], 170, 124), ([500], 180, 3), ([0], 180, 3), ([20, 50], 150, 124)],
)
def test_a_simulated_attempt_follows_its_limit_from_its_start(limits, end_ms, exit_code):
    timers = Timers(0)
    timers.start(1, replace(launch(duration_ms=50, started_ms=100), exit_code=124, unlimited_end=(80, 3)), 110)
    for limit_ms in limits:
        timers.set_time_limit(1, limit_ms)
    assert timers.advance(end_ms - 1) == []
    assert timers.advance(end_ms) == [Report(1, "exited", exit_code)]
    assert timers.advance(10_000) == []


def test_a_simulated_attempt_without_an_end_gets_one():
    timers = Timers(0)
    timers.start(1, launch(), 100)
    timers.set_time_limit(1, 30)
    assert (timers.advance(129), timers.advance(130)) == ([], [Report(1, "exited", 124)])
