"""A session needs no preparation, and leaves nothing behind."""

from itertools import count

import pytest

from apportion.cluster import Cluster, Job
from apportion_engine import GPU_COLUMN, Applier, Mode, Observer, Scheduler, load, translate
from apportion_engine.session import Session


@pytest.fixture
def state():
    file = {
        "queues": [{"name": name, "resources": {"gpu": {"quota": 0}}} for name in "ab"],
        "nodes": [{"name": "n", "resources": {"gpu": 4}}],
        "jobs": [{"name": "first", "queue": "a", "resources": {"gpu": 4}, "running": [{"node": "n"}]}],
    }
    return load(Cluster.model_validate(file), count(1))["default"]


def fair_shares(session):
    return {name: session.shares[it].fair_share[GPU_COLUMN] for name, it in session.state.tree.by_name.items()}


def submit_to_b(state, gpus):
    state.apply(translate.job_added(Job(name="second", queue="b", resources={"gpu": gpus}), 1))


def test_each_session_has_the_shares_of_the_state_that_it_found(state):
    before = Session(state, 0)
    submit_to_b(state, 4)
    assert (fair_shares(before), fair_shares(Session(state, 0))) == ({"a": 4000, "b": 0}, {"a": 2000, "b": 2000})


def test_the_backlog_follows_tentative_changes_and_their_undoing(state):
    with Session(state, 0) as session:
        session.stop(state.allocations[1])
        assert ([group.replicas for group in session.backlog.groups()], session.backlog.running) == ([1], {})
    assert ([*state.backlog.groups()], len(state.backlog.running)) == ([], 1)


def test_lazy_shares_are_never_computed_from_tentative_changes(state):
    with Session(state, 0, lazy_shares=True) as session:
        session.stop(state.allocations[1])
        with pytest.raises(AssertionError, match="tentative"):
            fair_shares(session)


def test_two_schedulers_on_one_state_both_see_a_node_come_free(state):
    submit_to_b(state, 4)
    schedulers = Scheduler(state, Mode.LIVE), Scheduler(state, Mode.LIVE)
    assert [each.placement_round(0) for each in schedulers] == [[], []]
    Applier(state, count(2), Observer()).exited(state.allocations[1], 0)
    assert [[decision.job for decision in each.placement_round(0)] for each in schedulers] == [[1], [1]]
