"""The properties are only worth something if they fail on a wrong engine, so each test here breaks one rule."""

from collections import Counter

import pytest

from apportion_engine.actions import allocate
from apportion_engine.actions import exhaustive_search as puzzle
from apportion_engine.actions import scenario as rearrange
from apportion_engine.actions.fit_check import Clearing
from apportion_engine.actions.victim_search import _Search
from apportion_engine.applier import recheck as commit
from apportion_engine.model import snapshot
from apportion_engine.model.layout import Fit
from apportion_engine.policy import fairshare
from apportion_engine.policy.preemptor import Claim
from apportion_engine.reporting import reasons
from apportion_engine.session import Trial
from tests.support.checker.judge import ViolationError
from tests.support.engine import properties, states

SEEDS = range(700)


def caught(check=properties.every_decision_of_a_plan_is_sound):
    """The first violation, on seeds that the sound engine passes."""
    with pytest.raises(ViolationError) as raised:
        _run(check, Counter(), SEEDS)
    return raised.value


def _run(check, tally, seeds):
    for seed in seeds:
        check(properties.Case(seed, tally))


def test_taking_from_a_branch_that_owes_nothing(monkeypatch):
    monkeypatch.setattr(Claim, "_liable", lambda *_: "quota")
    assert caught().invariant == "entitlement"


def test_ignoring_floors(monkeypatch):
    monkeypatch.setattr(Claim, "_keeps_floors", lambda *_: True)
    assert "inQuotaReclaim" in str(caught())


def test_ignoring_the_minimum_runtime(monkeypatch):
    monkeypatch.setattr(Claim, "has_run_enough", lambda *_: True)
    assert "a victim is not a candidate" in str(caught())


def test_moving_without_bound(monkeypatch):
    monkeypatch.setattr(Claim, "_may_move", lambda *_: True)
    assert "a move is not allowed" in str(caught())


def test_admitting_past_limits_and_quotas(monkeypatch):
    for module in (allocate, commit, puzzle, rearrange):
        monkeypatch.setattr(module, "breach", lambda *_: None)
    assert caught().invariant == "quota"


def test_never_sparing_a_victim(monkeypatch):
    monkeypatch.setattr(Clearing, "fits_without", lambda *_: False)
    assert caught().invariant == "over-eviction"


def test_sharing_the_surplus_without_weights(monkeypatch):
    share_out = fairshare._share_out
    monkeypatch.setattr(fairshare, "_share_out", lambda left, by, *rest: share_out(left, dict.fromkeys(by, 1), *rest))
    assert caught().invariant in ("shares", "entitlement")


def test_counting_the_demand_of_a_job_that_can_never_fit(monkeypatch):
    monkeypatch.setattr(Fit, "holds", lambda *_: True)
    assert caught().invariant in ("shares", "entitlement")


def test_giving_up_after_the_first_set_of_victims(monkeypatch):
    monkeypatch.setattr(_Search, "run", lambda search, units: search._walk(list(units)[:1]))
    monkeypatch.setattr(puzzle.Puzzle, "search", lambda *_: None)
    tally = Counter()
    _run(properties.exhaustive_search_counts_what_was_missed, tally, SEEDS[:100])
    assert tally["missed"] > 0.1 * (tally["missed"] + tally["served"])


def test_a_round_that_is_not_rolled_back(monkeypatch):
    monkeypatch.setattr(Trial, "__exit__", lambda trial, *_: trial.roll_back(1))
    assert "did not leave the state" in str(
        caught(properties.the_services_decide_soundly_and_a_rebuilt_state_decides_alike)
    )


def test_a_snapshot_that_leaves_out_its_last_change(monkeypatch):
    monkeypatch.setattr(states, "snapshot", lambda state: list(snapshot.snapshot(state))[:-1])
    assert "snapshot" in str(caught(properties.the_services_decide_soundly_and_a_rebuilt_state_decides_alike))


def test_a_reason_with_a_wrong_figure(monkeypatch):
    figure = reasons.figure
    monkeypatch.setattr(reasons, "figure", lambda state, column, amount: figure(state, column, 2 * amount))
    assert caught(properties.every_pending_job_has_a_true_reason).invariant == "explanation"
