"""The same properties on clusters with time limits, ages, past usage and reservations, and those that need them.

A failure prints a file to freeze.
"""

from functools import cache, partial

import pytest

from tests.support.engine import properties as untimed
from tests.support.engine.regimes import EXHAUSTIVE, LIVE, NO_CHAINS
from tests.support.sweep import NO_TIMEOUT_IN_A_LONG_RUN, seeds, sweep
from tests.support.timed import properties as timed
from tests.support.timed.shrinking import shrunk

pytestmark = NO_TIMEOUT_IN_A_LONG_RUN
in_both_extreme_regimes = pytest.mark.parametrize("regime", [EXHAUSTIVE, LIVE], ids=str)
needs_many_seeds = pytest.mark.skipif(len(seeds(100)) < 100, reason="too few seeds to see everything")

_SOUND = [timed.every_moment_is_sound_and_evictions_end]
_FORGED = [timed.the_recheck_accepts_no_forged_decision_that_breaks_a_rule]
_PROMISED = [timed.a_held_job_starts_by_every_time_that_it_was_shown]

# How a case is made, its checks, and how many seeds it gets in the exhaustive regime and live, which is slower.
SWEEPS = {
    "plans": (untimed.Case.of_aged_seed, untimed.PROPERTIES, 100, 25),
    "moments": (timed.Case.of_seed_with_times, _SOUND, 40, 2),
    "replays": (timed.Case.of_seed_with_times, timed.PROPERTIES[1:], 8, 1),
    "long jobs": (timed.Case.of_seed_with_long_jobs, _SOUND, 4, 0),
    "forgeries": (timed.Case.of_seed_with_times, _FORGED, 12, 1),
    "promises": (timed.Case.of_seed_with_exact_limits, _PROMISED, 30, 2),
}


@cache
def swept(name, regime):
    case_of, checks, count, live_count = SWEEPS[name]
    print(f"\n{name}, {regime}", end="")
    return sweep(partial(case_of, regime=regime), checks, seeds(count if regime is EXHAUSTIVE else live_count))


@in_both_extreme_regimes
@pytest.mark.parametrize(("name", "check"), [(name, it) for name, (_, checks, *_) in SWEEPS.items() for it in checks])
def test_the_property_holds_on_seeds(regime, name, check):
    _, failures = swept(name, regime)
    if failures[check]:
        seed = min(failures[check])
        file = shrunk(check, SWEEPS[name][0](seed, regime=regime))
        pytest.fail(f"{failures[check]}\n\nSeed {seed}, shrunk:\n{file}")


def test_a_stream_of_jobs_with_limits_starves_no_entitled_job_under_either_order():
    tally, failures = sweep(timed.Case.of_seed, [timed.nor_does_a_stream_with_time_limits_under_either_order], seeds(6))
    assert not failures
    assert tally["large jobs that started after a hold"]


@needs_many_seeds
def test_the_seeds_reach_every_rule():
    both = ["moves that lose work", "reservation", "starts before a reservation"]
    holds = ["timed holds", "timed holds brought forward", "starts that end before a hold", "loans", "backfill"]
    expected = {
        "plans": [*both, "shrinks", "shares that past usage changes", "reason: reserved"],
        "moments": [*both, *holds, "starts in a reservation", "three failures in a row", "entries of past usage"],
        "promises": ["promises kept"],
    }
    assert [(name, it) for name in expected for it in expected[name] if not swept(name, EXHAUSTIVE)[0][it]] == []


@needs_many_seeds
@pytest.mark.parametrize(("regime", "bar"), [(EXHAUSTIVE, 0.03), (NO_CHAINS, 0.05)], ids=str)
def test_few_decisions_have_victims_that_lose_more_than_others_would(regime, bar):
    case_of = partial(untimed.Case.of_crowded_seed, regime=regime)
    tally, failures = sweep(case_of, [untimed.count_cheaper_victims], seeds(150))
    assert not failures
    assert tally["cheaper victims"] < bar * tally["decisions that lose work"]
