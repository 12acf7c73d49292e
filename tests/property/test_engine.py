"""The untimed invariants on generated clusters. A failure names its seeds."""

from collections import Counter

import pytest

from tests.support.engine.clusters import cluster_of
from tests.support.engine.properties import PROPERTIES, Case, a_protected_queue_on_another_node_blocks_nobody
from tests.support.engine.runs import Run
from tests.support.sweep import UNTIMED_IF_CHOSEN, seeds, sweep

SEEDS = seeds(default=700)
pytestmark = UNTIMED_IF_CHOSEN
needs_many_seeds = pytest.mark.skipif(len(SEEDS) < 500, reason="too few seeds for a rate")


@pytest.fixture(scope="module")
def swept():
    return sweep(Case, PROPERTIES, SEEDS)


@pytest.mark.parametrize("check", PROPERTIES)
def test_it_holds_for_every_seed(swept, check):
    _, failures = swept
    assert failures[check] == {}


@needs_many_seeds
def test_under_one_in_a_hundred_jobs_that_an_eviction_could_start_is_missed(swept):
    tally, _ = swept
    assert tally["missed"] < 0.01 * (tally["missed"] + tally["served"])


@needs_many_seeds
def test_the_clusters_reach_every_mode_action_and_reason(swept):
    tally, _ = swept
    modes = ["disabled", "withinQuota", "strictPriority"]
    actions = ["allocate", "consolidate", "reclaim", "inQuotaReclaim", "preempt", "lost units", "moved units"]
    reasons = [f"reason: {kind}" for kind in ("no room", "limit", "quota", "labels", "gang too large")]
    assert [what for what in (*modes, *actions, *reasons, "beside a protected queue") if tally[what] < 5] == []


@pytest.mark.parametrize("seed", [6177, 13103])
def test_work_that_cannot_move_does_not_crowd_a_chain_of_moves_out_of_the_search(seed):
    case = Case(seed, Counter())
    a_protected_queue_on_another_node_blocks_nobody(case)
    assert case.tally["beside a protected queue"] == 1


def test_a_step_that_fits_in_room_just_freed_moves_nobody():
    assert Run(cluster_of(43952)).as_services().plans[0][-1].victims == ()
