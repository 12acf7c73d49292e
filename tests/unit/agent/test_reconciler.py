import pytest

from apportion_agent.drivers.simulated import Timers
from apportion_agent.sync.reconciler import Delete, Reconciler, Start, Stop
from apportion_protocol.node_messages import Assignment, Desired, Report
from tests.support.registry_rig import launch

LAUNCH = launch("true")
STARTING, RUNNING, STOPPING = (Assignment(1, state, LAUNCH) for state in ("starting", "running", "stopping"))


def sync(reconciler, request=None, full=False, **nodes):
    request = request or reconciler.request()
    return reconciler.synced(request, Desired((1, 7), full or request.since is None, nodes))


def events(reconciler):
    return [report.event for report in reconciler.request().reports]


@pytest.fixture
def busy():
    reconciler = Reconciler("agent", adopts=False)
    assert sync(reconciler, n=[STARTING]) == [Start(1, LAUNCH)]
    return reconciler


def test_an_attempt_is_started_once_and_its_reports_are_kept_until_acknowledged(busy):
    assert events(busy) == events(busy) == ["started"]
    assert sync(busy, n=[STARTING]) == []
    assert not busy.needs_sync
    assert busy.request().since == (1, 7)


def test_an_end_during_a_sync_is_neither_dropped_nor_run_again(busy):
    in_flight = busy.request()
    busy.ended(Report(1, "exited", 5))
    assert sync(busy, in_flight, n=[RUNNING]) == []
    assert busy.request().reports == [Report(1, "exited", 5)]
    assert sync(busy, n=[]) == [Delete(1)]
    assert not busy.needs_sync


def test_a_stop_is_ordered_once_and_reported_only_when_it_is_over(busy):
    assert sync(busy, n=[STOPPING]) == [Stop(1)]
    assert sync(busy, n=[STOPPING]) == []
    assert events(busy) == []
    busy.ended(Report(1, "exited", 143))
    assert events(busy) == ["exited"]


def test_an_attempt_that_is_no_longer_wanted_is_stopped(busy):
    assert sync(busy, other=[]) == []
    assert sync(busy, n=[]) == [Stop(1, is_orphan=True)]


def test_an_orphan_has_its_grace_cut_and_nothing_starts_on_its_node_until_it_has_ended(busy):
    assert sync(busy, n=[STOPPING]) == [Stop(1)]
    here, elsewhere = ([Assignment(number, "starting", LAUNCH)] for number in (2, 3))
    assert sync(busy, n=here, other=elsewhere) == [Stop(1, is_orphan=True), Start(3, LAUNCH)]
    assert sync(busy, n=here) == []
    busy.ended(Report(1, "lost"))
    assert busy.request().since is None
    assert sync(busy, n=here, other=elsewhere) == [Start(2, LAUNCH), Delete(1)]


def test_a_node_that_a_full_reply_leaves_out_is_emptied(busy):
    assert sync(busy, full=True, other=[]) == [Stop(1, is_orphan=True)]


@pytest.mark.parametrize(
    ("assignment", "adopts", "event"),
    [(STOPPING, False, "exited"), (STOPPING, True, "exited"), (RUNNING, False, "lost")],
)
def test_an_unknown_attempt_is_reported_at_once(assignment, adopts, event):
    reconciler = Reconciler("agent", adopts=adopts)
    assert sync(reconciler, n=[assignment]) == []
    assert events(reconciler) == [event]
    assert not reconciler.has_live_attempts


def test_adopting_asks_for_a_full_sync_when_the_launch_is_missing():
    reconciler = Reconciler("agent", adopts=True)
    sync(reconciler, n=[])
    assert sync(reconciler, n=[Assignment(1, "running")]) == []
    assert reconciler.needs_sync
    assert reconciler.request().since is None
    assert sync(reconciler, n=[RUNNING]) == [Start(1, LAUNCH)]
    assert not reconciler.needs_sync


def test_a_recovered_attempt_is_not_started_again():
    reconciler = Reconciler("agent", adopts=False)
    reconciler.started("n", 1)
    assert sync(reconciler, n=[STARTING]) == []


def test_an_agent_that_is_leaving_hands_new_work_back():
    reconciler = Reconciler("agent", adopts=False)
    reconciler.leave()
    assert sync(reconciler, n=[STARTING]) == []
    assert events(reconciler) == ["lost"]


def test_simulated_attempts_end_once_at_their_first_deadline():
    timers = Timers(stop_delay_ms=50)
    timers.start(1, launch(duration_ms=100), 1000)
    timers.start(2, launch(duration_ms=100, started_ms=920), 1000)
    timers.start(3, launch(duration_ms=500), 1000)
    timers.start(4, launch(), 1000)
    timers.stop(3, 1000)
    timers.stop(1, 1060)
    assert timers.advance(1019) == []
    assert timers.advance(1050) == [Report(2, "exited", 0), Report(3, "exited", 143)]
    assert timers.advance(10**12) == [Report(1, "exited", 0)]
    assert timers.next_ms is None
