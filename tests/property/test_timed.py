"""The timed properties on small generated timelines, in every regime. A failure prints a file to freeze."""

from functools import cache, partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engine.cluster_files import check_drawn, shrunk_file
from tests.support.engine.clusters import small_cluster
from tests.support.engine.regimes import EXHAUSTIVE, LIVE, REGIMES
from tests.support.strategies import examples, generated
from tests.support.sweep import NO_TIMEOUT_IN_A_LONG_RUN, seeds, sweep
from tests.support.timed.properties import PROPERTIES, Case, a_stream_of_small_jobs_starves_no_entitled_job
from tests.support.timed.timelines import Timeline, eventful

pytestmark = NO_TIMEOUT_IN_A_LONG_RUN
in_every_regime = pytest.mark.parametrize("regime", REGIMES, ids=str)
needs_many_seeds = pytest.mark.skipif(len(seeds(100)) < 100, reason="too few seeds to see everything")


def case_of(regime, seed, documents):
    return Case(Timeline.from_documents(*documents), regime, seed)


@in_every_regime
@examples(8)
@given(generated(lambda random: eventful(small_cluster(random), random)), st.integers(0, 99))
def test_the_properties_hold_on_drawn_timelines(regime, timeline, seed):
    check_drawn(PROPERTIES, timeline.as_documents(), partial(case_of, regime, seed))


@cache
def swept(regime):
    print(f"\n{regime}", end="")
    checks = [*PROPERTIES, a_stream_of_small_jobs_starves_no_entitled_job]
    return sweep(partial(Case.of_seed, regime=regime), checks, seeds(100 if regime is EXHAUSTIVE else 15))


@in_every_regime
@pytest.mark.parametrize("check", PROPERTIES)
def test_the_property_holds_on_seeds(regime, check):
    _, failures = swept(regime)
    if failures[check]:
        seed = min(failures[check])
        file = shrunk_file(check, Case.of_seed(seed).timeline.as_documents(), partial(case_of, regime, seed))
        pytest.fail(f"{failures[check]}\n\nSeed {seed}, shrunk:\n{file}")


@in_every_regime
def test_a_stream_of_small_jobs_starves_no_entitled_job(regime):
    tally, failures = swept(regime)
    assert failures[a_stream_of_small_jobs_starves_no_entitled_job] == {}
    assert tally["large jobs that started after a hold"]


@needs_many_seeds
def test_the_seeds_reach_every_rule_and_outcome():
    tally, _ = swept(EXHAUSTIVE)
    rules = ["consolidate", "reclaim", "inQuotaReclaim", "preempt", "brokenGang"]
    outcomes = ["succeeded", "failed", "lost", "evicted", "moved", "cancelled", "released"]
    waits = ["holds", "expired holds", "moments with overdue victims", "starts after a wait for victims"]
    assert [what for what in (*rules, *outcomes, *waits) if not tally[what]] == []


@needs_many_seeds
def test_the_seeds_spend_the_live_search_budget():
    tally, _ = swept(LIVE)
    assert tally["rounds cut short"] > 100


@needs_many_seeds
def test_live_a_job_that_can_never_fit_seldom_shifts_the_turn_of_another():
    tally, _ = swept(LIVE)
    assert tally["turns shifted by a poison job"] < 0.08 * tally["beside a poison job"]
