"""How often the search for victims falls short in each regime, on clusters that the checker can search exhaustively.

    PROPERTY_SEEDS=0:7000 pytest -s tests/property/test_miss_rates.py

prints the counts. A job is *served* if an eviction or a move started it, and *missed* if one still could at the end.
"""

from functools import partial

import pytest

from tests.support.engine import properties
from tests.support.engine.regimes import EXHAUSTIVE, REGIMES
from tests.support.sweep import NO_TIMEOUT_IN_A_LONG_RUN, seeds, sweep

SEEDS = seeds(default=700)
pytestmark = [*NO_TIMEOUT_IN_A_LONG_RUN, pytest.mark.skipif(len(SEEDS) < 500, reason="too few seeds for a rate")]

COUNTING = [properties.every_decision_of_a_plan_is_sound, properties.count_missed_jobs]


@pytest.fixture(scope="module", params=REGIMES, ids=str)
def regime(request):
    return request.param


@pytest.fixture(scope="module")
def tally(regime):
    print(f"\n{regime}", end="")
    tally, failures = sweep(partial(properties.Case.of_seed, regime=regime), COUNTING, SEEDS)
    assert not failures
    return tally


def test_few_jobs_are_missed(regime, tally):
    bar = 0.01 if regime is EXHAUSTIVE else 0.04
    assert tally["missed"] < bar * (tally["missed"] + tally["served"])


def test_few_decisions_have_a_victim_that_could_have_been_spared(tally):
    assert tally["needless victim"] < 0.01 * tally["decisions with victims"]
