"""Running property checks over a range of seeds.

    PROPERTY_SEEDS=0:100000 pytest -s tests/engine/test_properties.py

runs any range, the last seed excluded, and prints what it saw. Give each process a range of its own.
"""

import os
from collections import Counter, defaultdict

import pytest

_CHOSEN = os.environ.get("PROPERTY_SEEDS")
UNTIMED_IF_CHOSEN = [pytest.mark.timeout(0)] if _CHOSEN else []


def seeds(default):
    return range(*map(int, _CHOSEN.split(":"))) if _CHOSEN else range(default)


def sweep(case_of, checks, seeds):
    """What was seen, and each check's failures by seed."""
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
