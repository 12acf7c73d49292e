"""The properties with arrays, dependencies, pauses and changes of jobs. A failure prints a file to freeze."""

from functools import cache, partial

import pytest

from apportion_engine import edits
from apportion_engine.applier import gates
from apportion_engine.applier.gates import Gates
from apportion_engine.policy.scenario import VictimGroup
from tests.support.checker.plan_checker import ViolationError
from tests.support.engine import gated_plans
from tests.support.engine import properties as untimed
from tests.support.engine.regimes import EXHAUSTIVE, LIVE
from tests.support.sweep import NO_TIMEOUT_IN_A_LONG_RUN, seeds, sweep
from tests.support.timed import properties as timed
from tests.support.timed.shrinking import shrunk

pytestmark = NO_TIMEOUT_IN_A_LONG_RUN

# How a case is made, its checks, and how many seeds it gets in the exhaustive regime and live, which is slower.
SWEEPS = {
    "plans": (untimed.Case.of_seed_with_pipelines, gated_plans.PROPERTIES, 150, 30),
    "moments": (timed.Case.of_seed_with_pipelines, [*timed.PROPERTIES[:2], timed.a_gated_job_is_no_demand], 40, 4),
}


@cache
def swept(name, regime):
    case_of, checks, count, live_count = SWEEPS[name]
    print(f"\n{name}, {regime}", end="")
    return sweep(partial(case_of, regime=regime), checks, seeds(count if regime is EXHAUSTIVE else live_count))


@pytest.mark.parametrize("regime", [EXHAUSTIVE, LIVE], ids=str)
@pytest.mark.parametrize(("name", "check"), [(name, it) for name, (_, checks, *_) in SWEEPS.items() for it in checks])
def test_the_property_holds_on_seeds(regime, name, check):
    _, failures = swept(name, regime)
    if failures[check]:
        seed = min(failures[check])
        file = shrunk(check, SWEEPS[name][0](seed, regime=regime))
        pytest.fail(f"{failures[check]}\n\nSeed {seed}, shrunk:\n{file}")


@pytest.mark.skipif(len(seeds(200)) < 200, reason="too few seeds to see everything")
def test_the_seeds_reach_every_gate_and_every_edit():
    tally = swept("plans", EXHAUSTIVE)[0] + swept("moments", EXHAUSTIVE)[0]
    expected = [
        *(f"{what}: {why}" for what in ("gate", "opened") for why in ("its array", "paused by", "waiting for")),
        *(f"edit: {what}, {when}" for what in ("limit", "priority", "pause") for when in ("running", "waiting")),
        *("edit: requeue, running", "moves to another shard", "cancelled by a dependency", "plans beside gated jobs"),
    ]
    assert [it for it in expected if not tally[it]] == []


@pytest.mark.parametrize(
    ("owner", "name", "value", "invariants"),
    [
        (gates, "is_met", lambda *_: True, {"dependency"}),
        (Gates, "_give_turn_back", lambda *_: None, {"parallel"}),
        (edits, "set_gates", lambda *_: None, {"dependency", "pause", "parallel"}),
        (VictimGroup, "may_start_again", True, {"pause", "gate"}),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, owner, name, value, invariants):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(ViolationError) as raised:
        list(map(timed.every_moment_is_sound_and_evictions_end, map(timed.Case.of_seed_with_pipelines, range(200))))
    assert raised.value.invariant in invariants
