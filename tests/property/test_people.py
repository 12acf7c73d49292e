"""The same properties on clusters with users, `perUser` and `gpuClasses`. A failure prints a file to freeze."""

from functools import cache, partial

import pytest

from apportion_engine import turns
from apportion_engine.model.gpu_classes import GpuClasses
from apportion_engine.policy import admission, class_rights
from tests.support.checker.plan_checker import ViolationError
from tests.support.engine import properties as untimed
from tests.support.engine.regimes import EXHAUSTIVE, LIVE, NO_CHAINS
from tests.support.sweep import NO_TIMEOUT_IN_A_LONG_RUN, seeds, sweep
from tests.support.timed import properties as timed
from tests.support.timed.shrinking import shrunk

pytestmark = NO_TIMEOUT_IN_A_LONG_RUN
needs_many_seeds = pytest.mark.skipif(len(seeds(200)) < 200, reason="too few seeds to see everything")

_WITH_EXACT_LIMITS = partial(timed.Case.of_seed_with_people, limits="exact")
# How a case is made, its checks, and how many seeds it gets in the exhaustive regime and live, which is slower.
SWEEPS = {
    "plans": (untimed.Case.of_seed_with_people, untimed.PROPERTIES, 200, 40),
    "moments": (timed.Case.of_seed_with_people, timed.PROPERTIES[:2], 24, 2),
    "forgeries": (
        timed.Case.of_seed_with_people,
        [timed.the_recheck_accepts_no_forged_decision_that_breaks_a_rule],
        8,
        0,
    ),
    "promises": (_WITH_EXACT_LIMITS, [timed.a_held_job_starts_by_every_time_that_it_was_shown], 20, 0),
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


@needs_many_seeds
def test_the_seeds_reach_every_rule_and_no_plan_goes_in_a_circle():
    tally, _ = swept("plans", EXHAUSTIVE)
    expected = [
        "claims in a class",
        "starts within the quota of a class",
        "turns",
        "reason: cap",
        "reason: class limit",
    ]
    assert [it for it in expected if tally[it] < 5] == []
    assert not tally["circles"]


@needs_many_seeds
@pytest.mark.parametrize("regime", [EXHAUSTIVE, NO_CHAINS], ids=str)
def test_few_legal_plans_are_missed(regime):
    case_of = partial(untimed.Case.of_seed_with_people, regime=regime)
    tally, failures = sweep(case_of, [untimed.count_missed_jobs], seeds(300))
    assert not failures
    assert tally["missed"] < 0.05 * tally["served"]


def caught():
    """The invariant of the first violation, on seeds that the sound engine passes."""
    with pytest.raises(ViolationError) as raised:
        list(map(untimed.every_decision_of_a_plan_is_sound, map(untimed.Case.of_seed_with_people, range(700))))
    return raised.value.invariant


class TestPlantedFaults:
    def test_users_do_not_take_turns(self, monkeypatch):
        monkeypatch.setattr(turns, "turn_of_user", lambda *_: (0,) * 5)
        monkeypatch.setattr("apportion_engine.policy.job_order.turn_of_user", turns.turn_of_user)
        assert caught() == "turns"

    def test_caps_are_ignored(self, monkeypatch):
        monkeypatch.setattr(admission, "exceeded_cap", lambda *_: None)
        monkeypatch.setattr("apportion_engine.sieve.lines.Lines.within_caps", lambda _, __, rows: rows)
        assert caught() == "quota"

    def test_the_bounds_of_classes_are_ignored(self, monkeypatch):
        monkeypatch.setattr(admission, "bounding_in_class", lambda *_: [])
        assert caught() == "quota"

    def test_a_claim_ignores_the_victims_other_claims(self, monkeypatch):
        monkeypatch.setattr(class_rights.OtherClaims, "allow", lambda *_: True)
        assert caught() == "entitlement"

    def test_a_move_changes_the_class(self, monkeypatch):
        monkeypatch.setattr(GpuClasses, "of_replicas", lambda *_: set())
        monkeypatch.setattr(class_rights.OtherClaims, "_allow_in_shard", lambda *_: False)
        assert caught() == "entitlement"

    def test_any_class_is_as_good(self, monkeypatch):
        monkeypatch.setattr(class_rights, "right_in", lambda *_: class_rights.Right.BORROWED)
        assert caught() == "best right"
