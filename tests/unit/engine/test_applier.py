"""Committing plans, and the life-cycle tables that the applier follows."""

from itertools import count
from typing import get_args

import pytest

from apportion.cluster import Cluster
from apportion.views import AllocationOutcome, AllocationState, JobState
from apportion_engine import Applier, JobProgress, Observer, changes, job_state, load
from apportion_engine.model import life_cycle


def test_the_tables_give_every_public_state_and_outcome():
    outcomes = {*life_cycle.OUTCOME.values(), *get_args(changes.StopCause)} - {"cause of stop"}
    assert outcomes == set(get_args(AllocationOutcome))
    assert set(life_cycle.ALLOCATION_STATES) == set(get_args(AllocationState))
    assert set(life_cycle.JOB_STATES) == set(get_args(JobState))


@pytest.mark.parametrize(
    ("progress", "state"),
    [
        (JobProgress(), "pending"),
        (JobProgress(live=4, started=3, min_remaining=4), "starting"),
        (JobProgress(live=4, started=2, min_remaining=2), "running"),
        (JobProgress(live=2, started=2, min_remaining=2, stopping=1), "running"),
        (JobProgress(stopping=1, outcome="cancelled"), "stopping"),
        (JobProgress(outcome="cancelled"), "cancelled"),
    ],
)
def test_a_jobs_state(progress, state):
    assert job_state(progress) == state


def test_a_step_that_is_not_in_the_tables_is_refused_and_changes_nothing():
    job = {"name": "j", "queue": "q", "resources": {"gpu": 1}, "running": [{"node": "n"}]}
    file = {"queues": [{"name": "q"}], "nodes": [{"name": "n", "resources": {"gpu": 1}}], "jobs": [job]}
    applier = Applier(load(Cluster.model_validate(file), count(1))["default"], count(2), Observer())
    for change in (changes.Launched(1, 0), changes.Overdue(1)):
        with pytest.raises(KeyError, match="live"):
            applier.apply(change)
    assert (applier.state.allocations[1].phase, applier.state.nodes["n"].devices) == ("live", [0])
