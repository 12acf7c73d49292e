"""Running properties over a fixed range of seeds.

Hypothesis (`strategies.py`) is better at finding and shrinking a failure. But it favours simple and similar examples,
and stops at the first failure, so it cannot measure a rate. A sweep draws every seed independently, counts what it
sees, and can be split among processes:

    PROPERTY_SEEDS=0:100000 pytest -s tests/property/test_engine.py

The last seed is excluded. Give each process a range of its own.
"""

import os
from collections import Counter, defaultdict

import pytest

_CHOSEN = os.environ.get("PROPERTY_SEEDS")
IS_LONG_RUN = bool(_CHOSEN)
NO_TIMEOUT_IN_A_LONG_RUN = [pytest.mark.timeout(0)] if IS_LONG_RUN else []


def seeds(default):
    """The range that PROPERTY_SEEDS names, or else the first `default` seeds."""
    return range(*map(int, _CHOSEN.split(":"))) if _CHOSEN else range(default)


def sweep(case_of, checks, seeds):
    """Returns what the checks counted, and each check's failures by seed."""
    tally, failures = Counter(), defaultdict(dict)
    for seed in seeds:
        case = case_of(seed, tally)
        for check in checks:
            try:
                check(case)
            except Exception as error:  # One seed's crash should not hide the rest of a long run.
                failures[check][seed] = repr(error)
    print(f"\nseeds {seeds.start}:{seeds.stop}")
    print(*(f"{count:>9,} {what}" for what, count in sorted(tally.items())), sep="\n")
    return tally, failures
