"""The services under faults, on a virtual clock. A failure names its seeds.

PROPERTY_SEEDS=0:10000 pytest -s tests/fault_simulation/test_seeds.py
"""

import os
import subprocess
import sys

import pytest

from tests.fault_simulation.cluster import Cluster
from tests.fault_simulation.workload import Workload
from tests.support.paths import ROOT
from tests.support.sweep import NO_TIMEOUT_IN_A_LONG_RUN, seeds, sweep

SEEDS = seeds(default=60)
pytestmark = NO_TIMEOUT_IN_A_LONG_RUN
needs_many_seeds = pytest.mark.skipif(len(SEEDS) < 60, reason="too few seeds to reach everything")

INVARIANTS = [
    *("capacity", "quota", "books", "arithmetic", "shares", "loop", "futile eviction", "over-eviction", "entitlement"),
    *("missed reclaim", "starvation", "gang", "poison job", "tree", "node", "duplicate run", "explanation", "liveness"),
    *("backfill", "reservation", "lost work", "past usage"),
    *("dependency", "parallel", "pause", "blocked", "gates", "ending", "events", "restartAll", "command"),
]
FAULTS = [
    *("message lost", "message repeated", "message delayed", "messages reordered", "partition"),
    *(f"{role} {how}" for role in ("ledger", "registry", "agent") for how in ("crashed", "frozen")),
    *("NATS down", "Postgres down", "ledger deposed", "registry deposed", "ledger lost its lock", "commit fenced off"),
    *("unclear commit, made", "unclear commit, not made", "slow exit", "node fenced itself", "node shrank"),
    *("machine restarted", "machine gone for good", "agent stopped cleanly", "agent lost its folder"),
    *("time limit reached", "node under pressure", "node away with a launch on its way"),
    *("head stopped in order", "registry stopped in order", "head killed", "head frozen", "agent upgraded"),
    *(f"{role} {how}" for role in ("placement", "preemption") for how in ("crashed", "frozen")),
]
OF_PIPELINES = [
    *("starts after", "starts afterAny", "starts afterFailure", "waits across shards", "jobs that could never start"),
    *("starts after a job", "starts after an array", "starts after a member", "starts that fill an array's turns"),
    *("array succeeded", "array failed", "array cancelled", "jobs run again", "members run again", "jobs replaced"),
    *("running jobs updated", "jobs moved to a queue", "stopped: requeue", "cancelled by a filter"),
    "gangs restarted after a success",
]


@pytest.fixture(scope="module")
def swept():
    return sweep(Cluster, [Cluster.run], SEEDS)


def test_every_invariant_holds_and_all_work_that_can_finish_does(swept):
    _, failures = swept
    assert failures == {}


@needs_many_seeds
def test_every_invariant_is_judged_and_every_fault_happens(swept):
    tally = swept[0].copy()
    for seed in range(60):  # A loan must last a quarter of an hour to be taken back, and faults seldom let it.
        if "borrower" in Workload.random(seed).jobs:
            Cluster(seed, tally).run_scripted()
    expected = [*(f"judged: {it}" for it in INVARIANTS), *(f"fault: {it}" for it in FAULTS)]
    expected += ["timed holds", "starts that end before a hold", "loans", "starts in a reservation"]
    expected += ["stopped: backfill", "stopped: reservation", *OF_PIPELINES]
    assert [what for what in expected if not tally[what]] == []


@pytest.mark.skipif(len(SEEDS) < 2000, reason="too few seeds for a rate")
def test_under_one_in_a_hundred_jobs_that_an_eviction_could_start_is_missed(swept):
    tally, _ = swept
    assert tally["missed"] < 0.01 * (tally["missed"] + tally["served by an eviction"])


def test_a_seed_gives_the_same_run_in_another_process_with_other_hashes():
    some = range(4)
    script = (
        f"from tests.fault_simulation.cluster import Cluster\nfor seed in {some}: print(Cluster(seed).run().digest)"
    )
    other = subprocess.run(
        [sys.executable, "-c", script],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "random"},
        capture_output=True,
        text=True,
        check=True,
    )
    digests = [Cluster(seed).run().digest for seed in reversed(some)][::-1]
    assert other.stdout.split() == digests
    assert len(set(digests)) == len(some)
