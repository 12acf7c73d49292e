"""The untimed invariants on generated clusters. A failure names its seeds.

    PROPERTY_SEEDS=0:100000 pytest -s tests/engine/test_properties.py

runs any range of seeds, the last excluded, and prints what it saw. Give each process a range of its own.
"""

import os

import pytest

from tests.engine.properties import PROPERTIES, sweep

CHOSEN = os.environ.get("PROPERTY_SEEDS")
SEEDS = range(*map(int, (CHOSEN or "0:700").split(":")))
pytestmark = [pytest.mark.timeout(0)] if CHOSEN else []
needs_many_seeds = pytest.mark.skipif(len(SEEDS) < 500, reason="too few seeds for a rate")


@pytest.fixture(scope="module")
def swept():
    tally, failures = sweep(SEEDS)
    print(
        f"\nseeds {SEEDS.start}:{SEEDS.stop}",
        *(f"{count:>9,} {what}" for what, count in sorted(tally.items())),
        sep="\n",
    )
    return tally, failures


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
