from types import SimpleNamespace

import pytest

from apportion_agent.drivers.simulated import SimulatedDriver
from apportion_agent.sync.measures import MeasureSchedule
from apportion_agent.sync.reconciler import Reconciler
from apportion_protocol.node_messages import Assignment, Desired, Measure, Report
from tests.support.registry_rig import launch


class Node:
    """Its attempts have started, and it is 0 s. By default each has used a millisecond of CPU for each second."""

    def __init__(self, count=1, measure=None):
        self.now_s = 0
        clock = SimpleNamespace(monotonic_s=lambda: self.now_s)
        schedule = MeasureSchedule(measure or (lambda it: Measure(it, self.now_s)), clock)
        self.reconciler = Reconciler("agent", adopts=False, measures=schedule)
        self.sync(n=[Assignment(it, "starting", launch()) for it in range(count)])
        self.sync()

    def sync(self, now_s=None, **nodes):
        self.now_s = now_s or self.now_s
        request = self.reconciler.request()
        self.reconciler.synced(request, Desired((1, 1), request.since is None, nodes))
        return request.measures


def test_a_running_attempt_is_measured_ever_more_rarely():
    node = Node()
    assert [now_s for now_s in range(1, 1000) if node.sync(now_s)] == [5, 15, 35, 75, 155, 315, 615, 915]


@pytest.mark.parametrize("ends_at_s", [1, 5])
def test_the_last_measure_goes_with_the_end_until_that_is_acknowledged(ends_at_s):
    node = Node()
    node.now_s = ends_at_s
    node.reconciler.ended(Report(0, "exited", 0))
    assert node.reconciler.request().measures == node.sync() == [Measure(0, ends_at_s)]
    assert not any(node.sync(now_s) for now_s in range(6, 400))


def test_many_attempts_take_turns_and_a_lost_sync_loses_none():
    node = Node(2500)
    node.now_s = 5
    assert node.reconciler.request().knows_accounts
    assert [len(node.sync()) for _ in range(4)] == [1000, 1000, 500, 0]


def test_a_simulated_attempt_reports_its_gpu_usage_once_and_at_its_end():
    driver, busy = SimulatedDriver(0), launch(gpus=[0])
    busy.gpu_usage = 0.25
    driver.start(0, busy)
    driver.start(1, launch(gpus=[1]))
    node = Node(2, driver.measure)
    assert [it for now_s in range(1, 400) for it in node.sync(now_s)] == [Measure(0, None, None, 0.25)]
    node.reconciler.ended(Report(0, "exited", 0))
    assert node.sync() == [Measure(0, None, None, 0.25)]
