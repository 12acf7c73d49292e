"""The untimed properties on really large generated clusters, with the search limits as shipped.

Each test first checks that its cluster is past the limit that it is named for. CI runs a few seeds that are quick. With
PROPERTY_SEEDS (see tests/support/sweep.py) expect several seconds for each seed, and minutes for a deep backlog.
"""

from random import Random

import pytest

from apportion_engine.session import Session
from tests.support.engine import properties
from tests.support.engine.clusters import large_cluster, without_ages
from tests.support.engine.regimes import AS_SHIPPED, AS_SHIPPED_LIVE
from tests.support.engine.runs import Run, state_of
from tests.support.sweep import IS_LONG_RUN, NO_TIMEOUT_IN_A_LONG_RUN, seeds, sweep

pytestmark = NO_TIMEOUT_IN_A_LONG_RUN
LIMITS = AS_SHIPPED.limits


def on_seeds(*in_ci):
    return pytest.mark.parametrize("seed", seeds(0) or in_ci)


def assume(is_past_the_limit):
    """A seed of a long run may happen to stay below it. One that CI runs may not."""
    if IS_LONG_RUN and not is_past_the_limit:
        pytest.skip("this cluster is not past the limit")
    assert is_past_the_limit


def check_every_property(cluster, seed):
    case = properties.Case(cluster, AS_SHIPPED, seed)
    for check in properties.PROPERTIES:
        check(case)
    assume(case.planned.started_by_eviction)
    return case.planned


@on_seeds(0)
def test_too_large_for_the_exhaustive_search(seed):
    cluster = large_cluster(Random(seed), nodes=24, pending=10)
    state = state_of(cluster)
    assume(len(state.nodes) > LIMITS.exhaustive_nodes)
    assume(LIMITS.exhaustive_allocations < len(state.allocations) <= LIMITS.chain_allocations)
    check_every_property(cluster, seed)


@on_seeds(0, 1)
def test_too_many_allocations_for_chains_of_moves(seed):
    cluster = large_cluster(Random(seed), nodes=130, pending=20)
    assume(len(state_of(cluster).allocations) > LIMITS.chain_allocations)
    assume(len(check_every_property(cluster, seed).state.allocations) > LIMITS.chain_allocations)


@on_seeds(3)
def test_hundreds_of_pending_groups(seed):
    run = Run(large_cluster(Random(seed), nodes=130, pending=600), AS_SHIPPED).as_plan()
    run.check_reasons()
    assume(run.started_by_eviction)


@on_seeds(0)
def test_so_many_pending_groups_that_they_are_sieved_on_a_small_shard(seed):
    state = state_of(cluster := without_ages(large_cluster(Random(seed), nodes=24, pending=60)))
    assume(LIMITS.allows_chains(Session(state, 0)) and LIMITS.needs_the_sieve(Session(state, 0)))
    check_every_property(cluster, seed)


@on_seeds(1)
def test_so_much_work_that_a_live_round_is_cut_short(seed):
    run = Run(large_cluster(Random(seed), nodes=130, pending=600), AS_SHIPPED_LIVE)
    run.as_services(max_plans=None if IS_LONG_RUN else 2)
    assume(run.scheduler.rounds_cut_short and run.started_by_eviction)


@pytest.mark.skipif(len(seeds(0)) < 30, reason="a rate needs PROPERTY_SEEDS to name at least 30 seeds")
@pytest.mark.parametrize(("nodes", "pending"), [(24, 10), (130, 20)])
def test_few_jobs_are_missed_that_the_victims_of_one_node_could_start(nodes, pending):
    """The checker cannot try every set of victims here, so the true rate is at least this."""

    def case_of(seed, tally):
        return properties.Case(large_cluster(Random(seed), nodes, pending), AS_SHIPPED, seed, tally)

    checks = [properties.every_decision_of_a_plan_is_sound, properties.count_missed_jobs_node_by_node]
    tally, failures = sweep(case_of, checks, seeds(0))
    assert not failures
    assert tally["missed"] < 0.07 * (tally["missed"] + tally["served"])
    assert tally["needless victim"] < 0.01 * tally["decisions with victims"]
